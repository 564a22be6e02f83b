"""Training batches of documents, as a function of the seed and the step alone."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from adv_core.state import Batch

_MAX_RESIDENT_BYTES = 1 << 28
_MAX_STEPS_PER_DISPATCH = 50
# A long document's view has about so many words, and then terms. A row has room for their spread.
_VIEW_WORDS, _VIEW_TERMS, _VIEW_LENGTH = 1000, 100, 128
_MAX_ROW_LENGTH = 512  # words; DocNADE sees a random part of a longer document at each visit


class Shuffled:
    """An endless sequence of row numbers: one new permutation after another."""

    def __init__(self, size: int, seed: int) -> None:
        self._size = size
        self._order = functools.lru_cache(maxsize=2)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(size).astype(np.int32)
        )

    def take(self, start: int, count: int) -> np.ndarray:
        """Positions `start` to `start + count` of the sequence."""
        pieces, end = [], start + count
        for epoch in range(start // self._size, math.ceil(end / self._size)):
            offset = epoch * self._size
            pieces.append(self._order(epoch)[max(0, start - offset) : end - offset])
        return np.concatenate(pieces)


class BagBatches:
    """Batches for the autoencoders. If the bags fit on the device, a batch is only row numbers.

    Attributes:
      resident: what stays on the device: each word's frequency and mean value, and perhaps `bags`.
      steps_per_dispatch: how many batches to send at once.
    """

    def __init__(self, bags: sparse.csr_array, batch_size: int, seed: int) -> None:
        self._bags, self._batch_size = bags, batch_size
        self._shuffled = Shuffled(bags.shape[0], seed)
        found_in = np.bincount(bags.indices, minlength=bags.shape[1])
        self.resident: dict[str, Any] = {
            "frequencies": np.float32(found_in / bags.shape[0]),
            "typical_values": np.float32(bags.sum(axis=0) / np.maximum(found_in, 1)),
        }
        self.steps_per_dispatch = _MAX_STEPS_PER_DISPATCH
        rows_that_fit = _MAX_RESIDENT_BYTES // (bags.shape[1] * bags.dtype.itemsize)
        if bags.shape[0] <= rows_that_fit:
            self.resident["bags"] = bags.toarray()
        else:
            self.steps_per_dispatch = min(
                1 + rows_that_fit // batch_size // 4, self.steps_per_dispatch
            )

    def batch_at(self, step: int) -> Batch:
        """A step's batch, to be read with `documents_of`."""
        rows = self._shuffled.take(step * self._batch_size, self._batch_size)
        return Batch(
            {"rows": rows} if "bags" in self.resident else {"bags": self._bags[rows].toarray()}
        )


def documents_of(batch: Batch) -> Array:
    """[B, V] the bags of words of a batch from `BagBatches`."""
    return (
        batch.rows["bags"] if "bags" in batch.rows else batch.resident["bags"][batch.rows["rows"]]
    )


class ViewBatches:
    """Batches for the contrastive model: two random views of each document.

    A view loses whole words with their n-grams, is weighed, and then loses single terms.

    Args:
      words: [N, W] counts.
      weigh: from such counts to [N, V] inputs.
      dropout: the shares of words and then of terms that a view loses, at least.
      batch_size: in documents.
      seed: the run's.
    """

    def __init__(
        self,
        words: sparse.csr_array,
        weigh: Callable[[sparse.csr_array], sparse.csr_array],
        dropout: tuple[float, float],
        batch_size: int,
        seed: int,
    ) -> None:
        self._words, self._weigh, self._dropout = words, weigh, dropout
        self._batch_size, self._seed = batch_size, seed
        self._shuffled = Shuffled(words.shape[0], seed)

    def batch_at(self, step: int) -> Batch:
        """[B, 2, L] `terms`, and their `values`, which are 0 for padding."""
        random = np.random.default_rng([self._seed, step, 1])
        rows = self._shuffled.take(step * self._batch_size, self._batch_size)
        words = _thinned(self._words[np.repeat(rows, 2)], self._dropout[0], _VIEW_WORDS, random)
        views = _thinned(self._weigh(words), self._dropout[1], _VIEW_TERMS, random)
        slots = views.indptr[:-1, None] + np.arange(_VIEW_LENGTH)
        slots = np.where(slots < views.indptr[1:, None], slots, -1).reshape(len(rows), 2, -1)
        terms, values = (np.pad(x, (0, 1))[slots] for x in (views.indices, views.data))
        return Batch({"terms": terms.astype(np.int32), "values": values.astype(np.float32)})


def _thinned(
    rows: sparse.csr_array, rate: float, most: int, random: np.random.Generator
) -> sparse.csr_array:
    """Drops entries in place: at `rate`, or as many more as leave about `most` in a row."""
    sizes = np.diff(rows.indptr)
    keep = np.minimum(1 - rate, most / np.maximum(sizes, 1))
    rows.data *= random.random(rows.nnz, np.float32) < np.repeat(keep, sizes)
    rows.eliminate_zeros()
    return rows


def pair_batch(batch_size: int, seed: int, step: int) -> Batch:
    """A batch for the head: [B, 2] random numbers, by which `pairs_of` picks on the device."""
    random = np.random.default_rng([seed, step, 2])
    return Batch({"draws": random.integers(2**31, size=(batch_size, 2), dtype=np.int32)})


def pairs_of(batch: Batch) -> Array:
    """[B, 2, J] the resident `joined` vectors of random documents and one neighbour of each."""
    neighbours = batch.resident["neighbours"]
    rows, ranks = (batch.rows["draws"] % jnp.array(neighbours.shape)).T
    return batch.resident["joined"][jnp.stack([rows, neighbours[rows, ranks]], axis=1)]


class PackedBatches:
    """Batches for DocNADE: documents with their words freshly shuffled, end to end in rows.

    The number of rows varies with the documents' lengths, in a few fixed sizes.
    """

    def __init__(self, counts: sparse.csr_array, batch_size: int, seed: int) -> None:
        self._counts, self._batch_size, self._seed = counts, batch_size, seed
        self._shuffled = Shuffled(counts.shape[0], seed)
        self._length = int(min(_MAX_ROW_LENGTH, counts.sum(axis=1).max()))

    def batch_at(self, step: int) -> Batch:
        """`words`, where each one's document `starts`, and `weights` of 0 for padding."""
        random = np.random.default_rng([self._seed, step, 1])
        documents = []
        for row in self._shuffled.take(step * self._batch_size, self._batch_size):
            span = slice(*self._counts.indptr[row : row + 2])
            words = np.repeat(self._counts.indices[span], self._counts.data[span].astype(int))
            documents.append(random.permutation(words)[: self._length])

        words, starts, weights = np.zeros((3, self._batch_size, self._length), np.int32)
        used = np.zeros(self._batch_size, int)
        for document in sorted(documents, key=len, reverse=True):
            row = np.argmax(used + len(document) <= self._length)
            slot = row, slice(used[row], used[row] + len(document))
            words[slot], starts[slot], weights[slot] = document, used[row], 1
            used[row] += len(document)
        rows = _rounded_up(max(1, int(np.count_nonzero(used))))
        return Batch({"words": words[:rows], "starts": starts[:rows], "weights": weights[:rows]})


def _rounded_up(count: int) -> int:
    """To three significant bits, so that few shapes are compiled."""
    unit = 1 << max(0, count.bit_length() - 3)
    return unit * math.ceil(count / unit)
