"""All there is to measure on a GPU, in order. Finished stages are passed over; training resumes."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from adv_core.storage import write_json

_TESTS = (
    "tests/adv_lm/test_losses.py",
    "tests/adv_lm/language/test_model.py",
    "tests/adv_lm/gpt/test_model.py",
    "tests/adv_lm/lstm/test_recurrence.py",
    "tests/adv_core/test_step.py",
    "tests/adv_core/devices/test_backend.py",
)
_FOR_CPUS_ONLY = "transformations or tokens_by_vocabulary"  # eight devices, and a CPU's chunks


def stages(folder: Path, is_tiny: bool) -> Iterator[tuple[str, list[str]]]:
    """Each stage's name and what follows `python -m`. A stage may read the results before it."""
    flags, variant = (["--tiny"], ":tiny") if is_tiny else ([], "")
    yield "tests", ["pytest", "-q", *_TESTS, "-k", f"not ({_FOR_CPUS_ONLY})"]
    yield "benchmark", ["benchmarks", *flags, f"--json={folder / 'benchmark.json'}"]

    cases = json.loads((folder / "benchmark.json").read_bytes())["cases"]

    def lead(name: str) -> float:
        rates = {side: median(results["rates"]) for side, results in cases[name]["sides"].items()}
        return rates["ours"] / max(rates["eager"], rates["compiled"])

    yield "profile", ["benchmarks.profile", min(cases, key=lead), *flags]
    for name, command in (("multi30k_tiny", ["compare", "--seeds=1"]), ("ptb_awd", [])):
        run_flags = [f"--config={name}{variant}", f"--workdir={folder / name}"]
        yield name, ["launch.main", *command, *run_flags]


def main() -> None:
    """The command."""
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a rehearsal on toy models, on a CPU")
    parser.add_argument("--folder", type=Path, default=Path("runs/accelerator"))
    options = parser.parse_args()
    record = options.folder / "stages.json"
    done = json.loads(record.read_bytes()) if record.exists() else {}
    for name, arguments in stages(options.folder, options.tiny):
        if name in done:
            continue
        environment = os.environ | {"ADVTEXT_TEST_PLATFORM": "cpu" if options.tiny else "cuda"}
        command, began = [sys.executable, "-m", *arguments], time.monotonic()
        result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, encoding="utf-8")
        print(result.stdout, end="", flush=True)
        if result.returncode:
            raise SystemExit(f"The stage {name} failed. The same command starts again from it.")
        done[name] = {"seconds": round(time.monotonic() - began), "output": result.stdout}
        write_json(record, done)


if __name__ == "__main__":
    main()
