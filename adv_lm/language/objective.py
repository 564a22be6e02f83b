"""The language model's training loss and optimiser.

Shape key: B batch, T time, K experts, D embedding, H hidden, V vocabulary.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from adv_core.noise import Noise
from adv_core.state import Aux, Batch, ModelState, Params
from adv_lm import losses
from adv_lm.adversary import Adversary
from adv_lm.head import Head
from adv_lm.language.model import Features, LanguageModel
from adv_lm.language.sampled_softmax import sampled_cross_entropy
from adv_lm.optimizers import build_optimizer


@dataclasses.dataclass(frozen=True)
class TrainingLoss:
    """The adversarial cross-entropy and both activation penalties, summed over a batch's tokens.

    A batch that has `negatives` gets the sampled softmax.

    Attributes:
      model: the model, with its dropout rates and input noise.
      adversary: sets the radius or the margin.
      activation: the weight of mean(dropped last layer²).
      temporal: the weight of mean((h_t − h_t−1)²), on the undropped last layer.
      chunk_size: the fused loss's.
    """

    model: LanguageModel
    adversary: Adversary = dataclasses.field(default_factory=Adversary)
    activation: float = 0.0
    temporal: float = 0.0
    chunk_size: int | None = None

    def __call__(
        self, params: Params, model_state: ModelState, batch: Batch, key: Array
    ) -> tuple[Array, Aux]:
        targets_BT, weights_BT = batch.rows["targets"], batch.rows["weights"]
        length, reset = batch.shared["length"], batch.shared["reset"]
        fresh = self.model.initial_state(len(targets_BT))
        state = jax.tree.map(lambda new, old: jnp.where(reset, new, old), fresh, model_state.rows)
        features = self.model.read(
            params, batch.rows["inputs"], state, length, Noise(key, batch.row_ids)
        )
        embedding_VD = Head.of(params).embedding
        radius = self.adversary.radius(features.hidden, embedding_VD, targets_BT[..., None])
        cross_entropy = self._cross_entropy(params, features, radius, batch)
        total = cross_entropy + self._penalties(features, weights_BT, length)
        weights_BTK = weights_BT[..., None] * jax.nn.softmax(features.prior_logits)
        effect = self.adversary.effect(features.hidden, radius, weights_BTK)
        metrics = {"cross_entropy": cross_entropy, **effect}
        return total, Aux(weights_BT.sum(), ModelState(rows=features.state), metrics)

    def _cross_entropy(
        self, params: Params, features: Features, radius: Array | float, batch: Batch
    ) -> Array:
        hidden, prior_logits, dtype = features.hidden, features.prior_logits, self.model.dtype
        embedding, bias = Head.of(params)
        targets_BT, weights_BT = batch.rows["targets"], batch.rows["weights"]
        margin, negatives = self.adversary.margin, batch.shared.get("negatives")
        if negatives:
            losses_BT = sampled_cross_entropy(
                hidden, prior_logits, embedding, targets_BT, radius, negatives, bias, dtype, margin
            )
            return jnp.sum(weights_BT * losses_BT)
        return losses.adversarial_mos_cross_entropy_sum(
            hidden.astype(dtype),
            prior_logits,
            embedding.astype(dtype),
            targets_BT,
            radius,
            weights_BT,
            margin=margin,
            bias=bias,
            chunk_size=self.chunk_size,
        )

    def _penalties(self, features: Features, weights_BT: Array, length: Array) -> Array:
        size_BT = jnp.mean(features.dropped_last_layer**2, axis=-1)
        change_BT = jnp.mean(jnp.diff(features.last_layer, axis=1) ** 2, axis=-1)
        # The total will be divided by tokens, but a window has one pair fewer than it has steps.
        per_pair = length / jnp.maximum(length - 1, 1)
        temporal = per_pair * jnp.sum(weights_BT[:, 1:] * change_BT)
        return self.activation * jnp.sum(weights_BT * size_BT) + self.temporal * temporal


def make_optimizer(
    settings: ConfigDict, learning_rate: float, decay_steps: int | None
) -> optax.GradientTransformation:
    """Clipping, then the optimiser with weight decay. The rate falls to 0 at any `decay_steps`."""

    def schedule(step: Array) -> Array:
        warm = jnp.minimum(1, (step + 1) / (settings.warmup_steps + 1))
        decay = 1 if decay_steps is None else 1 - step / decay_steps
        return learning_rate * warm * decay

    return build_optimizer(
        settings.name,
        schedule,
        settings.weight_decay,
        b2=0.99,
        decays_vectors=False,
        clip_norm=settings.clip_norm,
    )
