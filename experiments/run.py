"""Runs a study's arms one at a time, and adds a line for each run to docs/results/STUDY.jsonl.

    python -m experiments.run documents adm best

A run that is already recorded is skipped, and one that was stopped resumes.
"""

import argparse
import bz2
import json
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import adv_core
from adv_core.workdir.metrics import read_log
from experiments import real_text, rivals
from experiments.arms import STUDIES, Arm

RESULTS = Path(__file__).parents[1] / "docs" / "results"
ADVTEXT = [sys.executable, "-m", "launch.main"]


def recorded(study: str) -> list[dict[str, Any]]:
    """The study's recorded runs, one JSON line each."""
    path = RESULTS / f"{study}.jsonl"
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def recorded_curves(study: str, arm: str, kind: str) -> list[dict[str, float]]:
    """Each seed's precision by fraction. `kind` is a split or a baseline."""
    key = f"{kind}_precision"
    return [line[key] for line in recorded(study) if line["arm"] == arm and key in line]


def record(study: str, line: dict[str, Any]) -> None:
    """Adds a line, with its numbers rounded to six significant digits."""
    rounded = json.loads(json.dumps(line), parse_float=lambda x: float(f"{float(x):.6g}"))
    with (RESULTS / f"{study}.jsonl").open("a", encoding="utf-8") as file:
        print(json.dumps(rounded), file=file)


def measure(arm: Arm, seed: int, workdir: Path) -> dict[str, Any]:
    """Trains in a process of its own, and gives the results with the time and memory it took."""
    changes = dict(change.split("=", 1) for change in arm.changes.split())
    changes["seed"] = str(seed)
    if arm.config.startswith(("news20", "adm")) and seed:
        changes["figures"] = "False"
    flags = [f"--config.{key}={text}" for key, text in changes.items()]
    command = [*ADVTEXT, f"--config={arm.config}", *flags, f"--workdir={workdir}"]
    is_resumed = workdir.exists()
    start = time.monotonic()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        raise SystemExit(f"This failed: {' '.join(command)}")
    line: dict[str, Any] = {"config": arm.config, "changes": arm.changes}
    if not is_resumed:  # otherwise they would cover only part of the run
        line["seconds"] = round(time.monotonic() - start)
        line["gib"] = round(usage.ru_maxrss / 2**20, 2)
    results = json.loads((workdir / "results.json").read_bytes())
    if arm.baselines and seed == 0:
        command = [*ADVTEXT, "evaluate", "--baselines", f"--workdir={workdir}"]
        scores = json.loads(subprocess.check_output(command))
        results |= {key: scores[key] for key in ("tfidf_precision", "lsa_precision")}
    with ProcessPoolExecutor(1) as pool:  # memory held here would count in later runs' peaks
        if arm.rivals:
            is_first = seed == 0 and arm.config == "adm"
            results |= pool.submit(rivals.scores, workdir, with_rivals=is_first).result()
        if arm.real_text:
            results["real_text"] = pool.submit(real_text.measure, workdir).result()
        if arm.bzip2:
            results |= pool.submit(_bzip2, workdir).result()
    if arm.log:
        results["log"] = read_log(workdir)
    if arm.blind:
        results = {key: value for key, value in results.items() if not key.startswith("test_")}
    return line | results


def _bzip2(workdir: Path) -> dict[str, float]:
    """The bits per byte that each held-out split adds to the compressed training text."""
    run: Any = adv_core.load_run(workdir)
    texts = {split: store.values.tobytes() for split, store in run.dataset.splits.items()}
    train = texts.pop("train")
    alone = len(bz2.compress(train))
    return {
        f"{split}_bzip2": 8 * (len(bz2.compress(train + text)) - alone) / len(text)
        for split, text in texts.items()
    }


def main() -> None:
    """Trains and records each run of a study that is not recorded yet."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("arms", nargs="*", help="all of the study's, if none is named")
    parser.add_argument(
        "--seeds", type=int, default=sys.maxsize, help="the most seeds for each arm"
    )
    parser.add_argument("--machine", default=platform.machine(), help="the hardware to record")
    options = parser.parse_args()
    arms = STUDIES[options.study]
    unknown = set(options.arms) - set(arms)
    if unknown:
        parser.error(f"no arm {', '.join(unknown)}; there are {', '.join(arms)}")
    for name in options.arms or arms:
        arm = arms[name]
        for seed in range(arm.first_seed, arm.first_seed + min(arm.seeds, options.seeds)):
            if any((line["arm"], line["seed"]) == (name, seed) for line in recorded(options.study)):
                continue
            results = measure(arm, seed, Path("runs", options.study, f"{name}-{seed}"))
            record(options.study, {"arm": name, "seed": seed, "machine": options.machine} | results)


if __name__ == "__main__":
    main()
