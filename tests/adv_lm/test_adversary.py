import copy
import itertools
import pickle

import jax
import numpy as np
import pytest

from adv_core import UserError, load_config, train
from adv_core.analysis.report import write_report
from adv_core.analysis.reporter import find_reporter
from adv_core.config import find_task, with_overrides
from adv_core.training import checked_config
from adv_lm.adversary import Adversary
from adv_lm.adversary_config import check_one_radius, switch_off_adversary
from adv_lm.language.objective import TrainingLoss
from adv_lm.language.sampled_softmax import Negatives
from adv_lm.nmt.task import Translation
from tests.adv_lm import reference
from tests.adv_lm.language.test_model import AWD, example, mean_loss
from tests.models import write_data
from tests.support import assert_close, logged


def test_the_effect_counts_real_tokens_that_pass_the_gate():
    hidden = np.float32([[3, 4], [-6, -8], [0, 2], [np.nan, 0]])
    embedding, weights = np.float32([[2, 0], [0, 1]]), np.float32([1, 1, 1, 0])
    targets = np.array([0, 0, 1, 0])

    def totals(**settings):
        adversary = Adversary(**settings)
        radius = adversary.radius(hidden, embedding, targets)
        return [float(x) for x in adversary.effect(hidden, radius, weights).values()]

    assert totals() == [0, 0]
    assert totals(alpha=0.1) == pytest.approx([2, 0.1 * (2 * 5 + 1 * 2)])
    assert totals(epsilon=0.1, gate=False) == pytest.approx([3, 0.1 * (5 + 10 + 2)])
    assert totals(margin=0.1) == pytest.approx([3, 0.3])


@pytest.mark.parametrize("negatives", [None, Negatives(np.arange(9), np.zeros(9))])
def test_an_lstms_margin_is_a_constant_under_the_full_and_the_sampled_softmax(negatives):
    params, state, inputs, targets = example(AWD)

    def loss(params, state, batch, key):
        batch = batch._replace(shared=batch.shared | {"negatives": negatives})
        return TrainingLoss(AWD, Adversary(margin=1.5))(params, state, batch, key)

    def formula(params):
        bias = params["output_bias"] - 1.5 * np.eye(9)[targets][:, :, None]
        return reference.language_model_loss(params | {"output_bias": bias}, inputs, targets, state)

    wanted = formula(reference.float64(params)), reference.gradient(formula, params)
    assert_close(mean_loss(loss, params, state, inputs, targets)[:2], wanted)


def test_a_large_margin_is_not_called_overwhelming():
    assert not Adversary(margin=3.0).advice({"adversary_share": 1.0, "adversary_drop": 3.0})


@pytest.mark.parametrize(
    ("alpha", "share", "drop", "verdict"),
    [
        (0.005, 0.8, 0.03, ""),
        (0.005, 0.05, 0.1, "The adversary is in effect off"),
        (0.005, 1.0, 1e-4, "The adversary is in effect off"),
        (0.005, 1.0, 2.32, "The adversary is overwhelming"),
        (0.0, 0.0, 0.0, ""),
    ],
)
def test_advice_is_given_only_for_a_radius_that_is_set_and_far_off(alpha, share, drop, verdict):
    advice = Adversary(alpha).advice({"adversary_share": share, "adversary_drop": drop})
    assert advice.partition(":")[0] == verdict


@pytest.mark.parametrize("name", ["lm", "nmt"])
def test_no_radius_is_ignored_and_compare_switches_the_one_that_is_set(name):
    for first, second in itertools.permutations(("alpha", "epsilon", "margin"), 2):
        config = load_config(name)
        switch_off_adversary(config)
        config.adversary[first] = 0.25
        assert find_task(config.task).adversary_switch(config) == f"adversary.{first}=0,0.25"
        assert getattr(Adversary.of(config), first) == 0.25
        config.adversary[second] = 0.5
        with pytest.raises(UserError, match=rf"adversary\.{second}=0\.5"):
            check_one_radius(config)


@pytest.mark.parametrize("name", ["lm", "ptb_awd", "gpt", "gpt2", "nmt"])
@pytest.mark.parametrize("key", ["alpha", "margin"])
@pytest.mark.parametrize("value", [0.0, 0.05, 0.25])
def test_a_radius_that_the_user_sets_replaces_the_configs_own(name, key, value):
    loaded = load_config(name)
    configs = [load_config(name), copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))]
    for config in configs:
        config.adversary[key] = value
    for config in [*configs, with_overrides(loaded, {f"adversary.{key}": str(value)})]:
        assert Adversary.of(checked_config(config)) == Adversary(**{key: value})


@pytest.mark.parametrize("name", ["lm", "gpt"])
def test_two_radii_that_the_user_sets_are_refused_even_if_one_is_the_default(name):
    for keys in itertools.permutations({"alpha": "0.005", "margin": "0.05"}.items()):
        config = with_overrides(load_config(name), {f"adversary.{k}": v for k, v in keys})
        with pytest.raises(UserError, match="both set"):
            checked_config(config)


@pytest.mark.slow
def test_a_mixture_logs_its_margin_and_warns_once_and_in_the_report(tiny, tmp_path, capsys):
    keys = {"adversary__margin": 1e-4, "model__experts": 2}
    run = train(tiny(**keys), tmp_path)
    assert capsys.readouterr().err.count("The adversary is in effect off") == 1
    for metrics in [*logged(tmp_path), find_reporter(run.config.task).metrics(run)]:
        assert metrics["adversary_share"] == pytest.approx(1)
        assert metrics["adversary_drop"] == pytest.approx(1e-4)
    write_report([str(tmp_path)], None)
    assert "The adversary is in effect off" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_margin_does_not_collapse_an_lstm(tmp_path):
    config = load_config("lm")
    config.update(max_steps=300, max_eval_batches=2, adversary={"margin": 1.5})
    run = train(config, tmp_path)
    assert np.linalg.norm(run.hidden(["The value is returned."]), axis=-1).mean() > 0.5


def test_a_translators_loss_reports_its_configs_margin(tiny, tmp_path):
    config = tiny("nmt", data__path=str(write_data("nmt", tmp_path)), adversary__margin=0.25)
    config.model.layers = 1
    task, phases, key = Translation(config, None, None), [], jax.random.key(0)
    task.recipe(phases.append)
    params, state = jax.eval_shape(task.initial, key)
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), params)
    _, aux = jax.jit(phases[0].objectives[0].loss)(params, state, phases[0].batch_at(0), None)
    means = {name: float(total / aux.count) for name, total in aux.metrics.items()}
    assert means == pytest.approx({"adversary_share": 1, "adversary_drop": 0.25})
