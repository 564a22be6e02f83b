"""Scoring a stream or lines under the plain softmax, with no dropout, noise, adversary or penalty.

Each text is read from the initial state, after its start token.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from adv_core.devices import threads
from adv_core.devices.backend import float32_matmuls, power_of_two
from adv_core.devices.sharding import Layout
from adv_core.ensemble import log_mean
from adv_core.evaluation import Score, mean_loss
from adv_core.state import Aux, Batch, ModelState, Params
from adv_lm import losses
from adv_lm.data.store import Store
from adv_lm.head import Head, logits_by_word
from adv_lm.language.body import State
from adv_lm.language.data.text import Stream
from adv_lm.language.data.windows import Window, evaluation_windows, sliding_windows
from adv_lm.language.model import Features, LanguageModel

BATCH_LENGTH = 100  # time steps in a batch of a body that carries a state; it changes no result
_TOKENS_PER_BATCH, _MIN_LENGTH = 512, 32  # for batches of lines
_TOKENS_PER_SUM = 1 << 14

Measure = Callable[[Params, Features, Array], Any]  # (params, features, targets) -> [B, T, ...]


def plain_loss(
    model: LanguageModel, params: Params, state: State, window: Window
) -> tuple[Array, Features]:
    """The sum of −log p over a window's real tokens, and the model's outputs."""
    features = model.read(params, window["inputs"], state, segments_BT=window.get("segments"))
    hidden, prior_logits, targets, weights = features.scored(window)
    head = Head.of(params)
    total = losses.adversarial_mos_cross_entropy_sum(
        hidden, prior_logits, head.embedding, targets, 0.0, weights, bias=head.bias
    )
    return total, features


def batches_of(
    model: LanguageModel, stream: Stream, columns: int, max_batches: int | None
) -> Iterator[Window]:
    """A stream's evaluation batches, up to `max_batches` of them."""
    windows = evaluation_windows(stream, columns, model.max_length or BATCH_LENGTH, model.overlap)
    return itertools.islice(windows, max_batches)


def bits_per_byte(
    score: Score, sizes: np.ndarray | None, batches: Iterable[Window]
) -> dict[str, float]:
    """The score of these batches' first tokens in bits a byte, if the tokens' `sizes` are known."""
    if sizes is None:
        return {}
    each = (sizes[at_real_tokens(batch["targets"], batch)].tolist() for batch in batches)
    size = sum(itertools.islice(itertools.chain.from_iterable(each), score.tokens))
    return {"bits_per_byte": score.loss * score.tokens / (size * math.log(2))}


def evaluate(
    model: LanguageModel, params: Params, stream: Stream, columns: int, max_batches: int | None
) -> Score:
    """Scores every token once, reading the stream as `columns` pieces side by side."""
    windows = batches_of(model, stream, columns, max_batches)
    state = ModelState(rows=model.initial_state(columns))
    return mean_loss(_PlainLoss(model), params, state, map(Batch, windows))


class StaticModel(NamedTuple):
    """A model that learns nothing from a text, which it reads as `columns` pieces side by side."""

    model: LanguageModel
    params: Params
    columns: int = 1

    def evaluate(self, stream: Stream, max_batches: int | None) -> Score:
        """Scores every token once."""
        return evaluate(self.model, self.params, stream, self.columns, max_batches)

    def measure(self, stream: Stream, max_batches: int | None, measure: Measure) -> Iterator[Any]:
        """Applies `measure` at every token: `at_real_tokens` of each batch."""
        windows = batches_of(self.model, stream, self.columns, max_batches)
        layout = Layout.of(self.params)

        def step(state: State, window: Window) -> tuple[Any, State]:
            tokens = _tokens(window)
            values, state = _measure_window(self.model, measure, layout, self.params, state, tokens)
            return at_real_tokens(values, window), state

        return threads.scan(step, self.model.initial_state(self.columns), windows)


def evaluate_together(members: Sequence[Any], stream: Stream, max_batches: int | None) -> Score:
    """Scores a stream under the mean probabilities of `StaticModel`s or `DynamicModel`s."""
    if len(members) == 1:  # a total takes less work than its terms, and all devices share it
        return members[0].evaluate(stream, max_batches)
    measured = (member.measure(stream, max_batches, log_probabilities) for member in members)
    return score_of_mean([np.concatenate(list(batches)) for batches in measured])


def score_of_mean(log_ps: Sequence[np.ndarray]) -> Score:
    """The score of the members' mean probabilities, on the tokens that all of them have reached."""
    tokens = min(map(len, log_ps))
    return Score(-float(log_mean([own[:tokens] for own in log_ps]).mean()), tokens)


def log_probability(members: Sequence[StaticModel], stream: Stream) -> float:
    """log p of a stream under the members' mean probabilities. They read it side by side."""
    measured = (member.measure(stream, None, log_probabilities) for member in members)
    by_token = zip(*map(itertools.chain.from_iterable, measured), strict=True)
    sums = []
    while block := list(itertools.islice(by_token, _TOKENS_PER_SUM)):
        sums.append(math.fsum(log_mean(list(np.transpose(block)))))
    return math.fsum(sums)


def evaluate_apart(model: LanguageModel, params: Params, windows: Iterable[Window]) -> Score:
    """Scores windows that each begin from the initial state."""
    return mean_loss(_PlainLoss(model), params, ModelState(), map(Batch, windows))


