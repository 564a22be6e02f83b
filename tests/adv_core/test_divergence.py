import math

import pytest

from adv_core import UserError, load_run, train
from adv_core.errors import DivergenceError
from adv_core.loop import Check
from adv_core.progress import Progress
from adv_lm.language.task import LanguageModelling
from tests.models import config_of, write_data


@pytest.mark.parametrize(
    ("model", "rate", "max_steps"),
    [
        pytest.param("lm", 1e4, None, marks=pytest.mark.slow),
        pytest.param("lm", 1e38, 4, marks=pytest.mark.slow),
        pytest.param("nmt", 30, 20, marks=pytest.mark.slow),
        ("adm", 30, None),
        ("adm", 1e38, 1),
    ],
)
def test_a_run_that_diverges_fails_and_has_no_results(model, rate, max_steps, tmp_path):
    changes = {"optimizer.learning_rate": rate, "max_steps": max_steps}
    config = config_of(model, write_data(model, tmp_path), **changes)
    for _ in ("at first", "when the command is repeated"):
        with pytest.raises(DivergenceError, match=r"diverged.*lower learning rate"):
            train(config, tmp_path / "run")
    assert not (tmp_path / "run" / "results.json").exists()


def test_diverged_weights_are_not_called_the_best(tiny, tmp_path, capsys):
    with pytest.raises(UserError, match="far above an untrained model's"):
        train(tiny(optimizer__learning_rate=30), tmp_path)
    assert "best so far" not in capsys.readouterr().err
    assert load_run(tmp_path).results == {}


def test_a_run_fails_on_its_validation_loss_too(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(LanguageModelling, "validate", lambda *_: Check(21.0, {}))
    with pytest.raises(UserError, match="its validation loss, 21, is far above"):
        train(tiny(optimizer__learning_rate=1e-9, epochs=1), tmp_path)


def test_a_high_validation_loss_is_divergence_only_if_training_has_failed_too():
    def limit(recent_loss, **how):
        progress = Progress(first_loss=5.0, recent_loss=recent_loss)
        return progress.validation_limit(lambda first: 2 * first, **how)

    assert (limit(6.9), limit(7.1)) == (math.inf, 10)
    assert (limit(8.4, is_cut_short=True), limit(8.6, is_cut_short=True)) == (math.inf, 15)


def test_a_rough_stretch_is_no_divergence_until_it_lasts_or_ends_the_run():
    Progress(step=1000, bad_in_a_row=499).check_step()
    Progress(step=1000, bad_in_a_row=4).check_end()
    with pytest.raises(UserError, match="for 500 steps"):
        Progress(step=1000, bad_in_a_row=500).check_step()
    with pytest.raises(UserError, match=r"for 5 steps.* at step 300"):
        Progress(step=1000, bad_in_a_row=5, best_step=300).check_end()


@pytest.mark.parametrize(("scores", "best"), [([2.0], 0), ([1.0], 1), ([1.0, 1.0], 1)])
def test_the_starting_weights_are_best_only_while_they_validate_better(scores, best):
    progress = Progress()
    progress.add_start(1.0, {})
    for score in scores:
        progress.step += 1
        progress.add_validation(score)
    assert progress.best_step == best
