"""An input's lines in batches: a pipe's or a terminal's as they come, and a file's of any size."""

import itertools
import os
import pickle
import queue
import stat
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_BATCH = 10_000
_END = object()


def is_live(path: str) -> bool:
    """Whether an input is a pipe or a terminal, whose next line may wait for our answer."""
    try:
        status = os.fstat(sys.stdin.fileno()) if path == "-" else Path(path).expanduser().stat()
    except OSError:  # the reader has the better message
        return False
    return not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))


def batches_once_read(items: Iterable[T]) -> Iterator[list[T]]:
    """Reads all items, and then yields them in batches. They wait on disk, and not in memory."""
    remaining, count = iter(items), 0
    with tempfile.TemporaryFile() as file:
        while batch := list(itertools.islice(remaining, _MAX_BATCH)):
            pickle.dump(batch, file)
            count += 1
        file.seek(0)
        for _ in range(count):
            yield pickle.load(file)


def batches_as_they_come(items: Iterable[T]) -> Iterator[list[T]]:
    """Waits for one item, and adds whatever else has arrived, so a fast source gets batches."""
    arrived: queue.Queue[Any] = queue.Queue(_MAX_BATCH)
    errors: list[Exception] = []

    def read() -> None:
        try:
            for item in items:
                arrived.put(item)
        except Exception as error:
            errors.append(error)
        arrived.put(_END)

    threading.Thread(target=read, name="input", daemon=True).start()
    while True:
        batch = [arrived.get(), *(arrived.get() for _ in range(arrived.qsize()))]
        complete = [item for item in batch if item is not _END]
        if complete:
            yield complete
        if len(complete) < len(batch):
            break
    if errors:
        raise errors[0]
