"""A corpus in the token store, and the streams of token ids that a model reads from it."""

import abc
import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from adv_core.data.text import SPLITS
from adv_core.storage import write_json
from adv_lm.data.store import Store, writing
from adv_lm.tokenizers.words import EOS_ID

Texts = Iterable[Iterable[str]]  # each one as its lines

_ABOUT = "about.json"
_TOKENS_PER_PASS = 1 << 22  # NumPy widens ids to count them, so a long stream goes in pieces
_PIECES_PER_LINE, _MIN_PIECE_LENGTH = 50, 20  # for a line that is too long


@dataclasses.dataclass(frozen=True)
class Stream:
    """One split's tokens under a vocabulary. Index it with an array of positions.

    Attributes:
      raw: ids into the text's own word list, perhaps memory-mapped.
      lookup: the vocabulary's id for each of those.
      unknown: how many tokens were words outside the vocabulary. A literal `<unk>` is inside it.
      start_id: the token that the first is predicted from.
      sizes: [V] each token's length in bytes, under a lossless tokenizer.
    """

    raw: np.ndarray
    lookup: np.ndarray
    unknown: int = 0
    start_id: int = EOS_ID
    sizes: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.raw)

    def __getitem__(self, positions: np.ndarray | slice) -> np.ndarray:
        return self.lookup[self.raw[positions]]

    def head(self, tokens: int | None) -> "Stream":
        """The first tokens; all of them for None."""
        return dataclasses.replace(self, raw=self.raw[:tokens])

    def counts(self, vocab_size: int) -> np.ndarray:
        """[V] how often each id occurs."""
        return count_ids(self, vocab_size)


def count_ids(ids: Stream | np.ndarray, size: int) -> np.ndarray:
    """Returns [size] how often each id occurs."""
    counts = np.zeros(size, np.int64)
    for start in range(0, len(ids), _TOKENS_PER_PASS):
        counts += np.bincount(ids[start : start + _TOKENS_PER_PASS], minlength=size)
    return counts


class Lines(NamedTuple):
    """What holding out needs to know of each line of a text."""

    lengths: np.ndarray  # [N] in the text's unit, with the line's end
    keys: np.ndarray  # [N] equal for lines of the same words, in any case
    words: np.ndarray  # [N] how many


def line_edges(is_end: np.ndarray, max_length: int) -> np.ndarray:
    """[N + 1] where each line starts, and the last ends. A line that is too long is cut up.

    >>> line_edges(np.array([0, 1, 0, 0, 0, 0, 1]), max_length=3).tolist()
    [0, 2, 5, 7]
    """
    edges = np.union1d(np.flatnonzero(is_end) + 1, [0, len(is_end)])
    too_long = np.flatnonzero(np.diff(edges) > max_length)
    step = min(max_length, max(_MIN_PIECE_LENGTH, max_length // _PIECES_PER_LINE))
    cuts = [np.arange(edges[line], edges[line + 1], step) for line in too_long]
    return np.unique(np.concatenate([edges, *cuts]))


@dataclasses.dataclass(frozen=True)
class Text(abc.ABC):
    """A corpus before a tokenizer is chosen. A subclass says what the stores' values are.

    Attributes:
      splits: each split's records, or else the stretches of a long text, with their lines' ends.
      has_records: whether the sequences are records, each of which gets the end token.
      words: what the values stand for, unless they are bytes.
      notes: for the user, on the splits' overlap.
      fingerprint: a hash of the splits, the same however their source stored them.
      unit: what to call the values.
      dtype: their type.
    """

    splits: dict[str, Store]
    has_records: bool = False
    words: list[str] = dataclasses.field(default_factory=list)
    notes: Sequence[str] = ()
    fingerprint: str = ""

    unit: ClassVar[str]
    dtype: ClassVar[type]

    @classmethod
    def write(cls, folder: Path, splits: Mapping[str, Texts]) -> Self:
        """Reads each split's texts once, a line at a time, into stores in a folder."""
        word_ids: dict[str, int] = {}
        for split, texts in splits.items():
            with writing(folder / split, cls.dtype) as writer:
                for lines in texts:
                    for line in lines:
                        writer.write(cls.spell(line, word_ids))
                    writer.end()
        return cls({split: Store.open(folder / split) for split in splits}, words=list(word_ids))

    def rewrite(self, folder: Path, splits: Mapping[str, Iterable[np.ndarray]]) -> Self:
        """Returns a corpus of these sequences of this one's values, with its stores in a folder."""
        for split, sequences in splits.items():
            with writing(folder / split, self.dtype) as writer:
                for sequence in sequences:
                    writer.write(sequence)
                    writer.end()
        stores = {split: Store.open(folder / split) for split in splits}
        return dataclasses.replace(self, splits=stores)

    def save_description(self, folder: Path, notes: Sequence[str]) -> None:
        """Writes all that `open` needs beside the stores."""
        about = {"has_records": self.has_records, "words": self.words, "notes": notes}
        write_json(folder / _ABOUT, about | {"fingerprint": self._hash()})

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Returns the corpus in a folder, memory-mapped."""
        stores = {split: Store.open(folder / split) for split in SPLITS}
        return cls(stores, **json.loads((folder / _ABOUT).read_bytes()))

    def examples(self, split: str) -> Iterator[str]:
        """Yields a split's records or, from a long text, its lines."""
        for sequence in self.splits[split]:
            if self.has_records:
                yield self.decode(sequence).removesuffix("\n")
                continue
            ends = np.flatnonzero(self.is_line_end(sequence))
            for line in np.split(sequence, ends + 1):
                if len(line):
                    yield self.decode(line).removesuffix("\n")

    def cut(self, values: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns each position, moved back to where the values may be cut."""
        return positions

    @staticmethod
    @abc.abstractmethod
    def spell(line: str, word_ids: dict[str, int]) -> bytes | Sequence[int]:
        """Returns the values of a line and its end. New words are added to `word_ids`."""

    @abc.abstractmethod
    def decode(self, values: np.ndarray) -> str:
        """Returns the text that values spell."""

    @abc.abstractmethod
    def is_line_end(self, values: np.ndarray) -> np.ndarray:
        """Returns whether each value ends a line."""

    @abc.abstractmethod
    def has_words(self, split: str) -> bool:
        """Returns whether a split is more than white space."""

    @abc.abstractmethod
    def lines(self, values: np.ndarray, max_length: int) -> Lines:
        """Returns values as lines. One of over `max_length` is cut into pieces."""

    @abc.abstractmethod
    def stream(self, split: str, tokenizer: Any) -> Stream:
        """Returns a split in a tokenizer's ids."""

    def _hash(self) -> str:
        stores = [self.splits[split] for split in SPLITS]
        sizes = [len(store.values) for store in stores]
        sha = hashlib.sha256(json.dumps([self.words, sizes] if self.words else sizes).encode())
        for store in stores:
            sha.update(store.values.data)
            if self.has_records:
                sha.update(store.ends.data)
        return sha.hexdigest()[:24]
