"""Our side of a case as an earlier commit had it, to time beside today's."""

import os
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from io import BytesIO
from pathlib import Path
from typing import Self

from benchmarks.cases import Case, Outcome

# It runs in the earlier checkout, and uses only what every version of the benchmark has had.
_PROGRAM = """
import sys
from benchmarks import cases, ours, workloads
case = cases.Case{case}
if case[:2] not in [known[:2] for known in cases.CASES.values()]:
    sys.exit()
run = ours.start(workloads.prepare(case, {is_tiny}, False), "ours")
print(flush=True)
for _ in sys.stdin:
    print(run().examples, flush=True)
"""


class Before:
    """A process in a temporary checkout of a commit. `is_ready` is False if it lacks the case."""

    def __init__(self, commit: str, case: Case, is_tiny: bool) -> None:
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        project = tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]
        tasks = [f"{name} = {x}" for name, x in project["entry-points"]["advtext.tasks"].items()]
        (installed := folder / "advtext-0.dist-info").mkdir()  # which hides today's entry points
        (installed / "entry_points.txt").write_text("\n".join(["[advtext.tasks]", *tasks]))
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM.format(case=tuple(case), is_tiny=is_tiny)],
            cwd=folder,
            env=os.environ | {"ADVTEXT_CACHE": str(folder / "cache")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.is_ready = bool(self._answer())

    def run(self) -> tuple[Outcome, float]:
        """One round, and its seconds."""
        assert self._process.stdin is not None
        began = time.perf_counter()
        self._process.stdin.write(b"\n")
        return Outcome([], float(self._answer())), time.perf_counter() - began

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        self._folder.cleanup()

    def _answer(self) -> bytes:
        assert self._process.stdout is not None
        return self._process.stdout.readline()
