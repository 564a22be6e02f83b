"""The small layers of a Transformer: dense, layer norm, dropout and position encodings."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from adv_core.devices.backend import is_cpu, matmul
from adv_core.noise import Noise
from adv_lm.lora import ADAPTERS

XAVIER = nn.initializers.xavier_uniform()


class Dense(nn.Module):
    """`nn.Dense`, but the bias is added in float32, so that its gradient is summed in float32.

    Its weights may have any floating type. If it is given an adapter, it adds x·A·B.
    """

    size: int
    dtype: DTypeLike
    kernel_init: nn.initializers.Initializer = XAVIER
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.size))
        if is_cpu() and self.dtype == x.dtype == jnp.float32:
            y = cpu_matmul(x, kernel.astype(jnp.float32))
        else:  # with a result in `dtype`, the gradients' matmuls have operands in `dtype` too
            y = matmul(x, kernel, self.dtype, self.dtype)
        if self.has_variable(ADAPTERS, "a"):
            a, b = self.variables[ADAPTERS]["a"], self.variables[ADAPTERS]["b"]
            y += matmul(matmul(x, a, self.dtype, self.dtype), b, self.dtype, self.dtype)
        if not self.use_bias:
            return y
        bias = self.param("bias", nn.initializers.zeros, (self.size,))
        return add_bias(y, bias.astype(jnp.float32))


@jax.custom_vjp
def cpu_matmul(x: Array, kernel: Array) -> Array:
    """x · kernel in float32, with its gradients in the layouts that a CPU multiplies fastest.

    Each gradient needs one of its operands transposed. Autodiff may pick the larger one, which
    takes twice as long.
    """
    return matmul(x, kernel, jnp.float32)


def _cpu_matmul_gradients(saved: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    x, kernel = saved
    inputs, outputs = x.reshape(-1, x.shape[-1]), d_y.reshape(-1, d_y.shape[-1])
    keep = jax.lax.optimization_barrier  # or XLA would turn a product back
    if inputs.shape[1] <= outputs.shape[1]:
        d_kernel = matmul(inputs.T, outputs, jnp.float32)
    else:
        d_kernel = keep(matmul(outputs.T, inputs, jnp.float32)).T
    if len(outputs) < len(kernel):
        d_x = keep(matmul(kernel, keep(outputs.T), jnp.float32)).T
    else:
        d_x = matmul(outputs, kernel.T, jnp.float32)
    return d_x.reshape(x.shape), d_kernel


cpu_matmul.defvjp(lambda x, kernel: (cpu_matmul(x, kernel), (x, kernel)), _cpu_matmul_gradients)


@jax.custom_vjp
def add_bias(y: Array, bias: Array) -> Array:
    """y + bias in y's type, which a GPU does within the matmul. The gradient is a float32 sum."""
    return y + bias.astype(y.dtype)


add_bias.defvjp(
    lambda y, bias: (add_bias(y, bias), None),
    lambda _, d_y: (d_y, d_y.astype(jnp.float32).sum(axis=range(d_y.ndim - 1))),
)


@jax.custom_jvp
def relu(x: Array) -> Array:
    """ReLU whose derivative is read from its result, so that its input need not be kept."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda d_x, y, _: jnp.where(y == 0, 0, d_x))  # XLA would turn y > 0 into x > 0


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
