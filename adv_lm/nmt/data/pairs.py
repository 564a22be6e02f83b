"""A parallel corpus on disk, as text. It is written and read as a stream, whatever its size."""

import array
import dataclasses
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from adv_core.data.splits import Share, copy_key, describe_overlap, hold_out_sample
from adv_core.data.text import SPLITS, normalise
from adv_core.errors import UserError
from adv_core.storage import digest
from adv_lm.data.store import Store, writing
from adv_lm.tokenizers.subwords import plain_spaces, tidy

Pair = tuple[str, str]

_HELD_OUT = Share(0.05, limit=1000)  # for each of validation and test
_MIN_PAIRS = 3
_PAIRS_PER_BLOCK = 1000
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
        keys = {split: _write(folder / split, pairs) for split, pairs in splits.items()}
        if empty := [split for split, own in keys.items() if not len(own)]:
            raise UserError(f"{name} has no {empty[0]} pairs.")
        if held_out := [split for split in SPLITS if split not in keys]:
            if (total := len(keys["train"])) < _MIN_PAIRS:
                raise UserError(f"{name} has only {total} pairs, too few to hold some out.")
            whole = (folder / "train").rename(folder / "whole")
            for split, mask in _draw(keys["train"], held_out, hold_out).items():
                own = itertools.compress(_read(whole), mask)
                keys[split] = _write(folder / split, own)
            shutil.rmtree(whole)
        about = {
            "counts": {split: len(own) for split, own in keys.items()},
            "held_out": held_out,
            "fingerprint": digest(folder / split / "values.uint8" for split in SPLITS),
            "notes": describe_overlap(
                {split: own[own != _INCOMPLETE] for split, own in keys.items()}, "source sentences"
            ),
        }
        (folder / "about.json").write_text(json.dumps(about), encoding="utf-8")
        return cls.load(folder)

    def read(self, split: str) -> Iterator[Pair]:
        """A split's pairs, in order."""
        return _read(self.folder / split)


def _draw(keys: np.ndarray, missing: list[str], hold_out: str) -> dict[str, np.ndarray]:
    """A mask for each missing split, and for train. By default only complete pairs are drawn."""
    if hold_out == "rows":
        return hold_out_sample(np.arange(len(keys)), missing, _HELD_OUT)
    is_complete = keys != _INCOMPLETE
    masks = {split: np.full(len(keys), split == "train") for split in (*missing, "train")}
    for split, mask in hold_out_sample(keys[is_complete], missing, _HELD_OUT).items():
        masks[split][is_complete] = mask
    return masks


def _write(folder: Path, pairs: Iterable[Pair]) -> np.ndarray:
    """Writes pairs, and returns the `copy_key` of each one's source."""
    keys = array.array("q")
    with writing(folder, np.uint8) as store:
        for source, target in pairs:
            store.write(normalise(f"{plain_spaces(source)}\t{tidy(target)}\n").encode())
            store.end()
            is_complete = source.strip() and target.strip()
            keys.append(copy_key(normalise(source)) if is_complete else _INCOMPLETE)
    return np.asarray(keys)


def _read(folder: Path) -> Iterator[Pair]:
    store = Store.open(folder)
    for block in np.split(store.values, store.ends[::_PAIRS_PER_BLOCK]):
        sides = block.tobytes().decode().replace("\n", "\t").split("\t")[:-1]
        yield from zip(sides[::2], sides[1::2], strict=True)
