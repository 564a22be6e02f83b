"""Each vector's nearest others, from USearch's HNSW graph (Malkov and Yashunin 2018).

Shape key: N vectors, D their width, K neighbours.
"""

import numpy as np


def nearest_others(vectors_ND: np.ndarray, count: int) -> np.ndarray:
    """Returns [N, K] the rows nearest to each row by cosine, nearest first, in N·log N time.

    K is `count`, or N − 1 if that is less. The search is approximate, and a row itself fills any
    place for which no other is found. Many equal vectors crowd each other out, so drop copies.
    """
    from usearch.index import BatchMatches, Index  # only a model with a head needs it

    own_N1 = np.arange(len(vectors_ND))[:, None]
    if len(vectors_ND) < 2:
        return own_N1
    count, vectors_ND = min(count, len(own_N1) - 1), np.ascontiguousarray(vectors_ND, np.float32)
    index = Index(ndim=vectors_ND.shape[1], metric="cos", dtype="f32", expansion_add=64)
    index.add(own_N1[:, 0], vectors_ND, threads=1)  # several would build another graph each time
    found = index.search(vectors_ND, count + 1)
    assert isinstance(found, BatchMatches)  # since there are several queries
    rows = found.keys.astype(int)
    is_other = (np.arange(count + 1) < found.counts[:, None]) & (rows != own_N1)
    others_first = np.argsort(~is_other, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(np.where(is_other, rows, own_N1), others_first, axis=1)
