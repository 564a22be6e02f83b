"""The small layers of a Transformer: dense, layer norm, dropout and position encodings."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from adv_core.devices.backend import is_cpu, matmul
from adv_core.noise import Noise

XAVIER = nn.initializers.xavier_uniform()


class Dense(nn.Module):
    """`nn.Dense`, but the bias is added in float32, so that its gradient is summed in float32."""

    size: int
    dtype: DTypeLike
    kernel_init: nn.initializers.Initializer = XAVIER
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.size))
        # With a result in `dtype`, the gradients' matmuls have operands in `dtype` too.
        if is_cpu() and self.dtype == x.dtype == jnp.float32:
            y = cpu_matmul(x, kernel)
        else:
            y = matmul(x, kernel, self.dtype, self.dtype)
        if self.use_bias:
            y = y.astype(jnp.float32) + self.param("bias", nn.initializers.zeros, (self.size,))
        return y.astype(self.dtype)


@jax.custom_vjp
def cpu_matmul(x: Array, kernel: Array) -> Array:
    """x · kernel in float32, with the kernel's gradient in a CPU's fastest layout.

    That gradient sums over the rows of both its operands, so one of them has to be transposed.
    Autodiff may pick the wider one, which takes twice as long.
    """
    return matmul(x, kernel, jnp.float32)


def _backward(saved: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    x, kernel = saved
    left, right = (a.reshape(-1, a.shape[-1]) for a in (x, d_y))
    if left.shape[1] <= right.shape[1]:
        d_kernel = matmul(left.T, right, jnp.float32)
    else:  # the barrier keeps XLA from turning this back
        d_kernel = jax.lax.optimization_barrier(matmul(right.T, left, jnp.float32)).T
    return matmul(d_y, kernel.T, jnp.float32), d_kernel


cpu_matmul.defvjp(lambda x, kernel: (cpu_matmul(x, kernel), (x, kernel)), _backward)


def layer_norm(name: str | None = None) -> nn.LayerNorm:
    """Layer normalisation, with PyTorch's epsilon."""
    return nn.LayerNorm(epsilon=1e-5, name=name)


def dropout(x: Array, noise: Noise | None, name: str, rate: float) -> Array:
    """Dropout with a mask for each row and position. Without `noise` it drops nothing."""
    return x if noise is None else x * noise.mask(name, rate, x.shape[1:])


def sinusoids(positions: Array, width: int) -> Array:
    """[..., D] sines and then cosines, with wavelengths from 2π up to 10,000·2π."""
    angles = positions[..., None] * 10_000.0 ** (-jnp.arange(0, width, 2) / width)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
