"""A state that is sharded over eight devices, against the same state on one."""

import jax
import numpy as np
import pytest

from adv_core import UserError, load_run, train
from adv_core.config import find_task, load_config
from adv_core.devices import backend, memory
from adv_core.devices.sharding import Layout, is_sharded
from adv_core.state import LAYER_STACK, TrainState
from adv_core.step import make_step
from adv_core.workdir.checkpoints import Checkpoints
from adv_lm.language import dynamic, evaluation, sampling
from adv_lm.nmt import teacher_forcing
from tests.adv_lm.llama import reference
from tests.models import config_of, write_data
from tests.support import ROOT, assert_close, assert_same_bits, logged

_LLAMA = {"model.body": "llama", "model.embedding_size": 16, "model.layers": 2}
_ADVERSARY = {"adversary.input_epsilon": 0.1}
CASES = {
    "gpt": ("gpt", {"optimizer.name": "muon", "model.embedding_size": 16}),
    "llama": ("gpt", _LLAMA | _ADVERSARY | {"optimizer.name": "muon", "model.tied": False}),
    "translator": ("nmt", _ADVERSARY | {"r_drop": 1.0}),
}


def phase_of(model, folder, **keys):
    return first_phase(config_of(model, write_data(model, folder), precision="float32", **keys))


def first_phase(config):
    task, phases = find_task(config.task)(config, None, None), []
    task.recipe(phases.append)
    return config, task, phases[0]


def averaging_state(task, phase):
    params, model_state = task.initial(jax.random.key(0))
    state = TrainState.create(jax.random.key(1), params, model_state, phase.objectives)
    return state.replace(averaged=jax.tree.map(lambda x: x + 0, params))


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c != "llama")) for c in CASES]
)
def test_steps_and_validation_give_the_losses_of_one_device(case, tmp_path, use_devices):
    model, keys = CASES[case]
    found = phase_of(model, tmp_path, shard_state=True, max_eval_batches=1, **keys)
    assert_losses_of_one_device(*found, use_devices)


@pytest.mark.slow
def test_a_users_body_gets_whole_weights(tiny, use_devices):
    config = load_config(f"{ROOT}/examples/gru.py:tiny")
    config.data.path = tiny().data.path
    config.update(shard_state=True, max_eval_batches=1)
    assert_losses_of_one_device(*first_phase(config), use_devices)


def assert_losses_of_one_device(config, task, phase, use_devices):
    create, found = jax.jit(lambda: averaging_state(task, phase)), []
    for devices in (1, 8):
        use_devices(devices)
        state, dispatch, losses = phase.layout(config).place(create()), phase.compile(config), []
        for step in range(4):
            state, fetch = dispatch(state, [phase.batch_at(step)])
            losses.append(float(fetch()[0].metrics["loss"][0]))
        found.append([*losses, phase.validate(state.weights).score])
    assert is_sharded(state.averaged)
    assert found[1] == pytest.approx(found[0], rel=1e-5)


def placed(tree, shardings):
    def spec(x, sharding):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(spec, tree, jax.tree.broadcast(shardings, tree))


def held(lowered):
    sizes = lowered.compile().memory_analysis()
    return sizes.argument_size_in_bytes, sizes.temp_size_in_bytes


_WIDE = {"model.embedding_size": 512, "model.layers": 8, "batch_size": 8, "window.length": 8}
DEEP = {
    "lstm": ("lm", _WIDE | {"model.layer_sizes": (512,) * 8}),
    "gpt": ("gpt", _WIDE),
    "llama": ("gpt", _WIDE | {"model.body": "llama"}),
    "translator": ("nmt", {"model.width": 512, "model.feed_forward": 2048, "model.layers": 4}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c != "llama")) for c in DEEP]
)
def test_no_device_has_room_for_all_the_weights_in_a_step(case, tmp_path, use_devices):
    use_devices(8)
    model, keys = DEEP[case]
    config, task, phase = phase_of(model, tmp_path, shard_state=True, **keys)
    layout, state = phase.layout(config), jax.eval_shape(lambda: averaging_state(task, phase))
    weights, total = (sum(4 * x.size for x in jax.tree.leaves(t)) for t in (state.params, state))
    state, step = placed(state, layout.shardings(state)), make_step(phase.objectives, layout)
    kept, temporary = held(step.lower(state, layout.shard(phase.batch_at(0))))
    assert kept < total / 7
    assert temporary < 0.75 * weights  # unsharded, the gradients alone take 1


@pytest.mark.slow
@pytest.mark.parametrize("case", DEEP)
def test_no_device_gathers_all_the_weights_to_score_or_sample(case, tmp_path, use_devices):
    use_devices(8)
    model, keys = DEEP[case]
    config, task, phase = phase_of(model, tmp_path, shard_state=True, **keys)
    params, _ = jax.eval_shape(task.initial, jax.random.key(0))
    weights = sum(4 * x.size for x in jax.tree.leaves(params))
    layout, model = phase.layout(config), task.model
    params = placed(params, layout.shardings(params))
    if case == "translator":
        measure, rows = teacher_forcing._log_probabilities, phase.batch_at(0).rows
        programs = [teacher_forcing._measure_rows.lower(measure, model, layout, params, rows)]
    else:
        tokens, state = np.zeros((64, 9), np.int32), model.initial_state(64)
        measure, cache = evaluation.log_probabilities, model.empty_cache(sampling.MAX_ROWS, 32)
        programs = [
            evaluation._measure_window.lower(model, measure, layout, params, state, tokens),
            sampling._read.lower(model, layout, params, cache, np.zeros((16, 32), np.int32), 8),
            sampling._next.lower(model, params, cache, tokens[:16, 0]),
        ]
    for program in programs:
        assert held(program)[1] < 0.6 * weights


