"""A text's validation and test splits: whole records, or else blocks of a long text.

A text may be larger than memory, so nothing here has an entry for each of its records or lines.
The exception is `data.unit=line`, the rule of the released formats. Stored runs resume on these
splits, so the rules must not change.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adv_core.data import shards, splits
from adv_core.data.cache import draft_folder
from adv_core.data.text import SPLITS
from adv_lm.data import records
from adv_lm.data.store import blocks, release
from adv_lm.language.data.text import Lines, Text

Stretches = dict[str, Iterable[np.ndarray]]  # each split's pieces of a text's values

_FRACTION = 0.05  # for each of validation and test
_LIMIT = {"tokens": 200_000, "bytes": 1_000_000}  # for each; about WikiText's validation text
_LONG = {"tokens": 800, "bytes": 4000}  # about two pages
_MAX_BLOCKS = 50  # in each held-out split of a long text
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
    with draft_folder("tokens") as scratch:
        if unit == "record" and _holds_records(text):
            return _split_records(text, folder, scratch, rule)
        with shards.telling_size("Writing the splits", folder):
            text = text.rewrite(folder, split_long_text(text, rule, unit))
        return dataclasses.replace(text, notes=_describe_shared_lines(text, scratch))


def _share(text: Text) -> splits.Share:
    """Each held-out split's share of a text's values."""
    return splits.Share(_FRACTION, _LIMIT[text.unit])


def _longest_record(text: Text) -> int:
    """A longer training text has pages, and is as large as both held-out splits together."""
    return max(_LONG[text.unit], 2 * _share(text).of(len(text.splits["train"].values)))


def _holds_records(text: Text) -> bool:
    """Whether the training texts are records, and not one long text or a few."""
    train, longest = text.splits["train"], _longest_record(text)
    in_long_texts = sum(part.lengths[part.lengths > longest].sum() for _, part in train.parts())
    # Beside long texts, the others must be enough to give each held-out split its share.
    needed = 1 / _FRACTION if 2 * in_long_texts > len(train.values) else len(SPLITS)
    different = {records.BLANK}
    for one in train:
        if len(one) <= longest:
            different.add(text.copy_key(one))
        if len(different) > needed:
            return True
    return False


def _split_records(text: Text, folder: Path, scratch: Path, rule: str) -> Text:
    """Deals out whole records, less blank ones. Copies stay on one side, and long ones train."""
    train = text.splits["train"]
    lines = sum(np.count_nonzero(text.is_line_end(block)) for block in blocks(train.values))
    if lines == len(train):
        text = text.by_lines(scratch / "lines")
    longest, mean_length = _longest_record(text), len(train.values) / len(train)
    share = splits.Share(_FRACTION, math.ceil(_share(text).limit / mean_length))

    def draw(keys: np.ndarray, missing: list[str]) -> records.Drawn:
        if rule == "tail":
            return _last_records(keys, missing, share)
        return records.draw_sample(train, keys, missing, share, longest)

    text = text.as_records(scratch / "records")
    stores, notes = records.deal(
        text.splits, folder, text.copy_key, draw, "records", keeps_blanks=False
    )
    return dataclasses.replace(text, splits=stores, notes=notes)


def _last_records(keys: np.ndarray, missing: list[str], share: splits.Share) -> records.Drawn:
    """The last rows that are not blank, the test split's last."""
    rows, count, first = np.zeros(0, np.int64), 0, 0
    for block in blocks(keys):
        filled = first + np.flatnonzero(block != records.BLANK)
        rows = np.append(rows, filled)[-len(missing) * int(share.limit) :]
        count, first = count + len(filled), first + len(block)
    taken = rows[-len(missing) * share.of(count) :]
    return dict(zip(missing, np.split(taken, len(missing)), strict=True))


def split_long_text(text: Text, rule: str, unit: str) -> Stretches:
    """Returns all three splits' stretches. Missing ones are "blocks", or the "tail"."""
    given = {split: store.values for split, store in text.splits.items()}
    missing, train = [split for split in SPLITS if split not in given], given["train"]
    share = splits.Share(_FRACTION) if unit == "line" else _share(text)
    if rule == "tail" or not missing:
        return {split: [own] for split, own in hold_out_tail(given, share, text.cut).items()}
    stretches: Stretches = {split: [own] for split, own in given.items()}
    if unit == "line":
        return stretches | _blocks_with_copies(text, missing, share)

    size = share.of(len(train))
    next_edge = functools.partial(_next_line, text, max_length=size)
    held_out = list(_lay_blocks(len(train), size, missing, next_edge))
    for split in missing:
        stretches[split] = [train[start:end] for own, start, end in held_out if own == split]
    edges = [0, *(edge for _, start, end in held_out if start < end for edge in (start, end))]
    between = zip(edges[::2], [*edges[1::2], len(train)], strict=True)
    stretches["train"] = [train[start:end] for start, end in between]
    return {split: [one for one in own if len(one)] for split, own in stretches.items()}


