"""A parallel corpus on disk, as text and as subword ids. It is written and read as a stream."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from adv_core.data.cache import cached, draft_folder
from adv_core.data.splits import Share, copy_key, hold_out_sample
from adv_core.data.text import SPLITS, normalise
from adv_core.errors import UserError
from adv_core.storage import digest, write_json
from adv_lm.data import records
from adv_lm.data.rows import Examples
from adv_lm.data.store import Store, values_file, write_in_shards
from adv_lm.tokenizers.subwords import Subwords, plain_spaces, tidy

Pair = tuple[str, str]

_HELD_OUT = Share(0.05, limit=1000)  # for each of validation and test
_SIDES = ("source", "target")
_MAX_PAIRS_FOR_SUBWORDS = 500_000  # SentencePiece holds its text in memory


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
        cls,
        folder: Path,
        splits: Mapping[str, Iterable[Pair]],
        name: str,
        hold_out: str,
        tidy_target: Callable[[str], str] = tidy,
    ) -> "Pairs":
        """Stores a source's splits. Missing ones are drawn from "train", whatever the seed.

        Args:
          folder: an empty folder.
          splits: the source's.
          name: the source, for messages.
          hold_out: "distinct" keeps pairs of one source sentence on one side, and "rows" does not.
          tidy_target: `tidy`, or `plain_spaces` to drop a target's typographic spaces too.
        """

        def spell(pair: Pair) -> str:
            return normalise(f"{plain_spaces(pair[0])}\t{tidy_target(pair[1])}\n")

        with draft_folder("pairs") as scratch:
            given = records.store_examples(splits, spell, scratch, name, "pairs")
            draw = functools.partial(_draw, hold_out)
            stores, notes = records.deal(given, folder, _source_key, draw, "source sentences")
        about = {
            "counts": {split: len(store) for split, store in stores.items()},
            "held_out": [split for split in SPLITS if split not in splits],
            "fingerprint": digest(values_file(folder / split) for split in SPLITS),
            "notes": notes,
        }
        write_json(folder / "about.json", about)
        return cls.load(folder)

    def read(self, split: str) -> Iterator[Pair]:
        """Yields a split's pairs, in order."""
        return map(_pair, Store.open(self.folder / split))

    def pick(self, rows: Iterable[int]) -> Iterator[Pair]:
        """Yields some training pairs, in their order, and reads no others."""
        return map(_pair, Store.open(self.folder / "train").pick(rows))

    def sample(self, size: int) -> Iterator[Pair]:
        """Yields at most so many training pairs, at even distances."""
        return self.pick(range(0, self.counts["train"], math.ceil(self.counts["train"] / size)))

    def learn_subwords(self, size: int, lowercase: bool) -> Subwords:
        """Fits subwords to both sides of the training pairs, or to an even sample of many."""

        def write(folder: Path) -> None:
            sample = self.sample(_MAX_PAIRS_FOR_SUBWORDS)
            Subwords.fit(itertools.chain.from_iterable(sample), size, lowercase).save(folder)

        folder = cached("subwords", [], (self.fingerprint, size, lowercase), write)
        return Subwords.load(folder, lowercase)

    def encode(self, split: str, subwords: Subwords) -> Examples:
        """A split's ids, memory-mapped from the cache. Each sentence is closed by its end token."""
        store, dtype = Store.open(self.folder / split), np.min_scalar_type(len(subwords))

        def write_shard(side: int, rows: slice, folder: Path) -> None:
            encoded = (subwords.encode(texts) for texts in _side(store, side, rows))
            Store.write(folder, dtype, ([ids] for some in encoded for ids in some))

        def write(folder: Path) -> None:
            for side, name in enumerate(_SIDES):
                title = f"Tokenising the {split} split's {name}s"
                write_side = functools.partial(write_shard, side)
                write_in_shards(folder / name, dtype, title, store.shards(), write_side)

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


def _draw(hold_out: str, keys: np.ndarray, missing: list[str]) -> records.Drawn:
    """Draws among all pairs, as stored runs did. "rows" ignores copies, and draws any pair."""
    if hold_out == "rows":
        keys = np.arange(len(keys))
    masks = hold_out_sample(keys, keys != records.BLANK, missing, _HELD_OUT)
    return {split: np.flatnonzero(masks[split]) for split in missing}


def _side(store: Store, side: int, rows: slice) -> Iterator[list[str]]:
    """Yields the sources or the targets of some rows, a part at a time."""
    for _, part in store.parts(rows):
        yield part.values.tobytes().decode().replace("\n", "\t").split("\t")[side:-1:2]


def _pair(line: np.ndarray) -> Pair:
    source, target = line[:-1].tobytes().decode().split("\t")
    return source, target


def _source_key(line: np.ndarray) -> int:
    """A pair's key is its source's. One with an empty side is no example."""
    source, target = _pair(line)
    return copy_key(source) if target.strip() else records.BLANK
