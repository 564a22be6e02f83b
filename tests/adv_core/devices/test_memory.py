import dataclasses

import jax
import jax.numpy as jnp
import pytest

from adv_core import UserError, train
from adv_core.config import find_task
from adv_core.devices import backend
from adv_lm.language.objective import TrainingLoss
from tests.models import config_of, write_data
from tests.support import assert_close


def first_phase(config, gibibytes, monkeypatch):
    monkeypatch.setattr(backend, "memory_limit", lambda: gibibytes and gibibytes * 2**30)
    phases = []
    find_task(config.task)(config, None, None).recipe(phases.append)
    return phases[0]


def test_one_config_is_divided_to_suit_each_devices_memory(tmp_path, monkeypatch):
    config = config_of("nmt", write_data("nmt", tmp_path))
    config.model.update(layers=6, width=1024, feed_forward=4096, heads=16)
    config.data.max_length, config.batch_size = 256, 25_000
    phases = {size: first_phase(config, size, monkeypatch) for size in (None, 5, 16, 80)}
    pieces = {size: phase.layout(config).micro_batches(96) for size, phase in phases.items()}
    losses = {size: phase.objectives[0].loss for size, phase in phases.items()}
    assert pieces[None] > pieces[16] > pieces[80] == 1
    assert [loss.model.spec.rematerialise for loss in losses.values()] == [
        False,
        True,
        False,
        False,
    ]
    assert losses[None].chunk_size is None
    assert losses[5].chunk_size < losses[80].chunk_size
    config.update(micro_batch_size=1024, rematerialise=False)
    chosen = first_phase(config, 5, monkeypatch)
    assert chosen.layout(config).micro_batch_size == 4
    assert not chosen.objectives[0].loss.model.spec.rematerialise


def test_running_out_of_memory_names_a_size_with_which_the_run_resumes(
    tiny, trained, tmp_path, monkeypatch
):
    train(tiny(max_steps=5), tmp_path)
    loss = TrainingLoss.__call__

    def greedy(self, params, state, batch, key):
        total, aux = loss(self, params, state, batch, key)
        huge = jnp.broadcast_to(jax.lax.stop_gradient(total), (2**24, 2**24))
        return total, dataclasses.replace(aux, metrics={"x": (huge @ huge[0])[batch.row_ids[0]]})

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoss, "__call__", greedy)
        with pytest.raises(UserError, match=r"out of memory.*--config\.micro_batch_size=8"):
            train(tiny(), tmp_path)
    assert_close(train(tiny(micro_batch_size=8), tmp_path).params, trained.params, 0.01)


def test_a_users_own_xla_flag_wins(monkeypatch):
    name, *_ = backend.small_matmul_options()
    monkeypatch.setenv("XLA_FLAGS", f"--{name}=x")
    assert name not in backend.small_matmul_options()
