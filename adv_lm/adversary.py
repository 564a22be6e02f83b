"""The built-in loss of both softmax models: the paper's adversary, and how hard it acts."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax
from ml_collections import ConfigDict

from adv_lm.losses import relative_epsilon
from adv_lm.token_loss import Tokens, Totals

SHARE, DROP = "adversary_share", "adversary_drop"  # the logged metrics

# The published radius acts on most of a small LSTM's tokens, by a few hundredths of a nat.
_MIN_SHARE, _MIN_DROP, _MAX_DROP = 0.1, 0.001, 1.0


@dataclasses.dataclass(frozen=True)
class Adversary:
    """The adversary's settings: how far the target's output vector, or its logit, may move.

    At most one of `alpha`, `epsilon` and `margin` is not 0.

    Attributes:
      alpha: the radius, as a share of that vector's length.
      epsilon: the radius as a fixed length.
      gate: with `alpha` or `epsilon`, perturb only where w·h > 0.
      margin: the nats taken off the target's logit, in place of a radius. It has no gate.
    """

    alpha: float = 0.0
    epsilon: float = 0.0
    gate: bool = True
    margin: float = 0.0

    @classmethod
    def of(cls, config: ConfigDict) -> "Adversary":
        """The adversary that a config describes."""
        settings = config.adversary
        return cls(settings.alpha, settings.epsilon, settings.gate, settings.margin)

    def __call__(self, tokens: Tokens) -> tuple[Array, Totals]:
        """The summed cross-entropy under this adversary, and its `effect`."""
        targets, weights = tokens.targets, tokens.weights
        if tokens.prior_logits is not None:  # each expert counts by its weight in the mixture
            targets = targets[..., None]
            weights = weights[..., None] * jax.nn.softmax(tokens.prior_logits)
        radius = self.radius(tokens.hidden, tokens.embedding, targets)
        total = tokens.cross_entropy_sum(radius, self.margin)
        return total, self.effect(tokens.hidden, radius, weights)

    def radius(self, hidden: Array, embedding: Array, targets: Array) -> Array | float:
        """The radius ε for each of `hidden`'s vectors, or one scalar for all."""
        if not (self.alpha or self.epsilon):
            return 0.0
        relative = relative_epsilon(hidden, embedding, targets, self.alpha or 1.0, gate=self.gate)
        if self.alpha:
            return relative
        return jnp.where(relative > 0, self.epsilon, 0) if self.gate else self.epsilon

    def effect(self, hidden: Array, radius: Array | float, weights: Array) -> dict[str, Array]:
        """Weighted totals of the vectors that the adversary acts on, and of its drop in nats.

        Args:
          hidden: [..., D] context vectors.
          radius: a scalar or [...].
          weights: [...], 0 for padding.
        """
        drop = jnp.full_like(weights, self.margin, jnp.float32)
        if self.alpha or self.epsilon:
            norm = jnp.linalg.norm(lax.stop_gradient(hidden).astype(jnp.float32), axis=-1)
            drop += jnp.where(weights > 0, radius * norm, 0)
        return {SHARE: jnp.sum(jnp.where(drop > 0, weights, 0.0)), DROP: jnp.sum(weights * drop)}

    def advice(self, metrics: Mapping[str, float]) -> str:
        """A sentence if these logged means show it to be in effect off or overwhelming; else ""."""
        if not (self.alpha or self.epsilon or self.margin) or SHARE not in metrics:
            return ""
        share, drop = metrics[SHARE], metrics[DROP]
        if drop > _MAX_DROP and not self.margin:  # a radius's drop also pulls h towards 0
            verdict = "overwhelming"
        elif share < _MIN_SHARE or drop < _MIN_DROP:
            verdict = "in effect off"
        else:
            return ""
        cure = "" if self.margin else " in place of this radius"
        return (
            f"The adversary is {verdict}: it acts on {share:.0%} of the tokens, and takes a mean "
            f"of {drop:.2g} nats off the target's logit. Try adversary.margin=0.05{cure}."
        )
