"""Damaged checkpoints, full disks, buckets, limits, and the run folders of earlier releases."""

import errno
import json
import resource
import shutil
import subprocess
import sys
import zipfile

import fsspec
import numpy as np
import pytest
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem

from adv_core import UserError, corpora, load_run, text_files, train
from adv_core.checkpoints import Checkpoints
from adv_core.cli import main
from adv_core.run_folder import RunFolder
from adv_docgan import collection
from adv_docgan.run import collect
from tests.models import MODELS, config_of, write_data
from tests.stored_runs import FOLDER, STORED_STEPS, outputs
from tests.support import ROOT, assert_same_bits, assert_same_run, logged, snapshot


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Makes a quick recipe's config. It is checked and saved every 20 steps."""
    data = write_data("adm", tmp_path_factory.mktemp("data"))
    changes = {"adversary.negatives": "none", "checkpoint_every": 20}
    return lambda **more: config_of("adm", data, **changes | more)


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    return train(config(), tmp_path_factory.mktemp("unbroken"))


@pytest.fixture(scope="module")
def halfway(config, tmp_path_factory):
    workdir = train(config(max_steps=70), tmp_path_factory.mktemp("halfway")).workdir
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


def test_a_passing_read_error_costs_no_checkpoint(config, halfway, tmp_path, monkeypatch):
    def stale(path):
        raise OSError(errno.ESTALE, "Stale file handle")

    workdir = shutil.copytree(halfway, tmp_path / "run")
    before = snapshot(workdir / "checkpoints")
    monkeypatch.setattr("adv_core.checkpoints._sha", stale)
    with pytest.raises(OSError, match="Stale"):
        train(config(), workdir)
    assert snapshot(workdir / "checkpoints") == before


def test_a_run_that_falls_back_ends_as_an_unbroken_one(config, unbroken, halfway, tmp_path):
    workdir = shutil.copytree(halfway, tmp_path / "run")
    flip_a_bit(workdir / "checkpoints" / "70")
    (workdir / "checkpoints" / "my-tmp").mkdir()
    train(config(), workdir)
    assert_same_run(workdir, unbroken)
    assert {"70.damaged", "my-tmp"} < {path.name for path in (workdir / "checkpoints").iterdir()}


def test_damaged_weights_are_never_loaded_and_the_run_can_go_on(config, unbroken, tmp_path, capsys):
    workdir = shutil.copytree(unbroken.workdir, tmp_path / "run")
    flip_a_bit(workdir / "checkpoints" / str(unbroken.step))
    with pytest.raises(UserError, match=r"is damaged .* remove the run's results\.json"):
        load_run(workdir)
    (workdir / "results.json").unlink()
    assert train(config(), workdir).results["step"] == unbroken.results["step"]
    assert f"step {unbroken.step} is damaged" in capsys.readouterr().err


def test_a_run_with_no_sound_checkpoint_is_not_started_again_unasked(config, halfway, tmp_path):
    workdir = shutil.copytree(halfway, tmp_path / "run")
    for checkpoint in (workdir / "checkpoints").iterdir():
        flip_a_bit(checkpoint)
    before = snapshot(workdir / "checkpoints")
    with pytest.raises(UserError, match=r"Every checkpoint .* is damaged"):
        train(config(), workdir)
    assert snapshot(workdir / "checkpoints") == before


def test_a_save_that_does_not_fit_leaves_the_earlier_ones(
    config, unbroken, halfway, tmp_path, monkeypatch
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
            train(config(max_steps=75), workdir)
    assert snapshot(workdir / "checkpoints") == before
    train(config(), workdir)
    assert_same_run(workdir, unbroken)


def test_skipped_steps_evict_no_checkpoint(tiny, tmp_path):
    with pytest.raises(UserError, match="diverged"):
        train(tiny(optimizer__learning_rate=1e38, checkpoint_every=1), tmp_path)
    assert RunFolder(tmp_path).checkpoints.steps() == [1]


class ObjectStore(MemoryFileSystem):
    """Stands for Cloud Storage: whole objects only, and a connection that may drop."""

    protocol, store, pseudo_dirs = "gs", {}, [""]
    refuses = staticmethod(lambda path: False)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def _open(self, path, mode="rb", **keywords):
        assert mode in ("rb", "wb")
        if mode == "wb" and self.refuses(path):
            raise ConnectionError("the line dropped")
        return super()._open(path, mode, **keywords)


@pytest.fixture
def bucket(monkeypatch):
    store = ObjectStore()
    store.store.clear()
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: store)
    # So that nothing can reach the real one, by either of the ways that etils has.
    monkeypatch.setattr(fsspec, "filesystem", None)
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    return store


