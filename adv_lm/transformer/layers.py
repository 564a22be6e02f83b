"""The small layers of a Transformer: dense, layer norm, dropout and position encodings."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from adv_core.devices.backend import matmul
from adv_core.noise import Noise

_XAVIER = nn.initializers.xavier_uniform()


class Dense(nn.Module):
    """`nn.Dense`, but the bias is added in float32, so that its gradient is summed in float32."""

    size: int
    dtype: DTypeLike
    kernel_init: nn.initializers.Initializer = _XAVIER
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.size))
        # With a result in `dtype`, the gradients' matmuls have operands in `dtype` too.
        y = matmul(x, kernel, self.dtype, self.dtype)
        if self.use_bias:
            y = y.astype(jnp.float32) + self.param("bias", nn.initializers.zeros, (self.size,))
        return y.astype(self.dtype)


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
