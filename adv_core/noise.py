"""Randomness for training that does not depend on how a batch is split or padded."""

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array


class Noise(struct.PyTreeNode):
    """One step's source of masks and noise, for some rows of the global batch.

    A value is a hash of the step's key, the draw's name, the row's index in the global batch and
    the value's position in its row. So a row gets the same noise on any device, in any micro-batch,
    beside any padding, and a longer `shape[0]` extends a shorter one. The hash fuses into whatever
    uses it; on a CPU, `jax.random` is a loop of passes over memory.

    Attributes:
      key: the step's key, or one for each copy of the rows.
      rows: [B] each row's index in the global batch.
    """

    key: Array
    rows: Array

    def fork(self, name: str) -> "Noise":
        """An independent stream for the same rows.

        Draws of one name are equal, so a second pass over a batch, as in a consistency loss, needs
        a fork to get other masks than the first.
        """
        return Noise(jax.random.fold_in(self.key, np.uint32(zlib.crc32(name.encode()))), self.rows)

    def with_fork(self, name: str) -> "Noise":
        """The noise of the rows given twice, in one batch: this stream's, and then a fork's."""
        return Noise(jnp.stack([self.key, self.fork(name).key]), self.rows)

    def shared_mask(self, name: str, rate: float, shape: tuple[int, ...]) -> Array:
        """A dropout mask of `shape` for the whole batch, scaled to a mean of 1."""
        return self._for_all_rows().mask(name, rate, shape)[0]

    def mask(self, name: str, rate: float, shape: tuple[int, ...]) -> Array:
        """[B, *shape] dropout masks, one a row, scaled to a mean of 1."""
        bits = self._bits(name, shape)
        if rate == 0:
            return jnp.ones(bits.shape)
        return (bits >= np.uint32(rate * 2**32)) / (1 - rate)

    def uniform(self, name: str, shape: tuple[int, ...]) -> Array:
        """[B, *shape] values strictly between 0 and 1."""
        return (jnp.int32(self._bits(name, shape) >> 9) + 0.5) / 2**23

    def normal(self, name: str, shape: tuple[int, ...]) -> Array:
        """[B, *shape] standard normal values."""
        return math.sqrt(2) * jax.lax.erf_inv(2 * self.uniform(name, shape) - 1)

    def shared_permutation(self, name: str, size: int) -> Array:
        """One random order of `range(size)` for the whole batch."""
        return jnp.argsort(self._for_all_rows()._bits(name, (size,))[0])

    def _for_all_rows(self) -> "Noise":
        return Noise(self.key, jnp.array([-1]))

    def _bits(self, name: str, shape: tuple[int, ...]) -> Array:
        # Each row has 64 bits of key, so that no two draws of a long run share a stream.
        words = _mix(jax.random.key_data(self.key).T[:2] ^ np.uint32(zlib.crc32(name.encode())))
        keys_2B = _mix(words[..., None] + _mix(jnp.asarray(self.rows).astype(jnp.uint32)))
        first, second = jax.lax.optimization_barrier(keys_2B).reshape(2, -1, *[1] * len(shape))
        positions = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        return _mix(_mix(positions + first) ^ second)


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser: one to one, and each bit in flips about half of the bits out."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
