"""The token store: sequences of integers, written as a stream and memory-mapped.

It holds both tasks' corpora, as bytes or word ids, and then again as a tokenizer's ids. A store is
a folder with the values end to end, and where each sequence ends.

A mapped page counts as the process's memory once it has been touched. So a pass over a store goes
through `blocks` or `Store.parts`, which give the pages back.
"""

import contextlib
import dataclasses
import functools
import itertools
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from adv_core.data import shards

Piece = bytes | Sequence[int] | np.ndarray  # `bytes` are for a store of `uint8`

BLOCK = 1 << 20  # values

_ENDS = "ends.int64"
_FEW_VALUES = 1 << 14  # to give back the pages of these would cost more than to read them


@dataclasses.dataclass(frozen=True)
class Store:
    """Sequences of integers. Indexing gives one of them.

    >>> store = Store.of([[7, 8], [], [9]])
    >>> len(store), store[2].tolist(), store.lengths.tolist(), store.values.tolist()
    (3, [9], [2, 0, 1], [7, 8, 9])

    Attributes:
      values: all sequences, end to end.
      ends: [N] where each one ends in `values`.
      folder: where it is mapped from. It is then pickled as that path.
      skipped: how many values at the start of each sequence are no part of it.
    """

    values: np.ndarray
    ends: np.ndarray
    folder: Path | None = None
    skipped: int = 0

    @classmethod
    def of(cls, sequences: Sequence[Piece], dtype: DTypeLike = np.int32) -> Self:
        """Returns a store in memory."""
        values = np.fromiter(itertools.chain.from_iterable(sequences), dtype)
        return cls(values, np.cumsum([len(one) for one in sequences], dtype=np.int64))

    @classmethod
    def write(cls, folder: Path, dtype: DTypeLike, sequences: Iterable[Iterable[Piece]]) -> Self:
        """Writes sequences, each given in pieces, to a folder."""
        with Writer(folder, dtype) as writer:
            for pieces in sequences:
                for piece in pieces:
                    writer.add(piece)
                writer.end()
        return cls.open(folder)

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Returns the store in a folder, memory-mapped."""
        return cls(_mapped(values_file(folder)), _mapped(folder / _ENDS), folder)

    @property
    def lengths(self) -> np.ndarray:
        """[N] each sequence's length."""
        return np.diff(self.ends, prepend=0) - self.skipped

    @property
    def starts(self) -> np.ndarray:
        """[N] where each sequence starts in `values`."""
        return self.ends - self.lengths

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the starts and the lengths of some sequences."""
        starts = np.where(rows > 0, self.ends[rows - 1], 0) + self.skipped
        return starts, self.ends[rows] - starts

    def pick(self, rows: Iterable[int]) -> Iterator[np.ndarray]:
        """Yields some sequences, in their order, and reads no others."""
        released = 0
        for row in rows:
            yield self[row]
            if self.ends[row] > released + BLOCK:
                released = self.ends[row]
                release(self.values, self.ends)

    def without_first(self, count: int) -> Self:
        """Returns the store with the first values of every sequence left out."""
        return type(self)(self.values, self.ends, skipped=count)

    def cut_after(self, is_end: Callable[[np.ndarray], np.ndarray], folder: Path) -> Self:
        """Returns the same values, in sequences that end at these. It links to this one's file."""
        assert self.folder
        folder.mkdir(parents=True)
        (folder / values_file(self.folder).name).symlink_to(values_file(self.folder))
        with (folder / _ENDS).open("wb") as file:
            file.writelines(map(np.ndarray.tobytes, ends_in(self.values, is_end)))
            if len(self.values) and not is_end(self.values[-1]):
                file.write(np.int64(len(self.values)).data)
        return self.open(folder)

    def shards(self, size: int | None = None) -> list[slice]:
        """Returns the sequences in runs of about `size` values, or by default a shard's worth."""
        edges = [0]
        while edges[-1] < len(self):
            wanted = self._start(edges[-1]) + (size or shards.SHARD_SIZE)
            edges.append(min(len(self), int(np.searchsorted(self.ends, wanted)) + 1))
            release(self.ends)
        return [slice(start, end) for start, end in itertools.pairwise(edges)] or [slice(0, 0)]

    def parts(self, within: slice = slice(0, None)) -> Iterator[tuple[slice, Self]]:
        """Yields the sequences, or some, in stores of about a block, each after its place."""
        whole = self._part(within) if within.stop is not None else self
        for rows in whole.shards(BLOCK):
            yield slice(within.start + rows.start, within.start + rows.stop), whole._part(rows)
            release(self.values, self.ends)

    def _part(self, rows: slice) -> Self:
        start, end = self._start(rows.start), self._start(rows.stop)
        return type(self)(self.values[start:end], self.ends[rows] - start, None, self.skipped)

    def _start(self, index: int) -> int:
        return int(self.ends[index - 1]) if index else 0

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self._start(index % len(self)) + self.skipped : self.ends[index]]

    def __iter__(self) -> Iterator[np.ndarray]:
        for _, part in self.parts():
            for start, end in zip(part.starts.tolist(), part.ends.tolist(), strict=True):
                yield part.values[start:end]

    def __reduce__(self) -> Any:
        if self.folder:
            return self.open, (self.folder,)
        return type(self), (self.values, self.ends, None, self.skipped)


