"""Randomness for training that does not depend on how a batch is split or padded."""

import zlib

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array


class Noise(struct.PyTreeNode):
    """One step's source of masks and noise, for some rows of the global batch.

    Every draw has a name, and a per-row draw is keyed by the row's place in the global batch. So a
    row gets the same noise on any device, in any micro-batch, beside any padding.

    Attributes:
      key: the step's key.
      rows: [B] each row's index in the global batch.
    """

    key: Array
    rows: Array

    def shared_mask(self, name: str, rate: float, shape: tuple[int, ...]) -> Array:
        """A dropout mask of `shape` for the whole batch, scaled to a mean of 1."""
        return _mask(self._key(name), rate, shape)

    def mask(self, name: str, rate: float, shape: tuple[int, ...]) -> Array:
        """[B, *shape] dropout masks, one a row, scaled to a mean of 1."""
        return jax.vmap(lambda key: _mask(key, rate, shape))(self._row_keys(name))

    def normal(self, name: str, shape: tuple[int, ...]) -> Array:
        """[B, *shape] standard normal values. A longer `shape[0]` extends a shorter one."""
        return jax.vmap(lambda key: jax.random.normal(key, shape))(self._row_keys(name))

    def uniform(self, name: str, shape: tuple[int, ...]) -> Array:
        """[B, *shape] values from 0 to 1."""
        return jax.vmap(lambda key: jax.random.uniform(key, shape))(self._row_keys(name))

    def shared_permutation(self, name: str, size: int) -> Array:
        """One random order of `range(size)` for the whole batch."""
        return jax.random.permutation(self._key(name), size)

    def _key(self, name: str) -> Array:
        return jax.random.fold_in(self.key, zlib.crc32(name.encode()))

    def _row_keys(self, name: str) -> Array:
        return jax.vmap(jax.random.fold_in, (None, 0))(self._key(name), self.rows)


def _mask(key: Array, rate: float, shape: tuple[int, ...]) -> Array:
    if rate == 0:
        return jnp.ones(shape)
    return jax.random.bernoulli(key, 1 - rate, shape) / (1 - rate)
