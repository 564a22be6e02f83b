"""Retrieval by cosine, and its precision and recall, in NumPy.

Vectors may be dense, or SciPy sparse. A zero vector has cosine 0 with everything. Among equal
cosines, the earlier database row is nearer. Queries go in chunks, so queries × database is never
held at once.

Shape key: Q queries, C queries of one chunk, N database rows, F fractions.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

__all__ = ["precision_at_fractions", "recall_at_fractions"]

_COSINES_PER_CHUNK = 1 << 20
_DECIMALS = 12  # so that cosines which differ only by rounding error tie


def precision_at_fractions(
    queries: Any,
    query_labels: ArrayLike,
    database: Any,
    database_labels: ArrayLike,
    fractions: ArrayLike,
) -> np.ndarray:
    """The share of each query's nearest max(1, ⌊N·f + ½⌋) rows that has its label, averaged.

    Args:
      queries: [Q, D] vectors.
      query_labels: [Q] labels of any type that compares.
      database: [N, D] vectors.
      database_labels: [N] labels.
      fractions: [F] shares f of the database, above 0 and at most 1.

    Returns:
      [F] precisions.

    >>> database = [[1, 0], [1, 1], [0, 1], [-1, 0]]
    >>> precision_at_fractions([[2, 0]], ["a"], database, list("abab"), [0.25, 0.5]).tolist()
    [1.0, 0.5]
    """
    hits_QF, sizes_F, _ = _hits(queries, query_labels, database, database_labels, fractions)
    return hits_QF.mean(axis=0) / sizes_F


def recall_at_fractions(
    queries: Any,
    query_labels: ArrayLike,
    database: Any,
    database_labels: ArrayLike,
    fractions: ArrayLike,
) -> np.ndarray:
    """The share of the rows with each query's label that is among its nearest, averaged.

    It takes the arguments of `precision_at_fractions`. A label that the database lacks counts as 0.

    >>> database = [[1, 0], [1, 1], [0, 1], [-1, 0]]
    >>> recall_at_fractions([[2, 0]], ["a"], database, list("abab"), [0.25, 0.75]).tolist()
    [0.5, 1.0]
    """
    hits_QF, _, relevant_Q = _hits(queries, query_labels, database, database_labels, fractions)
    return (hits_QF / np.maximum(relevant_Q, 1)[:, None]).mean(axis=0)


def cosines(queries: Any, database: Any) -> Iterator[tuple[slice, np.ndarray]]:
    """Chunks of the queries, each with its [C, N] cosines to the database, in float64."""
    queries, database = unit_rows(queries), unit_rows(database)
    if queries.shape[1] != database.shape[1]:
        raise ValueError(f"queries {queries.shape} and database {database.shape} differ in width")
    size = max(8, _COSINES_PER_CHUNK // database.shape[0])
    for start in range(0, queries.shape[0], size):
        chunk = queries[start : start + size]
        cosines_CN = (chunk.toarray() if sparse.issparse(chunk) else chunk) @ database.T
        yield slice(start, start + size), np.ascontiguousarray(cosines_CN).round(_DECIMALS)


def mean_reciprocal_rank(queries: Any, matches: Any) -> float:
    """The mean of 1 / the rank of row i of `matches` among all its rows, for row i of `queries`.

    Ties count against the match, so vectors that are all alike score worst.

    >>> mean_reciprocal_rank([[1, 0], [1, 0]], [[1, 0], [0, 1]])
    0.75
    """
    ranks = [
        (cosines_CN >= cosines_CN.diagonal(rows.start)[:, None]).sum(axis=1)
        for rows, cosines_CN in cosines(queries, matches)
    ]
    return float(np.mean(1 / np.concatenate(ranks)))


def _hits(
    queries: Any,
    query_labels: ArrayLike,
    database: Any,
    database_labels: ArrayLike,
    fractions: ArrayLike,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Right labels among the nearest [Q, F], the number retrieved [F], and in all [Q]."""
    for vectors, labels in ((queries, query_labels), (database, database_labels)):
        if np.shape(labels) != np.shape(vectors)[:1]:
            raise ValueError(f"labels {np.shape(labels)} do not match vectors {np.shape(vectors)}")
    fractions = np.asarray(fractions, np.float64)
    if fractions.ndim != 1 or not np.all((fractions > 0) & (fractions <= 1)):
        raise ValueError(f"fractions must be a list of numbers in (0, 1], not {fractions}")
    _, codes = np.unique(np.concatenate([query_labels, database_labels]), return_inverse=True)
    labels_Q, labels_N = np.split(codes, [np.size(query_labels)])
    sizes_F = np.maximum(1, np.floor(len(labels_N) * fractions + 0.5)).astype(int)

    hits_QF = np.zeros((len(labels_Q), len(sizes_F)), int)
    for rows, cosines_CN in cosines(queries, database):
        nearest = _nearest(cosines_CN, sizes_F.max(initial=1))
        hits_QF[rows] = np.cumsum(labels_N[nearest] == labels_Q[rows, None], axis=1)[:, sizes_F - 1]
    return hits_QF, sizes_F, np.bincount(labels_N, minlength=codes.max() + 1)[labels_Q]


def _nearest(cosines_CN: np.ndarray, count: int) -> np.ndarray:
    """[C, count] each row's nearest columns in order, sorting no more than those and their ties."""
    edges_C = np.partition(cosines_CN, -count, axis=1)[:, -count]
    nearest = np.empty((len(cosines_CN), count), int)
    for row, (cosines_N, edge) in enumerate(zip(cosines_CN, edges_C, strict=True)):
        near = np.flatnonzero(cosines_N >= edge)
        nearest[row] = near[np.argsort(-cosines_N[near], kind="stable")[:count]]
    return nearest


def unit_rows(vectors: Any) -> Any:
    """Each row at length 1, in float64. A zero row stays zero."""
    is_sparse = sparse.issparse(vectors)
    vectors = (sparse.csr_array if is_sparse else np.asarray)(vectors, dtype=np.float64)
    if vectors.ndim != 2 or vectors.shape[0] == 0:
        raise ValueError(
            f"vectors must be [rows, width] with at least one row, not {vectors.shape}"
        )
    norms = np.sqrt((vectors * vectors).sum(axis=1))
    if not np.isfinite(norms).all():
        raise ValueError("vectors must be finite")
    return sparse.diags_array(1 / np.where(norms > 0, norms, 1)) @ vectors
