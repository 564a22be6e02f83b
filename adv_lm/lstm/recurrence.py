"""The LSTM's recurrence, with a backward pass that keeps weight gradients out of the loop.

Autodiff of a scan adds a thin outer product to the recurrent matrix's gradient at every step,
reading and writing the whole matrix each time. Here the loop only carries the state's gradient,
and the matrix's is one large matmul after it. On a GPU, a time step is a matmul and one kernel
forward, and a matmul and two kernels backward.

Shape key: T time, B batch, H hidden, G = 4H gates, in PyTorch's order: input, forget, cell, output.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from adv_core.devices.backend import is_cpu, scan_unroll
from adv_core.devices.matmul import matmul, product, stored, transposed

State = tuple[Array, Array]  # hidden and cell, each [B, H]

_CPU_LANES = 8


def plain_lstm(inputs_TBG: Array, bias_G: Array, recurrent_HG: Array, state: State) -> State:
    """Hidden and cell states after every step, each [T, B, H], from already projected inputs.

    This is the readable definition. Matmuls take operands in the type of `recurrent_HG`; all else
    keeps the type of the state.
    """

    def step(state: State, input_BG: Array) -> tuple[State, State]:
        gates_BG = input_BG + matmul(state[0], recurrent_HG, recurrent_HG.dtype, state[0].dtype)
        hidden_BH, cell_BH, *_ = _cell(gates_BG + bias_G, state[1])
        return (hidden_BH, cell_BH), (hidden_BH, cell_BH)

    return lax.scan(step, state, inputs_TBG)[1]


@jax.custom_vjp
def lstm(inputs_TBG: Array, bias_G: Array, recurrent_HG: Array, state: State) -> State:
    """`plain_lstm`, faster."""
    values_T2BH = _run(inputs_TBG, bias_G, recurrent_HG, state, values=2)
    return values_T2BH[:, 0], values_T2BH[:, 1]


def _cell(gates_BG: Array, cell_BH: Array) -> tuple[Array, ...]:
    """The new hidden and cell states, and the four gates' activations, each [B, H]."""
    i, f, g, o = jnp.split(gates_BG, 4, axis=-1)
    i, f, g, o = jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g), jax.nn.sigmoid(o)
    cell_BH = f * cell_BH + i * g
    return o * jnp.tanh(cell_BH), cell_BH, i, f, g, o


def _run(inputs_TBG: Array, bias_G: Array, recurrent_HG: Array, state: State, values: int) -> Array:
    """[T, values, B, H] the first `values` of each step's `_cell`."""
    # One step, or one row of float32, would not repay the copy that transposes the matrix.
    is_half = recurrent_HG.dtype.itemsize < 4
    to_gates = _times(recurrent_HG, may_transpose=is_half or min(inputs_TBG.shape[:2]) > 1)

    def step(state: State, t: Array) -> tuple[State, Array]:
        kept = _cell(_at(inputs_TBG, t) + bias_G + to_gates(state[0]), state[1])[:values]
        operand_BH, kept = _one_kernel((kept[0].astype(recurrent_HG.dtype), kept))
        return (operand_BH, kept[1]), jnp.stack(kept)

    return _scan_steps(step, (state[0].astype(recurrent_HG.dtype), state[1]), len(inputs_TBG))[1]


def _forward(
    inputs_TBG: Array, bias_G: Array, recurrent_HG: Array, state: State
) -> tuple[State, tuple]:
    values_T6BH = _run(inputs_TBG, bias_G, recurrent_HG, state, values=6)
    states = values_T6BH[:, 0], values_T6BH[:, 1]
    before = jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs[:-1]]), state, states)
    return states, (recurrent_HG, before, values_T6BH)


def _backward(saved: tuple, d_states: State) -> tuple[Array, Array, Array, State]:
    recurrent_HG, (hidden_TBH, cell_TBH), values_T6BH = saved
    (width, gates), narrow, wide = recurrent_HG.shape, recurrent_HG.dtype, cell_TBH.dtype
    to_hidden = _times(recurrent_HG.T)
    kept = wide if is_cpu() else narrow  # a CPU is slow to write a slice of half precision

    def step(later: State, t: Array) -> tuple[State, Array]:
        (d_gates_BG, d_cell), (_, cell, i, f, g, o) = later, _at(values_T6BH, t)
        d_hidden, tanh = to_hidden(d_gates_BG) + _at(d_states[0], t), jnp.tanh(cell)
        d_cell += _at(d_states[1], t) + d_hidden * o * (1 - tanh**2)
        d_hidden, d_cell = _one_kernel((d_hidden, d_cell))
        d_gates = [
            d_cell * g * i * (1 - i),
            d_cell * _at(cell_TBH, t) * f * (1 - f),
            d_cell * i * (1 - g**2),
            d_hidden * tanh * o * (1 - o),
        ]
        d_gates_BG = _one_kernel(jnp.concatenate(d_gates, axis=-1).astype(kept))
        return (d_gates_BG.astype(narrow), d_cell * f), d_gates_BG

    zeros = jnp.zeros((cell_TBH.shape[1], gates), narrow), jnp.zeros_like(cell_TBH[0])
    (first_BG, d_cell_BH), d_gates_TBG = _scan_steps(step, zeros, len(cell_TBH), reverse=True)
    operands = hidden_TBH.reshape(-1, width), d_gates_TBG.reshape(-1, gates)
    d_recurrent_HG = product(*operands, narrow, over=(0, 0)).astype(narrow)
    d_gates_TBG = d_gates_TBG.astype(wide)
    return (
        d_gates_TBG,
        d_gates_TBG.sum(axis=(0, 1)),
        d_recurrent_HG,
        (to_hidden(first_BG), d_cell_BH),
    )


lstm.defvjp(_forward, _backward)


def _scan_steps(
    step: Callable[[State, Array], tuple[State, Array]],
    first: State,
    steps: int,
    reverse: bool = False,
) -> tuple[State, Array]:
    """Scans over the time, and not over the inputs, so that an unrolled step reads only its own."""
    return lax.scan(step, first, jnp.arange(steps), reverse=reverse, unroll=scan_unroll())


def _at(xs: Array, t: Array) -> Array:
    return lax.dynamic_index_in_dim(xs, t, keepdims=False, allow_negative_indices=False)


def _one_kernel(values: Any) -> Any:
    """Has these computed together and once. XLA would repeat the work in each of their users."""
    return jax.tree.map(stored, values) if is_cpu() else lax.optimization_barrier(values)


def _times(matrix: Array, may_transpose: bool = True) -> Callable[[Array], Array]:
    """x ↦ x · matrix, for a loop to call on a few rows at a time.

    A CPU's library copies a matmul's right operand into a layout of its own at every call, which
    for a wide layer costs more than the matmul. So there it is given (matrixᵀ · xᵀ)ᵀ.
    """
    if not is_cpu() or not may_transpose:
        return lambda x: product(x, matrix, matrix.dtype)
    left = stored(matrix.T)

    def times(x: Array) -> Array:
        is_padded = len(x) > _CPU_LANES or x.dtype.itemsize < 4  # one row of bfloat16 is slow
        padding = -len(x) % _CPU_LANES if is_padded else 0
        columns = transposed(jnp.pad(x, [(0, padding), (0, 0)]))
        return transposed(product(left, columns, matrix.dtype))[: len(x)]

    return times
