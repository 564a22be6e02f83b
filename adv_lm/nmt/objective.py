"""The translator's training loss, learning-rate schedule and optimiser."""

import dataclasses
from typing import cast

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
from adv_lm.nmt.model import Transformer
from adv_lm.optimizers import build_optimizer
from adv_lm.r_drop import r_drop_loss_sum
from adv_lm.token_loss import TokenLoss, Tokens, Totals


@dataclasses.dataclass(frozen=True)
class TranslationLoss:
    """The loss at the output layer, summed over a batch's target tokens.

    Attributes:
      model: the model, with its dropout rate and input noise.
      token_loss: the paper's adversary, or a registered loss.
      label_smoothing: the share of the target's mass that is spread over the whole vocabulary.
      chunk_size: the fused loss's.
      r_drop: above 0, the weight of two dropout passes' disagreement. It needs an `Adversary`.
      input_epsilon: the radius of the adversary on the input, for each side of each pair.
    """

    model: Transformer
    token_loss: TokenLoss = dataclasses.field(default_factory=Adversary)
    label_smoothing: float = 0.0
    chunk_size: int | None = None
    r_drop: float = 0.0
    input_epsilon: float = 0.0
    takes_slices = True

    def __call__(
        self, params: Params, model_state: ModelState, batch: Batch, key: Array | None
    ) -> tuple[Array, Aux]:
        noise = None if key is None else Noise(key, batch.row_ids)

        def loss(params: Params, offsets: Offsets) -> tuple[Array, Aux]:
            if self.r_drop and noise is not None:
                tokens, second = self._two_passes(params, batch, noise, offsets)
                total, metrics = self._r_drop(tokens, second)
            else:
                tokens = self._tokens(params, batch, noise, offsets)
                total, metrics = self.token_loss(tokens)
            return total, Aux(tokens.weights.sum(), model_state, metrics)

        segments = {side: rows.segments for side, rows in batch.rows.items()}
        width = self.model.spec.width
        return with_input_adversary(loss, params, segments, width, self.input_epsilon)

    def _tokens(
        self, params: Params, batch: Batch, noise: Noise | None, offsets: Offsets
    ) -> Tokens:
        source, target, head = batch.rows["source"], batch.rows["target"], Head.of(params)
        hidden_BTD = self.model.apply({"params": params}, source, target, noise, offsets)
        return Tokens(
            hidden=cast(Array, hidden_BTD),
            embedding=head.embedding,
            bias=head.bias,
            targets=target.tokens,
            weights=target.weights,
            step=batch.step,
            softmax_dtype=self.model.spec.dtype,
            label_smoothing=self.label_smoothing,
            chunk_size=self.chunk_size,
        )

    def _two_passes(
        self, params: Params, batch: Batch, noise: Noise, offsets: Offsets
    ) -> list[Tokens]:
        """The passes share their kernels, as one batch that has each row twice."""
        rows, offsets = jax.tree.map(lambda x: jnp.concatenate([x, x]), (batch.rows, offsets))
        noise = noise.with_fork("second pass")
        both = self._tokens(params, batch._replace(rows=rows), noise, offsets)
        target = batch.rows["target"]
        both = dataclasses.replace(both, targets=target.tokens, weights=target.weights)
        return [dataclasses.replace(both, hidden=x) for x in jnp.split(both.hidden, 2)]

    def _r_drop(self, first: Tokens, second: Tokens) -> tuple[Array, Totals]:
        adversary = cast(Adversary, self.token_loss)
        radii = [adversary.radius(x.hidden, x.embedding, x.targets) for x in (first, second)]
        total = r_drop_loss_sum(
            jnp.stack([first.hidden, second.hidden], axis=-2).astype(first.softmax_dtype),
            first.embedding.astype(first.softmax_dtype),
            first.targets,
            jnp.stack(radii, axis=-1),
            first.weights,
            alpha=self.r_drop,
            margin=adversary.margin,
            label_smoothing=self.label_smoothing,
            chunk_size=self.chunk_size,
        )
        return total, adversary.effect(first.hidden, radii[0], first.weights)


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
