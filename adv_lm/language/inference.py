"""Scoring lines or a stream. Each text is read from the initial state, after its start token."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from adv_core.devices.backend import float32_matmuls
from adv_core.state import Params
from adv_lm import losses
from adv_lm.language.body import State
from adv_lm.language.data.text import Stream
from adv_lm.language.data.windows import Window, spans
from adv_lm.language.evaluation import batches_of
from adv_lm.language.model import Features, LanguageModel, output_embedding

# A body that carries a state needs one compiled shape. Any other gets one for each power of two.
_TOKENS_PER_BATCH, _MIN_LENGTH = 512, 32

Measure = Callable[[Params, Features, Array], Any]  # (params, features, targets) -> [B, T, ...]


def log_probabilities(params: Params, features: Features, targets_BT: Array) -> Array:
    """[B, T] log p of each target."""
    hidden, prior_logits, bias = features.hidden, features.prior_logits, params.get("output_bias")
    return -losses.adversarial_mos_cross_entropy(
        hidden, prior_logits, output_embedding(params), targets_BT, 0.0, bias=bias
    )


def next_token_log_probabilities(params: Params, features: Features) -> Array:
    """[B, T, V] log Σ_k prior_k · softmax(W·h_k + b). It is not fused, so keep B·T small."""
    logits_BTKV = features.hidden @ output_embedding(params).T + params.get("output_bias", 0.0)
    log_prior_BTK1 = jax.nn.log_softmax(features.prior_logits)[..., None]
    return jax.nn.logsumexp(log_prior_BTK1 + jax.nn.log_softmax(logits_BTKV), axis=-2)


def measure_lines(
    model: LanguageModel,
    params: Params,
    lines: Sequence[np.ndarray],
    measure: Measure,
    start_id: int,
) -> list[np.ndarray]:
    """Applies `measure` at every token of every line of ids: an array for each line, in order."""

    def window_length(index: int) -> int:
        fitting = max(_MIN_LENGTH, 1 << (len(lines[index]) - 1).bit_length())
        return min(fitting, model.max_length or _MIN_LENGTH)

    results: dict[int, np.ndarray] = {}
    by_length = sorted(range(len(lines)), key=lambda index: len(lines[index]))
    for length, alike in itertools.groupby(by_length, window_length):
        rows = max(1, _TOKENS_PER_BATCH // max(length, _MIN_LENGTH))
        while group := list(itertools.islice(alike, rows)):
            longest = len(lines[group[-1]])
            tokens = np.full((rows, 1 + longest + length), start_id, np.int32)
            for row, index in enumerate(group):
                tokens[row, 1 : 1 + len(lines[index])] = lines[index]
            state, pieces = model.initial_state(rows), []
            for start, old in spans(longest, length, model.overlap if longest > length else 0):
                window = tokens[:, start : start + length + 1]
                piece, state = _measure_window(model, measure, params, state, window)
                pieces.append(np.asarray(piece)[:, old:])
            values = np.concatenate(pieces, axis=1)
            results |= {index: values[row, : len(lines[index])] for row, index in enumerate(group)}
    return [results[index] for index in range(len(lines))]


def measure_stream(
    model: LanguageModel, params: Params, stream: Stream, max_batches: int | None, measure: Measure
) -> Iterator[Any]:
    """Applies `measure` at every token of a stream, in order: [T, ...] arrays for each batch."""
    state = model.initial_state(1)
    for batch in batches_of(model, stream, 1, max_batches):
        tokens = np.concatenate([batch["inputs"][:, :1], batch["targets"]], axis=1)
        values, state = _measure_window(model, measure, params, state, tokens)
        yield at_real_tokens(values, batch)


def at_real_tokens(values: Any, batch: Window) -> Any:
    """A tree of [B, T, ...] arrays, as NumPy arrays without the batch's padding."""
    return jax.tree.map(lambda x: np.asarray(x)[batch["weights"] > 0], values)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _measure_window(
    model: LanguageModel, measure: Measure, params: Params, state: State, tokens: Array
) -> tuple[Array, State]:
    with float32_matmuls():
        features = model.read(params, tokens[:, :-1], state)
        return measure(params, features, tokens[:, 1:]), features.state
