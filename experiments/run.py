"""Runs a study's arms one at a time, and adds a line for each run to docs/results/STUDY.jsonl.

    python -m experiments.run documents adm best

A run that has its line is passed over, and one that was stopped resumes.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.preprocessing import normalize

import adv_core
from adv_lm.softmax_run import Geometry
from experiments.arms import STUDIES, Arm

RESULTS = Path(__file__).parents[1] / "docs" / "results"
SHARES = np.linspace(0.01, 0.99, 50)  # the quantiles recorded of nearest-neighbour distances
_ADVTEXT = [sys.executable, "-m", "launch.main"]


def recorded(study: str) -> list[dict[str, Any]]:
    """The study's lines so far."""
    path = RESULTS / f"{study}.jsonl"
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def recorded_curves(study: str, arm: str, kind: str) -> list[dict[str, float]]:
    """Each seed's precision by fraction. `kind` is a split or a baseline."""
    key = f"{kind}_precision"
    return [line[key] for line in recorded(study) if line["arm"] == arm and key in line]


def recorded_pairs(study: str, first: str, second: str) -> list[tuple[dict[str, Any], ...]]:
    """The two arms' lines, for each seed that both have run."""
    lines = {(line["arm"], line["seed"]): line for line in recorded(study)}
    seeds = sorted(seed for arm, seed in lines if arm == first and (second, seed) in lines)
    return [(lines[first, seed], lines[second, seed]) for seed in seeds]


def record(study: str, line: dict[str, Any]) -> None:
    """Adds a line, with its figures to six significant digits."""
    rounded = json.loads(json.dumps(line), parse_float=lambda x: float(f"{float(x):.6g}"))
    with (RESULTS / f"{study}.jsonl").open("a", encoding="utf-8") as file:
        print(json.dumps(rounded), file=file)


def measure(arm: Arm, seed: int, workdir: Path) -> dict[str, Any]:
    """Trains in a process of its own, and gives the results with the time and memory it took."""
    changes = [*arm.changes.split(), f"seed={seed}"]
    if arm.config.startswith("news20") and (seed or arm.changes):
        changes.append("figures=False")  # a shipped config's first run draws them, and is timed so
    flags = [f"--config.{change}" for change in changes]
    command = [*_ADVTEXT, f"--config={arm.config}", *flags, f"--workdir={workdir}"]
    is_whole, start = not workdir.exists(), time.monotonic()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        raise SystemExit(f"This failed: {' '.join(command)}")
    line = {"config": arm.config, "changes": arm.changes}
    cost = {"seconds": round(time.monotonic() - start), "gib": round(usage.ru_maxrss / 2**20, 2)}
    figures = json.loads((workdir / "results.json").read_bytes())
    if arm.baselines and seed == 0:
        scores = _evaluate(workdir, "--baselines")
        figures |= {key: scores[key] for key in ("tfidf_precision", "lsa_precision")}
    if arm.against:
        rival = workdir.with_name(f"{arm.against}-{seed}")
        figures["against"] = _evaluate(workdir, f"--against={rival}")["against"]
    if arm.measured:
        with ProcessPoolExecutor(1) as pool:  # memory held here would count in later runs' peaks
            figures |= pool.submit(_measurements, workdir, arm.geometry).result()
    shown = {key: x for key, x in figures.items() if arm.sees_test or not key.startswith("test_")}
    return line | (cost if is_whole else {}) | shown


def _evaluate(workdir: Path, flag: str) -> dict[str, Any]:
    command = [*_ADVTEXT, "evaluate", flag, f"--workdir={workdir}"]
    return json.loads(subprocess.check_output(command))


def _measurements(workdir: Path, with_geometry: bool) -> dict[str, Any]:
    run: Any = adv_core.load_run(workdir)
    figures = run.measurements()
    if with_geometry:
        vectors_VD = np.asarray(run.output_embedding)
        figures |= {"raw": _curves(vectors_VD), "normalised": _curves(normalize(vectors_VD))}
    return figures


def _curves(vectors_VD: np.ndarray) -> dict[str, list[float]]:
    distances, spectrum = Geometry.of(vectors_VD)
    return {"distances": np.quantile(distances, SHARES).tolist(), "spectrum": spectrum.tolist()}


def main() -> None:
    """The command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("arms", nargs="*", help="all of the study's, if none is named")
    parser.add_argument("--seeds", type=int, default=sys.maxsize, help="at most so many an arm")
    parser.add_argument("--machine", default=platform.machine(), help="a name to record")
    options = parser.parse_args()
    arms = STUDIES[options.study]
    if unknown := set(options.arms) - set(arms):
        parser.error(f"no arm {', '.join(unknown)}; there are {', '.join(arms)}")
    for name in options.arms or arms:
        arm = arms[name]
        for seed in range(arm.first_seed, arm.first_seed + min(arm.seeds, options.seeds)):
            if any((line["arm"], line["seed"]) == (name, seed) for line in recorded(options.study)):
                continue
            figures = measure(arm, seed, Path("runs", options.study, f"{name}-{seed}"))
            record(options.study, {"arm": name, "seed": seed, "machine": options.machine} | figures)


if __name__ == "__main__":
    main()
