"""Topics from document vectors: sparse axes, their words, and their coherence, in NumPy.

Shape key: N documents, H axes, W words, K words of a topic.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from adv_docgan.data.words import is_plain
from adv_docgan.retrieval import unit_rows

COHERENCE_WORDS = 10
NO_TOPIC = -1

_MAX_ROTATED = 20_000  # documents
_ROTATION_STEPS = 100
_MAX_WORDS = 1000  # of a topic


class Axes(NamedTuple):
    """The directions in a linear code that read as topics."""

    rotation: np.ndarray  # [H, H] from the code to the document's vector
    words: np.ndarray  # [H, K] each topic's words, by id


def find_axes(vectors_NH: np.ndarray, counts_NW: sparse.csr_array, words: Sequence[str]) -> Axes:
    """Rotates documents' vectors, and names each axis by plain words if there are any."""
    rotation_HH = sparse_rotation(vectors_NH)
    plain = _plain_ids(words)
    scores_HW = word_scores(vectors_NH @ rotation_HH, counts_NW[:, plain])
    return Axes(rotation_HH, plain[np.argsort(-scores_HW, kind="stable")[:, :_MAX_WORDS]])


def sparse_rotation(vectors_NH: np.ndarray) -> np.ndarray:
    """[H, H] an orthogonal matrix after which each vector lies near few axes (Kaiser's varimax).

    Each axis points towards its documents, and those with the largest share come first.
    """
    units_NH = unit_rows(vectors_NH)
    sample_NH = units_NH[:: math.ceil(len(units_NH) / _MAX_ROTATED)]
    rotation_HH = np.linalg.eigh(sample_NH.T @ sample_NH)[1]
    for _ in range(_ROTATION_STEPS):
        rotated_NH = sample_NH @ rotation_HH
        squares_NH = rotated_NH**2
        gradient_HH = sample_NH.T @ (rotated_NH * (squares_NH - squares_NH.mean(axis=0)))
        left, _, right = np.linalg.svd(gradient_HH)
        rotation_HH = left @ right
    rotation_HH *= np.where(np.sum((sample_NH @ rotation_HH) ** 3, axis=0) < 0, -1, 1)
    order = np.argsort(-shares(units_NH @ rotation_HH), kind="stable")
    return rotation_HH[:, order].astype(np.float32)


def memberships(vectors_NH: np.ndarray) -> np.ndarray:
    """[N, H] how each document divides among the axes: by its squared positive coordinates.

    >>> memberships(np.array([[3.0, 4.0, -9.0]])).round(2).tolist()
    [[0.36, 0.64, 0.0]]
    """
    return unit_rows(np.maximum(vectors_NH, 0)) ** 2


def shares(vectors_NH: np.ndarray) -> np.ndarray:
    """[H] each axis's share of the documents."""
    return _summing_to_one(memberships(vectors_NH).sum(axis=0))


def main_topics(vectors_NH: np.ndarray) -> np.ndarray:
    """[N] the axis of each document's largest coordinate, if that is positive.

    >>> main_topics(np.array([[1.0, 2.0], [0.0, 0.0]])).tolist()
    [1, -1]
    """
    return np.where(vectors_NH.max(axis=1) > 0, vectors_NH.argmax(axis=1), NO_TOPIC)


def assign(vectors_NH: np.ndarray, counts_NW: sparse.csr_array, words_HK: np.ndarray) -> np.ndarray:
    """[N] each document's main topic, provided that it uses one of that topic's first words."""
    topics_N = main_topics(vectors_NH)
    for topic, words in enumerate(words_HK[:, :COHERENCE_WORDS]):
        rows = np.flatnonzero(topics_N == topic)
        uses = counts_NW[rows][:, words].sum(axis=1)
        topics_N[rows[uses == 0]] = NO_TOPIC
    return topics_N


