"""The translator's training loss, learning-rate schedule and optimiser."""

import dataclasses
import functools
from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from adv_core.noise import Noise
from adv_core.state import Aux, Batch, ModelState, Params
from adv_lm.adversary import Adversary
from adv_lm.head import Head
from adv_lm.losses import adversarial_cross_entropy_sum
from adv_lm.nmt.model import Transformer
from adv_lm.optimizers import build_optimizer
from adv_lm.r_drop import r_drop_loss_sum


@dataclasses.dataclass(frozen=True)
class TranslationLoss:
    """The adversarial, label-smoothed cross-entropy, summed over a batch's target tokens.

    With `r_drop` above 0, training takes two dropout passes and adds their disagreement.
    """

    model: Transformer
    adversary: Adversary = dataclasses.field(default_factory=Adversary)
    label_smoothing: float = 0.0
    chunk_size: int | None = None
    r_drop: float = 0.0

    def __call__(
        self, params: Params, model_state: ModelState, batch: Batch, key: Array | None
    ) -> tuple[Array, Aux]:
        source, target = batch.rows["source"], batch.rows["target"]
        embedding_VD, is_token_BT = Head.of(params).embedding, target.weights

        def one_pass(noise: Noise | None) -> tuple[Array, Array | float]:
            hidden_BTD = cast(Array, self.model.apply({"params": params}, source, target, noise))
            return hidden_BTD, self.adversary.radius(hidden_BTD, embedding_VD, target.tokens)

        noise = None if key is None else Noise(key, batch.row_ids)
        hidden, radius = one_pass(noise)
        effect = self.adversary.effect(hidden, radius, is_token_BT)
        loss_sum: Callable[..., Array] = adversarial_cross_entropy_sum
        if self.r_drop and noise is not None:
            second_hidden, second_radius = one_pass(noise.fork("second pass"))
            hidden = jnp.stack([hidden, second_hidden], axis=-2)
            radius = jnp.stack([radius, second_radius], axis=-1)
            loss_sum = functools.partial(r_drop_loss_sum, alpha=self.r_drop)
        total = loss_sum(
            hidden.astype(self.model.spec.dtype),
            embedding_VD.astype(self.model.spec.dtype),
            target.tokens,
            radius,
            is_token_BT,
            margin=self.adversary.margin,
            label_smoothing=self.label_smoothing,
            chunk_size=self.chunk_size,
        )
        return total, Aux(is_token_BT.sum(), model_state, effect)


def learning_rate(settings: ConfigDict, steps: int) -> optax.Schedule:
    """A linear warm-up, and then a decay as 1/√step, or a linear one to 0 after `steps`."""
    warmup = max(1, settings.warmup_steps)

    def schedule(steps_before: Array) -> Array:
        step = steps_before + 1
        if settings.schedule == "linear":
            decay = (steps + 1 - step) / max(1, steps + 1 - warmup)
        else:
            decay = jnp.sqrt(warmup / step)
        return settings.learning_rate * jnp.minimum(step / warmup, decay)

    return cast(optax.Schedule, schedule)


def make_optimizer(settings: ConfigDict, steps: int) -> optax.GradientTransformation:
    """Adam or Muon, with decoupled weight decay."""
    schedule = learning_rate(settings, steps)
    return build_optimizer(settings.name, schedule, settings.weight_decay, b2=0.98)
