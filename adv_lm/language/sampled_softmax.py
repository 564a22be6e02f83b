"""A cheaper softmax for training, whose normaliser is estimated from a sample of the vocabulary.

    Z ≈ exp(target's logit) + Σ exp(logit_j) / π_j

The sum is over the sampled words j other than the target, and π_j is the chance that word j is in
the sample. So the estimate has no bias, and is exact when the sample is the whole vocabulary.

It is not for a mixture. An expert learns to favour many rare words, each of which wins whenever the
sample lacks the others, and the other experts bear the steps on which it does not.

Shape key: D width, V vocabulary, S sampled words.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from adv_core.devices.matmul import matmul
from adv_lm.losses import worst_case_perturbation
from adv_lm.token_loss import Tokens

_COUNT_POWER = 0.75  # below 1, since a rare word is likely in the few contexts that it has


class Negatives(NamedTuple):
    """A sample of the vocabulary, which a whole batch shares."""

    ids: Any  # [S], all different
    log_chances: Any  # [S] log π


def inclusion_chances(counts_V: np.ndarray, size: int) -> np.ndarray:
    """[V] π, which sums to `size`. It grows with a word's count, up to 1.

    >>> inclusion_chances(np.array([9000, 15, 0, 0]), 2).round(2).tolist()
    [1.0, 0.8, 0.1, 0.1]
    """
    weights_V = (counts_V + 1.0) ** _COUNT_POWER
    descending_V = np.sort(weights_V)[::-1]
    # If the n heaviest words are certain, the rest share size − n. Any wrong n gives less.
    scales_S = (size - np.arange(size)) / np.cumsum(descending_V[::-1])[::-1][:size]
    return np.minimum(1, scales_S.max() * weights_V)


def draw(chances_V: np.ndarray, random: np.random.Generator) -> Negatives:
    """A systematic sample: the words on which evenly spaced points fall, with π as their widths."""
    edges_V = np.cumsum(chances_V)
    points_S = np.arange(round(edges_V[-1])) + random.uniform(1e-6, 1 - 1e-6)
    ids_S = np.searchsorted(edges_V, points_S).astype(np.int32)
    return Negatives(ids_S, np.log(chances_V[ids_S]).astype(np.float32))


def sampled_cross_entropy(
    hidden: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike,
    negatives: Negatives,
    bias: Array | None = None,
    dtype: DTypeLike = jnp.float32,
    margin: ArrayLike = 0.0,
) -> Array:
    """`losses.adversarial_cross_entropy`, with its normaliser estimated.

    Args:
      hidden: [..., D] context vectors, in float32.
      embedding: [V, D] output vectors, in float32.
      targets: [...] word ids.
      epsilon: the radius, a scalar or [...].
      negatives: the sample.
      bias: [V] output bias.
      dtype: the type of the matmul's operands.
      margin: the nats taken off the target's logit, a scalar or [...].

    Returns:
      [...] losses, unreduced.
    """
    bias = jnp.zeros(len(embedding)) if bias is None else bias
    moved = embedding[targets] + worst_case_perturbation(hidden, epsilon)
    target_logit = jnp.sum(moved * hidden, axis=-1) + bias[targets]
    target_logit -= jax.lax.stop_gradient(margin)

    logits = matmul(hidden, embedding[negatives.ids].T, dtype)
    logits += bias[negatives.ids] - negatives.log_chances
    others = jax.nn.logsumexp(logits, axis=-1, where=negatives.ids != targets[..., None])
    return -jax.nn.log_sigmoid(target_logit - others)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampledTokens(Tokens):
    """Tokens of a single softmax, whose cross-entropy has an estimated normaliser."""

    negatives: Negatives

    def cross_entropy(self, epsilon: ArrayLike = 0.0, margin: ArrayLike = 0.0) -> Array:
        return sampled_cross_entropy(
            self.hidden,
            self.embedding,
            self.targets,
            epsilon,
            self.negatives,
            self.bias,
            self.softmax_dtype,
            margin,
        )

    def cross_entropy_sum(self, epsilon: ArrayLike = 0.0, margin: ArrayLike = 0.0) -> Array:
        return jnp.sum(self.weights * self.cross_entropy(epsilon, margin))
