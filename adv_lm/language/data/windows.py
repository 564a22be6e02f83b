"""Cutting a stream into columns, and columns into windows of time steps.

A window holds `targets` [B, T], the `inputs` that precede them, and `weights`, which are 1 for a
real token to score, and 0 for padding and for what is there only as context.
"""

import bisect
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from adv_core.state import Batch
from adv_lm.data.store import blocks
from adv_lm.language.config import SHORTEST_WINDOW
from adv_lm.language.data.text import Stream

Window = dict[str, Any]  # NumPy arrays here, and JAX arrays in compiled code

# The published lengths, N(70, 5) or one time in twenty N(35, 5), as shares of the mean length.
_SPREAD, _SHORT_CHANCE, _LONGEST = 5 / 70, 0.05, 90 / 70
_PADDED_LENGTHS = (40 / 70, 65 / 70, 1, 75 / 70, 80 / 70, _LONGEST)  # each is compiled once
_MIN_PADDED_LENGTH = 20  # a shorter shape saves less than its compilation costs
_MAX_GROUPS = 1 << 18  # of records; an epoch's order has an entry for each


def window_at(
    stream: Stream,
    positions_BT: np.ndarray,
    is_real_BT: np.ndarray,
    order: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Window:
    """The window whose targets stand at these positions of the stream, or of another `order`."""
    positions_BT = np.where(is_real_BT, positions_BT, 0)
    inputs_BT, targets_BT = stream[order(np.stack([np.maximum(positions_BT - 1, 0), positions_BT]))]
    return {
        "inputs": np.where(positions_BT > 0, inputs_BT, stream.start_id).astype(np.int32),
        "targets": targets_BT,
        "weights": is_real_BT.astype(np.float32),
    }


def spans(tokens: int, length: int, overlap: int) -> Iterator[tuple[int, int]]:
    """For each window of a sliding reading, its start and how many of its tokens are not new.

    >>> list(spans(tokens=7, length=4, overlap=2)), list(spans(tokens=7, length=4, overlap=0))
    ([(0, 0), (2, 2), (4, 2)], [(0, 0), (4, 0)])
    """
    for start in range(0, max(1, tokens - overlap), length - overlap):
        yield start, overlap if start else 0


def evaluation_windows(
    stream: Stream, columns: int, length: int, overlap: int = 0
) -> Iterator[Window]:
    """Windows of one shape, in which every token of the stream has weight 1 exactly once."""
    edges = np.minimum(math.ceil(len(stream) / columns) * np.arange(columns + 1), len(stream))
    return sliding_windows(stream, edges[:-1], edges[1:], length, overlap)


def sliding_windows(
    stream: Stream, starts_B: np.ndarray, ends_B: np.ndarray, length: int, overlap: int
) -> Iterator[Window]:
    """Windows in which each row reads its own stretch of a stream, and weighs each token once."""
    for start, old in spans(max(ends_B - starts_B), length, overlap):
        positions_BT = starts_B[:, None] + np.arange(start, start + length)
        window = window_at(stream, positions_BT, positions_BT < ends_B[:, None])
        window["weights"][:, :old] = 0
        yield window


class ShuffledRecords:
    """A stream's records in a new order for each epoch, with no table of them all.

    Consecutive records form groups, of one each unless there are very many. An epoch shuffles the
    groups, and the places within them. Any tokens after the last whole record stay where they are.

    Shape key: G groups, K records in a group, U groups that a batch reads from.
    """

    def __init__(self, ends: np.ndarray, seed: int) -> None:
        self._ends, self._seed, self._size = ends, seed, math.ceil(len(ends) / _MAX_GROUPS)
        group_ends, first = [], self._size - 1
        for block in blocks(ends):
            group_ends += block[first :: self._size].tolist()
            first = (first - len(block)) % self._size
        if len(ends) % self._size:
            group_ends.append(ends[-1])
        self._lengths_G = np.diff(group_ends, prepend=0)
        self._order = functools.lru_cache(maxsize=2)(self._draw_order)

    def source_of(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Returns where in the stream the tokens are that an epoch has at these positions."""
        groups_G, starts_G, places_K = self._order(epoch)
        turns = np.searchsorted(starts_G, positions, side="right") - 1
        turns_U = np.unique(turns)
        rows_UK = groups_G[turns_U, None] * self._size + places_K
        last = len(self._ends) - 1  # the rows after it fill up its group, and are empty
        ends_UK = self._ends[np.minimum(rows_UK, last)]
        starts_UK = np.where(rows_UK > 0, self._ends[np.clip(rows_UK - 1, 0, last)], 0)
        new_ends_UK = starts_G[turns_U, None] + np.cumsum(ends_UK - starts_UK, axis=1)
        shifts = np.append(ends_UK - new_ends_UK, 0)
        return positions + shifts[np.searchsorted(new_ends_UK.ravel(), positions, side="right")]

    def _draw_order(self, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        random = np.random.default_rng([self._seed, epoch, 3])
        groups_G = random.permutation(len(self._lengths_G))
        lengths_G = self._lengths_G[groups_G]
        return groups_G, np.cumsum(lengths_G) - lengths_G, random.permutation(self._size)


class TrainingWindows:
    """The training batches, as a function of the seed and the step alone.

    As in the published code, the last `len(stream) % columns` tokens are left out. With `shuffle`,
    each epoch has the records in a new order or, in a long text, each column rotated anew.

    Attributes:
      variable: whether batches differ in length.
      longest: the most time steps that a batch has.
    """

    def __init__(
        self, stream: Stream, columns: int, length: int, variable: bool, shuffle: bool, seed: int
    ) -> None:
        self._stream, self._columns, self._height = stream, columns, len(stream) // columns
        self._length, self.variable, self._shuffle, self._seed = length, variable, shuffle, seed
        self.longest = round(length * _LONGEST) if variable else length
        padded = (5 * math.ceil(round(length * share, 6) / 5) for share in _PADDED_LENGTHS)
        padded = (min(max(n, _MIN_PADDED_LENGTH), self.longest) for n in padded)
        self._padded_lengths = sorted(padded) if variable else [length]
        self._records = None
        if shuffle and stream.ends is not None and len(stream.ends):
            self._records = ShuffledRecords(stream.ends, seed)
        self._first_steps = [0]  # of each epoch of variable lengths, as far as has been asked
        self._fixed_steps = math.ceil(self._height / length)
        self._plan = functools.lru_cache(maxsize=2)(self._draw_plan)

    def first_step(self, epoch: int) -> int:
        """The number of steps before an epoch."""
        if not self.variable:
            return epoch * self._fixed_steps
        while len(self._first_steps) <= epoch:
            edges, _ = self._plan(len(self._first_steps) - 1)
            self._first_steps.append(self._first_steps[-1] + len(edges) - 1)
        return self._first_steps[epoch]

    def epoch_at(self, step: int) -> int:
        """The epoch that a step falls in, both counted from 0."""
        if not self.variable:
            return step // self._fixed_steps
        while self._first_steps[-1] <= step:
            self.first_step(len(self._first_steps))
        return bisect.bisect_right(self._first_steps, step) - 1

    def batch_at(self, step: int) -> Batch:
        """A step's window, with its real `length`, and whether to `reset` the carried state."""
        epoch = self.epoch_at(step)
        index, (edges, offsets_B1) = step - self.first_step(epoch), self._plan(epoch)
        start, drawn = int(edges[index]), int(edges[index + 1] - edges[index])
        length = min(drawn, self._height - start)
        times_T = np.arange(next(n for n in self._padded_lengths if n >= length))
        positions_BT = (start + offsets_B1 + times_T) % self._height
        positions_BT += self._height * np.arange(self._columns)[:, None]
        is_real_BT = np.broadcast_to(times_T < length, positions_BT.shape)
        order = functools.partial(self._records.source_of, epoch) if self._records else np.asarray
        return Batch(
            rows=window_at(self._stream, positions_BT, is_real_BT, order),
            shared={"length": np.int32(length), "reset": np.bool(index == 0)},
            # The published code scales by the drawn length, though an epoch's end cuts it short.
            rate_scale=(drawn if self.variable else length) / self._length,
        )

    def _draw_plan(self, epoch: int) -> tuple[range | np.ndarray, np.ndarray]:
        """Where an epoch's windows start and would end, and how far each column is rotated."""
        bits = np.random.PCG64([self._seed, epoch])
        random = np.random.Generator(bits)
        offsets_B1 = random.integers(self._height, size=(self._columns, 1))
        if self._records or not self._shuffle:  # drawn all the same, for the lengths' sake
            offsets_B1 = np.zeros_like(offsets_B1)
        if not self.variable:
            return range(0, self._height + self._length, self._length), offsets_B1
        # Stored runs drew a chance for every window that could fit, and only then the lengths.
        later = np.random.Generator(
            copy.deepcopy(bits).advance(self._height // SHORTEST_WINDOW + 1)
        )
        edges = np.zeros(1, int)
        while edges[-1] < self._height:
            is_short = random.random(self._fixed_steps) < _SHORT_CHANCE
            means = np.where(is_short, self._length / 2, self._length)
            lengths = later.normal(means, self._length * _SPREAD).astype(int)
            lengths = lengths.clip(SHORTEST_WINDOW, self.longest)
            edges = np.append(edges, edges[-1] + np.cumsum(lengths))
        return edges[: np.searchsorted(edges, self._height) + 1], offsets_B1
