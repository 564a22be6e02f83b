"""A Transformer decoder of GPT-2's design (Radford et al. 2019), as a language model's body.

Shape key: B batch, T time, D width.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from adv_core.devices.backend import has_cudnn_attention
from adv_core.errors import UserError
from adv_core.noise import Noise
from adv_lm.language.body import Body
from adv_lm.transformer.attention import Past, empty_past, within_records
from adv_lm.transformer.blocks import Architecture, Block
from adv_lm.transformer.layers import layer_norm

_INITIAL_STD = 0.02


class Cache(NamedTuple):
    """The keys and values of the tokens that have been read."""

    length: Array  # [B]
    past: list[Past]  # for each layer


class Transformer(Body):
    """Learned positions, pre-norm blocks with GELU, and a last layer norm.

    Attributes:
      layers: the number of blocks.
      heads: of attention, in each block.
      feed_forward: the inner width of a block's feed-forward network.
      context: the number of positions.
    """

    layers: int
    heads: int
    feed_forward: int
    context: int

    has_output_bias = False
    separates_records = True
    can_rewind = True
    takes_slices = True

    @nn.nowrap
    def max_length(self) -> int:
        return self.context

    @nn.nowrap
    def empty_cache(self, rows: int, length: int) -> Cache:
        past = [empty_past(rows, length, self.embedding_size, self.heads)] * self.layers
        return Cache(jnp.zeros(rows, jnp.int32), past)

    @nn.nowrap
    def activation_bytes(self, length: int) -> int:
        return self._architecture(length).activation_bytes(length)

    @nn.compact
    def __call__(
        self,
        inputs_BTD: Array,
        state: Cache | tuple[()],
        length: Array,
        noise: Noise | None,
        segments_BT: Array | None = None,
    ) -> tuple[Array, Cache | tuple[()]]:
        _, steps, width = inputs_BTD.shape
        table = self.param("positions", nn.initializers.normal(_INITIAL_STD), (self.context, width))
        spec = self._architecture(steps, masked=segments_BT is not None)
        blocks = [Block(spec, name=f"layer_{index}") for index in range(self.layers)]
        norm = layer_norm("norm")
        if not state:
            x, mask_BTT = inputs_BTD + table[:steps], None
            if segments_BT is not None:
                positions_BT, mask_BTT = within_records(segments_BT)
                x = inputs_BTD + table[positions_BT]
            for block in blocks:
                x, _ = block(x, mask_BTT, noise)
            return norm(x), ()
        positions_BT, new_past = state.length[:, None] + jnp.arange(steps), []
        x = inputs_BTD + jnp.take(table, positions_BT, axis=0, mode="clip")
        for block, before in zip(blocks, state.past, strict=True):
            x, after = block(x, None, noise, past=before, slots=positions_BT)
            assert after is not None  # it is None only without a past
            new_past.append(after)
        return norm(x), Cache(state.length + length, new_past)

    @nn.nowrap
    def _architecture(self, steps: int, masked: bool = False) -> Architecture:
        width = self.embedding_size
        has_cudnn = has_cudnn_attention(self.dtype, width // self.heads, steps, masked=masked)
        return Architecture(
            self.layers,
            width,
            self.feed_forward,
            self.heads,
            pre_norm=True,
            activation="gelu",
            initial_std=_INITIAL_STD,
            dropout=self.dropout.hidden,
            dtype=self.dtype,
            attention="cudnn" if has_cudnn else "xla",
        )

    @staticmethod
    def options(config: ConfigDict) -> dict[str, Any]:
        model = config.model
        return {
            "layers": model.layers,
            "heads": model.heads,
            "feed_forward": model.feed_forward or 4 * model.embedding_size,
            "context": model.context or config.window.length,
        }

    @staticmethod
    def check_config(config: ConfigDict) -> None:
        if config.model.options:
            raise UserError(
                "model.options is for a body of your own. A transformer takes model.layers, "
                "model.heads and model.feed_forward."
            )

    @staticmethod
    def multiplies_per_token(config: ConfigDict) -> int:
        width, sizes = config.model.embedding_size, Transformer.options(config)
        attention = 4 * width + 2 * min(config.window.length, sizes["context"])
        return sizes["layers"] * width * (attention + 2 * sizes["feed_forward"])