def test_a_stack_is_never_divided_by_layer_and_a_vector_not_at_all(use_devices):
    use_devices(8)
    stack = {"kernel": np.zeros((8, 4, 16)), "scale": np.zeros((8, 8)), "odd": np.zeros((8, 3, 3))}
    weights = {LAYER_STACK: stack, "table": np.zeros((16, 8)), "bias": np.zeros(8)}
    shapes = jax.tree.map(
        lambda x: x.addressable_data(0).shape, Layout(shard_state=True).place(weights)
    )
    in_stack = {"kernel": (8, 4, 2), "scale": (8, 8), "odd": (8, 3, 3)}
    assert shapes == {LAYER_STACK: in_stack, "table": (2, 8), "bias": (8,)}


@pytest.mark.parametrize(
    ("choice", "gigabytes", "is_on"),
    [(None, 80, False), (None, 4, True), (False, 4, False), (True, 80, True)],
)
def test_it_is_on_where_the_state_would_not_fit_unless_the_user_says(
    choice, gigabytes, is_on, tmp_path, use_devices, monkeypatch
):
    use_devices(8)
    monkeypatch.setattr(backend, "memory_limit", lambda: gigabytes * 1e9)
    sizes = {"model.embedding_size": 1024, "model.layers": 16}  # 201M weights, or 5 GB in training
    config, _, phase = phase_of("gpt", tmp_path, shard_state=choice, **sizes)
    assert phase.layout(config).shard_state == is_on
    assert (phase.max_rows > 1) == (choice is not False)


def test_a_state_that_no_host_could_save_is_refused_before_training(
    tiny, tmp_path, use_devices, monkeypatch, capsys
):
    use_devices(7)
    monkeypatch.setattr(Checkpoints, "_reach_all_hosts", lambda _: False)
    monkeypatch.setattr(memory, "host_bytes", lambda: 1000)
    with pytest.raises(UserError, match="Give a --workdir on a shared file system"):
        train(tiny("gpt", shard_state=True), tmp_path)
    assert not logged(tmp_path)
    assert "no axis that 7 divides" in capsys.readouterr().err


def test_a_dynamic_evaluation_that_cannot_fit_is_refused_early_and_costs_no_training(
    tiny, tmp_path, monkeypatch
):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    keys, cure = {"steps": 2, "max_eval_batches": 1}, r"--config\.dynamic\.enabled=False"
    with monkeypatch.context() as patch:
        patch.setattr(backend, "memory_limit", lambda: 1000)
        with pytest.raises(UserError, match=f"on one device.*{cure}"):
            train(tiny(dynamic__enabled=True, **keys), tmp_path)
    assert not logged(tmp_path)
    monkeypatch.setattr(dynamic, "gradient_statistics", exhausted)
    with pytest.raises(UserError, match=f"ran out of memory.*{cure}"):
        train(tiny(dynamic__enabled=True, **keys), tmp_path)
    monkeypatch.setattr(Checkpoints, "save", None)
    assert train(tiny(dynamic__enabled=False, **keys), tmp_path).results["step"] == 2


def test_a_run_stays_sharded_from_its_pretrained_weights_to_its_samples_and_opens_on_one_device(
    tiny, tmp_path, use_devices, monkeypatch, capsys
):
    def watch(checkpoints, state, progress):
        seen.append(is_sharded(state.frozen) and is_sharded(state.optimizer_states))
        save(checkpoints, state, progress)

    seen, save = [], Checkpoints.save
    monkeypatch.setattr(Checkpoints, "save", watch)
    monkeypatch.setattr(backend, "memory_limit", lambda: 10_000)
    folder = str(reference.write_model(tmp_path / "model", "qwen2"))
    keys = {"model__pretrained": folder, "lora__rank": 2}
    for steps, devices in enumerate((4, 2), start=1):
        use_devices(devices)
        run = train(tiny("gpt2", max_steps=steps, max_eval_batches=1, **keys), tmp_path / "run")
    assert seen == [True] * 3
    assert "sharded, since it would fill a device" in capsys.readouterr().err
    assert is_sharded(run.params[LAYER_STACK])
    text, scores = run.generate("the", length=4, temperature=0), run.score("the tide")

    use_devices(1)
    alone = load_run(tmp_path / "run")
    assert not is_sharded(alone.params)
    assert_same_bits(alone.params, run.params)
    assert alone.generate("the", length=4, temperature=0) == text
    assert_close(alone.score("the tide"), scores)


@pytest.mark.slow
def test_a_child_of_a_sharded_run_has_the_results_of_one_device(tmp_path, use_devices):
    data, results = write_data("lm", tmp_path), []
    keys = {"shard_state": True, "max_steps": 2, "max_eval_batches": 2, "micro_batch_size": 2}
    use_devices(4)
    parent = train(config_of("lm", data, **keys | {"max_steps": 0}), tmp_path / "parent")
    assert is_sharded(parent.params)
    for devices in (4, 1):
        use_devices(devices)
        config = config_of("lm", data, init_from=parent.workdir, **keys)
        run = train(config, tmp_path / str(devices))
        more = run.evaluate(split="valid", dynamic=True, cache=True)
        results.append(jax.tree.leaves([run.results, logged(run.workdir), more]))
    for sharded, alone in zip(*results, strict=True):
        assert sharded == (pytest.approx(alone, rel=1e-5) if isinstance(alone, float) else alone)
