"""The AWD-LSTM body (Merity et al. 2018): LSTM layers with DropConnect and locked dropout.

Shape key: B batch, T time, D a layer's input, H hidden, G = 4H gates.
"""

import itertools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from adv_core.devices.backend import aligned, is_cpu
from adv_core.devices.matmul import matmul
from adv_core.devices.slices import call_gathered, has_slices
from adv_core.errors import UserError
from adv_core.noise import Noise
from adv_lm.language.body import Body, locked_dropout, uniform
from adv_lm.lstm.recurrence import State, lstm


class LSTM(Body):
    """One LSTM layer for each of `layer_sizes`."""

    takes_slices = True

    def initial_state(self, rows: int) -> list[State]:
        return [(jnp.zeros((rows, size)), jnp.zeros((rows, size))) for size in self.layer_sizes]

    @nn.nowrap
    def activation_bytes(self, length: int) -> int:
        return 64 * sum(self.layer_sizes)

    @nn.compact
    def __call__(
        self, inputs_BTD: Array, state: list[State], length: Array, noise: Noise | None
    ) -> tuple[Array, list[State]]:
        x, new_state = inputs_BTD, []
        for index, size in enumerate(self.layer_sizes):
            if index > 0:
                x = locked_dropout(x, noise, f"input {index}", self.dropout.hidden)
            layer = _Layer(size, self.dropout.recurrent, self.dtype, name=f"layer_{index}")
            inputs = x.swapaxes(0, 1), state[index], noise
            if has_slices(layer.variables):
                apply = layer.clone(name=layer.name).apply
                hidden_TBH, cell_TBH = call_gathered(apply, layer.variables, *inputs)
            else:
                hidden_TBH, cell_TBH = layer(*inputs)
            new_state.append((hidden_TBH[length - 1], cell_TBH[length - 1]))
            x = hidden_TBH.swapaxes(0, 1)
        return x, new_state

    @staticmethod
    def check_config(config: ConfigDict) -> None:
        model = config.model
        if model.experts == 1 and model.layer_sizes[-1] != model.embedding_size:
            raise UserError(
                f"The embeddings are tied, so model.embedding_size ({model.embedding_size}) must "
                f"equal the last of model.layer_sizes ({model.layer_sizes[-1]})."
            )

    @staticmethod
    def multiplies_per_token(config: ConfigDict) -> int:
        sizes = itertools.pairwise((config.model.embedding_size, *config.model.layer_sizes))
        return sum(4 * size * (before + size) for before, size in sizes)


class _Layer(nn.Module):
    size: int
    drop_connect: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, inputs_TBD: Array, state: State, noise: Noise | None) -> State:
        init, gates = uniform(self.size**-0.5), 4 * self.size
        input_DG = self.param("input", init, (inputs_TBD.shape[-1], gates))
        recurrent_HG = self.param("recurrent", init, (self.size, gates))
        # One bias would give the same function, but not the same training: with PyTorch's two, the
        # sum moves twice as fast and counts twice in the clipped norm. The recipes were tuned so.
        biases = [self.param(name, init, (gates,)) for name in ("input_bias", "recurrent_bias")]
        if noise is not None:
            mask_HG = noise.shared_mask(str(self.name), self.drop_connect, recurrent_HG.shape)
            recurrent_HG = recurrent_HG * mask_HG
        # A unit of padding has no weights, so it stays 0 and changes no other.
        inputs_TBG = matmul(_pad_units(inputs_TBD), _pad_gates(input_DG), self.dtype)
        weights = _pad_gates(biases[0] + biases[1]), _pad_gates(recurrent_HG).astype(self.dtype)
        state = _pad_units(state[0]), _pad_units(state[1])
        hidden_TBH, cell_TBH = lstm(inputs_TBG, *weights, state)
        return hidden_TBH[..., : self.size], cell_TBH[..., : self.size]


def _pad_units(x: Array, axis: int = -1) -> Array:
    padding = [(0, 0)] * x.ndim
    padding[axis] = 0, aligned(x.shape[axis]) - x.shape[axis]
    return jnp.pad(x, padding) if any(padding[axis]) else x


def _pad_gates(weights: Array) -> Array:
    """A [G] bias or a [D, G] matrix, with each gate's units padded, and the matrix's rows."""
    if is_cpu():
        return weights
    rows = _pad_units(weights, axis=0) if weights.ndim == 2 else weights
    return _pad_units(rows.reshape(*rows.shape[:-1], 4, -1)).reshape(*rows.shape[:-1], -1)
