"""The index of a collection, and the ranking of its documents for a query.

Shape key: N documents, H a vector's size, Q queries, W their words.
"""

from collections.abc import Container, Iterator, Sequence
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


def exact_matches(
    queries: Collection, vocabulary: Container[str], collection: Collection
) -> Iterator[tuple[np.ndarray, float]]:
    """Looks up those of each query's words that the vocabulary lacks, such as one document's own.

    Each word that the collection has weighs its idf.

    Yields:
      [N] the share of a query's weight that each document has among those words, and the share
      that lies in the other words.
    """
    asked = [word for word in queries.words if word in collection.columns]
    has_NW = collection.counts[:, [collection.columns[word] for word in asked]].tocsc()
    documents = np.split(has_NW.indices, has_NW.indptr[1:-1])  # of each word
    idf_W = np.log((1 + len(collection)) / np.diff(has_NW.indptr))
    is_lacking_W = np.array([word not in vocabulary for word in asked], bool)
    asks_QW = queries.counts[:, [queries.columns[word] for word in asked]]
    for words in np.split(asks_QW.indices, asks_QW.indptr[1:])[:-1]:
        lacking = words[is_lacking_W[words]]
        shares = idf_W[lacking] / idf_W[words].sum()
        exact_N = np.zeros(len(collection))
        for word, share in zip(lacking, shares, strict=True):
            exact_N[documents[word]] += share
        yield exact_N, 1 - shares.sum()


def rank(
    queries_QH: np.ndarray,
    vectors_NH: np.ndarray,
    matches: Iterator[tuple[np.ndarray, float]],
    top: int,
) -> Iterator[list[tuple[int, float, float]]]:
    """Yields each query's `top` documents by weight·cosine + exact, given its `exact_matches`.

    Each is its row, that score and its cosine. A zero vector is near nothing.

    >>> vectors = np.array([[1.0, 0.0], [0.0, 0.0], [0.0, 0.0]])
    >>> next(rank(np.array([[2.0, 0.0]]), vectors, iter([(np.array([0, 0, 0.75]), 0.25)]), top=3))
    [(2, 0.75, 0.0), (0, 0.25, 1.0)]
    """
    if not len(queries_QH):
        return
    has_vector_N = vectors_NH.any(axis=1)
    each_cosines = (row for _, chunk in cosines(queries_QH, vectors_NH) for row in chunk)
    for query_H, cosines_N in zip(queries_QH, each_cosines, strict=True):
        exact_N, weight = next(matches)
        scores_N = weight * cosines_N + exact_N
        rounded_N = scores_N.round(6)
        rows = np.flatnonzero((has_vector_N & query_H.any()) | (exact_N > 0))
        if len(rows) > top:  # only these and their ties need sorting
            rows = rows[rounded_N[rows] >= np.partition(rounded_N[rows], -top)[-top]]
        rows = rows[np.lexsort((-cosines_N[rows], -rounded_N[rows]))[:top]]
        yield [(int(row), float(scores_N[row]), float(cosines_N[row])) for row in rows]
