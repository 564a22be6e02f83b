"""The run folders of other releases."""

import json
import re
import shutil

import numpy as np
import pytest

from adv_core import UserError, load_config, load_run, train
from adv_core.config import flatten, with_overrides
from adv_core.resuming import changed_keys, inherited_settings
from adv_core.task import find_task
from adv_core.workdir.folder import RunFolder
from adv_core.workdir.manifest import FORMAT_VERSION, Manifest
from adv_lm.language.data.sources import load_text
from tests.models import config_of, write_data
from tests.stored_runs import FIRST_VERSIONS, FOLDER, STORED_STEPS, outputs
from tests.support import logged


@pytest.mark.parametrize(
    ("version", "model"),
    [
        (v, model)
        for model, first in FIRST_VERSIONS.items()
        for v in range(first, FORMAT_VERSION + 1)
    ],
)
def test_a_stored_run_opens_with_no_corpus_and_trains_on(version, model, tmp_path):
    workdir = shutil.copytree(FOLDER / str(version) / model, tmp_path / "run")
    expected = json.loads((FOLDER / str(version) / f"{model}.json").read_text())
    np.testing.assert_allclose(outputs(load_run(workdir)), expected["outputs"], 1e-4, 1e-5)
    train(config_of(model, write_data(model, tmp_path), max_steps=STORED_STEPS + 3), workdir)
    losses = [line["loss"] for line in logged(workdir)]
    assert losses == pytest.approx(expected["losses"], rel=1e-4)


def test_a_version_1_run_of_lm_resumes_on_words_under_todays_config(tmp_path):
    config = load_config("lm:tiny")
    config.data.update(path=str(write_data("lm", tmp_path)), tokenizer="words", hold_out="tail")
    config.max_steps = 1
    saved = json.loads((train(config, tmp_path / "run").workdir / "config.json").read_text())
    del saved["data"]["tokenizer"], saved["first_format_version"]
    (tmp_path / "run" / "config.json").write_text(json.dumps(saved | {"format_version": 1}))
    config.data.tokenizer, config.max_steps = "subwords", 2
    assert train(config, tmp_path / "run").config.data.tokenizer == "words"


# Where the configs of 0.1.0 differ from today's, in the keys that they had.
RELEASED_RECIPES = {
    "lm": "adversary.input_noise=0.15 dropout.output=0.3 "
    "penalty.activation=0 optimizer.weight_decay=0.1",
    "ptb_small": "epochs=10 optimizer.name=adamw optimizer.learning_rate=0.012 "
    "optimizer.weight_decay=0.1 adversary.input_noise=0.15 penalty.activation=0 dropout.word=0.05 "
    "dropout.input=0.15 dropout.output=0.25 dynamic.floor=1e-5",
    "nmt": "adversary.alpha=0.005",
    "multi30k_tiny": "adversary.alpha=0.005 steps=6000 dropout=0.2 data.subwords=10000 "
    "r_drop=0 optimizer.name=adamw",
}
NEWER_KEYS = {
    "lstm": ("cache", "sampled", "dynamic.bias_factor"),
    "translation": ("r_drop", "optimizer.name"),
}


def released_settings(name):
    changes = dict(change.split("=") for change in RELEASED_RECIPES.get(name, "").split())
    return flatten(with_overrides(load_config(name), changes))


def released_manifest(name):
    settings = released_settings(name)
    newer = NEWER_KEYS[settings["task"]]
    known = {key: x for key, x in settings.items() if not key.startswith(newer)}
    return Manifest(known, "", "", {}, first_version=1)


@pytest.mark.parametrize("name", RELEASED_RECIPES)
def test_a_version_1_run_keeps_its_recipe_when_its_command_is_repeated(name, tmp_path):
    config, manifest = load_config(name), released_manifest(name)
    assert not changed_keys(find_task(config.task), config, manifest, RunFolder(tmp_path))
    resumed = flatten(config) | inherited_settings(manifest, config)
    for key in re.findall(r"(\S+)=", RELEASED_RECIPES[name]):
        assert resumed[key] == released_settings(name)[key] != config[key]


@pytest.mark.parametrize(("name", "alpha"), [("lm", 0.0), ("nmt", 0.01), ("iwslt14_base", 0.0)])
def test_a_version_1_run_still_refuses_a_change_of_the_users_own(name, alpha, tmp_path):
    config = load_config(name)
    config.adversary.alpha = alpha
    with pytest.raises(UserError, match=r"adversary\.alpha was 0\.005"):
        changed_keys(find_task(config.task), config, released_manifest(name), RunFolder(tmp_path))


def test_a_newer_format_is_refused_by_name(trained, tmp_path):
    saved = json.loads((trained.workdir / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(saved | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        load_run(tmp_path)


@pytest.mark.parametrize(
    ("model", "kept"),
    [("lm", "tail"), ("nmt", "rows"), ("adm", "rows")],
)
def test_a_version_1_run_keeps_its_split_however_often_it_is_resumed(model, kept, tmp_path):
    workdir = shutil.copytree(FOLDER / "1" / model, tmp_path / "run")
    for max_steps in (3, 4):
        config = config_of(model, write_data(model, tmp_path), max_steps=max_steps)
        assert train(config, workdir).config.data.hold_out == kept != config.data.hold_out
    assert load_run(workdir).config.data.get("word_rule", "english") == "english"


def test_a_version_1_run_whose_file_was_misread_answers_input_but_does_not_resume(tmp_path):
    workdir = shutil.copytree(FOLDER / "1" / "lm", tmp_path / "run")
    # To that release, these lines under a header were plain text whatever the file's name.
    table = tmp_path / "text.csv"
    table.write_text("text\n" + write_data("lm", tmp_path).read_text("utf-8"), "utf-8")
    as_read_then = config_of("lm", table, **{"data.format": "lines", "data.hold_out": "tail"})
    saved = json.loads((workdir / "config.json").read_text())
    saved["data_fingerprint"] = load_text(as_read_then.data, None).fingerprint
    (workdir / "config.json").write_text(json.dumps(saved))
    with pytest.raises(UserError, match=r"0\.1\.0 misread them"):
        train(config_of("lm", table, max_steps=3), workdir)
    assert load_run(workdir).evaluate(["the tide"])["tokens"] == 3
