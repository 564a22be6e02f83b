import json
import pickle
import pickletools
import shutil

import numpy as np
import pytest
from ml_collections import ConfigDict
from sklearn.base import clone

from adv_core import load_config, load_run
from adv_core.config import flatten
from adv_core.migrations import FORMAT_VERSION
from adv_docgan import AdversarialDocumentModel
from adv_docgan.migrations import migrate_index
from tests.models import write_data
from tests.stored_runs import FOLDER
from tests.support import assert_close, assert_same_bits

PICKLES = [(1, "autoencoder"), (1, "docnade"), (1, "from_run")] + [
    (version, name)
    for version in range(2, FORMAT_VERSION + 1)
    for name in ("contrastive", "docnade", "from_run")
]


@pytest.mark.parametrize(("version", "name"), PICKLES)
def test_a_pickle_of_any_format_opens_whole_and_is_pickled_again_plainly(version, name):
    expected = json.loads((FOLDER / str(version) / "estimator.json").read_bytes())
    model = pickle.loads((FOLDER / str(version) / f"estimator_{name}.pkl").read_bytes())
    vectors = model.transform(expected["texts"])
    assert_close(vectors, np.float32(expected["vectors"][name]), 1e-4)
    assert "hive" in model.vocabulary_
    assert len(model.get_feature_names_out()) == model.n_components
    if isinstance(config := clone(model).config, ConfigDict):
        assert flatten(config).keys() == flatten(load_config("adm")).keys()
        assert config.data.word_rule == ("english" if version == 1 else "any")
        assert config.data.fold_unicode == (version >= 3)

    again = pickle.dumps(model)
    names = {x for _, x, _ in pickletools.genops(again) if isinstance(x, str)}
    modules = {x for x in names if x.startswith(("adv_", "flax", "jax", "ml_collections"))}
    assert modules == {"adv_docgan.estimator"}
    assert_same_bits(pickle.loads(again).transform(expected["texts"]), vectors)


def test_an_unfitted_estimator_pickles_and_a_newer_format_is_refused():
    model = AdversarialDocumentModel(3, config=load_config("adm:tiny"))
    assert pickle.loads(pickle.dumps(model)).get_params() == model.get_params()
    with pytest.raises(ValueError, match="format version 99"):
        model.__setstate__(model.__getstate__() | {"format_version": 99})


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_run_searches_its_test_documents_where_the_corpus_is_at_hand(
    version, tmp_path, monkeypatch
):
    workdir = shutil.copytree(FOLDER / str(version) / "adm", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    kept = load_run(workdir).search("hive", top=1000)
    write_data("adm", tmp_path)
    every = {hit["source"]: hit["cosine"] for hit in load_run(workdir).search("hive", top=1000)}
    assert (len(kept), len(every)) == (72, 90)
    assert [every[hit["source"]] for hit in kept] == pytest.approx(
        [hit["cosine"] for hit in kept], abs=1e-5
    )


def test_an_old_indexs_blank_documents_lose_their_vector_and_topic():
    stored = {"origin": np.array([1.0, 1.0]), "vectors": np.array([[2.0, -1.0], [0.0, 1.0]])}
    index = migrate_index(stored | {"sources": ["a", "b"], "labels": ["", ""]}, np.array([3, 0]))
    assert index.vectors.tolist() == [[0, 0], [0, 1]]
    assert index.topics.tolist() == [-1, 1]
