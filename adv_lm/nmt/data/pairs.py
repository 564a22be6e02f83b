"""A parallel corpus on disk, as text and as subword ids. It is written and read as a stream."""

import array
import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from adv_core.data.cache import cached, draft_folder
from adv_core.data.splits import Share, copy_key, describe_overlap, hold_out_sample
from adv_core.data.text import SPLITS, normalise
from adv_core.errors import UserError
from adv_core.storage import digest, write_json
from adv_lm.data.rows import Examples
from adv_lm.data.store import Store, values_file
from adv_lm.tokenizers.subwords import Subwords, plain_spaces, tidy

Pair = tuple[str, str]

_HELD_OUT = Share(0.05, limit=1000)  # for each of validation and test
_SIDES = ("source", "target")
_PAIRS_PER_BLOCK, _TEXTS_PER_PASS = 1000, 20_000
_MAX_PAIRS_FOR_SUBWORDS = 500_000  # SentencePiece holds its text in memory
_INCOMPLETE = 0  # the key of a pair with an empty side


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Three splits of tidied sentence pairs. Each is a store of UTF-8 lines: source, tab, target.

    Only targets keep typographic spaces: a source means the same however its spaces were typed.

    Attributes:
      folder: where they are.
      counts: the pairs in each split.
      held_out: the splits that the source lacked, and that were taken from its training pairs.
      fingerprint: a hash of the pairs, the same however the source stored them.
      notes: for the user, on the splits' overlap.
    """

    folder: Path
    counts: dict[str, int]
    held_out: list[str]
    fingerprint: str
    notes: list[str]

    @classmethod
    def load(cls, folder: Path) -> "Pairs":
        """Opens the corpus that `write` left in a folder."""
        return cls(folder, **json.loads((folder / "about.json").read_bytes()))

    @classmethod
    def write(
        cls, folder: Path, splits: Mapping[str, Iterable[Pair]], name: str, hold_out: str
    ) -> "Pairs":
        """Stores a source's splits. Missing ones are drawn from "train", whatever the seed.

        Args:
          folder: an empty folder.
          splits: the source's.
          name: the source, for messages.
          hold_out: "distinct" keeps pairs of one source sentence on one side, and "rows" does not.
        """
        held_out, keys = [split for split in SPLITS if split not in splits], {}
        with draft_folder("pairs") as whole:
            for split, pairs in splits.items():
                is_divided = split == "train" and held_out
                keys[split] = _write(whole if is_divided else folder / split, pairs)
                if not len(keys[split]):
                    raise UserError(f"{name} has no {split} pairs.")
            if held_out:
                keys |= _divide(Store.open(whole), keys["train"], folder, held_out, hold_out)
        complete = {split: own[own != _INCOMPLETE] for split, own in keys.items()}
        about = {
            "counts": {split: len(own) for split, own in keys.items()},
            "held_out": held_out,
            "fingerprint": digest(values_file(folder / split) for split in SPLITS),
            "notes": describe_overlap(complete, "source sentences"),
        }
        write_json(folder / "about.json", about)
        return cls.load(folder)

    def read(self, split: str) -> Iterator[Pair]:
        """Yields a split's pairs, in order."""
        store = Store.open(self.folder / split)
        for block in np.split(store.values, store.ends[::_PAIRS_PER_BLOCK]):
            sides = block.tobytes().decode().replace("\n", "\t").split("\t")[:-1]
            yield from zip(sides[::2], sides[1::2], strict=True)

    def learn_subwords(self, size: int, lowercase: bool) -> Subwords:
        """Fits subwords to both sides of the training pairs, or to an even sample of many."""

        def write(folder: Path) -> None:
            stride = math.ceil(self.counts["train"] / _MAX_PAIRS_FOR_SUBWORDS)
            sample = itertools.islice(self.read("train"), 0, None, stride)
            Subwords.fit(itertools.chain.from_iterable(sample), size, lowercase).save(folder)

        folder = cached("subwords", [], (self.fingerprint, size, lowercase), write)
        return Subwords.load(folder, lowercase)

    def encode(self, split: str, subwords: Subwords) -> Examples:
        """A split's ids, memory-mapped from the cache. Each sentence is closed by its end token."""

        def ids(side: int) -> Iterator[list[list[int]]]:
            texts = (pair[side] for pair in self.read(split))
            while some := list(itertools.islice(texts, _TEXTS_PER_PASS)):
                yield from ([one] for one in subwords.encode(some))

        def write(folder: Path) -> None:
            for side, name in enumerate(_SIDES):
                Store.write(folder / name, np.min_scalar_type(len(subwords)), ids(side))

        settings = self.fingerprint, split, subwords.model, subwords.lowercase, _SIDES
        folder = cached("subword_ids", [], settings, write)
        return Examples(**{name: Store.open(folder / name) for name in _SIDES})


def aligned(
    sources: Iterable[str], targets: Iterable[str], source_name: object, target_name: object
) -> Iterator[Pair]:
    """Pairs two texts line by line. Blank lines after the last pair do not count."""
    counts, blanks, is_unequal = [0, 0], 0, False
    for pair in itertools.zip_longest(sources, targets):
        counts = [count + (line is not None) for count, line in zip(counts, pair, strict=True)]
        if not any(line and line.strip() for line in pair):
            blanks += 1
        elif None in pair:
            is_unequal = True
        else:
            yield from itertools.repeat(("", ""), blanks)
            yield pair
            blanks = 0
    if is_unequal:
        raise UserError(
            f"{source_name} has {counts[0]:,} lines, but {target_name} has {counts[1]:,}. "
            "Each line needs its translation on the same line of the other."
        )


def _divide(
    whole: Store, keys: np.ndarray, folder: Path, missing: list[str], hold_out: str
) -> dict[str, np.ndarray]:
    """Writes the missing splits and train, and returns their keys. "rows" draws any pair."""
    if hold_out == "rows":
        masks = hold_out_sample(np.arange(len(keys)), np.full(len(keys), True), missing, _HELD_OUT)
    else:
        masks = hold_out_sample(keys, keys != _INCOMPLETE, missing, _HELD_OUT)
    for split, mask in masks.items():
        Store.write(folder / split, np.uint8, ([one] for one in itertools.compress(whole, mask)))
    return {split: keys[mask] for split, mask in masks.items()}


def _write(folder: Path, pairs: Iterable[Pair]) -> np.ndarray:
    """Writes pairs, and returns the `copy_key` of each one's source."""
    keys = array.array("q")

    def line(source: str, target: str) -> list[bytes]:
        is_complete = source.strip() and target.strip()
        keys.append(copy_key(normalise(source)) if is_complete else _INCOMPLETE)
        return [normalise(f"{plain_spaces(source)}\t{tidy(target)}\n").encode()]

    Store.write(folder, np.uint8, itertools.starmap(line, pairs))
    return np.asarray(keys)
