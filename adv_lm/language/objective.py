"""The language model's training loss and optimiser.

Shape key: B batch, T time, K experts, D embedding, H hidden, V vocabulary.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from adv_core.noise import Noise
from adv_core.state import Aux, Batch, ModelState, Params
from adv_lm.adversary import Adversary
from adv_lm.head import Head
from adv_lm.input_adversary import Offsets, with_input_adversary
from adv_lm.language.model import Features, LanguageModel
from adv_lm.language.sampled_softmax import SampledTokens
from adv_lm.optimizers import build_optimizer
from adv_lm.token_loss import TokenLoss, Tokens


@dataclasses.dataclass(frozen=True)
class TrainingLoss:
    """The loss at the output layer and both activation penalties, summed over a batch's tokens.

    A batch that has `negatives` gets the sampled softmax.

    Attributes:
      model: the model, with its dropout rates and input noise.
      token_loss: the paper's adversary, or a registered loss.
      activation: the weight of mean(dropped last layer²).
      temporal: the weight of mean((h_t − h_t−1)²), on the undropped last layer.
      chunk_size: the fused loss's.
      input_epsilon: the radius of the adversary on the input.
    """

    model: LanguageModel
    token_loss: TokenLoss = dataclasses.field(default_factory=Adversary)
    activation: float = 0.0
    temporal: float = 0.0
    chunk_size: int | None = None
    input_epsilon: float = 0.0
    takes_slices = True

    def __call__(
        self, params: Params, model_state: ModelState, batch: Batch, key: Array
    ) -> tuple[Array, Aux]:
        inputs_BT, weights_BT = batch.rows["inputs"], batch.rows["weights"]
        length, reset = batch.shared["length"], batch.shared["reset"]
        state, is_carried = self.model.initial_state(len(inputs_BT)), model_state.rows is not None
        if is_carried:
            state = jax.tree.map(
                lambda new, old: jnp.where(reset, new, old), state, model_state.rows
            )
        noise, given_BT = Noise(key, batch.row_ids), batch.rows.get("segments")

        def loss(params: Params, offsets: Offsets) -> tuple[Array, Aux]:
            features = self.model.read(
                params, inputs_BT, state, length, noise, offsets.get("text"), given_BT
            )
            cross_entropy, metrics = self.token_loss(self._tokens(params, features, batch))
            total = cross_entropy + self._penalties(features, weights_BT, length)
            new_state = ModelState(rows=features.state) if is_carried else model_state
            return total, Aux(
                weights_BT.sum(), new_state, {"cross_entropy": cross_entropy, **metrics}
            )

        segments = {"text": self.model.segments(inputs_BT) if given_BT is None else given_BT}
        width = self.model.embedding_size
        return with_input_adversary(loss, params, segments, width, self.input_epsilon)

    def _tokens(self, params: Params, features: Features, batch: Batch) -> Tokens:
        head, is_mixture = Head.of(params), self.model.experts > 1
        hidden, prior_logits, targets, weights = features.scored(batch.rows)
        tokens = Tokens(
            hidden=hidden if is_mixture else hidden[:, :, 0],
            prior_logits=prior_logits if is_mixture else None,
            embedding=head.embedding,
            bias=head.bias,
            targets=targets,
            weights=weights,
            step=batch.step,
            softmax_dtype=self.model.dtype,
            chunk_size=self.chunk_size,
        )
        negatives = batch.shared.get("negatives")
        return SampledTokens(**vars(tokens), negatives=negatives) if negatives else tokens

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
        if settings.schedule == "cosine":
            decay = jnp.sin(jnp.pi / 2 * decay) ** 2  # (1 + cos)/2, which would lose digits near 0
        return learning_rate * warm * decay

    def embedding_schedule(step: Array) -> Array:
        return settings.embedding_factor * schedule(step)

    build = functools.partial(build_optimizer, b2=0.99, decays_vectors=False)
    if settings.embedding_l2:
        beside_muon = build("adam", embedding_schedule, settings.embedding_l2)
    else:
        beside_muon = build("adamw", embedding_schedule, settings.weight_decay)
    return build(
        settings.name,
        schedule,
        settings.weight_decay,
        clip_norm=settings.clip_norm,
        beside_muon=beside_muon,
    )
