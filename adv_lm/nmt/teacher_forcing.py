"""Teacher forcing on given translations: their probabilities, and the vectors that predict them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import cast

import jax
import numpy as np
from jax import Array

from adv_core.devices import backend
from adv_core.devices.backend import float32_matmuls
from adv_core.devices.sharding import Layout
from adv_core.errors import UserError
from adv_core.evaluation import Score, mean_loss
from adv_core.state import Batch, ModelState, Params
from adv_lm.data.rows import Examples, Packed
from adv_lm.head import Head
from adv_lm.losses import adversarial_cross_entropy
from adv_lm.nmt.model import Transformer
from adv_lm.nmt.objective import TranslationLoss

LONGEST_SCORED = 4096  # subwords; attention's memory grows with the square

_TOKENS_PER_BATCH = 2048

_Measure = Callable[[Transformer, Params, dict], Array]  # (model, params, rows) -> [B, T, ...]


def check_lengths(pairs: Examples, name: str) -> None:
    """Refuses a pair that is too long to score."""
    lengths = pairs.lengths.max(axis=1, initial=0)
    if lengths.max(initial=0) > LONGEST_SCORED:
        raise UserError(
            f"Pair {lengths.argmax() + 1} of {name} has {lengths.max():,} subwords, and the limit "
            f"is {LONGEST_SCORED:,}. Give one sentence a line."
        )


def loss(
    model: Transformer, params: Params, pairs: Examples, row_length: int, max_batches: int | None
) -> Score:
    """The plain loss of every pair, however long, with no adversary or smoothing."""
    # What a cap leaves out must not depend on the devices.
    tokens = _TOKENS_PER_BATCH * (1 if max_batches else len(backend.devices()))
    batches = (batch for _, batch in _batches(pairs, row_length, tokens))
    capped = itertools.islice(batches, max_batches)
    return mean_loss(TranslationLoss(model), params, ModelState(), capped)


def hidden(model: Transformer, params: Params, pairs: Examples, row_length: int) -> np.ndarray:
    """[N, D] the vector that predicts each target token, in the order of the pairs."""
    return _at_targets(_hidden, model, params, pairs, row_length)


def log_probabilities(
    model: Transformer, params: Params, pairs: Examples, row_length: int
) -> np.ndarray:
    """[N] log p of each target token, in the order of the pairs."""
    return _at_targets(_log_probabilities, model, params, pairs, row_length)


def _at_targets(
    measure: _Measure, model: Transformer, params: Params, pairs: Examples, row_length: int
) -> np.ndarray:
    order, values = [], []
    for chosen, batch in _batches(pairs, row_length, _TOKENS_PER_BATCH):
        order.append(np.repeat(chosen, pairs.lengths[chosen, 1]))
        measured = _measure_rows(measure, model, Layout.of(params), params, batch.rows)
        values.append(np.asarray(measured)[batch.rows["target"].weights])
    return np.concatenate(values)[np.argsort(np.concatenate(order), kind="stable")]


def _batches(pairs: Examples, row_length: int, tokens: int) -> Iterator[tuple[np.ndarray, Batch]]:
    """Yields batches with their pairs' numbers. Pairs longer than a row get rows that fit them."""
    lengths = pairs.lengths.max(axis=1)
    for chosen in map(np.flatnonzero, (lengths <= row_length, lengths > row_length)):
        if len(chosen):
            length = row_length * math.ceil(lengths[chosen].max() / row_length)
            packed, size = Packed(pairs, chosen, length), max(1, tokens // length)
            for start in range(0, len(packed), size):
                rows = np.arange(start, min(start + size, len(packed)))
                yield packed.examples_in(rows), packed.batch(rows, size)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _measure_rows(
    measure: _Measure, model: Transformer, layout: Layout, params: Params, rows: dict
) -> Array:
    with float32_matmuls():
        return layout.apply(lambda own: measure(model, own, rows), params)


def _hidden(model: Transformer, params: Params, rows: dict) -> Array:
    return cast(Array, model.apply({"params": params}, rows["source"], rows["target"]))


def _log_probabilities(model: Transformer, params: Params, rows: dict) -> Array:
    hidden_BTD, targets_BT = _hidden(model, params, rows), rows["target"].tokens
    return -adversarial_cross_entropy(hidden_BTD, Head.of(params).embedding, targets_BT)
