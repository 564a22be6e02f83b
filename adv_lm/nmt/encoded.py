"""Sentence pairs as subword ids, cached and memory-mapped."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from adv_core.storage import digest, replacing
from adv_lm.nmt.pairs import Pairs
from adv_lm.nmt.subwords import Subwords

_MOST_PAIRS_FOR_SUBWORDS = 500_000  # SentencePiece holds its text in memory
_PAIRS_PER_PASS = 10_000


class Encoded:
    """Pairs of id sequences, each closed by EOS.

    Attributes:
      lengths: [N, 2] of each pair's source and target.
    """

    def __init__(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        self._ids, self.lengths = ids, lengths

    @classmethod
    def of(cls, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]) -> "Encoded":
        """From sequences in memory."""
        sides = [side for pair in zip(sources, targets, strict=True) for side in pair]
        ids = np.fromiter(itertools.chain.from_iterable(sides), np.int32)
        return cls(ids, np.array([len(side) for side in sides], np.int32).reshape(-1, 2))

    @classmethod
    def cached(cls, pairs: Pairs, split: str, subwords: Subwords, lowercase: bool) -> "Encoded":
        """A split under these subwords, encoded a piece at a time on first use."""
        folder = pairs.folder / f"ids-{digest([], subwords.model, lowercase)}"
        ids_path, lengths_path = folder / f"{split}.bin", folder / f"{split}.lengths.npy"
        dtype = np.min_scalar_type(len(subwords))
        if not lengths_path.exists():
            lengths, stream = [], pairs.read(split)
            with replacing(ids_path) as draft, draft.open("wb") as file:
                while some := list(itertools.islice(stream, _PAIRS_PER_PASS)):
                    piece = cls.of(*map(subwords.encode, zip(*some, strict=True)))
                    file.write(piece._ids.astype(dtype).tobytes())
                    lengths.append(piece.lengths)
            with replacing(lengths_path) as draft:
                np.save(draft, np.concatenate(lengths))
        return cls(np.asarray(np.memmap(ids_path, dtype, "r")), np.load(lengths_path))

    def gather(self, pairs: np.ndarray, side: int, positions: np.ndarray) -> np.ndarray:
        """The id at each of `positions` in each of `pairs`; `side` 0 is the source."""
        return self._ids[self._starts[pairs, side] + positions]

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.lengths, dtype=np.int64).reshape(-1, 2) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)


def learn_subwords(pairs: Pairs, size: int, lowercase: bool) -> Subwords:
    """Subwords from both sides of the training pairs, or from an even sample of a large corpus."""
    folder = pairs.folder / f"subwords-{digest([], size, lowercase)}"
    if (subwords := Subwords.load(folder, lowercase)) is None:
        stride = math.ceil(pairs.counts["train"] / _MOST_PAIRS_FOR_SUBWORDS)
        sample = itertools.islice(pairs.read("train"), 0, None, stride)
        subwords = Subwords.train(itertools.chain.from_iterable(sample), size, lowercase)
        subwords.save(folder)
    return subwords
