"""Damaged checkpoints, full disks and killed processes."""

import errno
import gc
import resource
import shutil
import subprocess
import sys

import pytest

from adv_core import UserError, load_run, train
from adv_core.workdir.checkpoints import Checkpoints
from adv_core.workdir.folder import RunFolder
from tests.models import MODELS
from tests.support import ROOT, assert_same_run, snapshot


@pytest.fixture(scope="module")
def halfway(quick, tmp_path_factory):
    workdir = train(quick(max_steps=70), tmp_path_factory.mktemp("halfway")).workdir
    (workdir / "results.json").unlink()
    return workdir


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def flip_a_bit(checkpoint):
    path = largest_file(checkpoint / "params")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "a cut file": lambda checkpoint: largest_file(checkpoint).write_bytes(b""),
    "a lost folder": lambda checkpoint: shutil.rmtree(checkpoint / "rest"),
    "cut checksums": lambda checkpoint: (checkpoint / "checksums.json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_is_passed_over_with_a_warning(
    damage, halfway, tmp_path, capsys
):
    workdir = shutil.copytree(halfway, tmp_path / "run")
    DAMAGE[damage](workdir / "checkpoints" / "70")
    assert RunFolder(workdir).checkpoints.newest().step == 60
    assert "step 70 is damaged" in capsys.readouterr().err


def test_a_passing_read_error_costs_no_checkpoint(quick, halfway, tmp_path, monkeypatch):
    def stale(path):
        raise OSError(errno.ESTALE, "Stale file handle")

    workdir = shutil.copytree(halfway, tmp_path / "run")
    before = snapshot(workdir / "checkpoints")
    monkeypatch.setattr("adv_core.workdir.checkpoints.file_sha256", stale)
    with pytest.raises(OSError, match="Stale"):
        train(quick(), workdir)
    assert snapshot(workdir / "checkpoints") == before


def test_a_run_that_falls_back_ends_as_an_unbroken_one(quick, quick_run, halfway, tmp_path):
    workdir = shutil.copytree(halfway, tmp_path / "run")
    flip_a_bit(workdir / "checkpoints" / "70")
    (workdir / "checkpoints" / "my-tmp").mkdir()
    train(quick(), workdir)
    assert_same_run(workdir, quick_run)
    assert {"70.damaged", "my-tmp"} < {path.name for path in (workdir / "checkpoints").iterdir()}


def test_damaged_weights_are_never_loaded_and_the_run_can_go_on(quick, quick_run, tmp_path, capsys):
    workdir = shutil.copytree(quick_run.workdir, tmp_path / "run")
    flip_a_bit(workdir / "checkpoints" / str(quick_run.step))
    with pytest.raises(UserError, match=r"is damaged .* remove any results\.json"):
        load_run(workdir)
    (workdir / "results.json").unlink()
    assert train(quick(), workdir).results["step"] == quick_run.results["step"]
    assert f"step {quick_run.step} is damaged" in capsys.readouterr().err


def test_a_run_with_no_sound_checkpoint_is_not_started_again_unasked(quick, halfway, tmp_path):
    workdir = shutil.copytree(halfway, tmp_path / "run")
    for checkpoint in (workdir / "checkpoints").iterdir():
        flip_a_bit(checkpoint)
    before = snapshot(workdir / "checkpoints")
    with pytest.raises(UserError, match=r"Every checkpoint .* is damaged"):
        train(quick(), workdir)
    assert snapshot(workdir / "checkpoints") == before


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_save_that_does_not_fit_leaves_the_earlier_ones(
    quick, quick_run, halfway, tmp_path, monkeypatch, caplog
):
    workdir, write = shutil.copytree(halfway, tmp_path / "run"), Checkpoints._write
    before, limits = snapshot(workdir / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)

    def write_to_a_full_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "_write", write_to_a_full_disk)
        with pytest.raises(UserError, match=r"Cannot save step 75 .* disk full"):
            train(quick(max_steps=75), workdir)
    assert snapshot(workdir / "checkpoints") == before
    caplog.clear()
    train(quick(), workdir)
    assert_same_run(workdir, quick_run)
    gc.collect()  # a write that was left running complains only when it is collected
    assert not caplog.records


@pytest.mark.parametrize(
    ("model", "kills"), [("adm", 3), *(pytest.param(m, 30, marks=pytest.mark.slow) for m in MODELS)]
)
def test_the_soak(model, kills):
    subprocess.run(
        [sys.executable, "-m", "tests.soak", model, f"--kills={kills}"], cwd=ROOT, check=True
    )
