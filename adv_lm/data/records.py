"""Dealing out a corpus's records to its three splits: texts, chats and sentence pairs alike.

Each record has a key, which its copies share. The keys lie on disk, and only the held-out records'
are all in memory at once.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adv_core.data import shards, splits
from adv_core.data.cache import draft_folder
from adv_core.data.text import SPLITS
from adv_core.errors import UserError
from adv_lm.data.store import Store, Writer, release, write_in_shards

Drawn = Mapping[str, np.ndarray]  # for each split that was missing, its training rows, in order
KeyOf = Callable[[np.ndarray], int]  # of a record's values

BLANK = splits.copy_key("")  # also the key of any other record that is no example

_MAX_CANDIDATES = 1 << 18  # different records


def store_examples(
    given: Mapping[str, Iterable[Any]],
    spell: Callable[[Any], str],
    folder: Path,
    name: str,
    unit: str,
) -> dict[str, Store]:
    """Returns each split as a store of UTF-8 records, and refuses an empty one.

    Args:
      given: each split's examples, which may be `Sharded`.
      spell: gives an example's record.
      folder: gets a subfolder for each split.
      name: what messages call the source.
      unit: what they call the examples.
    """

    def write(read: Callable[[Any], Iterable[Any]], job: object, shard: Path) -> None:
        Store.write(shard, np.uint8, ([spell(example).encode()] for example in read(job)))

    stores = {}
    for split, examples in given.items():
        if not isinstance(examples, shards.Sharded):
            examples = shards.Sharded([examples], iter)
        title, write_shard = f"Reading the {split} split", functools.partial(write, examples.read)
        stores[split] = write_in_shards(folder / split, np.uint8, title, examples.jobs, write_shard)
        if not len(stores[split]):
            raise UserError(f"{name} has no {split} {unit}.")
    return stores


def deal(
    given: Mapping[str, Store],
    folder: Path,
    key_of: KeyOf,
    draw: Callable[[np.ndarray, list[str]], Drawn],
    unit: str,
    keeps_blanks: bool = True,
) -> tuple[dict[str, Store], list[str]]:
    """Returns all three splits, stored in a folder, and notes on their overlap.

    Args:
      given: the splits that the source has.
      folder: gets a subfolder for each split.
      key_of: gives a record's `copy_key`.
      draw: from the training records' [N] keys and the missing splits, the rows that those take.
      unit: what the notes call the records.
      keeps_blanks: whether the records with the key `BLANK` are stored.
    """
    missing = [split for split in SPLITS if split not in given]

    def store(split: str) -> Iterator[np.ndarray]:
        """Writes a split a part at a time, and yields the keys of its examples."""
        origin = "train" if split in missing else split
        with Writer(folder / split, given[origin].values.dtype) as writer:
            for rows, part in given[origin].parts():
                masks = {name: _mask(own, rows) for name, own in drawn.items() if origin == "train"}
                is_left = ~np.any([np.zeros(len(part), bool), *masks.values()], axis=0)
                is_chosen, own_keys = masks.get(split, is_left), keys[origin][rows]
                is_example = is_chosen & (own_keys != BLANK)
                writer.add_sequences(part, is_chosen if keeps_blanks else is_example)
                yield own_keys[is_example]
                release(own_keys)

    with draft_folder("tokens") as scratch:
        keys = {split: copy_keys(given[split], key_of, scratch / split) for split in given}
        drawn = draw(keys["train"], missing) if missing else {}
        with shards.telling_size("Writing the splits", folder):
            held_out = {split: np.concatenate(list(store(split))) for split in SPLITS[1:]}
            shared, _ = count_uses(held_out.values(), store("train"))
    notes = splits.describe_overlap(held_out | {"train": shared}, unit)
    return {split: Store.open(folder / split) for split in SPLITS}, notes


def copy_keys(store: Store, key_of: KeyOf, folder: Path) -> np.ndarray:
    """Returns [N] each record's key, mapped from a folder that is named after the split."""

    def write(rows: slice, shard: Path) -> None:
        keys = ([key_of(record) for record in part] for _, part in store.parts(rows))
        Store.write(shard, np.int64, [keys])

    title = f"Comparing the {folder.name} split"
    return write_in_shards(folder, np.int64, title, store.shards(), write).values


def count_uses(
    wanted: Iterable[np.ndarray], keys: Iterable[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns those of the wanted keys that occur among many others, and how often each does.

    >>> count_uses([np.array([9, 3, 5])], [np.array([5, 1]), np.array([9, 5, 10])])
    (array([5, 9]), array([2, 1]))
    """
    distinct = np.unique(np.concatenate(list(wanted)))
    uses = np.zeros(len(distinct), np.int64)
    for some in map(np.sort, keys):
        places = np.searchsorted(distinct, some)
        places = places[places < len(distinct)]  # those that are dropped are the last
        np.add.at(uses, places[distinct[places] == some[: len(places)]], 1)
    return distinct[uses > 0], uses[uses > 0]


def draw_sample(
    store: Store, keys: np.ndarray, missing: Sequence[str], share: splits.Share, longest: float
) -> Drawn:
    """Draws records at random, each with its copies, among those of at most `longest` values.

    Of many different records, those with the smallest keys are the candidates, a fair sample.
    """

    def eligible() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for rows, part in store.parts():
            chosen = np.flatnonzero((keys[rows] != BLANK) & (part.lengths <= longest))
            yield rows.start + chosen, keys[rows][chosen]
            release(keys)

    smallest, limit = np.zeros(0, np.int64), np.iinfo(np.int64).max
    for _, some in eligible():
        smallest = np.append(smallest, some[some <= limit])
        if len(smallest) > 2 * _MAX_CANDIDATES:
            smallest = np.unique(smallest)[:_MAX_CANDIDATES]
            limit = smallest[-1] if len(smallest) == _MAX_CANDIDATES else limit
    limit = np.unique(smallest)[:_MAX_CANDIDATES].max(initial=np.iinfo(np.int64).min)
    rows = np.concatenate([rows[some <= limit] for rows, some in eligible()])
    found = np.concatenate([some[some <= limit] for _, some in eligible()])
    masks = splits.hold_out_sample(found, np.full(len(rows), True), missing, share)
    return {split: rows[masks[split]] for split in missing}


def _mask(chosen: np.ndarray, rows: slice) -> np.ndarray:
    """Whether each of these rows is among the chosen ones, which are in order."""
    first, last = np.searchsorted(chosen, [rows.start, rows.stop])
    mask = np.zeros(rows.stop - rows.start, bool)
    mask[chosen[first:last] - rows.start] = True
    return mask
