"""Lines that are not one sentence, and which kinds of them a translator was trained on.

A model mistranslates a kind that it has hardly seen. It drops a second sentence, and it makes up a
sentence for a number or an emoji.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import regex

from adv_core.storage import read_json, write_json
from adv_lm.nmt.data.pairs import Pairs
from adv_lm.nmt.sentences import split_sentences
from adv_lm.tokenizers.subwords import Subwords, plain_spaces

KINDS = frozenset({"sentences", "numbers", "addresses", "symbols"})

_FILE = "line_kinds.json"
_SAMPLE_SIZE = 20_000
_MIN_SHARE = 0.01  # of the training pairs. Several sentences are 0.2% of Multi30k, 7% of TICO-19.
_MIN_SHARE_OF_SUBWORDS = 0.1
_ADDRESS = regex.compile(
    r"""
    (?<![\p{Latin}\d_.+-])  # a match starts only where a word does, which keeps the time linear
    (?: \p{Latin}++://
      | (?:mailto:)? [\p{Latin}\d_.+-]++@
      | (?:[\p{Latin}\d-]++\.){1,9} [a-z]{2,}+\b )
    [^\s\p{ea=Wide}\p{ea=Fullwidth}]*
    """,
    regex.VERBOSE,
)
_PLACEHOLDER = regex.compile(r"%(?:\(\w++\))?[\d$.]*+[a-z]\b|\{\w*+\}")
_LETTER = regex.compile(r"[\p{Letter}--\p{Emoji}]", regex.VERSION1)


def wordless_kind(text: str) -> str | None:
    """Returns the kind of a text with no word in it, or None if it has a word.

    >>> [wordless_kind(text) for text in ("48,50 €", "ana@example.org", "%s 🙂", "5 km")]
    ['numbers', 'addresses', 'symbols', None]
    """
    rest, addresses = _ADDRESS.subn("", _PLACEHOLDER.sub("", text))
    if _LETTER.search(rest):
        return None
    if addresses:
        return "addresses"
    return "numbers" if any(map(str.isnumeric, rest)) else "symbols"


def common_kinds(pairs: Pairs, rows: np.ndarray, language: str) -> frozenset[str]:
    """Returns the kinds that are common among the sources in these rows of the training split."""
    sampled = np.sort(np.random.default_rng(0).permutation(rows)[:_SAMPLE_SIZE])
    counts: Counter[str | None] = Counter()
    for source, target in pairs.pick(sampled):
        if source != plain_spaces(target):  # a copy teaches no translation
            counts[wordless_kind(source)] += 1
            counts["sentences"] += len(split_sentences(source, language)) > 1
    least = _MIN_SHARE * len(sampled)
    return frozenset(kind for kind in KINDS if counts[kind] >= least)


def save_kinds(folder: Path, kinds: frozenset[str]) -> None:
    """Writes the kinds that a run is trained on into its folder."""
    write_json(folder / _FILE, {kind: kind in kinds for kind in sorted(KINDS)})


def load_kinds(folder: Path, subwords: Subwords) -> frozenset[str]:
    """Returns the kinds that a run was trained on. With no record, its subwords show numbers."""
    saved = read_json(folder / _FILE)
    if saved is None:
        learned = [piece for piece in subwords if not piece.startswith("<0x")]
        numbers = [piece for piece in learned if wordless_kind(piece) == "numbers"]
        saved = {"numbers": len(numbers) >= _MIN_SHARE_OF_SUBWORDS * len(learned)}
    return frozenset(kind for kind in KINDS if saved.get(kind))