def _lay_blocks(
    length: int, size: int, missing: Sequence[str], next_edge: Callable[[int], int]
) -> Iterator[tuple[str, int, int]]:
    """Yields the split, start and end of blocks at even distances, with `size` for each split."""
    count = int(np.clip(size // _MIN_BLOCK_LENGTH, 1, _MAX_BLOCKS))
    taken, end = dict.fromkeys(missing, 0), 0
    for turn in range(count * len(missing)):
        block, split = turn // len(missing), missing[turn % len(missing)]
        middle = length * (turn + 0.5) / (count * len(missing))
        start = max(end, next_edge(max(0, math.ceil(middle - size / count / 2))))
        # A block that ran over, to finish a line, makes the later ones shorter.
        wanted = max(0, size * (block + 1) / count - taken[split])
        end = next_edge(min(length, math.ceil(start + wanted)))
        taken[split] += end - start
        yield split, start, end


def _next_line(text: Text, position: int, max_length: int) -> int:
    """The first start of a line at or after a position of the training text, or else its end."""
    train = text.splits["train"].values
    reach = max_length + 4  # so a line that is cut short here is too long all the same
    start = int(text.cut(train, np.array(max(0, position - reach))))
    edges = start + text.line_edges(train[start : position + reach], max_length)
    release(train)
    return int(edges[np.searchsorted(edges, position)])


def _blocks_with_copies(text: Text, missing: list[str], share: splits.Share) -> Stretches:
    """Blocks of lines, whose copies leave the training text with them, unless they are phrases."""
    train = text.splits["train"].values
    edges = text.line_edges(train, max_length=share.of(len(train)))
    lines, own_keys = text.lines(train, edges), np.arange(len(edges) - 1)
    _, which, uses = np.unique(lines.keys, return_inverse=True, return_counts=True)
    keys = np.where(_are_phrases(lines, uses[which]), own_keys, lines.keys)
    masks = hold_out_blocks(lines.lengths, keys, missing, share)
    if not all(lines.words[mask].any() for mask in masks.values()):
        masks = hold_out_blocks(lines.lengths, own_keys, missing, share)
    stretches: Stretches = {}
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
    edges = np.concatenate([[0], np.cumsum(lengths[firsts], dtype=np.int64)])
    length, owners = int(edges[-1]), np.full(len(firsts), -1)
    for split, *ends in _lay_blocks(
        length, share.of(length), missing, lambda position: edges[np.searchsorted(edges, position)]
    ):
        owners[slice(*np.searchsorted(edges, ends))] = missing.index(split)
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


def _describe_shared_lines(text: Text, scratch: Path) -> list[str]:
    """Notes on the held-out lines, other than phrases, that the training text has too."""
    by_lines = text.by_lines(scratch / "lines").splits
    keys = {x: records.copy_keys(by_lines[x], text.copy_key, scratch / x) for x in SPLITS}
    held_out = {split: keys[split] for split in SPLITS[1:]}
    shared, uses = records.count_uses(held_out.values(), blocks(keys["train"]))
    uses_of = collections.Counter(dict(zip(shared.tolist(), uses.tolist(), strict=True)))
    uses_of.update(np.concatenate(list(held_out.values())).tolist())
    for split, own in held_out.items():
        lines = text.lines(by_lines[split].values, np.append(0, by_lines[split].ends))
        own_uses = np.array([uses_of[key] for key in own.tolist()], np.int64)
        held_out[split] = own[~_are_phrases(lines, own_uses)]
    return splits.describe_overlap(held_out | {"train": shared}, "lines")


def _are_phrases(lines: Lines, uses: np.ndarray) -> np.ndarray:
    """[N] whether a line recurs without being a copy, as the empty one and common phrases do."""
    _, firsts, which = np.unique(lines.keys, return_index=True, return_inverse=True)
    words, lengths = lines.words[firsts][which], lines.lengths[firsts][which]  # the first copy's
    is_phrase = (words <= _MAX_WORDS_OF_A_PHRASE) & (uses >= _MIN_USES_OF_A_PHRASE)
    if np.sum(lengths[is_phrase] - 1) > _MAX_SHARE_OF_PHRASES * lines.lengths.sum():
        return words == 0
    return is_phrase | (words == 0)
