"""The Transformer block. Shape key: B rows, S positions in the memory, D width."""

import dataclasses
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from adv_core.noise import Noise
from adv_lm.transformer import layers
from adv_lm.transformer.attention import XAVIER_OVER_ROOT_2, Attention, KeysAndValues, Past


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A Transformer's sizes, regularisation and compute settings."""

    layers: int
    width: int
    feed_forward: int
    heads: int
    pre_norm: bool = False
    activation: Literal["relu", "gelu"] = "relu"  # GELU is GPT-2's tanh form
    initial_std: float | None = None  # for GPT-2's normal initialisation, in place of Xavier's
    dropout: float = 0.0
    input_noise: float = 0.0
    dtype: DTypeLike = jnp.float32  # of the matmuls' operands
    attention: Literal["xla", "cudnn"] = "xla"
    rematerialise: bool = False

    def activation_bytes(self, length: int) -> int:
        """Roughly what one stack keeps for the backward pass, for each token of such a row."""
        logits = 0 if self.attention == "cudnn" else 3 * self.heads * length
        size = 4 if self.dtype == jnp.float32 else 3  # the residual stream stays in float32
        layer = size * (12 * self.width + 2 * self.feed_forward + logits)
        return layer + 4 * self.width * self.layers if self.rematerialise else layer * self.layers


class Block(nn.Module):
    """Self-attention, cross-attention to an optional memory, and a feed-forward network.

    A block that is never given a memory has no cross-attention weights, so it serves an encoder
    or, under a causal mask, a decoder-only model.
    """

    spec: Architecture

    def setup(self) -> None:
        spec = self.spec
        projection, inner, output = XAVIER_OVER_ROOT_2, layers.XAVIER, layers.XAVIER
        if spec.initial_std:
            projection = inner = nn.initializers.normal(spec.initial_std)
            output = nn.initializers.normal(spec.initial_std / (2 * spec.layers) ** 0.5)
        attention = spec.width, spec.heads, spec.dtype, spec.attention, projection, output
        # Self- and cross-attention. Stored runs fix these names, which are parameter paths.
        self.own, self.source = Attention(*attention), Attention(*attention)
        self.expand = layers.Dense(spec.feed_forward, spec.dtype, inner)
        self.contract = layers.Dense(spec.width, spec.dtype, output)
        self.norm = {part: layers.layer_norm() for part in ("own", "source", "feed_forward")}

    def project_memory(self, memory_BSD: Array) -> KeysAndValues:
        """The keys and values that cross-attention takes from an encoder's output."""
        return self.source.project(memory_BSD)

    def __call__(
        self,
        x: Array,
        self_mask: Array | None,
        noise: Noise | None,
        memory: KeysAndValues | None = None,
        memory_mask: Array | None = None,
        past: Past | None = None,
        slots: Array | None = None,
    ) -> tuple[Array, Past | None]:
        """The output and, if there is a `past`, that cache with x added in `slots`.

        Without a `self_mask`, self-attention is causal. With a `past`, the memory is `as_past`.
        """

        def enter(part: str, x: Array) -> Array:
            return self.norm[part](x) if self.spec.pre_norm else x

        def leave(part: str, x: Array, y: Array) -> Array:
            x += layers.dropout(y, noise, f"{self.name} {part}", self.spec.dropout)
            return x if self.spec.pre_norm else self.norm[part](x)

        y = enter("own", x)
        if past is None or slots is None:
            y = self.own(y, self.own.project(y), self_mask)
        else:
            y, past = self.own.extend(y, past, slots, self_mask)
        x = leave("own", x, y)
        if memory is not None and memory_mask is not None:
            attend = self.source if past is None else self.source.recall
            x = leave("source", x, attend(enter("source", x), memory, memory_mask))
        activation = nn.gelu if self.spec.activation == "gelu" else layers.relu
        y = self.contract(activation(self.expand(enter("feed_forward", x))))
        return leave("feed_forward", x, y), past
