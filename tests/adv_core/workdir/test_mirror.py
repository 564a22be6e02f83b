"""Run folders in Cloud Storage, on a stand-in that lives in memory."""

import shutil
import socket

import fsspec
import pytest
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem

from adv_core import UserError, load_run, train
from adv_core.cli import main
from adv_core.workdir.folder import RunFolder
from adv_core.workdir.mirror import Scratch
from tests.support import assert_same_bits, assert_same_run


class ObjectStore(MemoryFileSystem):
    """Stands for Cloud Storage: whole objects only, and a connection that may drop.

    It lists a placeholder, an empty object named `folder/`, as gcsfs does: `find` gives it as a
    file, and `ls` gives the folder as an entry of itself.
    """

    protocol, store, pseudo_dirs = "gs", {}, [""]
    refuses = staticmethod(lambda path: False)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def add(self, name, content=b""):
        self.pipe_file("new", content)
        self.store[f"/{name}"] = self.store.pop("/new")

    def find(self, path, **_):
        path = self._strip_protocol(path)
        return sorted(n[1:] for n in self.store if n == path or n.startswith(f"{path}/"))

    def ls(self, path, detail=True, **keywords):
        entries = super().ls(path, detail=True, **keywords)
        for entry in entries:
            if entry["name"].endswith("/"):
                entry.update(name=entry["name"].rstrip("/"), type="directory")
        return entries if detail else [entry["name"] for entry in entries]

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
    for placeholder in ("runs/a/", "runs/a/evaluation/"):
        bucket.add(placeholder)
    with monkeypatch.context() as patch:
        patch.setattr(bucket, "refuses", lambda path: "/60/rest/" in path)
        with pytest.raises(UserError, match="Cannot write gs://runs/a: the line dropped"):
            train(quick(), "gs://runs/a")
    before = dict(bucket.store)
    main(["export", "--workdir=gs://runs/a", "--output=-"])
    assert bucket.store == before  # it might be a live run's upload
    train(quick(), "gs://runs/a")
    assert "Resuming from step 40." in capsys.readouterr().err
    assert_same_run("gs://runs/a", quick_run)
    steps = {path.rpartition("/")[2] for path in bucket.ls("runs/a/checkpoints", detail=False)}
    assert steps == {path.name for path in (quick_run.workdir / "checkpoints").iterdir()}
    child = train(quick(init_from="gs://runs/a", max_steps=0), tmp_path)
    assert_same_bits(child.params, quick_run.params)


def test_only_the_arrays_that_a_command_reads_are_downloaded(quick, bucket):
    def parts(run):
        return {path.parts[-2:] for path in run.workdir.glob("checkpoints/*/*") if path.is_dir()}

    trained = train(quick(max_steps=100), "gs://runs/a")
    assert len(parts(trained)) >= 4
    run = load_run("gs://runs/a")
    assert parts(run) == {(str(run.step), "params")}
    assert not (run.workdir / "tensorboard").exists()
    assert_same_bits(run.params, trained.params)

    steps = trained.folder.checkpoints.steps()
    folder = RunFolder("gs://runs/a")
    best = folder.checkpoints.newest(repair=True).best_step
    assert {path.parent.name for path in folder.path.glob("checkpoints/*/rest")} == {
        "100",
        str(best),
    }

    for name in bucket.find("runs/a/checkpoints/100/rest"):
        bucket.add(name, b"flipped")
    assert RunFolder("gs://runs/a").checkpoints.newest(repair=True).step == steps[-2]
    resumed = train(quick(), "gs://runs/a")
    in_bucket = {name.split("/")[3] for name in bucket.find("runs/a/checkpoints")}
    assert in_bucket == {path.name for path in (resumed.workdir / "checkpoints").iterdir()}


def test_a_deleted_copy_takes_nothing_from_the_bucket(quick, bucket):
    run = train(quick(max_steps=20), "gs://runs/a")
    before = dict(bucket.store)
    shutil.rmtree(run.workdir)
    with pytest.raises(UserError, match=r"working copy .* was deleted"):
        run.folder.upload()
    assert bucket.store == before


def test_a_report_reaches_the_bucket_but_an_output_must_be_local(quick, bucket):
    run = train(quick(max_steps=20), "gs://runs/a")
    main(["report", "--workdir=gs://runs/a"])
    assert bucket.exists("runs/a/report.html")
    with pytest.raises(UserError, match="Name a local file"):
        run.export("gs://runs/words.txt")


def files_of(folder):
    return {p.relative_to(folder).as_posix() for p in folder.rglob("[!.]*")}


@pytest.mark.parametrize("url", ["gs://runs/a", "gs://runs/a/"])
def test_a_folder_made_in_the_console_is_empty_and_takes_a_run(url, bucket):
    for name in ("runs/a/", "runs/a/checkpoints/", "runs/a/evaluation/", "runs/ab/config.json"):
        bucket.add(name)
    folder = RunFolder(url)
    assert folder.manifest() is None
    assert files_of(folder.path) == set()
    folder.write_results({"loss": 1})
    folder.upload()
    assert RunFolder(url).results() == {"loss": 1}


def test_only_files_are_downloaded_from_among_placeholders(bucket):
    for name in ("", "a/", "a/a", "notes/", "notes/empty", "notes/old/"):
        bucket.add(f"runs/a/{name}")
    folder = RunFolder("gs://runs/a")
    assert files_of(folder.path) == {"a", "a/a", "notes", "notes/empty"}


def test_an_object_s_name_cannot_lead_out_of_the_copy(bucket, empty_cache, tmp_path):
    for name in ("../outside", f"{tmp_path}/outside"):
        bucket.add(f"runs/a/{name}")
    RunFolder("gs://runs/a")
    assert not list(tmp_path.rglob("outside"))


def test_a_copy_goes_with_its_run_or_after_a_kill(bucket, empty_cache):
    killed = Scratch()
    killed._lock.release()  # as the system does when a process dies
    live = RunFolder("gs://runs/a")
    RunFolder("gs://runs/b")
    assert {path.stem for path in live.path.parent.iterdir()} == {live.path.name}


def test_hosts_that_share_a_cache_but_no_locks_keep_each_other_s_copies(empty_cache, monkeypatch):
    def scratch_on(host):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        return Scratch()

    first = scratch_on("node1.cluster")
    first._lock.release()  # which is how it looks from another node
    second = scratch_on("node1.other")
    assert first.path.exists()
    second._lock.release()
    scratch_on("node1.cluster")
    assert (first.path.exists(), second.path.exists()) == (False, True)
