"""Perplexity under the plain softmax, with no dropout, noise, adversary or penalty."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

from jax import Array

from adv_core.evaluation import Score, mean_loss
from adv_core.state import Aux, Batch, ModelState, Params
from adv_lm import losses
from adv_lm.language.body import State
from adv_lm.language.data.text import Stream
from adv_lm.language.data.windows import Window, evaluation_windows
from adv_lm.language.model import Features, LanguageModel, output_embedding

BATCH_LENGTH = 100  # time steps in a batch of a body that carries a state; it changes no result


def plain_loss(
    model: LanguageModel, params: Params, state: State, window: Window
) -> tuple[Array, Features]:
    """The sum of −log p over a window's real tokens, and the model's outputs."""
    features = model.read(params, window["inputs"], state)
    total = losses.adversarial_mos_cross_entropy_sum(
        features.hidden,
        features.prior_logits,
        output_embedding(params),
        window["targets"],
        0.0,
        window["weights"],
        bias=params.get("output_bias"),
    )
    return total, features


def batches_of(
    model: LanguageModel, stream: Stream, columns: int, max_batches: int | None
) -> Iterator[Window]:
    """A stream's evaluation batches, up to `max_batches` of them."""
    windows = evaluation_windows(stream, columns, model.max_length or BATCH_LENGTH, model.overlap)
    return itertools.islice(windows, max_batches)


def bits_per_byte(score: Score, stream: Stream, batches: Iterable[Window]) -> dict[str, float]:
    """The score of these batches in bits for each byte of their text, if the stream is lossless."""
    if (sizes := stream.sizes) is None:
        return {}
    size = sum(int(sizes[batch["targets"][batch["weights"] > 0]].sum()) for batch in batches)
    return {"bits_per_byte": score.loss * score.tokens / (size * math.log(2))}


def evaluate(
    model: LanguageModel, params: Params, stream: Stream, columns: int, max_batches: int | None
) -> Score:
    """Scores every token once, reading the stream as `columns` pieces side by side."""
    windows = batches_of(model, stream, columns, max_batches)
    state = ModelState(rows=model.initial_state(columns))
    return mean_loss(_PlainLoss(model), params, state, map(Batch, windows))


@dataclasses.dataclass(frozen=True)
class _PlainLoss:
    model: LanguageModel

    def __call__(
        self, params: Params, state: ModelState, batch: Batch, key: None
    ) -> tuple[Array, Aux]:
        total, features = plain_loss(self.model, params, state.rows, batch.rows)
        return total, Aux(batch.rows["weights"].sum(), ModelState(features.state), {})