class Writer(contextlib.ExitStack):
    """Writes a store, within a `with` block.

    A shard's last sequence may be left without an end. It then goes on in the next shard.
    """

    def __init__(self, folder: Path, dtype: DTypeLike) -> None:
        super().__init__()
        folder.mkdir(parents=True, exist_ok=True)
        self._dtype, self._size, self._last_end = np.dtype(dtype), 0, 0
        self._values = self.enter_context((folder / f"values.{self._dtype.name}").open("wb"))
        self._ends = self.enter_context((folder / _ENDS).open("wb"))

    def add(self, piece: Piece) -> None:
        """Adds values to the sequence that is being written."""
        if isinstance(piece, bytes):
            self._values.write(piece)
        else:
            for block in blocks(np.asarray(piece, self._dtype)):
                self._values.write(block.tobytes())
        self._size += len(piece)

    def end(self, keeps_empty: bool = True) -> None:
        """Ends that sequence."""
        if keeps_empty or self._size > self._last_end:
            self._ends.write(self._size.to_bytes(8, sys.byteorder))
            self._last_end = self._size

    def add_sequences(self, store: Store, mask: np.ndarray) -> None:
        """Adds those of a small store's sequences that a mask chooses."""
        self._ends.write((self._size + np.cumsum(store.lengths[mask])).tobytes())
        changes = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        for start, end in np.append(0, store.ends)[changes].reshape(-1, 2).tolist():
            self.add(store.values[start:end])

    def add_shard(self, folder: Path, lookup: np.ndarray | None = None) -> None:
        """Adds the store in a folder, or what a table gives for its values."""
        # It is read and not mapped, since another host may remove it.
        for ends in _read_blocks(folder / _ENDS):
            self._ends.write((self._size + ends).tobytes())
        for values in _read_blocks(values_file(folder)):
            self.add(values if lookup is None else lookup[values])


def write_in_shards(
    folder: Path,
    dtype: DTypeLike,
    title: str,
    jobs: Sequence[Any],
    write: Callable[[Any, Path], object],
) -> Store:
    """Returns the stores of `shards.write_shards`, joined in a folder."""
    with Writer(folder, dtype) as writer:
        for shard in shards.write_shards(title, jobs, write):
            writer.add_shard(shard)
    return Store.open(folder)


def blocks(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yields an array, which may be mapped, in pieces."""
    for start in range(0, len(values), BLOCK):
        yield values[start : start + BLOCK]
        if len(values) > _FEW_VALUES:
            release(values)


def ends_in(values: np.ndarray, is_end: Callable[[np.ndarray], np.ndarray]) -> Iterator[np.ndarray]:
    """Yields, block by block, the positions after the values that are ends."""
    for number, block in enumerate(blocks(values)):
        yield np.flatnonzero(is_end(block)) + 1 + number * BLOCK


def release(*arrays: Any) -> None:
    """Gives back the pages of any that are mapped. They are read again when they are needed."""
    for array in arrays:
        while isinstance(array, np.ndarray):
            array = array.base
        if isinstance(array, mmap.mmap) and hasattr(array, "madvise"):
            array.madvise(mmap.MADV_DONTNEED)


def values_file(folder: Path) -> Path:
    """Returns the file with the values of the store in a folder."""
    for path in folder.glob("values.*"):
        return path
    raise FileNotFoundError(f"{folder} holds no store.")


def _mapped(path: Path) -> np.ndarray:
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.zeros(0, path.suffix[1:])
    return np.asarray(np.memmap(path, path.suffix[1:], "r"))


def _read_blocks(path: Path) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        for block in iter(functools.partial(file.read, BLOCK), b""):
            yield np.frombuffer(block, path.suffix[1:])
