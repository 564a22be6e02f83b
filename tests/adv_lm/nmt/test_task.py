import json
import math
import shutil
import subprocess

import jax
import numpy as np
import pytest

from adv_core import UserError, load_config, train
from adv_core.progress import Progress
from adv_lm.data.rows import Rows
from adv_lm.nmt.config import batch_rows
from adv_lm.nmt.model import Transformer
from adv_lm.nmt.objective import learning_rate
from adv_lm.nmt.task import Ending, Translation
from adv_lm.transformer.blocks import Architecture
from tests.adv_lm.nmt.conftest import SPLITS, write_folder
from tests.support import COMMAND, logged

MILLIONS = {
    "multi30k_tiny:full": 2.6,
    "iwslt14_small": 9.9,
    "iwslt14_base": 36.7,
    "wmt14_base": 60.9,
    "wmt14_big": 209.9,
}


@pytest.mark.parametrize("name", MILLIONS)
def test_published_configs_have_their_sizes(name):
    config, rows = load_config(name), Rows(*np.zeros((4, 1, 1), int))
    model = Transformer(config.data.subwords, Architecture(**config.model.to_dict()), 2)
    shapes = jax.eval_shape(model.init, jax.random.key(0), rows, rows)
    assert round(sum(leaf.size for leaf in jax.tree.leaves(shapes)) / 1e6, 1) == MILLIONS[name]
    assert (config.model.pre_norm, config.r_drop, config.optimizer.name) == (False, 0, "adamw")


@pytest.mark.parametrize("variant", ["", "tiny", "baseline", "tiny,baseline"])
@pytest.mark.parametrize("name", ["nmt", *(name.split(":")[0] for name in MILLIONS)])
def test_every_variant_is_valid_and_only_published_recipes_have_the_adversary(name, variant):
    config = load_config(f"{name}:{variant}")
    Translation.check_config(config)
    assert (config.adversary.alpha == 0) == ("baseline" in variant or "14" not in name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.heads": 5}, r"model.heads \(5\) must divide model.width \(32\)"),
        ({"dropout": 1.5}, "dropout must be"),
        ({"batch_size": 32}, "counts target tokens"),
        ({"data.target": "DE"}, "two languages"),
        ({"data.path": "", "data.source": "fr"}, "has the languages de and en"),
        ({"data.path": "", "data.name": "multi30"}, "Did you mean multi30k"),
    ],
)
def test_a_config_that_cannot_work_is_refused(changes, message, tiny, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tiny(**changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"train": [("eins " * 99, "one")]}, "No training pair can be used"),
        ({"train": [("a" * 9000, "b" * 9000)]}, "No training pair can be used"),
        ({"valid": [("eins " * 5000, "one")]}, "Pair 1 of the validation split has"),
    ],
)
def test_data_that_cannot_work_is_refused(splits, message, tiny, tmp_path):
    config = tiny(data__path=str(write_folder(tmp_path / "data", SPLITS | splits)))
    with pytest.raises(UserError, match=message):
        train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_rate_warms_up_and_then_falls():
    settings = load_config("wmt14_base").optimizer
    rates = learning_rate(settings, 0)(np.array([1, 2000, 4000, 16_000]) - 1)
    assert rates.tolist() == pytest.approx([7e-4 / 4000, 3.5e-4, 7e-4, 3.5e-4])
    settings.update(schedule="linear", warmup_steps=2, learning_rate=4.0)
    assert learning_rate(settings, 5)(np.arange(5)).tolist() == [2, 4, 3, 2, 1]


@pytest.mark.parametrize(
    ("ending", "best", "expected"),
    [
        (Ending(100, 10, 2, None), 30, (80, 100)),
        (Ending(100, 10, 9, 3), 100, (80, 100)),
        (Ending(200, 10, 2, 3), 30, (60, 80)),
        (Ending(200, 10, 0, 3), 30, (None, 60)),
    ],
)
def test_training_ends_with_an_averaged_stretch(ending, best, expected):
    progress = Progress()
    while progress.step < ending.last_step(progress):
        progress.step += 10
        progress.add_validation(abs(progress.step - best))
        if progress.averaging_start is None and ending.should_average(progress):
            progress.averaging_start = progress.step
    assert (progress.averaging_start, progress.step) == expected


def test_a_wmt14_batch_divides_among_32_devices_unless_its_run_began_without_that():
    config = load_config("wmt14_base")
    assert batch_rows(config) == 96
    config.update_from_flattened_dict(Translation.migrations[2].kept)
    assert batch_rows(config) == 97
    assert batch_rows(load_config("wmt14_base:tiny")) == 15


@pytest.mark.slow
def test_the_sample_task_is_learned(tmp_path):
    out = subprocess.check_output([*COMMAND, "--config=nmt", f"--workdir={tmp_path}"])
    assert json.loads(out)["test_bleu"] >= 90


@pytest.mark.slow
@pytest.mark.parametrize("name", MILLIONS)
def test_published_configs_take_steps_at_full_size(name, real_data, tmp_path, monkeypatch):
    monkeypatch.setattr(Translation, "results", lambda *_, **__: {})  # decoding would take long
    config = load_config(name)
    config.update(batch_size=512, micro_batch_size=256, max_steps=2, log_every=1)
    config.data.name = "multi30k_raw"
    config.optimizer.warmup_steps = 10
    run = train(config, tmp_path, data_dir=real_data)
    losses = [line["loss"] for line in logged(tmp_path)]
    print(name, run.parameters, losses)
    assert round(run.parameters / 1e6, 1) == MILLIONS[name]
    assert losses[1] < losses[0] < math.log(config.data.subwords) + 2


def test_a_finished_run_is_scored_again_with_other_decoding(tiny, translator, tmp_path):
    workdir = shutil.copytree(translator.workdir, tmp_path / "run")
    lines = logged(workdir)
    run = train(tiny(decoding__beam=1), workdir)
    assert logged(workdir) == lines
    assert run.results["valid_chrf"] == translator.evaluate(split="valid", beam=1)["chrf"]
    assert run.results["valid_chrf"] != translator.results["valid_chrf"]
