"""The token store: sequences of integers, written as a stream and memory-mapped.

It holds both tasks' corpora, as bytes or word ids, and then again as a tokenizer's ids. A store is
a folder with the values end to end, and where each sequence ends.
"""

import array
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

Piece = bytes | Sequence[int] | np.ndarray  # `bytes` are for a store of `uint8`

_ENDS = "ends.npy"


@dataclasses.dataclass(frozen=True)
class Store:
    """Sequences of integers. Indexing gives one of them.

    >>> store = Store.of([[7, 8], [], [9]])
    >>> len(store), store[2].tolist(), store.lengths.tolist(), store.values.tolist()
    (3, [9], [2, 0, 1], [7, 8, 9])

    Attributes:
      values: all sequences, end to end.
      ends: [N] where each one ends in `values`.
    """

    values: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]], dtype: DTypeLike = np.int32) -> Self:
        """Returns a store in memory."""
        values = np.fromiter(itertools.chain.from_iterable(sequences), dtype)
        return cls(values, np.cumsum([len(one) for one in sequences], dtype=np.int64))

    @classmethod
    def write(cls, folder: Path, dtype: DTypeLike, sequences: Iterable[Iterable[Piece]]) -> Self:
        """Writes sequences, each given in pieces, to a folder. Only their ends stay in memory."""
        folder.mkdir(exist_ok=True)
        ends, size = array.array("q"), 0
        with (folder / f"values.{np.dtype(dtype).name}").open("wb") as file:
            for pieces in sequences:
                for piece in pieces:
                    if isinstance(piece, bytes):
                        file.write(piece)
                    else:
                        file.write(np.ascontiguousarray(piece, dtype).data)
                    size += len(piece)
                ends.append(size)
        np.save(folder / _ENDS, np.frombuffer(ends, np.int64))
        return cls.open(folder)

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Returns the store that `write` left in a folder, memory-mapped."""
        path = values_file(folder)
        dtype = np.dtype(path.suffix.removeprefix("."))
        ends = np.asarray(np.load(folder / _ENDS, mmap_mode="r"))
        if not path.stat().st_size:  # an empty file cannot be mapped
            return cls(np.zeros(0, dtype), ends)
        return cls(np.asarray(np.memmap(path, dtype, "r")), ends)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """[N] each sequence's length."""
        return np.diff(self.ends, prepend=0)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """[N] where each sequence starts in `values`."""
        return self.ends - self.lengths

    def without_first(self, count: int) -> Self:
        """Returns a store in memory, with the first values of every sequence left out."""
        dropped = (self.starts[:, None] + np.arange(count)).ravel()
        return type(self)(np.delete(self.values, dropped), np.cumsum(self.lengths - count))

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.starts[index] : self.ends[index]]

    def __iter__(self) -> Iterator[np.ndarray]:
        start = 0
        for end in self.ends:
            yield self.values[start:end]
            start = end


def values_file(folder: Path) -> Path:
    """Returns the file with the values of the store in a folder."""
    (path,) = folder.glob("values.*")
    return path
