"""One LSTM layer, forward and backward: ours beside cuDNN's, through `jax.experimental.rnn`.

Shape key: T time, B batch, H hidden, G = 4H gates.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.experimental import rnn
from jax.typing import DTypeLike

from adv_core.devices.backend import is_cpu, matmul_dtype, step_options
from adv_core.devices.matmul import matmul
from adv_core.storage import write_json
from adv_lm.lstm.recurrence import lstm
from benchmarks import ours, table
from benchmarks.cases import OURS, Outcome, Round, Side
from benchmarks.timing import take_turns

_SIZES, _TINY_SIZES = (1024, 16, 768), (5, 2, 8)  # T, B and H


def start(sizes: tuple[int, int, int], precision: str = "auto", is_cudnn: bool = False) -> Round:
    """A round gives a sum of the outputs' squares and its gradients' norms."""
    width, normal = sizes[2], np.random.default_rng(0).standard_normal
    kernels = normal((2, width, 4 * width)) / width**0.5
    inputs = [jnp.asarray(x, jnp.float32) for x in (normal(sizes), *kernels, normal(4 * width))]

    def total(inputs: list[Array]) -> Array:
        hidden_TBH = _cudnn(*inputs) if is_cudnn else _ours(matmul_dtype(precision), *inputs)
        return jnp.sum(hidden_TBH**2)

    def summary(inputs: list[Array]) -> Array:
        value, gradients = jax.value_and_grad(total)(inputs)
        return jnp.stack([value, *map(optax.tree.norm, gradients)])

    compiled = jax.jit(summary, compiler_options={} if is_cudnn else step_options())
    return lambda: Outcome(compiled(inputs).tolist())


def _ours(
    dtype: DTypeLike, x_TBH: Array, kernel_HG: Array, recurrent_HG: Array, bias_G: Array
) -> Array:
    state = jnp.zeros_like(x_TBH[0]), jnp.zeros_like(x_TBH[0])
    return lstm(matmul(x_TBH, kernel_HG, dtype), bias_G, recurrent_HG.astype(dtype), state)[0]


def _cudnn(x_TBH: Array, kernel_HG: Array, recurrent_HG: Array, bias_G: Array) -> Array:
    """The weights are flattened at each call, as they would be after DropConnect."""
    length, batch, width = x_TBH.shape
    parts = kernel_HG.T, recurrent_HG.T, bias_G, jnp.zeros_like(bias_G)
    flat = jnp.concatenate([x.ravel() for x in parts])
    inputs = x_TBH.swapaxes(0, 1), jnp.zeros((1, batch, width)), jnp.zeros((1, batch, width))
    settings = jnp.full(batch, length), width, width, 1, 0.0, False
    if is_cpu():  # JAX's model of cuDNN stands in, and checks the weights' order
        weights = rnn.unpack_lstm_weights(flat, width, width, 1, False)
        return rnn.lstm_ref(*inputs, *weights, *settings)[0].swapaxes(0, 1)
    return rnn.lstm(*inputs, flat, *settings)[0].swapaxes(0, 1)


def main() -> None:
    """The command."""
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator.layer", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a rehearsal on a toy layer")
    parser.add_argument("--folder", type=Path, required=True, help="for layer.json")
    options = parser.parse_args()
    sides = {
        OURS: Side("accelerator.layer"),
        "float32": Side("accelerator.layer", {"precision": "float32"}, tolerance=0.02),
        "cuDNN": Side("accelerator.layer", {"is_cudnn": True}, is_peer=True, tolerance=0.02),
    }
    sizes = _TINY_SIZES if options.tiny else _SIZES
    modes = {"steps": take_turns(sizes, sides, range(5, 6), seconds=0)}
    write_json(options.folder / "layer.json", {"machine": ours.device(), "sizes": sizes, **modes})
    print(table.details(modes))
    if table.faults(modes):
        raise SystemExit("; ".join(table.faults(modes)))


if __name__ == "__main__":
    main()
