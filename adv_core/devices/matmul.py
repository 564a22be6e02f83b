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
    """Returns x · kernel over x's last axis, in `result`, from operands cast to `dtype`."""
    if backend.is_cpu():
        y_NO = _cpu_matmul(x.reshape(-1, x.shape[-1]), kernel, dtype)
        return y_NO.reshape(*x.shape[:-1], kernel.shape[1]).astype(result)
    operands, precision = (x.astype(dtype), kernel.astype(dtype)), backend.matmul_precision(dtype)
    return jnp.dot(*operands, precision=precision, preferred_element_type=result)


def product(left: Array, right: Array, dtype: DTypeLike, over: tuple[int, int] = (1, 0)) -> Array:
    """Returns two matrices' product in float32 or better, for a gradient that is written by hand.

    Args:
      left: a matrix.
      right: a matrix.
      dtype: the type that both are cast to.
      over: the axis of each that is summed. (0, 0) is leftᵀ · right, and (1, 1) is left · rightᵀ.

    >>> product(jnp.ones((3, 1)), jnp.ones((3, 2)), jnp.bfloat16, over=(0, 0)).tolist()
    [[3.0, 3.0]]
    """
    left, right = left.astype(dtype), right.astype(dtype)
    if backend.is_cpu() and over[0] == 0:
        result_size = left.shape[1] * right.shape[1 - over[1]]
        if over[1] == 0 and right.size + result_size < left.size:  # less to transpose
            return transposed(product(right, left, dtype, over))
        left, over = transposed(left), (1, over[1])
    multiply = functools.partial(
        lax.dot_general,
        dimension_numbers=((over[:1], over[1:]), ((), ())),
        precision=backend.matmul_precision(dtype),
        preferred_element_type=jnp.promote_types(dtype, jnp.float32),
    )
    if left.dtype.itemsize >= 4:
        return multiply(left, right)
    return stored(multiply(stored(left), stored(right)))


def stored(x: Array) -> Array:
    """Returns x, which a CPU then holds in memory row by row.

    XLA would fuse the work before with each use after, or fold a transpose into a matmul. In
    bfloat16, such a matmul is slow or fails at run time. An optimisation barrier prevents neither.
    """
    if not backend.is_cpu():
        return x
    return with_layout_constraint(jnp.asarray(x), Layout(tuple(range(x.ndim))))


def transposed(matrix: Array) -> Array:
    """Returns the transpose, which a CPU makes as a copy of its own. Fused, it is far slower."""
    return stored(stored(matrix).T)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _cpu_matmul(x_NI: Array, kernel_IO: Array, dtype: DTypeLike) -> Array:
    return product(x_NI, kernel_IO, dtype)


def _gradients(dtype: DTypeLike, saved: tuple[Array, Array], d_y_NO: Array) -> tuple[Array, Array]:
    x_NI, kernel_IO = saved
    d_kernel_IO = product(x_NI, d_y_NO, dtype, over=(0, 0))
    # The library repacks its right operand, and in float32 a transposed one slowly.
    if dtype == jnp.float32 and len(x_NI) < min(len(kernel_IO), 2 * kernel_IO.shape[1]):
        d_x_NI = transposed(product(kernel_IO, transposed(d_y_NO), dtype))
    else:
        d_x_NI = product(d_y_NO, kernel_IO, dtype, over=(1, 1))
    return d_x_NI.astype(x_NI.dtype), d_kernel_IO.astype(kernel_IO.dtype)


_cpu_matmul.defvjp(lambda x, kernel, dtype: (product(x, kernel, dtype), (x, kernel)), _gradients)
