"""Batches of one fixed shape: examples packed end to end in rows.

An example has a sequence on each of its sides, such as a source and a target.

Shape key: N examples, S sides, G groups, M examples in a group, B rows, L positions in a row.
"""

import functools
import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from adv_core.data.cache import cached
from adv_core.data.shards import telling_size
from adv_core.state import Batch
from adv_lm.data.store import Store, Writer

_GROUP = 512  # examples packed together; more would waste fewer positions, and take longer
_PACKED_AT_ONCE = 1024 * _GROUP  # in half a second; it bounds the memory, and changes no row


class Rows(NamedTuple):
    """Sequences end to end in rows. Each is a segment, which sees only itself."""

    tokens: Any  # [B, L]
    segments: Any  # [B, L] which of its row's sequences a token is in, from 1; 0 for padding
    positions: Any  # [B, L] a token's position in its sequence
    weights: Any  # [B, L] whether a token counts in a loss

    @classmethod
    def of(
        cls, store: Store, chosen: np.ndarray, counts: np.ndarray, shape: tuple[int, int]
    ) -> Self:
        """Lays the chosen sequences out in order, with `counts[row]` of them in each row.

        >>> rows = Rows.of(Store.of([[7, 8], [9]]), np.array([1, 0]), np.array([2]), (1, 4))
        >>> [x[0].tolist() for x in rows]
        [[9, 7, 8, 0], [1, 2, 2, 0], [0, 0, 1, 0], [True, True, True, False]]
        """
        starts, lengths = store.locate(chosen)
        rows = np.repeat(np.repeat(np.arange(len(counts)), counts), lengths)
        slots = rows, _ranges(np.bincount(rows))
        tokens, segments, positions = np.zeros((3, *shape), np.int32)
        positions[slots] = _ranges(lengths)
        segments[slots] = np.repeat(_ranges(counts) + 1, lengths)
        tokens[slots] = store.values[np.repeat(starts, lengths) + positions[slots]]
        return cls(tokens, segments, positions, segments > 0)


class Examples:
    """Sequences of token ids, in a store for each side.

    Attributes:
      lengths: [N, S] of each example's sides, in 16 bits if they fit.
    """

    def __init__(self, **sides: Store) -> None:
        self.sides = sides
        by_side = ([_narrow(part.lengths) for _, part in x.parts()] for x in sides.values())
        self.lengths = np.stack([np.concatenate(parts) for parts in by_side]).T

    def __len__(self) -> int:
        return len(self.lengths)


def indices(mask_N: np.ndarray) -> np.ndarray:
    """Returns `np.flatnonzero(mask_N)`, in 32 bits if they fit."""
    return np.arange(len(mask_N), dtype=np.int32 if len(mask_N) < 2**31 else np.int64)[mask_N]


def pack(lengths_NS: np.ndarray, row_length: int) -> np.ndarray:
    """[N] a row for each example, so that no side of a row is longer than `row_length`.

    First fit, longest first, within each group of consecutive examples, and all groups at once.

    >>> pack(np.array([[3, 1], [4, 4], [1, 3]]), 4).tolist()
    [1, 0, 1]
    """
    count, sides = lengths_NS.shape
    lengths_GMS = np.pad(lengths_NS, [(0, -count % _GROUP), (0, 0)]).reshape(-1, _GROUP, sides)
    groups_G = np.arange(len(lengths_GMS))
    dtype = np.int16 if row_length < 2**15 else np.int32  # the narrow one is faster
    free_SGM = np.full((sides, len(groups_G), _GROUP), row_length, dtype)
    rows_GM, opened = np.zeros((len(groups_G), _GROUP), np.int64), 0
    for next_G in np.argsort(-lengths_GMS.max(axis=2), axis=1, kind="stable").T[:count]:
        size_SG = lengths_GMS[groups_G, next_G].T.astype(dtype)
        row_G = (free_SGM[..., : opened + 1] >= size_SG[..., None]).all(axis=0).argmax(axis=1)
        free_SGM[:, groups_G, row_G] -= size_SG
        rows_GM[groups_G, next_G] = row_G
        opened = max(opened, row_G.max(initial=0) + 1)
    return np.unique((rows_GM + _GROUP * groups_G[:, None]).ravel()[:count], return_inverse=True)[1]


