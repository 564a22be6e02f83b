"""A text's validation and test splits: drawing them, and measuring their overlap with training."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from adv_core.data import splits
from adv_core.data.text import SPLITS
from adv_lm.language.data.raw_text import RawText
from adv_lm.language.data.text import Lines, Text

_SHARE = splits.Share(0.05)  # of the words or bytes, for each of validation and test

# A short line that recurs often, such as a speaker's name or "Thank you.", is part of the language.
_MAX_WORDS_OF_A_PHRASE = 5
_MIN_USES_OF_A_PHRASE = 10
_MAX_SHARE_OF_PHRASES = 0.25  # of the text; beyond that, such lines are the examples


def with_held_out(text: Text | RawText, rule: str) -> Text | RawText:
    """The text with all three splits. Missing ones are taken as "blocks" or from the "tail"."""
    missing, train = [split for split in SPLITS if split not in text.splits], text.splits["train"]
    if rule == "tail" or not missing:
        return dataclasses.replace(text, splits=splits.hold_out_tail(text.splits, _SHARE, text.cut))
    lines = text.lines(train, max_length=_SHARE.of(len(train)))
    own_keys = np.arange(len(lines.keys))
    keys = np.where(np.isin(lines.keys, _phrases([lines])), own_keys, lines.keys)
    masks = splits.hold_out_blocks(lines.lengths, keys, missing, _SHARE)
    if not all(lines.words[mask].any() for mask in masks.values()):
        # Nearly all lines are copies of a few, so they must cross. The overlap is reported.
        masks = splits.hold_out_blocks(lines.lengths, own_keys, missing, _SHARE)
    drawn = {split: train[np.repeat(mask, lines.lengths)] for split, mask in masks.items()}
    return dataclasses.replace(text, splits=text.splits | drawn)


def describe_overlap(text: Text | RawText) -> list[str]:
    """A sentence on each held-out split that shares lines with training, common phrases aside."""
    lines = {split: text.lines(ids, len(ids)) for split, ids in text.splits.items()}
    phrases = _phrases(list(lines.values()))
    keys = {split: own.keys[~np.isin(own.keys, phrases)] for split, own in lines.items()}
    return splits.describe_overlap(keys, "lines")


def _phrases(parts: Sequence[Lines]) -> np.ndarray:
    """The keys of the lines that recur without being copies: the empty one, and common phrases."""
    lengths, keys, words = map(np.concatenate, zip(*parts, strict=True))
    distinct, firsts, uses = np.unique(keys, return_index=True, return_counts=True)
    words = words[firsts]
    is_phrase = (words <= _MAX_WORDS_OF_A_PHRASE) & (uses >= _MIN_USES_OF_A_PHRASE)
    if np.sum(((lengths[firsts] - 1) * uses)[is_phrase]) > _MAX_SHARE_OF_PHRASES * lengths.sum():
        return distinct[words == 0]
    return distinct[is_phrase | (words == 0)]
