import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from adv_docgan import topics


def test_the_rotation_recovers_hidden_axes_in_order_of_size():
    random = np.random.default_rng(0)
    sizes = 0.93 ** np.arange(50)
    members = random.choice(50, size=10_000, p=sizes / sizes.sum())
    planted = np.eye(50)[members] + 0.03 * random.normal(size=(10_000, 50))
    vectors = planted @ stats.ortho_group.rvs(50, random_state=1)
    rotated = vectors @ topics.sparse_rotation(vectors)
    assert len(set(zip(members, rotated.argmax(axis=1), strict=True))) == 50
    expected = np.sort(np.bincount(members))[::-1] / 10_000
    np.testing.assert_allclose(topics.shares(rotated), expected, atol=0.002)


def test_a_topic_has_only_documents_that_use_its_words_and_shows_each_once():
    vectors = np.array([[1, 0, 0], [3, 1, 0], [3, 1, 0], [2, 1, 0], [0, 1, 0], [0, 0, 0.0]])
    counts = sparse.csr_array([[0, 1], [1, 0], [1, 0], [1, 1], [0, 1], [1, 1]])
    assigned = topics.assign(vectors, counts, np.array([[0], [1], [0]]))
    assert assigned.tolist() == [-1, 0, 0, 0, 1, -1]
    assert topics.typical_documents(vectors, np.arange(1, 4), 3, axis=0).tolist() == [1, 3]
    assert topics.listed_shares(vectors, assigned) == pytest.approx({0: 3.6 / 5, 1: 1.4 / 5})


@given(st.integers(1, 30), st.integers(1, 12), st.integers(0, 12))
def test_the_rotation_changes_no_cosine_whatever_the_rank(rows, size, rank):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(rows, rank)) @ random.normal(size=(rank, size))
    rotation = topics.sparse_rotation(vectors)
    np.testing.assert_allclose(rotation.T @ rotation, np.eye(size), atol=1e-5)


def test_coherence_is_npmi_over_documents():
    columns = [[1, 1, 0, 0], [3, 2, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1], [1, 0, 0, 0], *[[1] * 4] * 2]
    counts = sparse.csr_array(np.transpose(columns))
    found = topics.coherence([[0, 1], [0, 2], [0, 3], [0, 4], [0, 1, 3], [5, 6], [0]], counts)
    assert found == pytest.approx([1, 0, -1, np.log(2) / np.log(4), -1 / 3, 1, 0])


def test_a_topic_is_named_by_plain_words_that_are_particular_to_it():
    words = ["the", "hive", "rook", "a@b.example", "didn"]
    counts = sparse.csr_array([[1, 1, 0, 1, 1]] * 6 + [[1, 0, 1, 0, 0]] * 3)
    axes = topics.find_axes(np.array([[0.6, 0.8]] * 6 + [[-0.8, 0.6]] * 3), counts, words)
    assert [words[word] for word in axes.words[:, 0]] == ["hive", "rook"]
    assert axes.words.shape == (2, 3)
