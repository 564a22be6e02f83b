import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from adv_docgan import retrieval

FRACTIONS = [0.001, 0.1, 0.25, 0.5, 1.0]
VECTORS = st.lists(st.tuples(*[st.integers(-3, 3)] * 2), min_size=1, max_size=25)


def brute_force(queries, query_labels, database, labels):
    """In exact arithmetic, by the cosine's signed square. Python's sort keeps ties in order."""
    precision, recall = [], []
    for query, label in zip(queries, query_labels, strict=True):
        dots = [int(np.dot(query, row)) for row in database]
        lengths = [int(np.dot(row, row)) or 1 for row in database]
        ranked = sorted(
            range(len(dots)), key=lambda i: -Fraction(dots[i] * abs(dots[i]), lengths[i])
        )
        sizes = [max(1, math.floor(len(dots) * fraction + 0.5)) for fraction in FRACTIONS]
        hits = np.array([sum(labels[i] == label for i in ranked[:size]) for size in sizes])
        precision.append(hits / sizes)
        recall.append(hits / max(1, labels.count(label)))
    return np.mean(precision, axis=0), np.mean(recall, axis=0)


@given(queries=VECTORS, database=VECTORS, random=st.randoms(), is_sparse=st.booleans())
def test_retrieval_matches_brute_force_with_ties_and_zeros(queries, database, random, is_sparse):
    queries, database = [*queries, (0, 0)], [*database, (0, 0), *database[:2]]
    query_labels, labels = (
        random.choices("abc", k=len(queries)),
        random.choices("ab", k=len(database)),
    )
    form = (lambda x: sparse.csr_array(np.array(x))) if is_sparse else np.float32
    arguments = form(queries), query_labels, form(database), labels, FRACTIONS
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retrieval, "_COSINES_PER_CHUNK", 1)
        actual = (
            retrieval.precision_at_fractions(*arguments),
            retrieval.recall_at_fractions(*arguments),
        )
    np.testing.assert_allclose(actual, brute_force(queries, query_labels, database, labels))


def test_queries_by_database_is_never_held():
    random = np.random.default_rng(0)
    vectors, labels = random.normal(size=(10_000, 4)), random.integers(5, size=10_000)
    tracemalloc.start()
    retrieval.precision_at_fractions(vectors[:4000], labels[:4000], vectors, labels, [0.01])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 10_000  # under one byte a pair


def test_reciprocal_rank_counts_ties_against_the_match(monkeypatch):
    monkeypatch.setattr(retrieval, "_COSINES_PER_CHUNK", 1)
    assert retrieval.mean_reciprocal_rank(np.eye(20), np.eye(20)) == 1
    assert retrieval.mean_reciprocal_rank(np.ones((20, 2)), np.ones((20, 2))) == pytest.approx(
        1 / 20
    )


@pytest.mark.parametrize(
    ("queries", "labels", "fractions", "message"),
    [
        ([[1, 0]], [0, 1], [0.5], "labels"),
        ([[1, 0, 0]], [0], [0.5], "width"),
        ([[np.nan, 0]], [0], [0.5], "finite"),
        ([[1, 0]], [0], [5], "fractions"),
    ],
)
def test_bad_arguments_are_named(queries, labels, fractions, message):
    with pytest.raises(ValueError, match=message):
        retrieval.precision_at_fractions(queries, labels, np.eye(2), [0, 1], fractions)
