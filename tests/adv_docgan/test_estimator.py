import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils import estimator_checks

from adv_core import load_run
from adv_docgan import AdversarialDocumentModel
from tests.adv_docgan.conftest import labelled_texts
from tests.support import assert_same_bits

LABELS, TEXTS = map(list, zip(*labelled_texts(90), strict=True))


@pytest.mark.slow
def test_it_works_in_a_pipeline_under_grid_search():
    steps = [("adm", AdversarialDocumentModel(config="adm:tiny")), ("fit", LogisticRegression())]
    search = GridSearchCV(Pipeline(steps), {"adm__n_components": np.array([1, 8])}, cv=2)
    assert search.fit(TEXTS, LABELS).best_params_ == {"adm__n_components": 8}
    assert search.best_score_ > 0.95
    assert len(search.best_estimator_["adm"].get_feature_names_out()) == 8


def test_a_clone_gives_the_same_vectors_and_the_workdir_keeps_the_run(tmp_path):
    model = AdversarialDocumentModel(4, max_steps=20, config="adm:tiny")
    vectors = model.fit_transform(TEXTS)
    assert vectors.shape == (90, 4)
    assert_same_bits(clone(model).set_params(workdir=tmp_path).fit_transform(TEXTS), vectors)
    assert_same_bits(load_run(tmp_path).embed(TEXTS), vectors)
    assert_same_bits(pickle.loads(pickle.dumps(model)).transform(TEXTS), vectors)


def test_from_run_is_fitted_and_its_clone_is_not(documents_run):
    model = AdversarialDocumentModel.from_run(documents_run.workdir)
    assert_same_bits(model.transform(["", *TEXTS]), documents_run.embed(["", *TEXTS]))
    with pytest.raises(NotFittedError):
        clone(model).transform(TEXTS)


@pytest.mark.parametrize("given", ["one text", np.array([["a"], ["b"]]), ["a", float("nan")]])
def test_what_is_not_a_list_of_texts_is_refused(given):
    with pytest.raises(ValueError, match="text"):
        AdversarialDocumentModel().fit(given)


def test_fit_transform_gives_a_generator_its_rows():
    model = AdversarialDocumentModel(4, max_steps=20, config="adm:tiny")
    assert_same_bits(model.fit_transform(iter(TEXTS)), model.transform(iter(TEXTS)))
    assert model.transform(iter(TEXTS)).shape == (90, 4)


@pytest.mark.parametrize("workdir", [None, "run"])
def test_fitting_leaves_no_text_on_disk(workdir, tmp_path, empty_cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = AdversarialDocumentModel(4, max_steps=20, workdir=workdir, config="adm:tiny")
    model.fit([f"told in confidence {text}" for text in TEXTS])
    assert [path.name for path in tmp_path.iterdir()] == ([workdir] if workdir else [])
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        for encoding in ("utf-8", "utf-32-le"):
            assert "told in confidence".encode(encoding) not in path.read_bytes()


# scikit-learn's other checks make up numeric input.
@pytest.mark.parametrize(
    "name",
    [
        "do_not_raise_errors_in_init_or_set_params",
        "estimator_cloneable",
        "estimator_repr",
        "estimator_tags_renamed",
        "get_params_invariance",
        "mixin_order",
        "no_attributes_set_in_init",
        "parameters_default_constructible",
        "set_params",
        "transformers_unfitted",
        "valid_tag_types",
    ],
)
def test_it_passes_scikit_learns_own_check(name):
    getattr(estimator_checks, f"check_{name}")(
        "AdversarialDocumentModel", AdversarialDocumentModel()
    )


def test_fitting_again_replaces_the_vocabulary():
    model = AdversarialDocumentModel(4, max_steps=1, config="adm:tiny")
    assert not model.fit(TEXTS).transform(["mill"]).any()
    assert model.fit([f"mill {text}" for text in TEXTS]).transform(["mill"]).any()


def test_a_texts_vector_depends_on_no_other_text_and_fitting_changes_no_setting():
    model = AdversarialDocumentModel(4, max_steps=20, config="adm:tiny")
    settings, vectors = model.get_params(), model.fit_transform(np.array(TEXTS), LABELS)
    assert model.get_params() == settings
    assert vectors.dtype == np.float32
    assert_same_bits(model.transform(TEXTS[::-1])[::-1], vectors)
    assert_same_bits(model.transform(TEXTS[5:6]), vectors[5:6])
    assert model.transform([]).shape == (0, 4)
