import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from scipy.spatial.distance import cdist, pdist

from adv_lm.diversity import dominates, nearest_neighbor_distances


def brute_distances(embedding):
    return (cdist(embedding, embedding) + np.diag([np.inf] * len(embedding))).min(axis=1)


def brute_dominates(hidden, embedding, target, epsilon):
    logits = np.float64(embedding) @ hidden
    return logits[target] - epsilon * np.linalg.norm(hidden) > np.delete(logits, target).max()


@pytest.mark.parametrize("offset", [0, 1000])
def test_distances_equal_brute_force_even_for_twins_far_from_the_origin(offset):
    embedding = np.float32(offset + np.random.default_rng(0).normal(size=(600, 7)))
    embedding[599] = embedding[3]
    np.testing.assert_allclose(
        nearest_neighbor_distances(embedding), brute_distances(embedding), 1e-5
    )


def test_distances_never_hold_all_pairs():
    table = jax.ShapeDtypeStruct((20_000, 8), np.float32)
    compiled = jax.jit(nearest_neighbor_distances).lower(table).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20_000**2 / 4


@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1), st.floats(0, 1.5))
def test_dominance_equals_brute_force_and_certifies_distance(seed, epsilon):
    random = np.random.default_rng(seed)
    embedding, hidden = (np.float32(random.normal(size=s)) for s in [(9, 4), (3, 100, 4)])
    targets = np.where(random.random((3, 100)) < 0.8, (hidden @ embedding.T).argmax(-1), 0)
    found = np.asarray(jax.jit(dominates)(hidden, embedding, targets, epsilon))
    pairs = zip(hidden.reshape(-1, 4), targets.ravel(), strict=True)
    assert found.ravel().tolist() == [brute_dominates(h, embedding, t, epsilon) for h, t in pairs]
    assert np.all(brute_distances(embedding)[targets[found]] > epsilon)


def test_no_unknown_word_dominates_and_shapes_are_checked():
    assert not dominates(np.eye(2), np.eye(2), np.array([-2, 2]), 0.0).any()
    with pytest.raises(ValueError, match="must be"):
        dominates(np.eye(2), np.eye(2), np.array([0]), 0.0)


def test_a_runs_measures_equal_numpys(trained):
    texts = ["the keeper counts the tide at dawn .", "our guide follows the ferry twice ."]
    found, table = trained.diversity(texts), np.float64(trained.output_embedding)
    units = table / np.linalg.norm(table, axis=1, keepdims=True)
    assert found["mean_cosine"] == pytest.approx(np.mean(1 - pdist(table, "cosine")), abs=1e-6)
    for kind, vectors in {"raw": table, "normalised": units}.items():
        median = np.median(brute_distances(vectors))
        assert found[kind]["nearest_distance"]["median"] == pytest.approx(median, rel=1e-5)
        values = np.sqrt(np.linalg.eigvalsh(vectors.T @ vectors))[::-1]
        np.testing.assert_allclose(found["spectrum"][kind], values / values[0], atol=1e-5)
    contexts = list(zip(trained.hidden(texts), trained.targets(texts), strict=True))
    assert found["contexts"] == len(contexts)
    lengths = [np.sqrt(h @ h) for h, _ in contexts]
    assert found["mean_context_norm"] == pytest.approx(np.mean(lengths), rel=1e-5)
    assert found["dominating_words"]["0.01"] > 0
    for radius, count in found["dominating_words"].items():
        assert count == len({t for h, t in contexts if brute_dominates(h, table, t, float(radius))})


def test_exported_vectors_read_back_to_the_bit(trained, tmp_path):
    trained.export(tmp_path / "words.txt")
    header, *lines = (tmp_path / "words.txt").read_text(encoding="utf-8").splitlines()
    words, *columns = zip(*(line.split(" ") for line in lines), strict=True)
    assert tuple(map(int, header.split())) == trained.output_embedding.shape
    assert list(words) == list(trained.vocabulary)
    np.testing.assert_array_equal(np.float32(columns).T, trained.output_embedding)
