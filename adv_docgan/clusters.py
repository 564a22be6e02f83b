"""Clusters of documents' directions, by scikit-learn's k-means.

Shape key: N documents, H a vector's size.
"""

import math

import numpy as np
from threadpoolctl import threadpool_limits

from adv_core.errors import UserError
from adv_docgan.retrieval import unit_rows

NO_CLUSTER = -1

_COUNTS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 60, 80, 100)
_MAX_CHOOSING = 4000  # documents; the silhouette compares every pair
_MAX_STARTS, _DOCUMENTS_IN_ALL_STARTS = 10, 200_000


def assign(vectors_NH: np.ndarray, count: int | None, seed: int) -> np.ndarray:
    """[N] each document's cluster, numbered from the largest. A zero vector has `NO_CLUSTER`.

    >>> assign(np.array([[0, 1], [0, 0], [9, 0], [9, 1.0]]), count=2, seed=0).tolist()
    [1, -1, 0, 0]
    """
    rows = np.flatnonzero(vectors_NH.any(axis=1))
    if not len(rows):
        raise UserError("There is nothing to cluster: no document has a word that the run knows.")
    units_NH = unit_rows(vectors_NH[rows]).astype(np.float32)
    distinct_NH = np.unique(units_NH.round(4), axis=0)
    if count is None:
        count = _choose_count(distinct_NH, seed)
    if not 1 <= count <= len(distinct_NH):
        raise UserError(
            f"count must be from 1 to {len(distinct_NH):,}, the number of different documents, "
            f"not {count}."
        )
    starts = min(_MAX_STARTS, math.ceil(_DOCUMENTS_IN_ALL_STARTS / len(rows)))
    found_N = _k_means(units_NH, count, starts, seed)
    by_size = np.argsort(-np.bincount(found_N), kind="stable")
    clusters_N = np.full(len(vectors_NH), NO_CLUSTER)
    clusters_N[rows] = np.argsort(by_size)[found_N]
    return clusters_N


def _choose_count(distinct_NH: np.ndarray, seed: int) -> int:
    """Returns the count with the best silhouette (Rousseeuw 1987) on a sample, up to about 2·√N."""
    from sklearn.metrics import pairwise_distances, silhouette_score  # slow to import

    sample_NH = np.random.default_rng(seed).permutation(distinct_NH)[:_MAX_CHOOSING]
    distances_NN = pairwise_distances(sample_NH)
    most = min(2 * math.sqrt(len(sample_NH)), len(sample_NH) / 2)

    def silhouette(count: int) -> float:
        found_N = _k_means(sample_NH, count, 3, seed)
        return silhouette_score(distances_NN, found_N, metric="precomputed")

    return max((count for count in _COUNTS if count <= most), key=silhouette, default=1)


def _k_means(units_NH: np.ndarray, count: int, starts: int, seed: int) -> np.ndarray:
    from sklearn.cluster import KMeans  # slow to import

    # Threads would add up in any order, and on a busy machine they spin while they wait.
    with threadpool_limits(1):
        return KMeans(count, n_init=starts, random_state=seed).fit_predict(units_NH)
