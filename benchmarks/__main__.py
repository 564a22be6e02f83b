"""Checks that PyTorch computes our losses, times both sides, prints a table and writes JSON."""

import argparse
import contextlib
import importlib.metadata
import os
import sys
from pathlib import Path
from statistics import median
from typing import Any

from adv_core.errors import UserError
from adv_core.storage import write_json
from benchmarks import runs
from benchmarks.cases import CASES, Workload
from benchmarks.table import tables
from benchmarks.worker import OURS, PYTORCH, Worker

_TOLERANCE = 1e-4


def difference(workload: Workload) -> float:
    """The largest relative difference between the two sides' losses. Too large a one is fatal."""
    losses = []
    for module, variant in ((OURS, "ours"), (PYTORCH, "eager"), (PYTORCH, "compiled")):
        with Worker(module) as worker:
            worker.start(workload, variant)
            losses.append(worker.run()[0].losses)
    differences = [abs(x / ours - 1) for ours, *theirs in zip(*losses, strict=True) for x in theirs]
    if not all(value < _TOLERANCE for value in differences):
        raise SystemExit(f"{workload.case}: our losses are {losses[0]}, PyTorch's {losses[1:]}.")
    return max(differences)


def timings(workload: Workload, rounds: int) -> dict[str, dict[str, Any]]:
    """Each side's results. The sides take turns, after a round that compiles."""
    modules = {"ours": OURS, "eager": PYTORCH, "compiled": PYTORCH}
    if workload.case.kind == "loss":
        modules["optax"] = OURS
    elif workload.case.kind == "step" and "alpha" in workload.config.adversary:
        modules["plain"] = OURS
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(module)) for name, module in modules.items()}
        for name, worker in workers.items():
            worker.start(workload, name)
        turns = [{name: w.run() for name, w in workers.items()} for _ in range(rounds + 1)]
        sides: dict[str, dict[str, Any]] = {
            name: {"rates": [turn[name][0].examples / turn[name][1] for turn in turns[1:]]}
            for name in workers
        }
        for name, worker in workers.items():
            (_, first), *timed = (turn[name] for turn in turns)
            sides[name] |= {
                "compile_seconds": max(0, first - median(seconds for _, seconds in timed)),
                "peak_bytes": worker.peak_bytes(),
            }
            if modules[name] == OURS and workload.case.kind == "loss":
                sides[name]["temporary_bytes"] = worker.call("temporary_bytes", workload, name)
        if "plain" in workers:
            ours, plain = (
                workers[k].call("compiled_flops", workload, k) for k in ("ours", "plain")
            )
            sides["ours"]["adversary_flops"] = ours - plain
    return sides


def machine(is_tiny: bool) -> dict[str, Any]:
    """The device, the libraries, and the better of the two frameworks' peak matrix rates."""
    with Worker(OURS) as ours, Worker(PYTORCH) as theirs:
        size = 512 if is_tiny else 4096
        return {
            "device": ours.call("device")[0],
            "cores": os.cpu_count(),
            "versions": {name: importlib.metadata.version(name) for name in ("jax", "torch")},
            "peak_flops": max(worker.call("peak_flops", size) for worker in (ours, theirs)),
        }


def main() -> None:
    """The command."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; all if none is named")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds for each side")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal on toy models")
    parser.add_argument("--check", action="store_true", help="only compare the losses")
    parser.add_argument("--runs", action="store_true", help="also time whole runs")
    parser.add_argument("--json", type=Path, default=Path("runs/benchmark.json"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case {', '.join(unknown)}; there are {', '.join(CASES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the sides share one GPU

    results: dict[str, Any] = {"cases": {}} | ({} if options.check else machine(options.tiny))
    for name in options.cases or CASES:
        with Worker("benchmarks.workloads") as worker:
            check, timed = (worker.call("prepare", CASES[name], options.tiny, c) for c in (1, 0))
        found = difference(check)
        print(f"{name}: the losses agree to {found:.0e}.", file=sys.stderr)
        if not options.check:
            sides = timings(timed, options.rounds)
            results["cases"][name] = {"difference": found, "flops": timed.flops, "sides": sides}
            results["cases"][name]["peak_flops"] = results["peak_flops"]  # for joining two files
            if options.runs and timed.case.kind == "step":
                results["cases"][name]["run"] = runs.pace_and_start(timed.case, options.tiny)
            write_json(options.json, results)
    if not options.check:
        if options.runs:
            results["growth"] = runs.growth(options.tiny)
            write_json(options.json, results)
        print(f"{results['device']}, peak {results['peak_flops'] / 1e9:,.0f} GFLOP/s\n")
        print("\n".join(tables(results).values()), end="")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        raise SystemExit(error) from None
