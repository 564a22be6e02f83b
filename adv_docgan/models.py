"""The generator, the autoencoder that is its discriminator, and the other models.

Shape key: B batch, V vocabulary, H code, J joined, L terms in a row, P nodes on a word's path.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from adv_core.devices.backend import is_cpu
from adv_core.devices.matmul import matmul
from adv_core.devices.sharding import sum_over_devices

NOISE_SIZE = 50
_GENERATOR_LAYERS = (300, 300)
_NORM_EPSILON = 1e-3
_HEAD_WIDTH = 256

_HE_NORMAL = nn.initializers.he_normal()


class Autoencoder(nn.Module):
    """h = leaky ReLU(W_e·x + b_e), y = W_d·h + b_d. A leak of 1 makes the code linear."""

    vocab_size: int
    size: int
    leak: float
    dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def activate(self, x: Any) -> Array:
        """The code, from W_e·x + b_e."""
        return jax.nn.leaky_relu(x, self.leak)

    @nn.nowrap
    def example(self) -> tuple[Array, ...]:
        """Arguments to initialise it with."""
        return (jnp.zeros((1, self.vocab_size)),)

    @nn.compact
    def __call__(self, documents_BV: Array) -> Array:
        code_BH = self.activate(_dense(self.size, self.dtype, name="encoder")(documents_BV))
        return _dense(self.vocab_size, self.dtype, name="decoder")(code_BH)


class Projection(nn.Module):
    """h = W_e·x, for an x that is given as its terms' ids and values. It has no decoder."""

    vocab_size: int
    size: int

    @nn.nowrap
    def activate(self, x: Any) -> Any:
        """The code is linear."""
        return x

    @nn.nowrap
    def example(self) -> tuple[Array, ...]:
        """Arguments to initialise it with."""
        return jnp.zeros((1, 1), jnp.int32), jnp.zeros((1, 1))

    @nn.compact
    def __call__(self, terms_BL: Array, values_BL: Array) -> Array:
        small, shape = nn.initializers.normal(0.01), (self.vocab_size, self.size)
        kernel_VH = self.param("encoder", lambda key: {"kernel": small(key, shape)})["kernel"]
        if not is_cpu():
            return jnp.sum(kernel_VH[terms_BL] * values_BL[..., None], axis=-2)

        # A term of each document at a time, since [B, L, H] would leave a CPU's cache.
        def add(code_BH: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
            terms_B, values_B = column
            return code_BH + kernel_VH[terms_B] * values_B[..., None], None

        columns = jnp.moveaxis(terms_BL, -1, 0), jnp.moveaxis(values_BL, -1, 0)
        return jax.lax.scan(add, jnp.zeros((*values_BL.shape[:-1], self.size)), columns)[0]


def initial_head(key: Array, size: int, outside: int) -> dict[str, Array]:
    """Returns a head that passes on the first `size` of its inputs, which are the words' code."""
    return {
        "linear": jnp.eye(size + outside, size),
        "hidden": 0.1 * jax.random.normal(key, (size + outside, _HEAD_WIDTH)),
        "bias": jnp.zeros(_HEAD_WIDTH),
        "output": jnp.zeros((_HEAD_WIDTH, size)),
    }


def apply_head(head: dict[str, Any], joined_BJ: Any) -> Any:
    """[B, H] W_l·x + W_o·ReLU(W_h·x + b), for JAX's arrays or NumPy's."""
    hidden = joined_BJ @ head["hidden"] + head["bias"]
    return joined_BJ @ head["linear"] + (hidden * (hidden > 0)) @ head["output"]


class Generator(nn.Module):
    """z → 300 → 300, each with batch normalisation and ReLU → [B, V] logits.

    It runs only in training, so it keeps no running statistics. Its batch statistics are over the
    real rows, and in the step (`sharded`) over those of all devices. Glover's normalisation learns
    a shift, but no scale. Only the output layer multiplies in `dtype`.
    """

    vocab_size: int
    sharded: bool = False
    dtype: DTypeLike = jnp.float32
    learned_scale: bool = False

    @nn.compact
    def __call__(self, x: Array, is_real_B: Array) -> Array:
        for index, size in enumerate(_GENERATOR_LAYERS):
            # Rounding here flips ReLUs, which puts a batch's gradient 10% off, to save little work.
            x = _dense(size, jnp.float32, name=f"layer_{index}")(x)
            x -= batch_mean(x, is_real_B, self.sharded)
            x *= jax.lax.rsqrt(batch_mean(x**2, is_real_B, self.sharded) + _NORM_EPSILON)
            if self.learned_scale:
                x *= self.param(f"scale_{index}", nn.initializers.ones, (size,))
            x = jax.nn.relu(x + self.param(f"shift_{index}", nn.initializers.zeros, (size,)))
        return _dense(self.vocab_size, self.dtype, name="output")(x)


class DocNADE(nn.Module):
    """Predicts each word from tanh(c + the sum of its document's earlier words' vectors).

    Larochelle and Lauly's (2012) model, with their `tree` of sigmoids or a full softmax. Documents
    lie end to end in rows.
    """

    vocab_size: int
    size: int
    dtype: DTypeLike = jnp.float32
    tree: bool = False

    @nn.nowrap
    def activate(self, x: Any) -> Array:
        """The state, from c + the sum of word vectors."""
        return jnp.tanh(x)

    @nn.nowrap
    def example(self) -> tuple[Array, ...]:
        """Arguments to initialise it with."""
        return jnp.zeros((1, 1), jnp.int32), jnp.zeros((1, 1), jnp.int32)

    @nn.compact
    def __call__(self, words_BL: Array, starts_BL: Array) -> Array:
        """[B, L] −log p of each word. `starts_BL` is where its document starts in its row."""
        small = nn.initializers.uniform(1 / (self.vocab_size * self.size))

        def layer(key: Array, biases: int) -> dict[str, Array]:
            return {"kernel": small(key, (self.vocab_size, self.size)), "bias": jnp.zeros(biases)}

        encoder = self.param("encoder", layer, self.size)
        vectors_BLH = encoder["kernel"][words_BL]
        earlier_BLH = jnp.cumsum(vectors_BLH, axis=1) - vectors_BLH
        earlier_BLH -= jnp.take_along_axis(earlier_BLH, starts_BL[..., None], axis=1)
        states_BLH = self.activate(encoder["bias"] + earlier_BLH)
        if self.tree:
            return _tree_losses(self.param("tree", layer, self.vocab_size), states_BLH, words_BL)
        decoder = _dense(self.vocab_size, self.dtype, "decoder", nn.initializers.glorot_uniform())
        logits_NV = decoder(states_BLH.reshape(-1, self.size))
        chosen_N = jnp.take_along_axis(logits_NV, words_BL.reshape(-1, 1), axis=1)[:, 0]
        return (jax.nn.logsumexp(logits_NV, axis=1) - chosen_N).reshape(words_BL.shape)


def batch_mean(x: Array, is_real_B: Array, sharded: bool) -> Array:
    """The mean over the real rows of all devices, which may hold different numbers of them."""
    sums = jnp.where(is_real_B, x.T, 0).T.sum(axis=0), is_real_B.sum()
    total, count = sum_over_devices(sums) if sharded else sums
    return total / count


def _tree_losses(nodes: dict[str, Array], states_BLH: Array, words_BL: Array) -> Array:
    """[B, L] −log p of the turns that lead to each word, in a balanced tree with shuffled leaves.

    The tree is a heap: node n has the children 2n and 2n + 1, the root is 1, and leaves start at V.
    """
    vocab_size = len(nodes["bias"])
    # `RandomState` gives the same permutation in every version of NumPy.
    leaves_V = vocab_size + np.random.RandomState(0).permutation(vocab_size)
    depth = (2 * vocab_size - 1).bit_length() - 1
    children_BLP = jnp.asarray(leaves_V)[words_BL][..., None] >> jnp.arange(depth)
    parents_BLP, turns_BLP = children_BLP >> 1, 2 * (children_BLP & 1) - 1
    logits_BLP = jnp.sum(nodes["kernel"][parents_BLP] * states_BLH[:, :, None], axis=-1)
    logits_BLP += nodes["bias"][parents_BLP]
    return -jnp.sum(jax.nn.log_sigmoid(turns_BLP * logits_BLP), axis=-1, where=parents_BLP > 0)


def _dense(size: int, dtype: DTypeLike, name: str, kernel_init: Any = _HE_NORMAL) -> nn.Dense:
    """A layer that multiplies in `dtype`, with a float32 result."""

    def product(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
        return matmul(x, kernel, dtype)

    return nn.Dense(size, kernel_init=kernel_init, dot_general=product, name=name)
