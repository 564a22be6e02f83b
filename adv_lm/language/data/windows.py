"""Cutting a stream into columns, and columns into windows of time steps.

A window holds `targets` [B, T], the `inputs` that precede them, and `weights`, which are 1 for a
real token to score, and 0 for padding and for what is there only as context.
"""

import bisect
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from adv_core.state import Batch
from adv_lm.language.config import SHORTEST_WINDOW
from adv_lm.language.data.text import Stream

Window = dict[str, Any]  # NumPy arrays here, and JAX arrays in compiled code

# The published lengths, N(70, 5) or one time in twenty N(35, 5), as shares of the mean length.
_SPREAD, _SHORT_CHANCE, _LONGEST = 5 / 70, 0.05, 90 / 70
_PADDED_LENGTHS = (40 / 70, 65 / 70, 1, 75 / 70, 80 / 70, _LONGEST)  # each is compiled once
_MIN_PADDED_LENGTH = 20  # a shorter shape saves less than its compilation costs


def window_at(stream: Stream, positions_BT: np.ndarray, is_real_BT: np.ndarray) -> Window:
    """The window whose targets stand at these positions of the stream."""
    positions_BT = np.where(is_real_BT, positions_BT, 0)
    inputs_BT = np.where(positions_BT > 0, stream[positions_BT - 1], stream.start_id)
    return {
        "inputs": inputs_BT.astype(np.int32),
        "targets": stream[positions_BT],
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
    height = math.ceil(len(stream) / columns)
    for start, old in spans(height, length, overlap):
        times_T = np.arange(start, start + length)
        positions_BT = height * np.arange(columns)[:, None] + times_T
        window = window_at(stream, positions_BT, (times_T < height) & (positions_BT < len(stream)))
        window["weights"][:, :old] = 0
        yield window


class TrainingWindows:
    """The training batches, as a function of the seed and the step alone.

    As in the published code, the last `len(stream) % columns` tokens are left out.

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
        self._first_steps = [0]  # of each epoch, as far as has been asked
        self._plan = functools.lru_cache(maxsize=2)(self._draw_plan)

    def first_step(self, epoch: int) -> int:
        """The number of steps before an epoch."""
        while len(self._first_steps) <= epoch:
            edges, _ = self._plan(len(self._first_steps) - 1)
            self._first_steps.append(self._first_steps[-1] + len(edges) - 1)
        return self._first_steps[epoch]

    def epoch_at(self, step: int) -> int:
        """The epoch that a step falls in, both counted from 0."""
        while self._first_steps[-1] <= step:
            self.first_step(len(self._first_steps))
        return bisect.bisect_right(self._first_steps, step) - 1

    def batch_at(self, step: int) -> Batch:
        """A step's window, with its real `length`, and whether to `reset` the carried state."""
        epoch = self.epoch_at(step)
        index, (edges, offsets_B1) = step - self.first_step(epoch), self._plan(epoch)
        drawn = int(edges[index + 1] - edges[index])
        length = min(drawn, self._height - int(edges[index]))
        times_T = np.arange(next(n for n in self._padded_lengths if n >= length))
        positions_BT = (edges[index] + offsets_B1 + times_T) % self._height
        positions_BT += self._height * np.arange(self._columns)[:, None]
        is_real_BT = np.broadcast_to(times_T < length, positions_BT.shape)
        return Batch(
            rows=window_at(self._stream, positions_BT, is_real_BT),
            shared={"length": np.int32(length), "reset": np.bool(index == 0)},
            # The published code scales by the drawn length, though an epoch's end cuts it short.
            rate_scale=(drawn if self.variable else length) / self._length,
        )

    def _draw_plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Where an epoch's windows start and would end, and how far each column is rotated."""
        random = np.random.default_rng([self._seed, epoch])
        offsets_B1 = random.integers(self._height, size=(self._columns, 1))
        if not self._shuffle:  # drawn all the same, so that the lengths do not depend on shuffling
            offsets_B1 = np.zeros_like(offsets_B1)
        lengths = np.full(self._height // SHORTEST_WINDOW + 1, self._length)
        if self.variable:
            means = np.where(random.random(len(lengths)) < _SHORT_CHANCE, lengths / 2, lengths)
            lengths = random.normal(means, self._length * _SPREAD).astype(int)
        edges = np.cumsum(lengths.clip(SHORTEST_WINDOW, self.longest))
        return np.array([0, *edges[: np.searchsorted(edges, self._height) + 1]]), offsets_B1
