"""The metrics log: JSON Lines, mirrored as TensorBoard events."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from adv_core.progress import Progress
from adv_core.step import StepReport

_FILE = "metrics.jsonl"

OnMetrics = Callable[[dict[str, float]], object]  # gets each line of the log


def read_log(folder: Path) -> list[dict[str, float]]:
    """A run folder's logged lines, but for a live run's last one if it is half written."""
    *lines, _ = (folder / _FILE).read_bytes().split(b"\n")
    return [json.loads(line) for line in lines]


class MetricsLog:
    """Writes lines of means over the steps since the line before.

    Its length and its running sums are kept in `progress`, and what was logged past the resumed
    checkpoint is cut off. So a resumed run writes the lines of an unbroken one, but for speeds.

    A speed is the mean since `start_clock`. No shorter stretch can be timed: a dispatch's reports
    arrive together, and may have been waiting while the host prepared the next.
    """

    def __init__(
        self, folder: Path, progress: Progress, on_metrics: OnMetrics | None = None
    ) -> None:
        from tensorboardX import SummaryWriter  # slow to import, and only training needs it

        self._progress, self._on_metrics = progress, on_metrics
        self._lines = (folder / _FILE).open("ab")
        self._lines.truncate(min(progress.log_size, self._lines.tell()))
        self._events = SummaryWriter(str(folder / "tensorboard"), purge_step=progress.step + 1)
        self._started, self._examples, self._speed = monotonic(), 0.0, 0.0

    def start_clock(self) -> None:
        """Begins to time the steps. None may be in flight."""
        self._started, self._examples = monotonic(), 0.0

    def count(self, examples: float) -> None:
        """Takes note of a dispatch that has just ended, for the speed."""
        self._examples += examples
        self._speed = self._examples / max(monotonic() - self._started, 1e-9)

    def add(self, report: StepReport) -> None:
        """Counts a step towards the next line."""
        sums = self._progress.unlogged
        for name, (total, count) in report.metrics.items():
            old_total, old_count = sums.get(name, (0.0, 0.0))
            sums[name] = old_total + float(total), old_count + float(count)

    def write(
        self, step: int, unit: str | None, validation: dict[str, float] | None = None
    ) -> dict[str, float]:
        """Writes and returns a line, with the speed in `unit`s a second if one is given."""
        progress = self._progress
        line = {name: total / max(count, 1) for name, (total, count) in progress.unlogged.items()}
        line |= validation or {}
        if progress.skipped_steps:
            line["skipped_steps"] = progress.skipped_steps
        if unit:
            line[f"{unit}_per_second"] = round(self._speed, 1)
        progress.unlogged = {}
        self._lines.write(json.dumps({"step": step, **line}).encode() + b"\n")
        self._lines.flush()
        for name, value in line.items():
            self._events.add_scalar(name, value, step)
        if self._on_metrics:
            self._on_metrics({"step": step, **line})
        return line

    def sync(self) -> None:
        """Makes the lines so far durable, and notes their end for the coming checkpoint."""
        os.fsync(self._lines.fileno())
        self._events.flush()
        self._progress.log_size = os.fstat(self._lines.fileno()).st_size

    def close(self) -> None:
        """Closes both files."""
        self._lines.close()
        self._events.close()
