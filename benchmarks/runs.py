"""Whole runs, through the command: their pace, how soon they start, and how their cost grows."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.cases import Case

_TIMED_LINES = 3
_TOKENS, _WORDS = 300_000, 2000


def pace_and_start(case: Case, is_tiny: bool) -> dict[str, float]:
    """Starts a run twice from one cache. The second gives the pace, with a save every two lines."""
    changes = case.changes | {"log_every": case.steps, "checkpoint_every": 2 * case.steps}
    with TemporaryDirectory() as folder:
        first, second = (
            _watch(f"{case.config}:tiny" if is_tiny else case.config, changes, Path(folder, name))
            for name in "ab"
        )
    return {"rate": second[0], "first_start_seconds": first[1], "second_start_seconds": second[1]}


def growth(is_tiny: bool) -> dict[str, float]:
    """The command's seconds for an epoch of `lm` on random words, and with ten times as many."""
    tokens, words = (_TOKENS // 100, _WORDS // 100) if is_tiny else (_TOKENS, _WORDS)
    sizes = {"base": (tokens, words), "corpus": (10 * tokens, words), "words": (tokens, 10 * words)}
    seconds = {}
    with TemporaryDirectory() as folder:
        for name, (length, distinct) in sizes.items():
            path = Path(folder, f"{name}.txt")
            ids = np.random.default_rng(0).integers(distinct, size=(length // 20, 20))
            np.savetxt(path, ids, "w%d")
            began = time.monotonic()
            changes = {"epochs": 1, "data.path": path, "data.tokenizer": "words"}
            if _train("lm", changes, Path(folder, name)).wait():
                raise SystemExit(f"Training on {length:,} random words failed.")
            seconds[name] = time.monotonic() - began
    return seconds


def _watch(config: str, changes: dict[str, Any], workdir: Path) -> tuple[float, float]:
    """The rate after the first save, and the seconds before the first line's steps began."""
    log, began = workdir / "metrics.jsonl", time.monotonic()
    written: list[float] = []
    with _train(config, changes, workdir) as process:
        while len(written) <= _TIMED_LINES:
            if process.poll() is not None:
                raise SystemExit(f"{config} ended before it had logged enough to be timed.")
            time.sleep(0.05)
            lines = log.read_bytes().split(b"\n")[:-1] if log.exists() else []
            written += [time.monotonic() - began] * (len(lines) - len(written))
        process.kill()
    last = json.loads(lines[_TIMED_LINES])  # a logged speed is the mean since the last save began
    (rate,) = (value for key, value in last.items() if key.endswith("_per_second"))
    return rate, written[0] - (written[-1] - written[0]) / (len(written) - 1)


def _train(config: str, changes: dict, workdir: Path) -> subprocess.Popen:
    flags = [f"--config.{key}={value}" for key, value in changes.items()]
    command = [sys.executable, "-m", "launch.main", f"--config={config}", f"--workdir={workdir}"]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(workdir.parent / "compiled")}
    return subprocess.Popen([*command, *flags], env=environment, stdout=subprocess.DEVNULL)
