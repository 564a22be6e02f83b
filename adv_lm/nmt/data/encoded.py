"""Sentence pairs as subword ids, cached and memory-mapped."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from adv_core.data import cache
from adv_lm.data.store import Store, writing
from adv_lm.nmt.data.pairs import Pairs
from adv_lm.tokenizers.subwords import Subwords

_MAX_PAIRS_FOR_SUBWORDS = 500_000  # SentencePiece holds its text in memory
_PAIRS_PER_PASS = 10_000


class Encoded:
    """Pairs of id sequences, each closed by EOS. In the store, a target follows its source.

    Attributes:
      lengths: [N, 2] of each pair's source and target.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.lengths = store.lengths.reshape(-1, 2)

    @classmethod
    def of(cls, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]) -> "Encoded":
        """Builds the pairs from sequences in memory."""
        sides = [side for pair in zip(sources, targets, strict=True) for side in pair]
        return cls(Store.of(sides))

    @classmethod
    def cached(cls, pairs: Pairs, split: str, subwords: Subwords, lowercase: bool) -> "Encoded":
        """A split under these subwords, encoded a piece at a time on first use."""

        def write(folder: Path) -> None:
            stream = pairs.read(split)
            with writing(folder, np.min_scalar_type(len(subwords))) as store:
                while some := list(itertools.islice(stream, _PAIRS_PER_PASS)):
                    sides = list(itertools.chain.from_iterable(some))
                    store.extend(Store.of(subwords.encode(sides)))

        settings = pairs.fingerprint, split, subwords.model, lowercase
        return cls(Store.open(cache.cached("subword_ids", [], settings, write)))

    def gather(self, pairs: np.ndarray, side: int, positions: np.ndarray) -> np.ndarray:
        """The id at each of `positions` in each of `pairs`; `side` 0 is the source."""
        return self._store.values[self._store.starts[2 * pairs + side] + positions]

    def __len__(self) -> int:
        return len(self.lengths)


def learn_subwords(pairs: Pairs, size: int, lowercase: bool) -> Subwords:
    """Fits subwords to both sides of the training pairs, or to an even sample of many."""

    def write(folder: Path) -> None:
        stride = math.ceil(pairs.counts["train"] / _MAX_PAIRS_FOR_SUBWORDS)
        sample = itertools.islice(pairs.read("train"), 0, None, stride)
        subwords = Subwords.fit(itertools.chain.from_iterable(sample), size, lowercase)
        (folder / "subwords.model").write_bytes(subwords.model)

    folder = cache.cached("subwords", [], (pairs.fingerprint, size, lowercase), write)
    return Subwords((folder / "subwords.model").read_bytes(), lowercase)
