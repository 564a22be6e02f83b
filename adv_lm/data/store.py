"""The token store: sequences of integers, written as a stream and memory-mapped.

It holds both tasks' corpora, as bytes or word ids, and then again as a tokenizer's ids. A store is
a folder with the values end to end, and where each sequence ends.
"""

import array
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import DTypeLike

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
    def open(cls, folder: Path) -> Self:
        """Returns the store that `writing` left in a folder, memory-mapped."""
        (path,) = folder.glob("values.*")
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

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.starts[index] : self.ends[index]]

    def __iter__(self) -> Iterator[np.ndarray]:
        start = 0
        for end in self.ends:
            yield self.values[start:end]
            start = end


class Writer:
    """Adds sequences to a store's file. Only their ends stay in memory."""

    def __init__(self, file: IO[bytes], dtype: DTypeLike) -> None:
        self._file, self._dtype = file, np.dtype(dtype)
        self._size = 0
        self.ends = array.array("q")

    def write(self, values: bytes | Sequence[int] | np.ndarray) -> None:
        """Adds values to the current sequence. `bytes` are for a store of `uint8`."""
        if isinstance(values, bytes):
            self._file.write(values)
        else:
            self._file.write(np.ascontiguousarray(values, self._dtype).data)
        self._size += len(values)

    def end(self) -> None:
        """Ends the current sequence."""
        self.ends.append(self._size)

    def extend(self, store: Store) -> None:
        """Adds all of another store's sequences."""
        self.ends.frombytes((self._size + store.ends).astype(np.int64).tobytes())
        self.write(store.values)


@contextlib.contextmanager
def writing(folder: Path, dtype: DTypeLike) -> Iterator[Writer]:
    """Yields a writer, whose sequences become a store in `folder`."""
    folder.mkdir(exist_ok=True)
    with (folder / f"values.{np.dtype(dtype).name}").open("wb") as file:
        writer = Writer(file, dtype)
        yield writer
    np.save(folder / _ENDS, np.frombuffer(writer.ends, np.int64))
