"""Frozen weights in a run's checkpoints."""

import jax
import jax.numpy as jnp
import pytest

from adv_core import UserError
from adv_core.progress import Progress
from adv_core.state import ModelState, TrainState
from adv_core.workdir.folder import RunFolder
from tests.adv_core.workdir.test_mirror import bucket  # noqa: F401
from tests.support import assert_same_bits

TRAINED = {"adapter": jnp.ones(2)}


def saved(workdir, value=1, steps=(0,)):
    frozen = {"layer": {"kernel": jnp.full((2, 3), value, jnp.bfloat16)}}
    state = TrainState.create(jax.random.key(0), TRAINED, ModelState(), []).replace(frozen=frozen)
    checkpoints = RunFolder(workdir).checkpoints
    for step in steps:
        checkpoints.save(state, Progress(step=step))
    checkpoints.wait()
    return checkpoints, state


def test_they_outlast_the_checkpoint_that_stored_them_and_their_damage_is_noticed(tmp_path):
    checkpoints, state = saved(tmp_path, steps=(0, 1, 2))
    assert checkpoints.steps() == [1, 2]
    assert_same_bits(checkpoints.weights(2), state.weights)
    (file,) = tmp_path.rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    with pytest.raises(UserError, match=r"frozen weights .* are damaged"):
        checkpoints.restore(2, state)


def test_only_equal_and_sound_files_are_shared(tmp_path):
    runs = [saved(tmp_path / str(index), value)[0] for index, value in enumerate((1, 1, 2, 2))]
    files = sorted(tmp_path.rglob("*.safetensors"))
    files[2].write_bytes(b"damaged")
    for run in runs:
        run.share_frozen(runs)
    assert [file.stat().st_nlink for file in files] == [2, 2, 1, 1]


@pytest.mark.usefixtures("bucket")
def test_they_come_back_from_a_bucket():
    folder = RunFolder("gs://bucket/run")
    _, state = saved(folder.path)
    folder.upload()
    again = RunFolder("gs://bucket/run")
    assert not list(again.path.rglob("*.safetensors"))
    assert_same_bits(again.checkpoints.weights(0), state.weights)
