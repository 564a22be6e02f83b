"""Streams of token ids, and a text stored as the ids of its words."""

import array
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adv_core.data.chunks import chunks
from adv_core.data.splits import bytes_key
from adv_core.data.text import SPLITS
from adv_lm.tokenizers.words import EOS, EOS_ID, Words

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
        return _count_ids(self, vocab_size)


def _count_ids(ids: Stream | np.ndarray, size: int) -> np.ndarray:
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
class Text:
    """A corpus before a vocabulary is chosen: all its words, and its splits as ids into them."""

    words: list[str]
    splits: dict[str, np.ndarray]
    notes: Sequence[str] = ()  # for the user, on the splits' overlap

    unit = "tokens"

    @classmethod
    def from_lines(cls, lines: Mapping[str, Iterable[str]]) -> "Text":
        """Reads each split's lines once."""
        ids: dict[str, int] = {}
        splits = {}
        for split, split_lines in lines.items():
            stream = array.array("i")
            for line in split_lines:
                for chunk in chunks(line):
                    stream.extend([ids.setdefault(word, len(ids)) for word in chunk.split()])
                stream.append(ids.setdefault(EOS, len(ids)))
            splits[split] = np.asarray(stream, np.int32)
        return cls(list(ids), splits)

    @classmethod
    def load(cls, folder: Path) -> "Text":
        """Memory-maps the text that `save` wrote."""
        splits = {split: np.load(folder / f"{split}.npy", mmap_mode="r") for split in SPLITS}
        return cls(splits=splits, **json.loads((folder / "lists.json").read_bytes()))

    def save(self, folder: Path) -> None:
        """Writes the words and the ids."""
        for split, ids in self.splits.items():
            np.save(folder / f"{split}.npy", ids)
        lists = {"words": self.words, "notes": self.notes}
        (folder / "lists.json").write_text(json.dumps(lists), encoding="utf-8")

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the tokens, the same however they were stored."""
        sizes = [len(self.splits[split]) for split in SPLITS]
        sha = hashlib.sha256(json.dumps([self.words, sizes]).encode())
        for split in SPLITS:
            sha.update(self.splits[split].data)
        return sha.hexdigest()[:24]

    def counts(self, split: str) -> dict[str, int]:
        """How often each word occurs in a split, for those that do."""
        counts = _count_ids(self.splits[split], len(self.words))
        return {
            word: count for word, count in zip(self.words, counts.tolist(), strict=True) if count
        }

    def has_words(self, split: str) -> bool:
        """Whether a split is more than line ends."""
        return bool(self.counts(split).keys() - {EOS})

    def cut(self, ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The same positions, since a stream of words can be cut anywhere."""
        return positions

    def lines(self, ids: np.ndarray, max_length: int) -> Lines:
        """Some of this text's ids as lines. One of over `max_length` is cut into pieces."""
        edges = line_edges(ids == self.words.index(EOS), max_length)
        caseless: dict[str, int] = {}
        folded = np.array([caseless.setdefault(w.casefold(), len(caseless)) for w in self.words])
        keys = (bytes_key(folded[ids[a:b]].tobytes()) for a, b in itertools.pairwise(edges))
        return Lines(np.diff(edges), np.fromiter(keys, np.int64), np.diff(edges) - 1)

    def stream(self, split: str, vocabulary: Words) -> Stream:
        """A split in a vocabulary's ids."""
        unknown = sum(n for word, n in self.counts(split).items() if word not in vocabulary)
        return Stream(
            self.splits[split], vocabulary.lookup(self.words), unknown, vocabulary.start_id
        )
