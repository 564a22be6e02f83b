"""The tokenizer that a language model's config asks for: learned from its text, or a run's own."""

import itertools
import math
from pathlib import Path

from ml_collections import ConfigDict

from adv_core.errors import UserError
from adv_lm.language.data.raw_text import RawText
from adv_lm.language.data.text import Text
from adv_lm.language.data.word_text import WordText
from adv_lm.tokenizers.base import END_OF_TEXT
from adv_lm.tokenizers.byte_pairs import BytePairs
from adv_lm.tokenizers.words import Words

_SUBWORDS_PER_ROOT_BYTE = 1.5
_MAX_SUBWORDS = 32_768
_MAX_BYTES_TO_LEARN_FROM = 20_000_000


def load_tokenizer(data: ConfigDict, folder: Path) -> Words | BytePairs:
    """The tokenizer of the run in a folder."""
    return Words.load(folder) if data.tokenizer == "words" else BytePairs.load(folder)


def fit_tokenizer(data: ConfigDict, text: Text) -> Words | BytePairs:
    """Returns a tokenizer learned from the training split, with room left for any end token."""
    reserved = 1 if text.has_records else 0
    if isinstance(text, WordText):
        counts = text.counts("train")
        if text.has_records:
            del counts[END_OF_TEXT]
        limit = data.max_vocabulary and data.max_vocabulary - reserved
        words = Words.from_counts(counts, data.min_count, limit)
        if len(words) <= 2:
            raise UserError(
                f"No word of the training text occurs {data.min_count} times. Lower "
                "data.min_count, or give more text."
            )
        return words
    if data.tokenizer == "bytes":
        return BytePairs.fit([], 256)
    assert isinstance(text, RawText)
    size = len(text.splits["train"].values)
    # Each subword needs examples to learn from, so a short text does better with few.
    suited = min(256 + round(_SUBWORDS_PER_ROOT_BYTE * math.sqrt(size)), _MAX_SUBWORDS)
    vocab_size = data.subwords or min(suited, data.max_vocabulary or suited)
    sample = itertools.islice(text.pieces("train"), 0, None, 1 + size // _MAX_BYTES_TO_LEARN_FROM)
    return BytePairs.fit(sample, vocab_size - reserved, data.min_count)
