"""Times each case beside its peers, and adds its result to a JSON file as it ends.

The cases that the file already has are passed over, so the same command resumes.
"""

import argparse
import contextlib
import fnmatch
import importlib.metadata
import json
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from adv_core.storage import write_json
from benchmarks import table
from benchmarks.cases import OURS, Alone, Case, Command, Side, Steps, command_sides, step_sides
from benchmarks.timing import Results, Worker, described, peers_of, take_turns

Modes = dict[str, Results]  # of the "steps", of the Python "call" and of the whole "command"

_LIBRARIES = ("jax", "torch", "transformers", "peft", "ctranslate2", "scikit-learn")


def main(cases: Mapping[str, Case], arguments: Sequence[str] | None = None) -> None:
    """The command. It exits with 1 if a side of any case failed, or disagreed with ours."""
    options, chosen = _parse(cases, arguments)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the sides share one GPU
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ["ADVTEXT_CACHE"] = str(options.folder / "cache")
    options.folder.mkdir(parents=True, exist_ok=True)
    path, machine = options.folder / ("tiny.json" if options.tiny else "benchmark.json"), _machine()
    record = json.loads(path.read_bytes()) if path.exists() else {"machine": machine, "cases": {}}
    if record["machine"] != machine:
        raise SystemExit(f"{path} is of another machine or other libraries. Move it away.")
    for name in chosen:
        known = record["cases"].get(name)
        if known and not table.faults(known) and not options.again:
            continue
        began = time.monotonic()
        try:
            modes = _measure(cases[name], options, machine["bfloat16"])
        except Exception as error:
            modes = {"call": {OURS: {"error": described(error)}}}
        record["cases"][name] = modes
        write_json(path, record)
        print(f"{name}, in {time.monotonic() - began:.0f} s\n{table.details(modes)}", flush=True)
    print(table.ratios(record), end="")
    failed = [name for name in chosen if table.faults(record["cases"][name])]
    if failed:
        raise SystemExit(f"A side failed or disagreed in {', '.join(failed)}.")


def _measure(case: Case, options: argparse.Namespace, has_bfloat16: bool) -> Modes:
    if isinstance(case, Steps):
        return _steps(case, options, has_bfloat16)
    if isinstance(case, Command):
        return _command(case, options, has_bfloat16)
    return _alone(case, options)


def _steps(case: Steps, options: argparse.Namespace, has_bfloat16: bool) -> Modes:
    sides = step_sides(case, has_bfloat16, not options.eager, options.tiny)
    with contextlib.closing(Worker()) as ours:  # which then need not read the corpus again
        workload = ours.call("workloads", "prepare", case, options.folder, options.tiny)
        return {"steps": take_turns(workload, sides, _rounds(3, options), options.seconds, ours)}


def _command(case: Command, options: argparse.Namespace, has_bfloat16: bool) -> Modes:
    """The command's peer is the one whose first call ended soonest."""
    request = _call_once("commands.runs", "prepare", case, options.folder)
    sides = command_sides(case, has_bfloat16)
    calls = _from_cold(request, sides, _rounds(3, options), options)
    peers = peers_of(calls)
    if not peers:
        return {"call": calls}
    peer = min(peers, key=lambda name: peers[name]["first_seconds"])
    flags = {"workdir": request.workdir, "input": request.input, **request.flags}
    if case.name == "embed":
        flags["output"] = "{scratch}/vectors.npy"
    ours = ["adv_core.cli", case.name, *(f"--{key}={value}" for key, value in flags.items())]
    theirs = ["benchmarks.commands", json.dumps([sides[peer].module, sides[peer].options, request])]
    processes = {OURS: _process(ours), peer: _process(theirs)._replace(is_peer=True)}
    return {"call": calls, "command": _from_cold(None, processes, _rounds(1, options), options)}


def _alone(case: Alone, options: argparse.Namespace) -> Modes:
    arguments = ["adv_core.cli", *case.arguments.split()]
    if case.run:
        workdir = _call_once("commands.runs", "trained", case.run, options.folder)
        arguments.append(f"--workdir={workdir}")
    return {"command": _from_cold(None, {OURS: _process(arguments)}, range(1, 2), options)}


def _from_cold(
    job: Any, sides: dict[str, Side], rounds: range, options: argparse.Namespace
) -> Results:
    shutil.rmtree(options.folder / "cache" / "compiled", ignore_errors=True)
    return take_turns(job, sides, rounds, options.seconds)


def _process(arguments: list[str]) -> Side:
    return Side("commands.process", {"arguments": arguments})


def _rounds(fewest: int, options: argparse.Namespace) -> range:
    return range(min(fewest, options.rounds), options.rounds + 1)


def _call_once(module: str, function: str, *arguments: Any) -> Any:
    """In a process apart, so that no side finds anything imported or compiled."""
    with contextlib.closing(Worker()) as worker:
        return worker.call(module, function, *arguments)


def _machine() -> dict[str, Any]:
    installed = {one.name.lower(): one.version for one in importlib.metadata.distributions()}
    versions = {name: installed.get(name) for name in _LIBRARIES}
    return _call_once("ours", "device") | {"versions": versions}


def _parse(
    cases: Mapping[str, Case], arguments: Sequence[str] | None
) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"names or patterns, such as 'train_*', of {', '.join(cases)}")
    add("--rounds", type=int, default=5, help="the most rounds after the first")
    add("--seconds", type=float, default=5, help="after so many, three rounds are enough")
    add("--eager", action="store_true", help="leave out the peers that torch.compile would make")
    add("--again", action="store_true", help="also time the cases that the file has")
    add("--tiny", action="store_true", help="check the steps against PyTorch's, small and exact")
    add("--folder", type=Path, default=Path("runs/benchmark"), help="for runs, inputs and results")
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    options.folder = options.folder.absolute()
    names = [name for name, case in cases.items() if isinstance(case, Steps) or not options.tiny]
    chosen = []
    for pattern in options.cases or ["*"]:
        found = fnmatch.filter(names, pattern)
        if not found:
            parser.error(f"no case {pattern}; there are {', '.join(names)}")
        chosen += found
    return options, list(dict.fromkeys(chosen))
