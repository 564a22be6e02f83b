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
from adv_lm.head import logits_by_word
from adv_lm.input_adversary import Offsets
from adv_lm.tokenizers.base import Tokenizer
from adv_lm.transformer.attention import Past, as_past, empty_past
from adv_lm.transformer.blocks import Architecture, Block
from adv_lm.transformer.layers import dropout, layer_norm, sinusoids


class Cache(NamedTuple):
    """The key-value cache of decoding."""

    source_mask: Array  # [B, 1, S]
    memory: list[Past]  # for each layer, of the source
    past: list[Past]  # for each layer, of the beams' tokens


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

    def begin(self, source: Rows, slots: int) -> Cache:
        """Encodes a source of one sentence a row, and allocates the cache to decode it."""
        memory_BSD, spec = self._encode(source, None), self.spec
        past = empty_past(len(memory_BSD), slots, spec.width, spec.heads)
        memory = [as_past(layer.project_memory(memory_BSD)) for layer in self.decoder]
        return Cache(source.segments[:, None] > 0, memory, [past] * spec.layers)

    def advance(
        self, cache: Cache, tokens_BK: Array, steps_B: Array, slots_BK: Array, mask_BKL: Array
    ) -> tuple[Array, Cache]:
        """[V, B·K] logits for each beam's next token, from its newest one.

        The newest go into the cache's `slots_BK`. A beam attends to the slots in its mask.
        """
        x, past = self._embed("target", tokens_BK, steps_B, None), []
        for layer, memory, before in zip(self.decoder, cache.memory, cache.past, strict=True):
            x, after = layer(x, mask_BKL, None, memory, cache.source_mask, before, slots_BK)
            assert after is not None  # it is None only without a past
            past.append(after)
        hidden = self.decoder_norm(x).reshape(-1, self.spec.width)
        return logits_by_word(self.embedding, hidden), cache._replace(past=past)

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
        if positions.ndim == 2:  # a table costs fewer sines than the tokens would
            x += sinusoids(jnp.arange(positions.shape[1]), spec.width)[positions]
        else:
            x += sinusoids(positions, spec.width)[:, None]
        return dropout(x, noise, side, spec.dropout)


def _mask(queries: Rows, keys: Rows) -> Array:
    """[B, queries, keys] what a query sees: its own sentence or, if it is padding, every key.

    A softmax over no key is undefined, and cuDNN's can put NaN into every weight's gradient.
    """
    segments_BL1 = queries.segments[:, :, None]
    return (segments_BL1 == keys.segments[:, None, :]) | (segments_BL1 == 0)
