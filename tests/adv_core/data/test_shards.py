import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from adv_core import UserError
from adv_core.data import cache, shards
from adv_core.data.cache import cached
from adv_core.data.text import read_lines, spans_of
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("empty_cache")

# A user's script, with no guard. At its first attempt, the last job kills it.
SCRIPT = """
import os, pathlib, signal, sys, time
from adv_core.data import cache, shards

print("started", flush=True)
parent, dies = os.getpid(), sys.argv[1] == "dies"

def write(job, folder):
    with open("jobs", "a") as log:
        print(job, os.getpid(), file=log)
    cache.note(f"note {job}")
    if dies and job == 3:
        while len(list(folder.parent.glob("Squaring *"))) < 3:
            time.sleep(0.01)
        os.kill(parent, signal.SIGKILL)
        time.sleep(600)
    (folder / "square").write_text(str(job * job))

def build(folder):
    squares = [(x / "square").read_text() for x in shards.write_shards("Squaring", range(4), write)]
    (folder / "all").write_text(" ".join(squares))

print((cache.cached("squares", [], None, build) / "all").read_text())
"""


def is_running(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_killed_script_leaves_its_finished_shards_and_no_worker(tmp_path, empty_cache):
    (tmp_path / "script.py").write_text(SCRIPT)

    def attempt(fate):
        (tmp_path / "jobs").write_text("")
        done = subprocess.run(  # which waits until no worker holds the pipes
            [sys.executable, "script.py", fate],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
            timeout=300,
        )
        return done, dict(map(int, line.split()) for line in read_lines(tmp_path / "jobs"))

    killed, jobs = attempt("dies")
    assert (killed.returncode, sorted(jobs)) == (-signal.SIGKILL, [0, 1, 2, 3])
    while any(map(is_running, jobs.values())):
        time.sleep(0.01)

    resumed, jobs = attempt("lives")
    assert (resumed.stdout, list(jobs)) == ("started\n0 1 4 9\n", [3])
    assert "3 of 4 shards were finished earlier" in resumed.stderr
    assert [resumed.stderr.count(f"note {job}") for job in range(4)] == [1] * 4
    assert len(list((empty_cache / "squares").glob("*/Squaring*"))) == 0


def test_a_workers_refusal_reaches_the_user_and_leaves_nothing(empty_cache):
    def write(job, folder):
        if job:
            raise UserError("Line 7 is bad.")

    with pytest.raises(UserError, match=r"^Line 7 is bad\.$"):
        cached("notes", [], None, lambda _: list(shards.write_shards("Reading", [0, 1], write)))
    assert not list((empty_cache / "notes").iterdir())


def test_long_work_shows_its_progress(monkeypatch):
    lines, has_spoken = [], threading.Event()
    monkeypatch.setattr(shards, "_SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr(shards.display, "say", lambda x: (lines.append(x), has_spoken.set()))
    list(shards.write_shards("Reading", [0], lambda *_: has_spoken.wait(60)))
    assert lines[0] == "Reading: 0 MB so far"


@pytest.mark.parametrize("size", [1, 2, 3, 7, 20])
def test_spans_hold_each_line_once_and_begin_with_a_word(size, tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("\ufeffété\r\n\n- b\n c\n\n\n<|endoftext|>\n日本\nlast".encode())
    spans = list(spans_of(path, size))
    parts = [list(read_lines(path, span=span)) for span in spans]
    assert len(parts) > 1
    assert [line for part in parts for line in part] == list(read_lines(path))
    assert all(part[0].strip().isalpha() for part in parts)
    for span, part in zip(spans, parts, strict=True):
        assert list(read_lines(path))[span.first_line - 1] == part[0]


def with_the_same_size_and_time(path):
    before = path.stat()
    path.write_text("ebb.")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replaced(path):
    other = path.with_name(".other")
    other.write_text("ebb.")
    os.utime(other, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    other.replace(path)


EDITS = {
    "same size and time": with_the_same_size_and_time,
    "replaced": replaced,
    "added": lambda path: path.with_name("c.txt").write_text("flow"),
    "removed": lambda path: path.unlink(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_large_corpus_is_not_read_again_but_an_edit_is_noticed(edit, tmp_path, monkeypatch):
    def entry():
        files = sorted(tmp_path.glob("*.txt"))
        texts = (path.read_text() for path in files)
        return cached("notes", files, None, lambda new: (new / "all").write_text("".join(texts)))

    monkeypatch.setattr(cache, "_MIN_REMEMBERED_BYTES", 1)
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("tide")
    first = entry()
    with monkeypatch.context() as patch:
        patch.setattr("adv_core.storage.file_sha256", pytest.fail)
        patch.setattr(cache, "_checksum", pytest.fail)
        assert entry() == first

    EDITS[edit](tmp_path / "b.txt")
    now = "".join(path.read_text() for path in sorted(tmp_path.glob("*.txt")))
    assert (entry() / "all").read_text() == now != "tidetide"


def test_a_large_entry_that_was_damaged_in_place_is_built_again(monkeypatch):
    def entry():
        return cached("notes", [], None, lambda new: (new / "all").write_text("tide"))

    monkeypatch.setattr(cache, "_MIN_REMEMBERED_BYTES", 1)
    with_the_same_size_and_time(entry() / "all")
    assert (entry() / "all").read_text() == "tide"
