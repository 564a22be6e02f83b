"""Answering the lines of a pipe or a terminal as they come."""

import os
import queue
import stat
import sys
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
