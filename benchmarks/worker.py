"""A process for each side, so that neither framework's threads or memory meet the other's."""

import importlib
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.cases import Outcome, Round, Workload

OURS, PYTORCH = "benchmarks.ours", "benchmarks.pytorch.side"

_started: list[Round] = []  # in a worker


class Worker(ProcessPoolExecutor):
    """Calls a module's functions in one process of its own, which sleeps between calls."""

    def __init__(self, module: str) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._module = module

    def call(self, function: str, *arguments: Any) -> Any:
        """The function's result."""
        return self.submit(_call, self._module, function, *arguments).result()

    def start(self, workload: Workload, variant: str) -> None:
        """Sets up the side that `run` will time."""
        self.submit(_start, self._module, workload, variant).result()

    def run(self) -> tuple[Outcome, float]:
        """One round, and its seconds."""
        return self.submit(_run).result()

    def peak_bytes(self) -> int:
        """The most that the accelerator has held or, on a CPU, the whole process."""
        return self.call("device")[1] or self.submit(_peak_resident_bytes).result()


def _call(module: str, function: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module(module), function)(*arguments)


def _start(module: str, workload: Workload, variant: str) -> None:
    _started[:] = [_call(module, "start", workload, variant)]


def _run() -> tuple[Outcome, float]:
    began = time.perf_counter()
    return _started[0](), time.perf_counter() - began


def _peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