def test_a_run_in_a_bucket_survives_a_cut_upload(
    config, unbroken, bucket, monkeypatch, capsys, tmp_path
):
    with monkeypatch.context() as patch:
        patch.setattr(bucket, "refuses", lambda path: "/60/rest/" in path)
        with pytest.raises(UserError, match="Cannot write gs://runs/a: the line dropped"):
            train(config(), "gs://runs/a")
    before = dict(bucket.store)
    main(["topics", "--workdir=gs://runs/a"])
    assert bucket.store == before  # it might be a live run's upload
    train(config(), "gs://runs/a")
    assert "Resuming from step 40." in capsys.readouterr().err
    assert_same_run("gs://runs/a", unbroken)
    steps = {path.rpartition("/")[2] for path in bucket.ls("runs/a/checkpoints", detail=False)}
    assert steps == {path.name for path in (unbroken.workdir / "checkpoints").iterdir()}
    child = train(config(init_from="gs://runs/a", max_steps=0), tmp_path)
    assert_same_bits(child.params, unbroken.params)


def test_a_deleted_copy_takes_nothing_from_the_bucket(config, bucket):
    run = train(config(max_steps=20), "gs://runs/a")
    before = dict(bucket.store)
    shutil.rmtree(run.workdir)
    with pytest.raises(UserError, match=r"working copy .* was deleted"):
        run._folder.upload()
    assert bucket.store == before


def test_a_report_reaches_the_bucket_but_an_output_must_be_local(config, bucket):
    run = train(config(max_steps=20), "gs://runs/a")
    main(["report", "--workdir=gs://runs/a"])
    assert bucket.exists("runs/a/report.html")
    with pytest.raises(UserError, match="Name a local file"):
        run.export("gs://runs/words.txt")


def test_a_copy_goes_with_its_run_or_after_a_kill(bucket, empty_cache):
    (empty_cache / "copies" / "left").mkdir(parents=True)
    (empty_cache / "copies" / "left.lock").touch()
    live = RunFolder("gs://runs/a")
    RunFolder("gs://runs/b")
    assert {path.stem for path in (empty_cache / "copies").iterdir()} == {live.path.name}


@pytest.mark.parametrize("model", MODELS)
def test_a_version_1_run_opens_with_no_corpus_and_trains_on(model, tmp_path):
    workdir = shutil.copytree(FOLDER / "1" / model, tmp_path / "run")
    expected = json.loads((FOLDER / "1" / f"{model}.json").read_text())
    np.testing.assert_allclose(outputs(load_run(workdir)), expected["outputs"], 1e-4, 1e-5)
    train(config_of(model, write_data(model, tmp_path), max_steps=STORED_STEPS + 3), workdir)
    losses = [line["loss"] for line in logged(workdir)]
    assert losses == pytest.approx(expected["losses"], rel=1e-4)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "LONGEST_LINE", 10)
    (tmp_path / "a.txt").write_text("123456789\n12345678901\n")
    with pytest.raises(UserError, match=r"Line 2 of .* over 10 characters"):
        list(text_files.read_lines(tmp_path / "a.txt"))


def test_a_document_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(collection, "LONGEST_DOCUMENT", 10)
    with pytest.raises(UserError, match="Document 1 has 11 characters"):
        collect(["1234567890", "12345678901"])


def test_an_archive_past_the_limit_is_refused_unread(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setattr(corpora, "_LARGEST_MEMBER", 10)
    with zipfile.ZipFile(tmp_path / "tides.zip", "w") as archive:
        archive.writestr("all.txt", "x" * 11)
    with pytest.raises(UserError, match=r"all\.txt in .* would unpack"):
        corpora.locate(corpora.Corpus("tides", {"all": "all.txt"}, ()), tmp_path)
    assert not empty_cache.exists()


@pytest.mark.parametrize(
    ("model", "kills"), [("adm", 3), *(pytest.param(m, 30, marks=pytest.mark.slow) for m in MODELS)]
)
def test_the_soak(model, kills):
    subprocess.run(
        [sys.executable, "-m", "tests.soak", model, f"--kills={kills}"], cwd=ROOT, check=True
    )
