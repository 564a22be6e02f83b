"""The timing loop. Each side has a process, so that its threads and memory meet no other's."""

import concurrent.futures
import contextlib
import difflib
import importlib
import math
import multiprocessing
import os
import re
import resource
import statistics
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from benchmarks.cases import OURS, Outcome, Round, Side

# By side: its `first_seconds`, each later round's `seconds` and the like, or an `error`.
Results = dict[str, dict[str, Any]]

_LONGEST_CALL, _LONGEST_ROUND, _SHORTEST_ROUND = 1800, 180, 0.2  # seconds
_TO_GO_ON, _TO_COMPILE = 1.1, 1.3  # the most that a peer may cost, over the best one

_started: list[Round] = []  # in a worker


class Worker:
    """Calls functions of `benchmarks` in one process of its own, which sleeps between calls."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = psutil.Process(self._pool.submit(_begin, environment or {}).result())

    def close(self) -> None:
        """Ends the process, which may be stuck in a round, and those that it started."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*self._process.children(recursive=True), self._process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._pool.shutdown()

    def call(self, module: str, function: str, *arguments: Any) -> Any:
        """Returns the function's result."""
        return self._pool.submit(_call, module, function, *arguments).result(_LONGEST_CALL)

    def first_round(self, side: Side, job: Any) -> tuple[Outcome, float]:
        """Returns the outcome, and the seconds with imports, loading and compilation."""
        return self._pool.submit(_first_round, side, job).result(_LONGEST_ROUND)

    def later_round(self) -> tuple[float, int | None]:
        """Returns the seconds, and the peak memory so far."""
        return self._pool.submit(_later_round).result(_LONGEST_ROUND)


def take_turns(
    job: Any, sides: Mapping[str, Side], rounds: range, seconds: float, ours: Worker | None = None
) -> Results:
    """Times each side's first round, and then later ones in turn.

    A side that fails gets an `error`, and the others go on.

    Args:
      job: what each side's `start` gets.
      sides: by name, with ours first.
      rounds: the numbers of later rounds that may be taken.
      seconds: once the later rounds have taken so long, the fewest are enough.
      ours: a worker for our side, in place of a new one. It is closed too.
    """
    results: Results = {}
    running: dict[str, Worker] = {OURS: ours} if ours else {}
    outputs: dict[str, list[Any]] = {}

    def take_turn(name: str) -> None:
        worker, side = running[name], sides[name]
        try:
            if name not in results:
                outcome, first = worker.first_round(side, job)
                outputs[name] = outcome.outputs
                results[name] = {"is_peer": side.is_peer, "work": outcome.work}
                results[name] |= {"first_seconds": first, "seconds": []}
                if side.tolerance is not None:
                    results[name]["difference"] = difference(outputs[OURS], outcome.outputs)
                    results[name]["tolerance"] = side.tolerance
            taken, results[name]["peak_bytes"] = worker.later_round()
            results[name]["seconds"].append(taken)
        except Exception as error:
            results[name] = {"error": described(error)}
            running.pop(name).close()

    try:
        for name, side in sides.items():
            eager = {key: x for key, x in results.items() if not sides[key].eager}
            if side.eager and side.eager not in _within(_TO_COMPILE, eager):
                continue
            running[name] = running.get(name) or Worker(side.environment)
            take_turn(name)
            if OURS not in running:
                return results
            for slow in (running.keys() & peers_of(results).keys()) - _within(_TO_GO_ON, results):
                running.pop(slow).close()
        began = time.monotonic()
        for count in range(1, rounds[-1]):
            if count in rounds and time.monotonic() - began > seconds:
                break
            for name in list(running):
                take_turn(name)
        return results
    finally:
        for worker in running.values():
            worker.close()


def peers_of(results: Results) -> Results:
    """Returns the peers that were timed."""
    return {name: side for name, side in results.items() if side.get("is_peer")}


def cost(side: Mapping[str, Any]) -> float:
    """Returns the median seconds for a unit of work."""
    return statistics.median(side["seconds"]) / side["work"]


def difference(ours: list[Any], theirs: list[Any]) -> float:
    """Returns numbers' largest relative difference, or the mean share of texts' words that differ.

    >>> difference([2.0, 4.0], [2.0, 5.0]), difference(["a b", "c d"], ["a b", "c e"])
    (0.25, 0.25)
    """
    if len(ours) != len(theirs):
        return 1.0
    pairs = list(zip(ours, theirs, strict=True))
    if isinstance(ours[0], str):
        matchers = (difflib.SequenceMatcher(None, a.split(), b.split(), False) for a, b in pairs)
        return 1 - statistics.mean(matcher.ratio() for matcher in matchers)
    differences = [abs(b / a - 1) for a, b in pairs]
    return max(differences) if all(map(math.isfinite, differences)) else 1.0


def described(error: Exception) -> str:
    """Returns an error in one short line, and prints its traceback in the worker."""
    print(error.__cause__ or repr(error), file=sys.stderr)
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _within(factor: float, results: Results) -> set[str]:
    costs = {name: cost(side) for name, side in peers_of(results).items()}
    return {name for name, own in costs.items() if own <= factor * min(costs.values())}


def _begin(environment: Mapping[str, str]) -> int:
    os.environ.update(environment)
    return os.getpid()


def _call(module: str, function: str, *arguments: Any, **options: Any) -> Any:
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments, **options)


def _first_round(side: Side, job: Any) -> tuple[Outcome, float]:
    began = time.perf_counter()
    _started[:] = [_call(side.module, "start", job, **side.options)]
    return _started[0](), round(time.perf_counter() - began, 3)


def _later_round() -> tuple[float, int | None]:
    """A short round is repeated, and gets the mean."""
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < _SHORTEST_ROUND:
        _started[0]()
        count += 1
    return round((time.perf_counter() - began) / count, 6), _peak_bytes()


def _peak_bytes() -> int | None:
    """On Linux, of this process or its largest child. Its own `ru_maxrss` has its parent's too."""
    if sys.platform != "linux":
        return None
    (own,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))
    return 1024 * max(int(own), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
