"""How long a language model trains, and when it validates."""

import json
import math

import numpy as np
import optax
import pytest

from adv_core import UserError, load_config, train
from adv_core.loop import Phase
from adv_core.plan import with_settings
from adv_core.progress import Progress
from adv_core.workdir.metrics import read_log
from adv_lm.language.objective import make_optimizer
from adv_lm.language.timetable import Timetable, suitable_length


class EqualEpochs:
    def __init__(self, steps):
        self.steps = steps

    def first_step(self, epoch):
        return epoch * self.steps

    def epoch_at(self, step):
        return step // self.steps


def timetable(**keys):
    return Timetable(with_settings(load_config("ptb_awd"), keys), EqualEpochs(10))


def validations(table, start=0):
    phase = Phase("", "", [], None, table.next_check, None, table.last_step, validates_end=True)
    progress, steps = Progress(step=start, phase=int(start > 0), phase_start=start), []
    while progress.step < table.last_step(progress):
        progress.step = phase.next_validation(progress)
        steps.append(progress.step)
    return steps


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({"epochs": 3}, [10, 20, 30]),
        ({"epochs": 1, "validate_every": 4}, [4, 8, 10]),
        ({"epochs": 2, "validate_every": 50}, [20]),
        ({"epochs": 1, "steps": 25}, [10, 20, 25]),
        ({"steps": 25, "validate_every": 12, "min_steps": 99}, [12, 24, 25]),
        ({"steps": 3}, [3]),
    ],
)
def test_validations_fall_where_the_keys_say_and_on_the_last_step(keys, wanted):
    assert validations(timetable(**keys)) == wanted


def test_a_later_phase_counts_from_its_own_start():
    progress = Progress(step=35)
    progress.enter_phase(1)
    progress.step = 52
    assert timetable(steps=25, validate_every=5).last_step(progress) == 60
    assert timetable(epochs=4, validate_every=5).last_step(progress) == 70
    assert timetable(epochs=4, validate_every=5).epochs_done(progress) == 2


def test_a_phase_that_follows_an_early_stop_validates_its_own_last_step():
    assert validations(timetable(steps=25, validate_every=12), start=12) == [24, 36, 37]
    assert validations(timetable(epochs=2, validate_every=12), start=12) == [24, 30]


def test_a_checkpoint_without_its_phases_start_counts_validations():
    progress = Progress(step=52, phase=1, checks=[(40, 1.0), (50, 1.0)])
    assert timetable(epochs=4).last_step(progress) == 70


@pytest.mark.parametrize(
    ("epoch", "steps", "validate_every"),
    [(2, 200, 10), (70, 1400, 70), (21_150, 42_300, 2115), (2_000_000, 2_000_000, 10_000)],
)
def test_the_length_suits_texts_from_3_kb_to_5_gb(epoch, steps, validate_every):
    found = suitable_length(load_config("lm"), EqualEpochs(epoch))
    assert found == {"steps": steps, "validate_every": validate_every}


def test_the_cosine_schedule_is_optaxs_after_its_warm_up():
    settings = load_config("lm").optimizer
    settings.update(name="sgd", schedule="cosine", warmup_steps=3, weight_decay=0.0, clip_norm=9.0)
    optimizer, weight = make_optimizer(settings, 0.5, decay_steps=12), np.ones(1, np.float32)
    state, rates = optimizer.init(weight), []
    for _ in range(12):
        update, state = optimizer.update(weight, state, weight)
        rates.append(-float(update[0]))
    wanted = [optax.cosine_decay_schedule(0.5, 12)(n) * min(1, (n + 1) / 4) for n in range(12)]
    np.testing.assert_allclose(rates, wanted, rtol=1e-5)


def test_a_run_says_stores_and_keeps_the_length_that_it_chose(tiny, tmp_path, capsys, monkeypatch):
    config = tiny(epochs=None, max_steps=4)
    stored = train(config, tmp_path).config
    assert config.steps is None
    assert (
        f"steps={stored.steps}, validate_every={stored.validate_every}" in capsys.readouterr().err
    )
    assert json.loads((tmp_path / "config.json").read_text())["chosen"] == [
        "steps",
        "validate_every",
    ]

    monkeypatch.setattr("adv_lm.language.timetable._MOST_EPOCHS", 1)
    config.max_steps = 2 * stored.validate_every
    assert train(config, tmp_path).config.steps == stored.steps
    validated = [line["step"] for line in read_log(tmp_path) if "valid_loss" in line]
    assert validated == [stored.validate_every, 2 * stored.validate_every]
    assert stored.validate_every == math.ceil(stored.steps / 20)
    with pytest.raises(UserError, match="epochs was None, now 2"):
        train(tiny(epochs=2), tmp_path)


def test_a_length_that_the_user_gave_is_not_taken_for_a_chosen_one(tiny, tmp_path):
    stored = train(tiny(epochs=None, steps=7, validate_every=4, max_steps=0), tmp_path).config
    assert validations(Timetable(stored, EqualEpochs(10))) == [4, 7]
    with pytest.raises(UserError, match="steps was 7, now None"):
        train(tiny(epochs=None, validate_every=4), tmp_path)
