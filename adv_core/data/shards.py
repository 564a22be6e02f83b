"""Work on a large corpus in shards: on all cores, with progress shown, and kept as each is done."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from ml_collections import ConfigDict

from adv_core import display
from adv_core.data import cache, text
from adv_core.data.columns import Columns
from adv_core.data.records import has_a_record_a_line

Example = TypeVar("Example")
Job = TypeVar("Job")
Spans = Sequence[tuple[Path, text.Span]]

SHARD_SIZE = 8 << 20  # bytes or word ids; about two seconds of tokenising

_SECONDS_BETWEEN_LINES = 10
_WORKERS_ENVIRONMENT = {  # each has one core, and no accelerator
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "JAX_PLATFORMS": "cpu",
}

_write: Callable[[Any, Path], object]  # a worker's task, which is sent to it only once


@dataclasses.dataclass(frozen=True)
class Sharded(Generic[Example]):
    """Examples in shards that can be read apart, each as `read(job)`."""

    jobs: Sequence[Any]
    read: Callable[[Any], Iterable[Example]]

    def __iter__(self) -> Iterator[Example]:
        for job in self.jobs:
            yield from self.read(job)


def file_shards(files: Sequence[Path], columns: Columns, data: ConfigDict) -> list[Spans]:
    """Returns the files in shards. Small ones share one, and a large one is cut if it can be."""
    shards: list[list[tuple[Path, text.Span]]] = []
    room = 0
    for file in files:
        size = file.stat().st_size if file.is_file() else 0  # a pipe has none
        if size > SHARD_SIZE and has_a_record_a_line(file, columns, data):
            shards += [[(file, span)] for span in text.spans_of(file, SHARD_SIZE)]
        elif size < room:
            shards[-1].append((file, text.WHOLE))
        else:
            shards.append([(file, text.WHOLE)])
            room = SHARD_SIZE
        room -= size
    return list(shards)


def write_shards(
    title: str, jobs: Sequence[Job], write: Callable[[Job, Path], object]
) -> Iterator[Path]:
    """Yields, in order, a folder that `write` has filled for each job. Read each before the next.

    While an entry of the cache is built, several jobs run in a process for each core, and an
    attempt that was interrupted leaves its finished shards to the next one.

    Args:
      title: says what is done. No other work on the same entry may have it.
      jobs: small descriptions of the shards, the same at each attempt.
      write: fills an empty folder. It is pickled, with all that it refers to.
    """
    kept = cache.shard_folder()
    may_have_workers = not multiprocessing.current_process().daemon
    if kept and len(jobs) > 1 and may_have_workers:
        yield from _in_processes(title, jobs, write, kept)
        return
    for job in jobs:
        # The system's temporary folder may be small, or in memory.
        with tempfile.TemporaryDirectory(dir=kept and kept.parent, prefix=".draft-") as name:
            with telling_size(title, Path(name)):
                write(job, Path(name))
            yield Path(name)


def telling_size(title: str, folder: Path) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which long work shows how much it has written to a folder."""

    def progress() -> str:
        size = sum(file.stat().st_size for file in folder.rglob("*"))
        return f"{title}: {size / 1e6:,.0f} MB so far"

    return _telling(progress)


def _in_processes(
    title: str, jobs: Sequence[Job], write: Callable[[Job, Path], object], parent: Path
) -> Iterator[Path]:
    # Unlike `multiprocessing`, loky neither forks JAX's threads nor runs the user's script again.
    from joblib.externals import loky

    parent.mkdir(mode=0o700, exist_ok=True)
    names = [f"{title} {number} of {len(jobs)}" for number in range(len(jobs))]
    done, began = 0, time.monotonic()
    earlier = sum((parent / f"{name}.0").exists() for name in names)
    if earlier:
        display.say(f"{title}: {earlier:,} of {len(jobs):,} shards were finished earlier.")

    def progress() -> str:
        line = f"{title}: {done:,} of {len(jobs):,} shards"
        if done <= earlier:
            return line
        left = (time.monotonic() - began) * (len(jobs) - done) / (done - earlier)
        return f"{line}, {display.duration(left)} left"

    pool = loky.ProcessPoolExecutor(
        min(len(jobs), loky.cpu_count()),
        initializer=_start_worker,
        initargs=(write, os.getpid()),
        env=_WORKERS_ENVIRONMENT,
    )
    try:
        with _telling(progress):
            pairs = zip(names, jobs, strict=True)
            for future in [pool.submit(_write_shard, parent, *pair) for pair in pairs]:
                cache.repeat_notes(future.result())
                yield future.result()
                done += 1
    finally:
        pool.shutdown(kill_workers=done < len(jobs))


def _start_worker(write: Callable[[Any, Path], object], parent_id: int) -> None:
    def end_with_the_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(1)
        os._exit(1)

    global _write
    _write = write
    display.silence()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    threading.Thread(target=end_with_the_parent, daemon=True).start()


def _write_shard(parent: Path, name: str, job: object) -> Path:
    return cache.sealed(parent, name, lambda folder: _write(job, folder))


@contextlib.contextmanager
def _telling(progress: Callable[[], str]) -> Iterator[None]:
    """Prints a line now and then, for as long as the block runs."""
    has_ended = threading.Event()

    def tell() -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_LINES):
            display.say(progress())

    threading.Thread(target=tell, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
