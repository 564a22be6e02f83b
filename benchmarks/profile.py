"""Where our side of a case spends its time, by compiled operation."""

import argparse
import collections
import itertools
import re
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import jax.extend

from benchmarks import ours
from benchmarks.cases import CASES, Round, Steps
from benchmarks.workloads import prepare

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*)", re.MULTILINE)
_CONTAINERS = {"while", "call", "conditional"}  # their time is that of what they hold


def profile(run: Round) -> tuple[dict[str, float], float]:
    """Each kind of operation's share of a round, and the round's seconds.

    An operation's event ends when it hands its work to other threads. So it is charged instead
    with the time until the next one starts, which is rough where two run side by side.
    """
    run()
    with TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            began = time.perf_counter()
            run()
            whole = time.perf_counter() - began
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    kinds, starts = _kinds(), []
    for event in (e for plane in trace.planes for line in plane.lines for e in line.events):
        stats = dict(event.stats)
        if kind := kinds.get((stats.get("hlo_module"), stats.get("hlo_op"))):
            starts.append((event.start_ns, kind))
    nanoseconds = collections.Counter[str]()
    for (start, kind), (end, _) in itertools.pairwise(sorted(starts)):
        nanoseconds[kind] += end - start
    return {kind: spent / 1e9 / whole for kind, spent in nanoseconds.most_common()}, whole


def _kinds() -> dict[tuple[str | None, str | None], str]:
    """By program and name: an operation's kind and shape, and the end of its name in JAX.

    If a program was compiled for several lengths of window, the shapes are those of one.
    """
    kinds = {}
    for executable in jax.extend.backend.get_backend().live_executables():
        (module,) = executable.hlo_modules()
        for name, shape, opcode, rest in _INSTRUCTION.findall(module.to_string()):
            source = re.search(r'op_name="[^"]*?([^"/]*/?[^"/]*)"', rest)
            if opcode not in _CONTAINERS:
                parts = name.split(".")[0], re.sub(r"\{.*?\}", "", shape), source and source[1]
                kinds[module.name, name] = " ".join(filter(None, parts))
    return kinds


def main() -> None:
    """The command."""
    parser = argparse.ArgumentParser("python -m benchmarks.profile", description=__doc__)
    cases = {name: case for name, case in CASES.items() if isinstance(case, Steps)}
    parser.add_argument("case", choices=cases)
    parser.add_argument("--tiny", action="store_true", help="a rehearsal on a toy model")
    parser.add_argument("--top", type=int, default=25, help="how many kinds to show")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        workload = prepare(cases[options.case], Path(folder), options.tiny)
        shares, whole = profile(ours.start(workload))
    print(f"{1000 * whole / workload.case.steps:,.1f} ms a step")
    for kind, share in list(shares.items())[: options.top]:
        print(f"{share:6.1%}  {kind}")


if __name__ == "__main__":
    main()
