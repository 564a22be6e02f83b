"""Holding out validation and test data, where a source has none.

A split that the source gives is kept as it is, and a missing one is taken from the training data.
Each example has a key, which its copies share, and copies stay on one side. No draw depends on the
run's seed. Stored runs resume on these draws, so they must not change.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from adv_core.data.text import SPLITS
from adv_core.errors import UserError

_MAX_BLOCKS = 50  # in each held-out split of a stream
_MIN_BLOCK_LENGTH = 20  # tokens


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
    return bytes_key("".join(text.casefold().split()).encode(errors="replace"))


def bytes_key(content: bytes) -> int:
    """A 64-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def hold_out_sample(
    keys: np.ndarray, missing: Sequence[str], share: Share
) -> dict[str, np.ndarray]:
    """Draws the missing splits, all of one size. Returns [N] masks, for them and for train."""
    candidates, size = _candidates(keys, share, len(missing))
    drawn = np.random.default_rng(0).choice(len(candidates), (len(missing), size), replace=False)
    masks = {s: np.isin(keys, candidates[own]) for s, own in zip(missing, drawn, strict=True)}
    return masks | {"train": ~np.isin(keys, candidates[drawn])}


def hold_out_shuffled(
    given: Sequence[str], keys: np.ndarray, shares: Mapping[str, Share]
) -> dict[str, np.ndarray]:
    """Shuffles all examples, and deals out the missing splits. Returns each split's rows, shuffled.

    Args:
      given: each example's split in its source, or "" for training.
      keys: [N] equal for copies.
      shares: for the splits to hold out if missing. Each is a share of what those before it left.
    """
    order = np.random.default_rng(0).permutation(len(given))
    names = np.array([name or "train" for name in given])[order]
    rows = {split: order[names == split] for split in SPLITS}
    for split, share in shares.items():
        if len(train := rows["train"]) and not len(rows[split]):
            candidates, size = _candidates(keys[train], share, 1)
            is_drawn = np.isin(keys[train], candidates[:size])
            rows[split], rows["train"] = train[is_drawn], train[~is_drawn]
    return rows


def hold_out_blocks(
    lengths: np.ndarray, keys: np.ndarray, missing: Sequence[str], share: Share
) -> dict[str, np.ndarray]:
    """Takes the missing splits from a stream, as blocks of consecutive lines at even distances.

    Blocks are laid over the first copy of each line, and its other copies follow it.

    Args:
      lengths: [N] each line's tokens. None may be more than the share of them all.
      keys: [N] equal for copies.
      missing: the splits to take.
      share: of the tokens, for each of them.

    Returns:
      [N] masks, for the missing splits and for train.

    >>> masks = hold_out_blocks(np.full(20, 20), np.arange(20), ["valid", "test"], Share(0.1))
    >>> np.flatnonzero(masks["valid"]).tolist(), np.flatnonzero(masks["test"]).tolist()
    ([2, 12], [7, 17])
    """
    _, firsts, copies = np.unique(keys, return_index=True, return_counts=True)
    # A line whose copies are more than a whole split should hold would swamp it.
    firsts = np.sort(firsts[copies * lengths[firsts] <= share.of(int(lengths.sum()))])
    starts = np.concatenate([[0], np.cumsum(lengths[firsts], dtype=np.int64)])
    size = share.of(int(starts[-1]))
    blocks = int(np.clip(size // _MIN_BLOCK_LENGTH, 1, _MAX_BLOCKS))
    owners, taken, end = np.full(len(firsts), -1), [0] * len(missing), 0
    for turn in range(blocks * len(missing)):
        block, owner = divmod(turn, len(missing))
        middle = starts[-1] * (turn + 0.5) / (blocks * len(missing))
        start = max(end, int(np.searchsorted(starts[:-1], middle - size / blocks / 2)))
        # A block that ran over, to finish a line, makes the later ones shorter.
        wanted = max(0, size * (block + 1) / blocks - taken[owner])
        end = min(len(firsts), int(np.searchsorted(starts, starts[start] + wanted)))
        owners[start:end] = owner
        taken[owner] += starts[end] - starts[start]
    masks = {split: np.isin(keys, keys[firsts[owners == i]]) for i, split in enumerate(missing)}
    return masks | {"train": ~np.isin(keys, keys[firsts[owners >= 0]])}


def hold_out_tail(
    splits: Mapping[str, np.ndarray],
    share: Share,
    cut: Callable[[np.ndarray, Any], Any] = lambda _, position: position,
) -> dict[str, np.ndarray]:
    """Cuts each missing split off the end of a training stream, the test split last.

    `cut` moves a position in a stream to where the stream may be cut.

    >>> hold_out_tail({"train": np.arange(5)}, Share(0.2))
    {'train': array([0, 1, 2]), 'test': array([4]), 'valid': array([3])}
    """
    parts, size = dict(splits), share.of(len(splits["train"]))
    for split in ("test", "valid"):
        if split not in parts:
            train = parts["train"]
            start = cut(train, len(train) - size) if len(train) > size else 0
            parts["train"], parts[split] = train[:start], train[start:]
    return parts


def describe_overlap(keys: Mapping[str, np.ndarray], unit: str) -> list[str]:
    """A sentence on each held-out split that shares examples with the training split.

    >>> describe_overlap({"train": [1, 2], "valid": [3], "test": [2, 2, 4]}, "pairs")
    ['Overlap: 2 of the 3 test pairs (66.7%) are also in the training data.']
    """
    names, sentences = {"valid": "validation", "test": "test"}, []
    for split, name in names.items():
        if shared := int(np.isin(keys[split], keys["train"]).sum()):
            total = len(keys[split])
            sentences.append(
                f"Overlap: {shared:,} of the {total:,} {name} {unit} ({shared / total:.1%}) are "
                "also in the training data."
            )
    return sentences


def _candidates(keys: np.ndarray, share: Share, splits: int) -> tuple[np.ndarray, int]:
    """The distinct keys that may be held out, in order, and how many of them each split gets."""
    _, firsts, copies = np.unique(keys, return_index=True, return_counts=True)
    size = share.of(len(firsts))
    if len(firsts) <= size * splits:
        raise UserError(
            f"The training data has too few different examples to hold some out: {len(firsts)}. "
            "Give more data, or validation and test files."
        )
    # An example with more copies than a whole split should hold would swamp it.
    fitting = firsts[copies <= share.of(len(keys))]
    return keys[np.sort(fitting if len(fitting) >= size * splits else firsts)], size
