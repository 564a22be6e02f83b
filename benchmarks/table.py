"""The benchmark's results, in Markdown. A spread is the range over rounds; a ratio pairs them."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any

Results = dict[str, Any]


def tables(results: Results) -> dict[str, str]:
    """By name, each table that has a row. It has one for each case that it concerns."""
    made = {f.__name__[1:]: [*f(results)] for f in (_speeds, _adversary, _optax, _runs, _growth)}
    return {name: markdown(header, rows) for name, (header, *rows) in made.items() if rows}


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table."""
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _speeds(results: Results) -> Iterator[list[str]]:
    yield [
        "case",
        "advtext, per second",
        "PyTorch, per second",
        "ratio",
        "share of peak",
        "compilation, s",
        "memory, GiB",
    ]
    for name, case in results["cases"].items():
        sides = case["sides"]
        _, mode = max((median(sides[mode]["rates"]), mode) for mode in ("eager", "compiled"))
        ours, theirs = sides["ours"], sides[mode]
        yield [
            f"`{name}`",
            _spread(ours["rates"], ",.0f"),
            f"{_spread(theirs['rates'], ',.0f')}, {mode}",
            _ratio(ours, theirs),
            f"{median(ours['rates']) * case['flops'] / case['peak_flops']:.0%}",
            " / ".join(f"{side['compile_seconds']:.0f}" for side in (ours, theirs)),
            " / ".join(f"{side['peak_bytes'] / 2**30:.2f}" for side in (ours, theirs)),
        ]


def _adversary(results: Results) -> Iterator[list[str]]:
    yield ["case", "the adversary's share of FLOPs", "step time with / without it"]
    for name, case in results["cases"].items():
        if plain := case["sides"].get("plain"):
            ours = case["sides"]["ours"]
            yield [
                f"`{name}`",
                f"{ours['adversary_flops'] / case['flops']:.3%}",
                _ratio(plain, ours),
            ]


def _optax(results: Results) -> Iterator[list[str]]:
    yield ["case", "speed over optax's plain loss", "temporary memory, MiB: ours / optax's"]
    for name, case in results["cases"].items():
        if optax := case["sides"].get("optax"):
            ours = case["sides"]["ours"]
            sizes = (f"{side['temporary_bytes'] / 2**20:,.0f}" for side in (ours, optax))
            yield [f"`{name}`", _ratio(ours, optax), " / ".join(sizes)]


def _runs(results: Results) -> Iterator[list[str]]:
    yield ["run", "whole run's speed / step's speed", "first start, s", "second start, s"]
    for name, case in results["cases"].items():
        if run := case.get("run"):
            pace = run["rate"] / median(case["sides"]["ours"]["rates"])
            starts = (f"{run[f'{which}_start_seconds']:.0f}" for which in ("first", "second"))
            yield [f"`{name}`", f"{pace:.2f}", *starts]


def _growth(results: Results) -> Iterator[list[str]]:
    yield ["an epoch of `lm`, s", "with ten times the corpus", "with ten times the vocabulary"]
    if seconds := results.get("growth"):
        yield [f"{seconds[size]:.0f}" for size in ("base", "corpus", "words")]


def _ratio(side: Results, other: Results) -> str:
    return _spread([a / b for a, b in zip(side["rates"], other["rates"], strict=True)], ".2f")


def _spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
