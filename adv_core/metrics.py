"""The metrics log: JSON Lines, mirrored as TensorBoard events."""

import json
import os
from pathlib import Path

from tensorboardX import SummaryWriter


class MetricsLog:
    """Appends to `metrics.jsonl`, after cutting off what was logged past the resumed checkpoint."""

    def __init__(self, folder: Path, step: int, size: int) -> None:
        self._lines = (folder / "metrics.jsonl").open("ab")
        self._lines.truncate(min(size, self._lines.tell()))
        self._events = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        """Logs one step."""
        self._lines.write(json.dumps({"step": step, **metrics}).encode() + b"\n")
        self._lines.flush()
        for name, value in metrics.items():
            self._events.add_scalar(name, value, step)

    def sync(self) -> int:
        """Makes the lines so far durable, and returns their size for a checkpoint to record."""
        os.fsync(self._lines.fileno())
        self._events.flush()
        return os.fstat(self._lines.fileno()).st_size

    def close(self) -> None:
        """Closes both files."""
        self._lines.close()
        self._events.close()
