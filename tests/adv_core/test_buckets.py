"""Run folders in Cloud Storage, on a stand-in that lives in memory."""

import shutil

import fsspec
import pytest
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem

from adv_core import UserError, train
from adv_core.cli import main
from adv_core.run_folder import RunFolder
from tests.support import assert_same_bits, assert_same_run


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
    quick, quick_run, bucket, monkeypatch, capsys, tmp_path
):
    with monkeypatch.context() as patch:
        patch.setattr(bucket, "refuses", lambda path: "/60/rest/" in path)
        with pytest.raises(UserError, match="Cannot write gs://runs/a: the line dropped"):
            train(quick(), "gs://runs/a")
    before = dict(bucket.store)
    main(["topics", "--workdir=gs://runs/a"])
    assert bucket.store == before  # it might be a live run's upload
    train(quick(), "gs://runs/a")
    assert "Resuming from step 40." in capsys.readouterr().err
    assert_same_run("gs://runs/a", quick_run)
    steps = {path.rpartition("/")[2] for path in bucket.ls("runs/a/checkpoints", detail=False)}
    assert steps == {path.name for path in (quick_run.workdir / "checkpoints").iterdir()}
    child = train(quick(init_from="gs://runs/a", max_steps=0), tmp_path)
    assert_same_bits(child.params, quick_run.params)


def test_a_deleted_copy_takes_nothing_from_the_bucket(quick, bucket):
    run = train(quick(max_steps=20), "gs://runs/a")
    before = dict(bucket.store)
    shutil.rmtree(run.workdir)
    with pytest.raises(UserError, match=r"working copy .* was deleted"):
        run._folder.upload()
    assert bucket.store == before


def test_a_report_reaches_the_bucket_but_an_output_must_be_local(quick, bucket):
    run = train(quick(max_steps=20), "gs://runs/a")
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
