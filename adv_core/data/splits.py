"""Holding out validation and test data, where a source has none.

A split that the source gives is kept as it is, and a missing one is taken from the training data.
Each example has a key, which its copies share, and copies stay on one side. No draw depends on the
run's seed. Stored runs resume on these draws, so they must not change.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from adv_core.errors import UserError

_SORTED_AT_ONCE = 1 << 20  # keys; it bounds the memory, and changes no draw


class Share(NamedTuple):
    """The size of a held-out split: a fraction of the training examples, and at least one.

    >>> Share(0.05).of(70), Share(0.05, round_up=True).of(70), Share(0.05, limit=2).of(70)
    (3, 4, 2)
    """

    fraction: float
    limit: float = math.inf
    round_up: bool = False

    def of(self, total: int) -> int:
        """How many of `total` examples are held out."""
        rounded = math.ceil if self.round_up else math.floor
        return int(min(self.limit, max(1, rounded(total * self.fraction))))


def copy_key(text: str) -> int:
    """A 64-bit hash that is the same for texts that differ only in case and spacing.

    >>> copy_key("Die Straße ,") == copy_key(" DIE  STRASSE,") != copy_key("die Straßen,")
    True
    """
    content = "".join(text.casefold().split()).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def hold_out_sample(
    keys: np.ndarray, may_leave: np.ndarray, missing: Sequence[str], share: Share
) -> dict[str, np.ndarray]:
    """Draws the missing splits from those that `may_leave`. Returns [N] masks, for train too."""
    candidates, size = eligible_keys(keys, share, len(missing), may_leave)
    drawn = np.random.default_rng(0).choice(candidates, (len(missing), size), replace=False)
    del candidates
    masks = {s: may_leave & is_among(keys, own) for s, own in zip(missing, drawn, strict=True)}
    return masks | {"train": ~(may_leave & is_among(keys, drawn))}


def is_among(keys: np.ndarray, few: np.ndarray) -> np.ndarray:
    """Returns `np.isin(keys, few)`, in little memory."""
    parts = np.split(keys, range(_SORTED_AT_ONCE, len(keys), _SORTED_AT_ONCE))
    return np.concatenate([np.isin(part, few) for part in parts])


def describe_overlap(keys: Mapping[str, np.ndarray], unit: str) -> list[str]:
    """A sentence on each held-out split that shares examples with the training split.

    >>> describe_overlap({"train": [1, 2], "valid": [3], "test": [2, 2, 4]}, "pairs")
    ['Overlap: 2 of the 3 test pairs (66.7%) are also in the training data.']
    """
    names, sentences = {"valid": "validation", "test": "test"}, []
    for split, name in names.items():
        shared, total = int(np.isin(keys[split], keys["train"]).sum()), len(keys[split])
        if shared:
            sentences.append(
                f"Overlap: {shared:,} of the {total:,} {name} {unit} ({shared / total:.1%}) are "
                "also in the training data."
            )
    return sentences


def eligible_keys(
    keys: np.ndarray, share: Share, splits: int, may_leave: np.ndarray | bool = True
) -> tuple[np.ndarray, int]:
    """The distinct keys that may be held out, in order, and how many of them each split gets."""
    # An example with more copies than a whole split should hold would swamp it.
    most_copies = share.of(int(np.broadcast_to(may_leave, len(keys)).sum()))
    is_first, fits = np.zeros((2, len(keys)), bool)
    passes = min(255, 1 + len(keys) // _SORTED_AT_ONCE)
    pass_of = keys.astype(np.uint8) % passes  # by the last byte, so copies are sorted together
    for number in range(passes):
        rows = np.flatnonzero(may_leave & (pass_of == number))
        _, firsts, copies = np.unique(keys[rows], return_index=True, return_counts=True)
        is_first[rows[firsts]], fits[rows[firsts]] = True, copies <= most_copies
    distinct = int(is_first.sum())
    size = share.of(distinct)
    if distinct <= size * splits:
        raise UserError(
            f"The training data has too few different examples to hold some out: {distinct}. "
            "Give more data, or validation and test files."
        )
    return keys[fits if fits.sum() >= size * splits else is_first], size