@dataclasses.dataclass(frozen=True)
class _PlainLoss:
    model: LanguageModel
    takes_slices = True

    def __call__(
        self, params: Params, state: ModelState, batch: Batch, key: None
    ) -> tuple[Array, Aux]:
        count = batch.rows["weights"].sum()
        if state.rows is None:
            fresh = self.model.initial_state(len(batch.row_ids))
            return plain_loss(self.model, params, fresh, batch.rows)[0], Aux(count, state, {})
        total, features = plain_loss(self.model, params, state.rows, batch.rows)
        return total, Aux(count, ModelState(features.state), {})


def log_probabilities(params: Params, features: Features, targets_BT: Array) -> Array:
    """[B, T] log p of each target."""
    head = Head.of(params)
    return -losses.adversarial_mos_cross_entropy(
        features.hidden, features.prior_logits, head.embedding, targets_BT, 0.0, bias=head.bias
    )


def next_token_logits(params: Params, features: Features) -> Array:
    """[B, T, V] logits of Σ_k prior_k · softmax(W·h_k + b). It is not fused: keep B·T small."""
    head = Head.of(params)
    *shape, width = features.hidden.shape
    logits_MV = logits_by_word(head.embedding, features.hidden.reshape(-1, width)).T
    logits_BTKV = logits_MV.reshape(*shape, -1) + (0.0 if head.bias is None else head.bias)
    if logits_BTKV.shape[2] == 1:
        return logits_BTKV[:, :, 0]
    log_prior_BTK1 = jax.nn.log_softmax(features.prior_logits)[..., None]
    return jax.nn.logsumexp(log_prior_BTK1 + jax.nn.log_softmax(logits_BTKV), axis=-2)


def measure_lines(
    model: LanguageModel,
    params: Params,
    lines: Sequence[np.ndarray],
    measure: Measure,
    start_id: int | None = None,
) -> list[np.ndarray]:
    """Applies `measure` at every token of every line of ids: an array for each line, in order.

    Without a `start_id`, each line begins with the token that it is read after.
    """
    if start_id is not None:
        lines = [np.insert(line, 0, start_id) for line in lines]
    layout = Layout.of(params)

    def step(state: State, part: _LineWindow) -> tuple[dict[int, np.ndarray], State]:
        tokens, is_real_BT = _tokens(part.window), part.window["weights"] > 0
        state = model.initial_state(len(tokens)) if part.is_first else state
        values, state = _measure_window(model, measure, layout, params, state, tokens)
        rows = zip(part.lines, np.asarray(values), is_real_BT, strict=False)
        return {index: own_T[is_real_T] for index, own_T, is_real_T in rows}, state

    pieces: list[list[np.ndarray]] = [[] for _ in lines]
    for by_line in threads.scan(step, model.initial_state(1), _line_windows(model, lines)):
        for index, values in by_line.items():
            pieces[index].append(values)
    return [np.concatenate(own) for own in pieces]


class _LineWindow(NamedTuple):
    window: Window
    lines: list[int]  # the index of each row's, except for padding at the end
    is_first: bool


def _line_windows(model: LanguageModel, lines: Sequence[np.ndarray]) -> Iterator[_LineWindow]:
    lookup = np.arange(model.vocab_size, dtype=np.int32)
    for indices, rows, length in _line_batches([len(x) - 1 for x in lines], model.max_length):
        padding = [np.zeros(1, np.int32)] * (rows - len(indices))
        batch = Store.of([*(lines[index] for index in indices), *padding])
        stream = Stream(batch.values, lookup)
        overlap = model.overlap if length == model.max_length else 0
        windows = sliding_windows(stream, batch.starts + 1, batch.ends, length, overlap)
        yield from (_LineWindow(one, indices, not place) for place, one in enumerate(windows))


def _line_batches(sizes: list[int], max_length: int | None) -> Iterator[tuple[list[int], int, int]]:
    """Yields the indices of lines of like size, with the rows and the length of their windows.

    A short line's shape depends on its size alone, so no other line changes a bit of its result.
    Long lines get only the rows that they need, up to a power of two.

    >>> list(_line_batches([3000, 9, 600, 20, 700, 800], max_length=None))
    [([1, 3], 16, 32), ([2, 4, 5], 4, 128), ([0], 1, 512)]
    """
    by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
    bounds = [max(_MIN_LENGTH, power_of_two(size)) for size in sizes]
    for bound, alike in itertools.groupby(by_size, bounds.__getitem__):
        length = min(bound, max_length or _MIN_LENGTH)
        most_rows = max(1, _TOKENS_PER_BATCH // max(length, _MIN_LENGTH))
        while indices := list(itertools.islice(alike, most_rows)):
            if bound <= _TOKENS_PER_BATCH:
                yield indices, most_rows, length
            else:
                rows = min(most_rows, power_of_two(len(indices)))
                yield indices, rows, length if max_length else _TOKENS_PER_BATCH // rows


def _tokens(window: Window) -> np.ndarray:
    """[B, T + 1] a window's first input, and then its targets."""
    return np.concatenate([window["inputs"][:, :1], window["targets"]], axis=1)


def at_real_tokens(values: Any, batch: Window) -> Any:
    """A tree of [B, T, ...] arrays, as NumPy arrays without the batch's padding.

    They go by time and then by row, so a stream's order does not depend on its windows' length.
    """
    return jax.tree.map(lambda x: np.asarray(x).swapaxes(0, 1)[batch["weights"].T > 0], values)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _measure_window(
    model: LanguageModel,
    measure: Measure,
    layout: Layout,
    params: Params,
    state: State,
    tokens: Array,
) -> tuple[Array, State]:
    def measured(params: Params, state: State, tokens: Array) -> tuple[Array, State]:
        features = model.read(params, tokens[:, :-1], state)
        return measure(params, features, tokens[:, 1:]), features.state

    with float32_matmuls():
        return layout.apply(measured, params, state, tokens)
