import numpy as np
import pytest
from scipy import sparse

from adv_core import UserError
from adv_docgan import clusters, plots, topics


@pytest.mark.parametrize("count", [2, 7, 20])
def test_planted_clusters_are_counted_and_numbered_from_the_largest(count):
    random = np.random.default_rng(0)
    members = np.repeat(np.arange(count), 40 - np.arange(count))
    directions = np.eye(30)[members] + 0.08 * random.normal(size=(len(members), 30))
    lengths = random.uniform(0.1, 10, (len(members), 1))
    assert clusters.assign(lengths * directions, None, 0).tolist() == members.tolist()


def test_copies_share_a_cluster_and_bound_the_count():
    vectors = np.array([[1, 0], [2, 0], [0, 1], [0, 0], [1, 0.0]])
    assert clusters.assign(vectors, None, 0).tolist() == [0, 0, 0, -1, 0]
    assert clusters.assign(vectors, 2, 0).tolist() == [0, 0, 1, -1, 0]
    for count in (0, 3):
        with pytest.raises(UserError, match="from 1 to 2,"):
            clusters.assign(vectors, count, 0)


def test_typical_documents_are_central_and_differ():
    vectors = np.array([[9, 9], [1, 0], [1, 1], [1, 1], [1, 2.0]])
    assert topics.typical_documents(vectors, np.arange(1, 5), 3).tolist() == [2, 4, 1]


def test_a_group_is_named_only_by_plain_words_that_are_particular_to_it():
    words = ["the", "hive", "rook", "a@b.example", "queen"]
    counts = sparse.csr_array([[1, 1, 0, 1, 0], [1, 1, 0, 1, 1], [1, 0, 1, 0, 0]])
    found = topics.group_words([np.array([0, 1]), np.array([2])], counts, words)
    assert [[words[word] for word in own] for own in found] == [["hive", "queen"], ["rook"]]


def test_a_name_on_the_map_avoids_an_earlier_one(monkeypatch):
    monkeypatch.setattr(plots, "image_of", lambda figure, _: figure)
    points = np.array([[0, 0], [0, 0], [0, 0], [9, 9.0]])
    figure = plots.cluster_map(points, np.array([0, 1, 1, 1]), ["0 hive", "1 $x$"])
    places = {text.get_text(): tuple(text.xy) for text in figure.axes[0].texts}
    assert places == {"0 hive": (0, 0), "1 $x$": (9, 9)}
