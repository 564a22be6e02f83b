"""The small layers of a Transformer: dense, layer norm, dropout and position encodings."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from adv_core.devices.backend import is_cpu
from adv_core.devices.matmul import matmul
from adv_core.devices.slices import call_gathered, is_slice, whole
from adv_core.noise import Noise
from adv_lm.lora import ADAPTERS

XAVIER = nn.initializers.xavier_uniform()


class Dense(nn.Module):
    """`nn.Dense`, but the bias is added in float32, so that its gradient is summed in float32.

    Its weights may be slices, of any floating type. If it is given an adapter, it adds x·A·sB.
    """

    size: int
    dtype: DTypeLike
    kernel_init: nn.initializers.Initializer = XAVIER
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel: Any = self.get_variable("params", "kernel")
        dtype = self.dtype
        if is_slice(kernel):
            y = call_gathered(lambda kernel, x: _multiply(x, kernel, dtype), kernel, x)
        else:
            kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.size))
            y = _multiply(x, kernel, dtype)
        if self.has_variable(ADAPTERS, "a"):  # in y's type, which on a CPU is float32
            a, b, scale = (whole(self.get_variable(ADAPTERS, key)) for key in ("a", "b", "scale"))
            y += _multiply(_multiply(x, a, y.dtype), scale * b, y.dtype)
        if not self.use_bias:
            return y
        bias = self.param("bias", nn.initializers.zeros, (self.size,))
        return add_bias(y, bias.astype(jnp.float32))


def _multiply(x: Array, kernel: Array, dtype: DTypeLike) -> Array:
    # On an accelerator, it takes a result in `dtype` to give the gradients' matmuls such operands.
    return matmul(x, kernel, dtype, jnp.promote_types(dtype, jnp.float32) if is_cpu() else dtype)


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
