"""The run folders of other releases."""

import json
import shutil

import numpy as np
import pytest

from adv_core import UserError, load_run, train
from adv_core.analysis.pairing import older_rules
from adv_core.config import find_task, flatten
from adv_core.migrations import FORMAT_VERSION
from adv_core.plan import checked_config, make_plan, with_choices
from adv_core.workdir.folder import RunFolder
from adv_lm.language.data.sources import load_text
from tests.models import MODELS, config_of, write_data
from tests.stored_runs import FIRST_VERSIONS, FOLDER, STORED_STEPS, outputs
from tests.support import logged

STORED = [
    (version, model)
    for model, first in FIRST_VERSIONS.items()
    for version in range(first, FORMAT_VERSION + 1)
]
FIRST_SPLITS = {"lm": "tail", "nmt": "rows", "adm": "rows"}


@pytest.mark.parametrize(("version", "model"), STORED)
def test_a_stored_run_opens_with_no_corpus_and_trains_on(version, model, tmp_path):
    workdir = shutil.copytree(FOLDER / str(version) / model, tmp_path / "run")
    expected = json.loads((FOLDER / str(version) / f"{model}.json").read_text())
    np.testing.assert_allclose(outputs(load_run(workdir)), expected["outputs"], 1e-4, 1e-5)
    config = config_of(model, write_data(model, tmp_path), max_steps=STORED_STEPS + 3)
    run = train(config, workdir)
    losses = [line["loss"] for line in logged(workdir)]
    assert losses == pytest.approx(expected["losses"], rel=1e-4)

    if version == 1:  # it keeps its split, however often it is resumed
        config.max_steps += 1
        again = make_plan(checked_config(config), RunFolder(workdir), None)
        for data in (run.config.data, again.config.data):
            assert data.hold_out == FIRST_SPLITS[model] != config.data.hold_out
        assert load_run(workdir).config.data.get("word_rule", "english") == "english"


@pytest.mark.slow
@pytest.mark.parametrize(("version", "model"), [(1, "adm"), (2, "lm")])
def test_a_stored_run_with_shard_state_opens_and_trains_on(version, model, tmp_path, use_devices):
    use_devices(2)
    workdir = shutil.copytree(FOLDER / str(version) / model, tmp_path / "run")
    saved = json.loads((workdir / "config.json").read_text())  # its arrays were stored whole
    (workdir / "config.json").write_text(json.dumps(saved | {"shard_state": True}))
    expected = json.loads((FOLDER / str(version) / f"{model}.json").read_text())
    np.testing.assert_allclose(outputs(load_run(workdir)), expected["outputs"], 1e-4, 1e-5)
    keys = {"max_steps": STORED_STEPS + 3, "shard_state": True}
    train(config_of(model, write_data(model, tmp_path), **keys), workdir)
    losses = [line["loss"] for line in logged(workdir)]
    assert losses == pytest.approx(expected["losses"], rel=1e-4)


@pytest.mark.parametrize(("version", "model"), [(1, "lm"), (2, "gpt")])
def test_a_stored_length_holds_for_its_run_and_for_the_rest_of_its_comparison(
    version, model, tmp_path
):
    stored, new = RunFolder(FOLDER / str(version) / model), RunFolder(tmp_path)
    left_open, given = (config_of(model, "text.txt", epochs=epochs) for epochs in (None, 9))
    assert with_choices(left_open, stored.manifest()).epochs == 3
    assert older_rules([stored, new], [left_open, left_open])["epochs"] == 3
    assert "epochs" not in older_rules([stored, new], [left_open, given])


@pytest.mark.parametrize("model", MODELS)
def test_migrations_give_a_stored_run_every_key_so_that_no_default_reaches_it(model):
    settings = RunFolder(FOLDER / "1" / model).manifest().settings
    assert settings.keys() == flatten(find_task(settings["task"]).default_config()).keys()


@pytest.mark.parametrize(
    ("model", "key", "value"),
    [
        ("nmt", "optimizer.name", "muon"),
        ("nmt", "r_drop", 3.0),
        ("lm", "optimizer.name", "muon"),
        ("lm", "sampled_softmax.share", 0.5),
        ("adm", "data.ngram_size", 4),
    ],
)
def test_a_version_1_run_refuses_a_change_of_the_users_own(model, key, value, tmp_path):
    workdir = shutil.copytree(FOLDER / "1" / model, tmp_path / "run")
    config = config_of(model, write_data(model, tmp_path), max_steps=3, **{key: value})
    with pytest.raises(UserError, match=f"{key} was .*, now {value!r}.*--workdir alone"):
        train(config, workdir)


def test_what_format_2_kept_of_format_1_no_longer_overrides_a_config(tmp_path):
    saved = json.loads((FOLDER / "2" / "nmt" / "config.json").read_text())
    saved |= {"first_format_version": 1, "inherited": ["optimizer.name", "data.hold_out"]}
    saved["row_multiple"] = 1
    saved["data"]["hold_out"] = "rows"
    (tmp_path / "config.json").write_text(json.dumps(saved))
    kept = RunFolder(tmp_path).manifest().kept_settings
    assert kept["data.hold_out"] == "rows"
    assert "optimizer.name" not in kept


def test_a_newer_format_is_refused_by_name(trained, tmp_path):
    saved = json.loads((trained.workdir / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(saved | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        load_run(tmp_path)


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
