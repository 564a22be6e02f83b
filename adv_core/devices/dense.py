"""A dense layer's matmul, with its gradients in the layouts that a CPU multiplies fastest."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from adv_core.devices.backend import is_cpu, matmul


def dense_matmul(x: Array, kernel: Array, dtype: DTypeLike, result: DTypeLike) -> Array:
    """`backend.matmul` of [..., D] inputs and a [D, E] kernel."""
    if is_cpu() and dtype == x.dtype == jnp.float32:
        return cpu_matmul(x, kernel)
    return matmul(x, kernel, dtype, result)


@jax.custom_vjp
def cpu_matmul(x: Array, kernel: Array) -> Array:
    """x · kernel in float32.

    Each gradient needs one of its operands transposed. Autodiff may pick the larger one, which
    takes twice as long.
    """
    return matmul(x, kernel, jnp.float32)


def _backward(saved: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    x, kernel = saved
    inputs, outputs = (a.reshape(-1, a.shape[-1]) for a in (x, d_y))
    is_narrow = inputs.shape[1] <= outputs.shape[1]
    d_kernel = _times(inputs.T, outputs) if is_narrow else _transposed(outputs.T, inputs)
    is_few = len(outputs) < len(kernel)
    d_x = _transposed(kernel, _keep(outputs.T)) if is_few else _times(outputs, kernel.T)
    return d_x.reshape(x.shape), d_kernel


def _times(left: Array, right: Array) -> Array:
    return matmul(left, right, jnp.float32)


def _transposed(left: Array, right: Array) -> Array:
    return _keep(_times(left, right)).T


_keep = jax.lax.optimization_barrier  # or XLA would turn a product back

cpu_matmul.defvjp(lambda x, kernel: (cpu_matmul(x, kernel), (x, kernel)), _backward)
