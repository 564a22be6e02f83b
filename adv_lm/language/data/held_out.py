"""A text's validation and test splits: drawing them, and measuring their overlap with training.

Stored runs resume on these splits, so the rules must not change.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adv_core.data import splits
from adv_core.data.text import SPLITS
from adv_lm.language.data.text import Lines, Text

Splits = dict[str, Iterable[np.ndarray]]  # each one's sequences of a text's values

_SHARE = splits.Share(0.05)  # for each of validation and test
_LONG = {"tokens": 800, "bytes": 4000}  # about two pages
_BLANK = splits.copy_key("")
_MAX_BLOCKS = 50  # in each held-out split of a stream
_MIN_BLOCK_LENGTH = 20  # tokens

# A short line that recurs often, such as a speaker's name or "Thank you.", is part of the language.
_MAX_WORDS_OF_A_PHRASE = 5
_MIN_USES_OF_A_PHRASE = 10
_MAX_SHARE_OF_PHRASES = 0.25  # of the text; beyond that, such lines are the examples


def with_all_splits(text: Text, folder: Path, rule: str, unit: str) -> Text:
    """Returns a text with all three splits, stored in a folder, and with notes on their overlap.

    Args:
      text: the splits that the source gives.
      folder: an empty one.
      rule: "blocks", or "tail" to take the missing splits from the end.
      unit: "record", or "line" to read any text as one stream of lines.
    """
    if unit == "record" and _holds_records(text):
        lines = text.by_lines()
        if len(lines.splits["train"]) == len(text.splits["train"]):
            text = lines
        return _split_records(text, folder, rule)
    text = text.rewrite(folder, split_long_text(text, rule, unit))
    parts = {
        split: text.lines(store.values, text.line_edges(store.values))
        for split, store in text.splits.items()
    }
    phrases = _phrases(parts.values())
    keys = {split: own.keys[~np.isin(own.keys, phrases)] for split, own in parts.items()}
    return dataclasses.replace(text, notes=splits.describe_overlap(keys, "lines"))


def _holds_records(text: Text) -> bool:
    """Whether the training texts are records, and not one long text or a few."""
    train, is_long = text.splits["train"], _is_long(text)
    is_mostly_long = 2 * train.lengths[is_long].sum() > len(train.values)
    # Beside long texts, the others must be enough to give each held-out split its share.
    needed = 1 / _SHARE.fraction if is_mostly_long else len(SPLITS)
    different = {_BLANK}
    for index in np.flatnonzero(~is_long).tolist():
        different.add(splits.copy_key(text.decode(train[index])))
        if len(different) > needed:
            return True
    return False


def _split_records(text: Text, folder: Path, rule: str) -> Text:
    """Deals out whole records, less blank ones. Copies stay on one side, and long ones train."""
    keys = {
        split: np.fromiter((splits.copy_key(text.decode(one)) for one in store), np.int64)
        for split, store in text.splits.items()
    }
    rows = {split: np.flatnonzero(own != _BLANK) for split, own in keys.items()}
    missing, train = [split for split in SPLITS if split not in rows], rows["train"]
    if rule == "tail":
        rows = hold_out_tail(rows, _SHARE)
    elif missing:
        is_short = ~_is_long(text)[train]
        masks = splits.hold_out_sample(keys["train"][train], is_short, missing, _SHARE)
        rows |= {split: train[mask] for split, mask in masks.items()}
    records: Splits = {}
    kept_keys = {}
    for split in SPLITS:
        origin = "train" if split in missing else split
        records[split] = map(text.splits[origin].__getitem__, rows[split].tolist())
        kept_keys[split] = keys[origin][rows[split]]
    notes = splits.describe_overlap(kept_keys, "records")
    return dataclasses.replace(text, has_records=True, notes=notes).rewrite(folder, records)


def split_long_text(text: Text, rule: str, unit: str) -> Splits:
    """Returns all three splits' stretches. Missing ones are "blocks", or the "tail".

    Where the `unit` is the line, a line's copies leave the training text with it.
    """
    given = {split: store.values for split, store in text.splits.items()}
    missing, train = [split for split in SPLITS if split not in given], given["train"]
    if rule == "tail" or not missing:
        parts = hold_out_tail(given, _SHARE, text.cut)
        return {split: [own] for split, own in parts.items()}
    edges = text.line_edges(train, max_length=_SHARE.of(len(train)))
    own_keys = np.arange(len(edges) - 1)
    masks = hold_out_blocks(np.diff(edges), own_keys, missing, _SHARE)
    if unit == "line":
        lines = text.lines(train, edges)
        keys = np.where(np.isin(lines.keys, _phrases([lines])), own_keys, lines.keys)
        with_copies = hold_out_blocks(lines.lengths, keys, missing, _SHARE)
        if all(lines.words[mask].any() for mask in with_copies.values()):
            masks = with_copies
    stretches: Splits = {split: [own] for split, own in given.items()}
    for split, mask in masks.items():
        changes = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        stretches[split] = [train[start:end] for start, end in edges[changes].reshape(-1, 2)]
    return stretches


def hold_out_blocks(
    lengths: np.ndarray, keys: np.ndarray, missing: Sequence[str], share: splits.Share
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

    >>> lengths, keys = np.full(20, 20), np.arange(20)
    >>> masks = hold_out_blocks(lengths, keys, ["valid", "test"], splits.Share(0.1))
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
    given: Mapping[str, np.ndarray],
    share: splits.Share,
    cut: Callable[[np.ndarray, Any], Any] = lambda _, position: position,
) -> dict[str, np.ndarray]:
    """Cuts each missing split off the end of a training stream, the test split last.

    `cut` moves a position in a stream to where the stream may be cut.

    >>> hold_out_tail({"train": np.arange(5)}, splits.Share(0.2))
    {'train': array([0, 1, 2]), 'test': array([4]), 'valid': array([3])}
    """
    parts, size = dict(given), share.of(len(given["train"]))
    for split in ("test", "valid"):
        if split not in parts:
            train = parts["train"]
            start = cut(train, len(train) - size) if len(train) > size else 0
            parts["train"], parts[split] = train[:start], train[start:]
    return parts


def _is_long(text: Text) -> np.ndarray:
    """[N] whether a training text has pages, and is as large as both held-out splits together."""
    train = text.splits["train"]
    return train.lengths > max(_LONG[text.unit], 2 * _SHARE.of(len(train.values)))


def _phrases(parts: Iterable[Lines]) -> np.ndarray:
    """The keys of the lines that recur without being copies: the empty one, and common phrases."""
    lengths, keys, words = map(np.concatenate, zip(*parts, strict=True))
    distinct, firsts, uses = np.unique(keys, return_index=True, return_counts=True)
    words = words[firsts]
    is_phrase = (words <= _MAX_WORDS_OF_A_PHRASE) & (uses >= _MIN_USES_OF_A_PHRASE)
    if np.sum(((lengths[firsts] - 1) * uses)[is_phrase]) > _MAX_SHARE_OF_PHRASES * lengths.sum():
        return distinct[words == 0]
    return distinct[is_phrase | (words == 0)]
