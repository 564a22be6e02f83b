import numpy as np
import pytest

from adv_core import UserError, load_config, train
from adv_core.config import flatten
from adv_core.plan import checked_config, with_choices
from adv_core.workdir.folder import RunFolder
from adv_lm.nmt import sizes
from adv_lm.nmt.config import KEYS, check_config
from adv_lm.nmt.task import Translation
from tests.stored_runs import FOLDER
from tests.support import assert_same_bits


def config_for(path, **keys):
    config = load_config("nmt")
    config.update_from_flattened_dict({"data.path": str(path), **keys})
    return checked_config(config)


def limit(lengths, batch_size=2048):
    return sizes.row_length(np.column_stack([np.ones(len(lengths)), lengths]), batch_size)


def test_every_size_of_corpus_gets_every_key_and_a_larger_one_no_less():
    found = []
    for pairs in (3, 300, 3000, 30_000, 300_000, 3_000_000):
        config = config_for("")
        config.update_from_flattened_dict(sizes.for_text(config, pairs * 150e-6))
        config.data.max_length = 64
        check_config(config)
        assert all(config[name] is not None for name, key in KEYS.items() if key.chosen)
        found.append([config.steps, config.data.subwords, config.model.width, config.model.layers])
    assert (np.diff(found, axis=0) >= 0).all()
    assert (np.array(found[-1]) > found[0]).all()


def test_the_length_limit_holds_a_long_tail_but_no_stray_document():
    assert limit([20] * 3000) == 64
    assert limit([50] * 2900 + [180] * 99 + [557]) == 256
    assert limit([20] * 3000 + [900]) == 64
    assert limit([3000] * 10) == 1024
    assert limit([200] * 10, batch_size=128) == 128


def test_a_larger_batch_takes_fewer_steps_over_as_much_text():
    small, large = (sizes.for_text(config_for("", batch_size=n), 4)["steps"] for n in (500, 4000))
    assert small == pytest.approx(8 * large, rel=0.1)


def test_a_published_recipe_has_nothing_chosen_and_still_validates_every_epoch(numbers):
    config = load_config("multi30k_tiny")
    config.data.update(name="", path=str(numbers))
    before = flatten(config)
    assert Translation(config, None, None).chosen == ()
    assert flatten(config) == before
    assert config.validate_every is None


def test_the_built_in_sample_stays_small_and_unvaried():
    config = config_for("")
    Translation(config, None, None)
    assert sizes.SAMPLE.items() <= flatten(config).items()


def test_a_users_keys_win_and_the_chosen_ones_suit_them(numbers):
    config = config_for(numbers, **{"model.width": 6, "steps": 50, "data.max_length": 2000})
    summary = Translation(config, None, None).summary
    assert (config.model.width, config.model.heads, config.model.feed_forward) == (6, 2, 12)
    assert (config.steps, config.optimizer.warmup_steps, config.batch_size) == (50, 5, 2000)
    assert "model.heads=2" in summary
    assert "model.width" not in summary
    with pytest.raises(UserError, match=r"model.heads \(3\) must divide model.width \(128\)"):
        Translation(config_for(numbers, **{"model.heads": 3}), None, None)


@pytest.mark.slow
def test_a_chosen_and_varied_run_resumes_with_the_same_bits(numbers, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Translation, "results", lambda *_, **__: {})
    keys = {"model.width": 8, "model.layers": 1, "steps": 4, "validate_every": 4}
    whole = train(config_for(numbers, **keys), tmp_path / "whole")
    train(config_for(numbers, max_steps=2, **keys), tmp_path / "parts")
    resumed = train(config_for(numbers, **keys), tmp_path / "parts")
    assert (resumed.step, resumed.config.data.varied) == (4, 0.5)
    assert_same_bits(whole.params, resumed.params)
    # Four steps teach nothing, so only `translate` keeps the item.
    assert "{name}" not in resumed.translate_segments("eins {name}", beam=1)[0]
    assert "{name}" in resumed.translate("eins {name}", beam=1)[0]
    assert "line 1: the model lost or repeated" in capsys.readouterr().err


@pytest.mark.slow
def test_a_fine_tune_keeps_its_parents_sizes_and_chooses_the_rest(numbers, tmp_path, monkeypatch):
    monkeypatch.setattr(Translation, "results", lambda *_, **__: {})
    keys = {"model.width": 8, "model.layers": 1, "data.subwords": 320, "steps": 2}
    parent = train(config_for(numbers, **keys), tmp_path / "parent")
    child = train(config_for(numbers, steps=1, init_from=str(parent.workdir)), tmp_path / "child")
    assert child.config.model == parent.config.model
    assert (child.config.data.subwords, child.config.validate_every) == (320, 1)


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_run_of_an_earlier_release_keeps_its_sizes_and_stays_unvaried(version):
    stored = RunFolder(FOLDER / version / "nmt").manifest()
    config = with_choices(config_for(""), stored)
    assert (config.model.width, config.data.subwords, config.steps) == (8, 320, 60)
    assert (config.data.varied, config.optimizer.name) == (0, "adamw")
