"""Groups of near-copies, by the Jaccard similarity of their runs of characters (Broder 1997).

Shape key: N texts, S shingles (runs of characters), P hashes in a signature, C candidate pairs.
"""

import math
from collections.abc import Iterable

import numpy as np
import regex
from scipy.cluster.hierarchy import DisjointSet

from adv_core.data.text import chunks
from adv_docgan.data.words import fold, lower

THRESHOLD = 0.75

# A Chinese, Japanese or Korean character says about as much as a short word, and is spaced as one.
_UNIT = regex.compile(r"(?V1)[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]]+|\w")
_SHINGLE_SIZE = 5
_HASHES, _BAND_STEP, _BAND_SIZE = 128, 4, 8
_MARGIN = 0.15  # at least 3.4 standard errors of a signature's estimate
_SHINGLES_AT_ONCE = 2048
_MULTIPLIERS = np.random.RandomState(0).randint(2**32, size=_HASHES, dtype=np.uint32) | 1


def near_copies(texts: Iterable[str], threshold: float) -> list[dict[int, float]]:
    """Returns the groups, largest first, each as its rows with their similarity to its first row.

    A text is in a group if its `similarity` to some other member is at least `threshold`.

    >>> near_copies(["Shut the gate.", "Feed the hens.", "", "shut  the GATE", ""], 0.7)
    [{0: 1.0, 3: 1.0}]
    """
    rows_of: dict[str, list[int]] = {}
    for row, text in enumerate(texts):
        rows_of.setdefault(plain_text(text), []).append(row)
    rows_of.pop("", None)
    groups = []
    for first, *others in _linked(list(rows_of), threshold):
        group = dict.fromkeys(rows_of[first], 1.0)
        for text in others:
            group |= dict.fromkeys(rows_of[text], similarity(first, text))
        if len(group) > 1:
            groups.append(dict(sorted(group.items())))
    return sorted(groups, key=lambda group: (-len(group), min(group)))


def plain_text(text: str) -> str:
    """Returns a text's words in lower case, with single spaces and no punctuation."""
    parts = (" ".join(_UNIT.findall(lower(fold(chunk), "any"))) for chunk in chunks(text))
    return " ".join(filter(None, parts))


def similarity(first: str, second: str) -> float:
    """Returns the share of two plain texts' distinct shingles that both have.

    Long texts get longer shingles, since any two books have most runs of five letters in common.
    """
    size = max(_SHINGLE_SIZE, math.ceil(math.log(max(len(first), len(second)), 5)))
    own, other = _shingles(first, size), _shingles(second, size)
    shared = len(np.intersect1d(own, other, assume_unique=True))
    return shared / (len(own) + len(other) - shared)


def _linked(texts: list[str], threshold: float) -> list[list[str]]:
    """Divides different plain texts into the sets that similar pairs join, each in their order."""
    signatures_NP = np.fromiter(map(_signature, texts), (np.uint8, _HASHES))
    sets = DisjointSet(range(len(texts)))
    for first, second in _candidates(signatures_NP, threshold).tolist():
        is_apart = not sets.connected(first, second)
        if is_apart and similarity(texts[first], texts[second]) >= threshold:
            sets.merge(first, second)
    return [[texts[number] for number in sorted(numbers)] for numbers in sets.subsets()]


def _shingles(text: str, size: int) -> np.ndarray:
    """Returns a 32-bit hash of each distinct run of `size` characters."""
    codes = np.frombuffer(f" {text} ".ljust(size).encode("utf-32-le"), np.uint32)
    hashes = np.sort(np.convolve(codes, _MULTIPLIERS[:size], "valid"))
    return hashes[np.append(True, hashes[1:] != hashes[:-1])]


def _signature(text: str) -> np.ndarray:
    """[P] a byte of each MinHash. Two texts agree in about the share of their similarity."""
    shingles_S = _shingles(text, _SHINGLE_SIZE)
    shingles_S ^= shingles_S >> 15  # a linear hash is too regular to shuffle by multiplying
    parts = np.array_split(shingles_S, math.ceil(len(shingles_S) / _SHINGLES_AT_ONCE))
    least_P = np.min([np.outer(part, _MULTIPLIERS).min(axis=0) for part in parts], axis=0)
    return ((least_P * _MULTIPLIERS[0]) >> 24).astype(np.uint8)  # a byte that all 32 bits decide


def _candidates(signatures_NP: np.ndarray, threshold: float) -> np.ndarray:
    """[C, 2] the pairs that are adjacent when sorted by a band of hashes, and that look similar.

    So there are at most 32 pairs for each text. The usual buckets of equal bands would give every
    pair among thousands of texts from one template.
    """
    pairs = []
    for start in range(0, _HASHES, _BAND_STEP):
        band = signatures_NP.take(range(start, start + _BAND_SIZE), axis=1, mode="wrap")
        order = np.argsort(band.view(f"<u{_BAND_SIZE}")[:, 0], kind="stable")
        sorted_NP = signatures_NP[order]
        estimates = np.mean(sorted_NP[1:] == sorted_NP[:-1], axis=1)
        pairs.append(np.column_stack([order[:-1], order[1:]])[estimates >= threshold - _MARGIN])
    return np.unique(np.sort(np.concatenate(pairs), axis=1), axis=0)
