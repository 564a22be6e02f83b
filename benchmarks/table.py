"""A benchmark's record, as text. A ratio above 1 means that we are the faster."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean, median
from typing import Any

from benchmarks.cases import OURS
from benchmarks.timing import Results, cost, peers_of

_HEADER = ("case", "ours", "warm", "first call", "command", "peer", "also over")


def ratios(record: Mapping[str, Any]) -> str:
    """Returns a table of the cases, worst first, with those that have no peer at the end."""
    warm, rows = {}, {}
    for name, modes in record["cases"].items():
        main = _main(modes)
        if "error" in main[OURS]:
            rows[name] = ["failed", "", "", "", "", ""]
        elif peers_of(main):
            warm[name], rows[name] = median(_over(main, _fastest(main))), _cells(modes)
        else:
            rows[name] = [_pace(main[OURS]), "", "", "", "; ".join(faults(modes)), _also(main)]
    order = sorted(rows, key=lambda name: warm.get(name, math.inf))
    lines = [[f"`{name}`", *rows[name]] for name in order]
    training = [ratio for name, ratio in warm.items() if name.startswith("train_")]
    if training:
        mean = f"{geometric_mean(training):.2f}"
        lines.append(["Geometric mean of `train_*`", "", mean, "", "", "", ""])
    return markdown(_HEADER, lines)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table."""
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def details(modes: Mapping[str, Results]) -> str:
    """Returns a line for each side of a case."""
    lines = []
    for mode, sides in modes.items():
        for name, side in sides.items():
            text = side.get("error")
            if not text:
                text = f"{_pace(side)} (of {len(side['seconds'])}), first {side['first_seconds']} s"
                text += f", {_megabytes(side)} MB"
                if "difference" in side:
                    text += f", differs by {side['difference']:.1g} (limit {side['tolerance']})"
            lines.append(f"  {mode}, {name}: {text}")
    return "\n".join(lines)


def faults(modes: Mapping[str, Results]) -> list[str]:
    """Returns what each side that failed, or disagreed with ours, did."""
    found = []
    for sides in modes.values():
        for name, side in sides.items():
            if "error" in side:
                found.append(f"{name} failed")
            elif side.get("difference", 0) > side.get("tolerance", 0):
                found.append(f"{name} differs by {side['difference']:.1g}")
    return found


def _main(modes: Mapping[str, Results]) -> Results:
    return modes.get("steps") or modes.get("call") or modes["command"]


def _cells(modes: Mapping[str, Results]) -> list[str]:
    main, commands = _main(modes), modes.get("command", {})
    peer, first, command = _fastest(main), "", ""
    warm = _over(main, peer)
    if "call" in modes:
        soonest = min(side["first_seconds"] for side in peers_of(main).values())
        first = f"{soonest / main[OURS]['first_seconds']:.2f}"
    if peers_of(commands) and "error" not in commands[OURS]:
        times = f"{_pace(commands[OURS])}, first {commands[OURS]['first_seconds']:.1f}"
        command = f"{median(_over(commands, _fastest(commands))):.2f} ({times})"
    spread = f"{_ratio(median(warm))} ({_ratio(min(warm))}–{_ratio(max(warm))})"
    peer = "; ".join([peer.removesuffix(", shared cores"), *faults(modes)])
    return [_pace(main[OURS]), spread, first, command, peer, _also(main)]


def _also(sides: Results) -> str:
    """Our speed over each side that is no peer. Another command's memory is of interest too."""
    parts = []
    for name, side in sides.items():
        if name != OURS and side.get("is_peer") is False:
            parts.append(f"{median(_over(sides, name)):.2f} {name}")
            if name.startswith("`"):
                parts[-1] += f" ({_megabytes(sides[OURS])} MB to its {_megabytes(side)})"
    return ", ".join(parts)


def _fastest(sides: Results) -> str:
    """The peer that we lead least. Rounds are paired, since a machine's speed drifts."""
    return min(peers_of(sides), key=lambda name: median(_over(sides, name)))


def _over(sides: Results, name: str) -> list[float]:
    """Returns our speed over a side's, in each round."""
    ours, theirs = sides[OURS], sides[name]
    rounds = zip(ours["seconds"], theirs["seconds"], strict=False)
    return [(b / theirs["work"]) / (a / ours["work"]) for a, b in rounds]


def _ratio(x: float) -> str:
    return f"{x:.2f}" if x >= 0.1 else f"{x:.2g}"


def _pace(side: Mapping[str, Any]) -> str:
    seconds = cost(side)
    if side["work"] != 1:
        return f"{1 / seconds:,.0f}/s"
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def _megabytes(side: Mapping[str, Any]) -> str:
    return f"{side['peak_bytes'] / 1e6:,.0f}" if side["peak_bytes"] else "unknown"