class Packed:
    """Examples packed into rows of one length or, unless `is_packed`, each in a row of its own.

    With a `seed`, they are shuffled first. The rows of very many are mapped from the cache.
    """

    def __init__(
        self,
        examples: Examples,
        chosen: np.ndarray,
        row_length: int,
        is_packed: bool = True,
        seed: int | None = None,
    ) -> None:
        self._sides, self._row_length = examples.sides, row_length
        lengths_NS = examples.lengths

        def parts() -> Iterator[Store]:
            order = chosen if seed is None else np.random.default_rng(seed).permutation(chosen)
            for some in np.split(order, range(_PACKED_AT_ONCE, len(order), _PACKED_AT_ONCE)):
                rows = pack(lengths_NS[some], row_length) if is_packed else np.arange(len(some))
                yield Store(some[np.argsort(rows, kind="stable")], np.cumsum(np.bincount(rows)))

        def write(folder: Path) -> None:
            with telling_size("Packing", folder), Writer(folder, chosen.dtype) as writer:
                for part in parts():
                    writer.add_sequences(part, np.full(len(part), True))

        if len(chosen) <= _PACKED_AT_ONCE:
            (self._rows,) = parts()
        else:
            settings = _hash(lengths_NS.T), _hash(chosen), row_length, is_packed, seed, _GROUP
            self._rows = Store.open(cached("rows", [], settings, write))

    def __len__(self) -> int:
        return len(self._rows)

    def examples_in(self, rows: np.ndarray) -> np.ndarray:
        """The examples of these rows, in the order in which they lie."""
        starts, counts = self._rows.locate(rows)
        return self._rows.values[np.repeat(starts, counts) + _ranges(counts)]

    def largest_sum(self, values_N: np.ndarray) -> int:
        """The most that the values of a row's examples add up to."""
        sums = (np.add.reduceat(values_N[x.values], x.starts) for _, x in self._rows.parts())
        return int(max(some.max() for some in sums))

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        """Each side's `Rows`, padded with empty ones up to `size`."""
        _, counts = self._rows.locate(rows)
        layout = self.examples_in(rows), counts, (size, self._row_length)
        return Batch({name: Rows.of(store, *layout) for name, store in self._sides.items()})


class TrainingBatches:
    """The training batches: each example once an epoch, as a function of the seed and the step.

    Examples are packed once, at random, and the rows are shuffled each epoch.

    Attributes:
      packed: the rows.
      steps_per_epoch: its batches, whose numbers of filled rows differ by at most one.
      padding: the share of an epoch's positions, on all sides, that hold no token.
    """

    def __init__(
        self,
        examples: Examples,
        chosen: np.ndarray,
        row_length: int,
        tokens: int,
        seed: int,
        is_packed: bool = True,
    ) -> None:
        filled = sum(int(side_N[chosen].sum(dtype=np.int64)) for side_N in examples.lengths.T)
        self.packed = Packed(examples, chosen, row_length, is_packed, seed)
        self._sides, self.row_length = examples.sides, row_length
        rows = len(self.packed)
        self.steps_per_epoch = math.ceil(rows / (tokens // row_length))
        self._size = math.ceil(rows / self.steps_per_epoch)
        positions = len(examples.sides) * self.steps_per_epoch * self._size * row_length
        self.padding = 1 - filled / positions
        self._order = functools.lru_cache(maxsize=1)(
            lambda epoch: np.random.default_rng([seed, epoch, 1]).permutation(rows)
        )

    def batch_at(self, step: int) -> Batch:
        """A step's `Rows`, for each side."""
        return self.packed.batch(self._rows_at(step), self._size)

    def examples_at(self, step: int) -> list[list[list[int]]]:
        """A step's examples, each as its sides' ids."""
        chosen = self.packed.examples_in(self._rows_at(step))
        return [[store[i].tolist() for store in self._sides.values()] for i in chosen]

    def batch_of(self, examples: list[list[list[int]]]) -> Batch:
        """A batch of the usual shape, with as many of the first examples as it has room for."""
        stores = map(Store.of, zip(*examples, strict=True))
        own = Examples(**dict(zip(self._sides, stores, strict=True)))
        # Packing alone would always leave out the shortest, which it places last.
        has_room = own.lengths.cumsum(axis=0).max(axis=1) <= self._size * self.row_length
        packed = Packed(own, np.flatnonzero(has_room), self.row_length)
        return packed.batch(np.arange(min(len(packed), self._size)), self._size)

    def _rows_at(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.steps_per_epoch)
        return self._order(epoch)[index :: self.steps_per_epoch]


def _narrow(lengths: np.ndarray) -> np.ndarray:
    return lengths.astype(np.int16 if lengths.max(initial=0) < 2**15 else np.int32)


def _hash(array: np.ndarray) -> tuple[object, ...]:
    return array.shape, array.dtype.name, hashlib.sha256(np.ascontiguousarray(array).data).digest()


def _ranges(sizes: np.ndarray) -> np.ndarray:
    """`range(size)` for each size, end to end."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
