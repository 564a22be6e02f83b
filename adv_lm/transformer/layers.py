"""The small layers of a Transformer: dense, layer norm, dropout and position encodings."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from adv_core.devices.backend import is_cpu, matmul
from adv_core.devices.slices import call_gathered, is_slice, whole
from adv_core.noise import Noise
from adv_lm import fused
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
    if is_cpu() and x.dtype == jnp.float32:
        return cpu_matmul(x, kernel, dtype)
    # With a result in `dtype`, the gradients' matmuls have operands in `dtype` too.
    return matmul(x, kernel, dtype, dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def cpu_matmul(x: Array, kernel: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """x · kernel and its gradients, in the forms that a CPU multiplies fastest.

    Each gradient needs one of its operands transposed. Autodiff may pick the larger one, which
    takes twice as long. Results are float32, and so are the operands of the kernel's gradient,
    since XLA fails at run time on a left operand of bfloat16 that is transposed.
    """
    return matmul(x, kernel, dtype)


def _cpu_matmul_gradients(
    dtype: DTypeLike, saved: tuple[Array, Array], d_y: Array
) -> tuple[Array, Array]:
    x, kernel = saved
    inputs, outputs = x.reshape(-1, x.shape[-1]), d_y.reshape(-1, d_y.shape[-1])
    keep = jax.lax.optimization_barrier  # or XLA would turn a product back
    if inputs.shape[1] <= outputs.shape[1]:
        d_kernel = matmul(inputs.T, outputs, jnp.float32)
    else:
        d_kernel = keep(matmul(outputs.T, inputs, jnp.float32)).T
    if dtype != jnp.float32:  # written with a transpose, it would be widened
        d_x = fused.matmul("no,io->ni", outputs.astype(dtype), kernel.astype(dtype))
    elif len(outputs) < min(len(kernel), 2 * kernel.shape[1]):  # the kernel is the most to move
        d_x = keep(matmul(kernel, keep(outputs.T), dtype)).T
    else:
        d_x = matmul(outputs, kernel.T, dtype)
    return d_x.reshape(x.shape), d_kernel.astype(kernel.dtype)


cpu_matmul.defvjp(
    lambda x, kernel, dtype: (cpu_matmul(x, kernel, dtype), (x, kernel)), _cpu_matmul_gradients
)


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
