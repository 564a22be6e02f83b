"""Either side of a command, as a whole process."""

import subprocess
import sys
from tempfile import TemporaryDirectory

from benchmarks.cases import Outcome, Round


def start(_: None, arguments: list[str]) -> Round:
    """Returns a round that runs `python -m` with these arguments, and a new folder as {scratch}."""

    def run() -> Outcome:
        with TemporaryDirectory() as scratch:
            command = [sys.executable, "-m", *(x.replace("{scratch}", scratch) for x in arguments)]
            ended = subprocess.run(command, capture_output=True)
        if ended.returncode:
            raise RuntimeError(ended.stderr.decode(errors="replace")[-280:])
        return Outcome([])

    return run
