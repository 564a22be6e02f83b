"""The benchmark's figures, in Markdown."""

from statistics import median
from typing import Any

_HEADER = (
    "case",
    "ours, a second",
    "PyTorch, a second",
    "ratio",
    "share of peak",
    "compilation, s",
    "memory, GiB",
    "beside our own",
)


def table(figures: dict[str, Any]) -> str:
    """A row for each case. A spread is the range over rounds, and a ratio pairs the rounds."""
    rows = [_row(name, case, figures["peak_flops"]) for name, case in figures["cases"].items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in (_HEADER, ["---"] * len(_HEADER), *rows))


def _row(name: str, case: dict[str, Any], peak_flops: float) -> list[str]:
    sides = case["sides"]
    mode = max(("eager", "compiled"), key=lambda mode: median(sides[mode]["rates"]))
    ours, theirs = sides["ours"], sides[mode]

    def ratio(other: dict[str, Any]) -> str:
        return _spread([a / b for a, b in zip(ours["rates"], other["rates"], strict=True)], ".2f")

    return [
        name,
        _spread(ours["rates"], ",.0f"),
        f"{_spread(theirs['rates'], ',.0f')}, {mode}",
        ratio(theirs),
        f"{median(ours['rates']) * case['flops'] / peak_flops:.0%}",
        " / ".join(f"{side['compile_seconds']:.0f}" for side in (ours, theirs)),
        " / ".join(f"{side['peak_bytes'] / 2**30:.2f}" for side in (ours, theirs)),
        "; ".join(f"{ratio(sides[k])} of {k}" for k in ("plain", "optax") if k in sides),
    ]


def _spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
