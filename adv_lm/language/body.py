"""The body of a language model: the part between the input embedding and the softmax.

docs/bodies.md shows how to write one. Shape key: B batch, T time, D embedding, H hidden.
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from adv_core.config import flatten
from adv_core.noise import Noise
from adv_core.state import Params

State = Any  # a tree of arrays, each [B, ...], that a body carries from window to window


@dataclasses.dataclass(frozen=True)
class Dropout:
    """Dropout rates. All but `word` and `recurrent` are locked: one mask a row for all steps."""

    word: float = 0.0  # whole words of the input embedding
    input: float = 0.0
    recurrent: float = 0.0  # DropConnect on the recurrent matrices, applied by the body
    hidden: float = 0.0  # between layers, applied by the body
    output: float = 0.0
    latent: float = 0.0  # on each expert's vector


class Body(nn.Module):
    """Maps embedded tokens and a carried state to context vectors and the next state.

    A subclass defines `initial_state` and `__call__`. Any fields that it adds are its own
    hyperparameters, which `model.options` sets.

    Attributes:
      embedding_size: D.
      layer_sizes: the config's `model.layer_sizes`, for a body that has a use for them.
      dropout: the rates. `hidden` and `recurrent` are the body's to apply.
      dtype: the type of matmuls' operands. Weights stay float32.
    """

    embedding_size: int
    layer_sizes: tuple[int, ...]
    dropout: Dropout
    dtype: DTypeLike

    has_output_bias = True
    separates_records = False  # if so, it takes `segments_BT` and reads each record by itself
    can_rewind = False  # if so, each row's cache is read and written up to its own `length`
    takes_slices = False  # if so, a sharded weight is gathered only when `self.param` reads it

    def initial_state(self, rows: int) -> State:
        """The state before any text. It cannot use the weights. By default there is none."""
        return ()

    def __call__(
        self, inputs_BTD: Array, state: State, length: Array, noise: Noise | None
    ) -> tuple[Array, State]:
        """Reads a window.

        Args:
          inputs_BTD: float32 embeddings, after input dropout.
          state: what the window before returned, or `initial_state`.
          length: a traced scalar. Positions from `length` on are padding, in every row.
          noise: the source of dropout masks in training, and None in evaluation.

        Returns:
          [B, T, H] outputs, none of which depends on a later input, and the state after `length`
          positions. Without a mixture of softmaxes, H must be D.
        """
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")

    def max_length(self) -> int | None:
        """For a body with no state, the most tokens that it reads at once; otherwise None.

        Such a body reads a longer text through a sliding window.
        """
        return None

    def empty_cache(self, rows: int, length: int) -> State:
        """The state that sampling starts from, with room for `length` tokens if it needs any."""
        return self.initial_state(rows)

    def activation_bytes(self, length: int) -> int:
        """Roughly what training keeps for each token of such a window, to size micro-batches."""
        return 0

    @staticmethod
    def for_many_calls(params: Params) -> Params:
        """The model's weights, after any conversion that each compiled call would repeat."""
        return params

    @staticmethod
    def options(config: ConfigDict) -> dict[str, Any]:
        """The values of the body's own fields."""
        return flatten(config.model.options)

    @staticmethod
    def check_config(config: ConfigDict) -> None:
        """Raises `UserError` for a config that this body cannot work with."""

    @staticmethod
    def multiplies_per_token(config: ConfigDict) -> int:
        """A rough cost of the forward pass, which sizes dispatches and micro-batches."""
        return 0


def locked_dropout(x: Array, noise: Noise | None, name: str, rate: float) -> Array:
    """Dropout on [B, T, ...] with one mask a row for all steps. Draws of one name are equal."""
    return x if noise is None else x * noise.mask(name, rate, (1, *x.shape[2:]))


def uniform(limit: float) -> nn.initializers.Initializer:
    """An initialiser that draws from U(−limit, limit)."""
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(
        key, shape, dtype, -limit, limit
    )
