"""The encoder-decoder Transformer of Vaswani et al. (2017), with one embedding for both sides.

Shape key: B rows, L positions in a row (S in the source, T in the target), D width,
K beams, V vocabulary.
"""

import math
from typing import NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from adv_core.noise import Noise
from adv_lm.data.rows import Rows
from adv_lm.input_adversary import Offsets
from adv_lm.tokenizers.base import Tokenizer
from adv_lm.transformer.attention import KeysAndValues, Past, empty_past
from adv_lm.transformer.blocks import Architecture, Block
from adv_lm.transformer.layers import dropout, layer_norm, sinusoids


class Cache(NamedTuple):
    """The key-value cache of decoding."""

    source_mask: Array  # [B, 1, S]
    memory: list[KeysAndValues]  # for each layer, of the source
    past: list[Past]  # for each layer; beam k's token t is at position t·K + k


class Transformer(nn.Module):
    """Maps a source and a target to context vectors. Without `noise` it drops nothing."""

    vocab_size: int
    spec: Architecture
    start_id: int  # the token that a target's first is predicted from

    @classmethod
    def from_config(cls, config: ConfigDict, tokenizer: Tokenizer) -> Self:
        """The config's model as it is evaluated: in float32, with no dropout or noise."""
        return cls(len(tokenizer), Architecture(**config.model.to_dict()), tokenizer.start_id)

    def setup(self) -> None:
        spec = self.spec
        initialiser = nn.initializers.normal(spec.width**-0.5)
        self.embedding = self.param("embedding", initialiser, (self.vocab_size, spec.width))
        layer = nn.remat(Block) if spec.rematerialise else Block
        self.encoder = [layer(spec) for _ in range(spec.layers)]
        self.decoder = [layer(spec) for _ in range(spec.layers)]
        self.encoder_norm, self.decoder_norm = (
            layer_norm() if spec.pre_norm else lambda x: x for _ in range(2)
        )

    def __call__(
        self, source: Rows, target: Rows, noise: Noise | None = None, offsets: Offsets | None = None
    ) -> Array:
        """[B, T, D] the vector that predicts each target token from those before it.

        Any `offsets` are added to the embeddings of the "source" and the "target".
        """
        memory_BSD = self._encode(source, noise, offsets)
        before_BT = jnp.roll(target.tokens, 1, axis=1)
        inputs_BT = jnp.where(target.positions == 0, self.start_id, before_BT)
        x = self._embed("target", inputs_BT, target.positions, noise, offsets)
        own_BTT = jnp.tril(_mask(target, target))
        source_BTS = _mask(target, source)
        for layer in self.decoder:
            x, _ = layer(x, own_BTT, noise, layer.project_memory(memory_BSD), source_BTS)
        return self.decoder_norm(x)

    def begin(self, source: Rows, beams: int, steps: int) -> Cache:
        """Encodes a source of one sentence a row, and allocates the cache to decode it."""
        memory_BSD, spec = self._encode(source, None), self.spec
        past = empty_past(len(memory_BSD), steps * beams, spec.width, spec.heads)
        memory = [layer.project_memory(memory_BSD) for layer in self.decoder]
        is_source_BS = jnp.asarray(source.segments > 0).at[:, 0].set(True)  # even in an empty row
        return Cache(is_source_BS[:, None], memory, [past] * spec.layers)

    def advance(
        self, cache: Cache, tokens_BK: Array, ancestors_BKT: Array, step: Array
    ) -> tuple[Array, Cache]:
        """[B, K, V] logits for each beam's next token, from its newest one.

        The cache is never reordered. Instead a beam attends, at each earlier step, to the one
        beam that `ancestors_BKT` names, and −1 names none.
        """
        rows, beams = tokens_BK.shape
        own_BKL = (ancestors_BKT[..., None] == jnp.arange(beams)).reshape(rows, beams, -1)
        x, past = self._embed("target", tokens_BK, step, None), []
        for layer, memory, before in zip(self.decoder, cache.memory, cache.past, strict=True):
            x, after = layer(x, own_BKL, None, memory, cache.source_mask, before, step * beams)
            assert after is not None  # it is None only without a past
            past.append(after)
        return self.decoder_norm(x) @ self.embedding.T, cache._replace(past=past)

    def _encode(self, source: Rows, noise: Noise | None, offsets: Offsets | None = None) -> Array:
        x = self._embed("source", source.tokens, source.positions, noise, offsets)
        for layer in self.encoder:
            x, _ = layer(x, _mask(source, source), noise)
        return self.encoder_norm(x)

    def _embed(
        self,
        side: str,
        tokens: Array,
        positions: Array,
        noise: Noise | None,
        offsets: Offsets | None = None,
    ) -> Array:
        spec = self.spec
        x = jnp.asarray(self.embedding)[tokens] * math.sqrt(spec.width)
        if noise is not None and spec.input_noise:
            x += spec.input_noise * noise.normal(f"{side} noise", x.shape[1:])
        if offsets:
            x += offsets[side]
        if jnp.ndim(positions):  # a table costs fewer sines than the tokens would
            x += sinusoids(jnp.arange(positions.shape[1]), spec.width)[positions]
        else:
            x += sinusoids(positions, spec.width)
        return dropout(x, noise, side, spec.dropout)


def _mask(queries: Rows, keys: Rows) -> Array:
    """[B, queries, keys] what a query sees: its own sentence or, if it is padding, every key.

    A softmax over no key is undefined, and cuDNN's can put NaN into every weight's gradient.
    """
    segments_BL1 = queries.segments[:, :, None]
    return (segments_BL1 == keys.segments[:, None, :]) | (segments_BL1 == 0)
