"""What can be checked of an accelerator without one."""

import re

import jax
import pytest

from adv_core import train
from adv_core.state import TrainState
from adv_core.step import make_step
from adv_core.task import find_task
from tests.models import MODELS, config_of, write_data
from tests.support import assert_same_bits


@pytest.mark.parametrize("model", MODELS)
def test_the_mixed_precision_step_lowers_for_tpu_and_cuda(
    model, tmp_path, use_devices, monkeypatch
):
    use_devices(8)
    config = config_of(model, write_data(model, tmp_path), precision="bfloat16", shard_state=True)
    task, phases = find_task(config.task)(config, None, None), []
    task.recipe(phases.append)
    phase, key = phases[0], jax.random.key(0)
    layout = phase.layout(config)
    state = jax.eval_shape(lambda: TrainState.create(key, *task.initial(key), phase.objectives))
    batch = layout.place(phase.batch_at(0))._replace(resident=phase.resident)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # so that no CPU's path is taken
    export = jax.export.export(make_step(phase.objectives, layout), platforms=["tpu", "cuda"])
    program = export(state, batch).mlir_module()
    assert re.search(r"dot_general.*bf16>, tensor", program)
    assert "all_reduce" in program
    assert "callback" not in program  # no round trip to the host


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_resumed_run_ends_with_the_same_weights(precision, tiny, tmp_path):
    train(tiny(precision=precision, max_steps=3), tmp_path / "resumed")
    resumed, unbroken = (
        train(tiny(precision=precision, max_steps=6), tmp_path / name)
        for name in ("resumed", "unbroken")
    )
    assert_same_bits(resumed.params, unbroken.params)
