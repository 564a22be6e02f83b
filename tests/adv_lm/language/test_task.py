import json
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from adv_core import TrainState, load_config, train
from adv_core.config import shipped_configs
from adv_core.devices.sharding import Layout
from adv_core.progress import Progress
from adv_core.step import make_step
from adv_lm.language.model import LanguageModel
from adv_lm.language.objective import make_optimizer
from adv_lm.language.task import LanguageModelling
from tests.support import COMMAND, assert_close, logged

PUBLISHED = {
    "ptb_awd": (10_000, 24_221_600),
    "wt2_awd": (33_278, 33_556_078),
    "ptb_mos": (10_000, 21_500_620),
    "wt2_mos": (33_278, 34_909_528),
}


def phases_of(config):
    task, phases = LanguageModelling(config, None, None), []
    task.recipe(phases.append)
    return task, phases


def first_step(config):
    """The compiled step's function and arguments."""
    task, (phase, *_) = phases_of(config)
    layout, key = Layout(), jax.random.key(0)
    state = TrainState.create(key, *jax.jit(task.initial)(key), phase.objectives)
    return make_step(phase.objectives, layout), state, layout.shard(phase.batch_at(0))


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_have_the_published_parameter_counts(name):
    vocab_size, parameters = PUBLISHED[name]
    model = LanguageModel.from_config(load_config(name), vocab_size)
    shapes = jax.eval_shape(
        model.init, jax.random.key(0), np.zeros((1, 1), int), model.initial_state(1)
    )
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == parameters
    assert len(jax.tree.leaves(shapes)) == (17 if "mos" in name else 14)


@pytest.mark.parametrize("variant", ["", "tiny", "baseline", "tiny,baseline"])
@pytest.mark.parametrize("name", ["lm", "gpt", "gpt2", "ptb_small", "ptb_medium", *PUBLISHED])
def test_every_variant_is_valid_and_has_the_adversary_where_it_should(name, variant):
    config = load_config(f"{shipped_configs()[name]}:{variant}")
    LanguageModelling.check_config(config)
    is_plain = "baseline" in variant or name in ("gpt2", "ptb_medium")
    assert (config.adversary.alpha + config.adversary.margin == 0) == is_plain
    assert (config.adversary.input_noise == 0) == (is_plain or name in ("lm", "gpt", "ptb_small"))


def test_the_mos_recipe_fine_tunes_four_times_without_noise_and_with_the_adversary(tiny):
    _, phases = phases_of(tiny("wt2_mos", finetune__rounds=4))
    losses = [phase.objectives[0].loss for phase in phases]
    assert [loss.model.input_noise for loss in losses] == [0.15, 0, 0, 0, 0]
    assert [loss.model.dropout.latent for loss in losses] == [0.29] * 4 + [0.5]
    assert [loss.token_loss.alpha for loss in losses] == [0.005] * 5
    assert [phase.should_average(Progress()) for phase in phases] == [False] + [True] * 4


@pytest.mark.parametrize(("start", "epoch"), [("nonmonotone", 9), ("epoch", 4), ("never", None)])
def test_averaging_starts_by_its_rule(start, epoch, tiny):
    config = tiny(averaging__start=start, averaging__interval=5, averaging__epoch=4)
    (phase,), progress, starts = phases_of(config)[1], Progress(), []
    for number, score in enumerate([9, 8, 5, 7, 7, 7, 7, 7, 6, 6], start=1):
        progress.step = phase.next_check(progress.step)
        progress.add_validation(score)
        starts += [number] * phase.should_average(progress)
    assert min(starts, default=None) == epoch  # the 5 is first over five checks old at the ninth


def test_a_phase_ends_after_its_patience_of_averaged_checks_without_gain(tiny):
    _, (phase,) = phases_of(tiny(epochs=100, averaging__patience=2))
    progress, ended = Progress(averaging_start=4), []
    for progress.step, score in enumerate([5, 6, 6, 6, 6, 4, 6, 6], start=1):
        progress.add_validation(score)
        ended.append(phase.last_step(progress) == progress.step)
    assert ended == [False] * 7 + [True]


@pytest.mark.parametrize(("stop", "checks"), [("nonmonotone", 7), ("patience", 8)])
def test_fine_tuning_stops_by_its_rule(stop, checks, tiny):
    config = tiny(finetune__rounds=1, finetune__stop=stop, averaging__interval=5, epochs=8)
    (_, phase), progress = phases_of(config)[1], Progress(averaging_start=0)
    scores = iter([3, 5, 5, 5, 5, 5, 4, 4])  # the seventh is worse than one over five checks back
    while progress.step < phase.last_step(progress):
        progress.step = phase.next_check(progress.step)
        progress.add_validation(next(scores))
    assert len(progress.checks) == checks


