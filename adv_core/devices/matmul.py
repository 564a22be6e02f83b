"""The one matmul of every layer, in mixed precision, and in the forms that a CPU is fast at.

XLA has one fast bfloat16 matmul for a CPU: to a float32 result, with a left operand that is summed
along its rows. Autodiff's two gradients have neither form, so on a CPU they are written out here.

Shape key: N rows, I inputs, O outputs.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

from adv_core.devices import backend


def matmul(x: Array, kernel: Array, dtype: DTypeLike, result: DTypeLike = jnp.float32) -> Array:
    """Returns x @ kernel in `result`, from operands cast to `dtype`.

    The kernel is one matrix for all of x, or a stack with the same leading axes as x.
    """
    if backend.is_cpu():
        x_NI = x.reshape(*kernel.shape[:-2], -1, x.shape[-1])
        return _cpu_matmul(x_NI, kernel, dtype).reshape(*x.shape[:-1], -1).astype(result)
    operands, precision = (x.astype(dtype), kernel.astype(dtype)), backend.matmul_precision(dtype)
    return jnp.matmul(*operands, precision=precision, preferred_element_type=result)


def product(left: Array, right: Array, dtype: DTypeLike, over: tuple[int, int] = (1, 0)) -> Array:
    """Returns two matrices' product in float32 or better, for a gradient that is written by hand.

    Args:
      left: a matrix, or a stack of them.
      right: the same.
      dtype: the type that both are cast to.
      over: each matrix's axis to sum over. (0, 0) is leftᵀ · right, and (1, 1) is left · rightᵀ.

    >>> product(jnp.ones((3, 1)), jnp.ones((3, 2)), jnp.bfloat16, over=(0, 0)).tolist()
    [[3.0, 3.0]]
    """
    left, right = operand(left, dtype), operand(right, dtype)
    if backend.is_cpu() and over == (0, 0):
        (rows, inputs), outputs = left.shape[-2:], right.shape[-1]
        if (rows + inputs) * outputs < rows * inputs:  # then there is less to transpose
            return transposed(product(transposed(right), left, dtype))
        return product(transposed(left), right, dtype)
    stack = range(left.ndim - 2)
    result = lax.dot_general(
        left,
        right,
        dimension_numbers=(([len(stack) + over[0]], [len(stack) + over[1]]), (stack, stack)),
        precision=backend.matmul_precision(dtype),
        preferred_element_type=jnp.promote_types(dtype, jnp.float32),
    )
    return stored(result) if left.dtype.itemsize < 4 else result


def operand(x: Array, dtype: DTypeLike) -> Array:
    """Returns x in `dtype`. In half precision it is rounded once, for all of its uses."""
    x = x.astype(dtype)
    return stored(x) if x.dtype.itemsize < 4 else x


def stored(x: Array) -> Array:
    """Returns x, which a CPU then holds in memory row by row.

    XLA would fuse the work before with each use after, or fold a transpose into a matmul. In
    bfloat16, such a matmul is slow or fails at run time. An optimisation barrier prevents neither.
    """
    if not backend.is_cpu():
        return x
    # If a constraint or its gradient is an output of a `jit`, JAX 0.10 misreads the other outputs'
    # layouts. The copies prevent that, and compile to nothing.
    return jnp.array(with_layout_constraint(jnp.array(x), Layout(tuple(range(x.ndim)))))


def transposed(matrix: Array) -> Array:
    """Returns the transpose, which a CPU makes as a copy of its own. Fused, it is far slower."""
    return stored(stored(matrix).mT)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _cpu_matmul(x_NI: Array, kernel_IO: Array, dtype: DTypeLike) -> Array:
    return product(x_NI, kernel_IO, dtype)


def _gradients(dtype: DTypeLike, saved: tuple[Array, Array], d_y_NO: Array) -> tuple[Array, Array]:
    x_NI, kernel_IO = saved
    rows, (inputs, outputs) = x_NI.shape[-2], kernel_IO.shape[-2:]
    d_kernel_IO = product(x_NI, d_y_NO, dtype, over=(0, 0))
    # The library repacks its right operand, and in float32 a transposed one slowly.
    if dtype == jnp.float32 and rows < min(inputs, 2 * outputs):
        d_x_NI = transposed(product(kernel_IO, transposed(d_y_NO), dtype))
    else:
        d_x_NI = product(d_y_NO, kernel_IO, dtype, over=(1, 1))
    return d_x_NI.astype(x_NI.dtype), d_kernel_IO.astype(kernel_IO.dtype)


_cpu_matmul.defvjp(lambda x, kernel, dtype: (product(x, kernel, dtype), (x, kernel)), _gradients)
