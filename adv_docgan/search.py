"""The index of a collection, and the ranking of its documents for a query.

Shape key: N documents, H a vector's size, Q the words of a query.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from adv_docgan.data.collection import Collection
from adv_docgan.retrieval import cosines


class Index(NamedTuple):
    """A collection's documents, as the run folder keeps them."""

    origin: np.ndarray  # [H] what was taken off every code
    vectors: np.ndarray  # [N, H]
    topics: np.ndarray  # [N] each document's, or `NO_TOPIC`
    in_database: np.ndarray  # [N] whether it trained or validated, and so answers `evaluate`
    sources: list[str]
    labels: list[str]
    ids: Sequence[str] = ()  # the user's, if there are any
    snippets: Sequence[str] = ()  # any to show without the corpus
    is_complete: bool = True  # whether it has every document


class Hit(NamedTuple):
    """A document that a query found."""

    row: int
    score: float
    cosine: float


def exact_matches(
    words: Sequence[str], vocabulary: Container[str], collection: Collection
) -> tuple[np.ndarray, float]:
    """Looks up those of a query's words that the vocabulary lacks, such as one document's own.

    Each word that the collection has weighs its idf.

    Returns:
      [N] the share of the query's weight that each document has among those words, and the share
      that lies in the other words.
    """
    asked = set(words)
    ids = [index for index, word in enumerate(collection.words) if word in asked]
    has_NQ = collection.counts[:, ids].astype(bool)
    idf_Q = np.log((1 + len(collection)) / has_NQ.sum(axis=0))
    is_lacking_Q = np.array([collection.words[index] not in vocabulary for index in ids], bool)
    shares_Q = is_lacking_Q * idf_Q / idf_Q.sum()
    return has_NQ @ shares_Q, 1 - shares_Q.sum()


def rank(
    query_H: np.ndarray, vectors_NH: np.ndarray, exact_N: np.ndarray, weight: float, top: int
) -> list[Hit]:
    """Returns the `top` documents by weight·cosine + exact. A zero vector is near nothing.

    >>> vectors = np.array([[1.0, 0.0], [0.0, 0.0], [0.0, 0.0]])
    >>> rank(np.array([2.0, 0.0]), vectors, np.array([0, 0, 0.75]), weight=0.25, top=3)
    [Hit(row=2, score=0.75, cosine=0.0), Hit(row=0, score=0.25, cosine=1.0)]
    """
    ((_, (cosines_N,)),) = cosines(query_H[None], vectors_NH)
    scores_N = weight * cosines_N + exact_N
    has_cosine_N = vectors_NH.any(axis=1) & query_H.any()
    order = np.lexsort((-cosines_N, -scores_N.round(6)))
    found = order[(has_cosine_N | (exact_N > 0))[order]]
    return [Hit(int(row), float(scores_N[row]), float(cosines_N[row])) for row in found[:top]]