def test_sgd_clips_the_gradient_and_then_adds_weight_decay():
    optimizer = make_optimizer(load_config("ptb_awd").optimizer, 30.0, None)
    params, gradient = {"w": np.float32([1e4, -2e4])}, {"w": np.float32([3, 4])}
    update, _ = optimizer.update(gradient, optimizer.init(params), params)
    assert_close(update["w"], -30 * (0.25 * gradient["w"] / 5 + 1.2e-6 * params["w"]))


def test_the_linear_schedule_warms_up_and_falls_towards_zero():
    settings = load_config("ptb_awd").optimizer
    settings.update(warmup_steps=1, weight_decay=0.0, clip_norm=9.0)
    optimizer, ones, rates = make_optimizer(settings, 8.0, 4), np.ones(1, np.float32), []
    state = optimizer.init(ones)
    for _ in range(4):
        update, state = optimizer.update(ones, state, ones)
        rates.append(-float(update[0]))
    assert rates == [4, 6, 4, 2]


@pytest.mark.parametrize("name", [pytest.param("ptb_awd", marks=pytest.mark.slow), "wt2_mos"])
def test_devices_and_micro_batches_change_no_loss(name, tiny, tmp_path, use_devices):
    def losses(devices, micro_batch_size):
        use_devices(devices)
        config = tiny(name, max_steps=10, micro_batch_size=micro_batch_size)
        config.window.variable = name == "ptb_awd"  # each length is compiled apart
        assert config.batch_size == 15
        run = train(config, tmp_path / f"{devices}-{micro_batch_size}")
        return [line["loss"] for line in logged(run.workdir)] + [run.results["test_perplexity"]]

    expected = losses(1, None)
    assert len(expected) == 11
    assert losses(8, None) == pytest.approx(expected, rel=1e-5)
    assert losses(2, 3) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_eight_devices_each_compute_an_eighth_of_the_head_with_no_collective_in_a_loop(
    tiny, use_devices, tmp_path
):
    config = tiny("wt2_mos", batch_size=40, window__length=136, window__variable=False)
    config.data.path = str(tmp_path / "numbers.txt")  # enough words to tell V from other sizes
    (tmp_path / "numbers.txt").write_text(" ".join(map(str, range(9000))))
    vocab_size = config.data.max_vocabulary

    def program(devices):
        use_devices(devices)
        step, *arguments = first_step(config)
        text = step.lower(*arguments).compile().as_text()
        blocks = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.S | re.M))

        def with_callees(name):
            callees = set(re.findall(r"%([\w.-]+)", blocks[name])) & set(blocks)
            return blocks[name] + "".join(map(with_callees, callees))

        loops = re.findall(r'body=%([\w.-]+).*"known_trip_count":\{"n":"(\d+)"', text)
        loops = [(with_callees(body), int(trips)) for body, trips in loops]
        logits = rf"f32\[(\d\d+),{vocab_size}\]\S* dot\("  # the bias's gradient has one row
        rows = sum(int(n) * trips for body, trips in loops for n in re.findall(logits, body))
        return text, [body for body, _ in loops], rows

    collective = re.compile(r"\b(all-\w+|reduce-scatter|collective-\w+)")
    (_, _, all_rows), (text, loops, rows) = program(1), program(8)
    assert all_rows == 40 * 136 * config.model.experts
    assert rows == all_rows / 8
    assert "all-reduce" in text
    assert not any(collective.search(loop) for loop in loops)


@pytest.mark.slow
def test_variable_windows_compile_once_for_each_padded_length(tiny):
    config = tiny(window__length=70, window__variable=True, batch_size=1, optimizer__name="sgd")
    (step, state, _), (_, (phase,)), layout = first_step(config), phases_of(config), Layout()
    batches = [phase.batch_at(number) for number in range(60)]
    state = jax.device_put(state, layout.replicated)
    for batch in batches:
        state, _ = step(state, layout.shard(batch))
    assert len({batch.shared["length"] for batch in batches}) > 15
    assert step._cache_size() == len({batch.rows["inputs"].shape for batch in batches}) <= 6


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_learn_at_full_size_on_their_real_corpus(name, real_data, tmp_path):
    flags = [f"--config={name}", f"--workdir={tmp_path}", f"--data_dir={real_data}"]
    flags += ["--config.max_steps=30", "--config.max_eval_batches=1", "--config.log_every=1"]
    # A process's peak starts from its parent's, so a small one stands in between.
    program = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True)"
    program += "; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    peak = subprocess.check_output([sys.executable, "-c", program, *COMMAND, *flags]).split()[-1]
    losses = [line["loss"] for line in logged(tmp_path)]
    gibibytes = int(peak) / (2**30 if sys.platform == "darwin" else 2**20)
    print(f"{name}: peak {gibibytes:.2f} GiB; losses", *(f"{loss:.2f}" for loss in losses))
    assert json.loads((tmp_path / "results.json").read_text())["parameters"] == PUBLISHED[name][1]
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) - 0.5
    assert gibibytes < 4