def listed_shares(vectors_NH: np.ndarray, topics_N: np.ndarray) -> dict[int, float]:
    """Returns the topics that have documents, largest first, with shares that sum to 1."""
    listed = np.unique(topics_N[topics_N != NO_TOPIC])
    own = _summing_to_one(shares(vectors_NH)[listed])
    return {int(listed[n]): float(own[n]) for n in np.argsort(-own, kind="stable")}


def typical_documents(
    vectors_NH: np.ndarray, rows: np.ndarray, count: int, axis: int | None = None
) -> np.ndarray:
    """Returns up to `count` of the rows, no two equal, nearest to an axis or else their centre."""
    units_NH = unit_rows(vectors_NH[rows])
    firsts = np.sort(np.unique(units_NH, axis=0, return_index=True)[1])
    nearness_N = units_NH @ units_NH.mean(axis=0) if axis is None else units_NH[:, axis]
    return rows[firsts[np.argsort(-nearness_N[firsts], kind="stable")[:count]]]


def word_scores(vectors_NH: np.ndarray, counts_NW: sparse.csr_array) -> np.ndarray:
    """[H, W] p·ln(p/q)·√(−ln q), where a share p of a topic's documents has the word, and q of all.

    It is high for a word that is both common in the topic and particular to it. The last factor
    keeps out the likes of "the".
    """
    has_NW = counts_NW.astype(bool).astype(np.float32)
    in_topic_WH = has_NW.T @ _summing_to_one(memberships(vectors_NH))
    return _word_scores(in_topic_WH.T, _shares_with_word(has_NW))


def group_words(
    groups: Iterable[np.ndarray], counts_NW: sparse.csr_array, words: Sequence[str]
) -> Iterator[np.ndarray]:
    """Yields, for each group of rows, the plain words with positive `word_scores`, best first."""
    plain = _plain_ids(words)
    has_NW = counts_NW[:, plain].astype(bool)
    overall_W = _shares_with_word(has_NW)
    for rows in groups:
        scores_W = _word_scores(has_NW[rows].sum(axis=0) / len(rows), overall_W)
        particular = np.flatnonzero(scores_W > 0)
        yield plain[particular[np.argsort(-scores_W[particular], kind="stable")]]


def coherence(topics: Iterable[Sequence[int]], counts_NW: sparse.csr_array) -> np.ndarray:
    """[H] each topic's mean NPMI over the pairs of its words, by the documents that have them.

    A pair scores −1 if it never occurs, 0 if its words are independent, and 1 if they only occur
    together. A topic with no pair scores 0.
    """
    has_NW = sparse.csc_array(counts_NW.astype(bool).astype(np.float64))

    def of_topic(words: Sequence[int]) -> float:
        has_NK = has_NW[:, list(words)]
        p = (has_NK.T @ has_NK).toarray() / has_NK.shape[0]
        pairs = itertools.combinations(range(len(words)), 2)
        return float(np.mean([_npmi(p[i, j], p[i, i], p[j, j]) for i, j in pairs] or [0]))

    return np.array([of_topic(words) for words in topics])


def _plain_ids(words: Sequence[str]) -> np.ndarray:
    return np.array([n for n, word in enumerate(words) if is_plain(word)] or range(len(words)), int)


def _shares_with_word(has_NW: sparse.csr_array) -> np.ndarray:
    return np.maximum(has_NW.sum(axis=0, dtype=np.float64), 1) / has_NW.shape[0]


def _word_scores(in_topic_HW: np.ndarray, overall_W: np.ndarray) -> np.ndarray:
    return special.rel_entr(in_topic_HW, overall_W) * np.sqrt(-np.log(overall_W))


def _npmi(both: float, first: float, second: float) -> float:
    if both in (0, 1):
        return 2 * both - 1
    return np.log(both / (first * second)) / -np.log(both)


def _summing_to_one(x: np.ndarray) -> np.ndarray:
    totals = x.sum(axis=0)
    return x / np.where(totals > 0, totals, 1)
