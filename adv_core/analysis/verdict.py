"""What a comparison's paired differences say: their statistics, and the answer in words."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats
from tabulate import tabulate

from adv_core.analysis.page import Table
from adv_core.analysis.reporter import Reporter
from adv_core.display import number

_POWER, _MAX_SEEDS = 0.8, 100


def paired_difference(values: Sequence[float], baseline: Sequence[float]) -> dict[str, Any]:
    """The mean of the differences and, from two pairs on, its 95% interval by Student's t.

    >>> paired_difference([5.0], [3.0])
    {'difference': 2.0, 'interval': None, 'includes_zero': None}
    """
    differences = [value - base for value, base in zip(values, baseline, strict=True)]
    mean, pairs = sum(differences) / len(differences), len(differences)
    if pairs < 2 or not math.isfinite(mean):
        return {"difference": mean, "interval": None, "includes_zero": None}
    half = float(stats.t.ppf(0.975, pairs - 1)) * statistics.stdev(differences) / math.sqrt(pairs)
    interval = [mean - half, mean + half]
    return {"difference": mean, "interval": interval, "includes_zero": abs(mean) <= half}


def seeds_needed(effect_size: float) -> int | None:
    """The fewest pairs whose interval leaves out zero four times in five; None if over 100.

    Args:
      effect_size: the true mean of a pair's difference, over its standard deviation.

    >>> seeds_needed(1.0), seeds_needed(0.1)
    (10, None)
    """
    for pairs in range(2, _MAX_SEEDS + 1):
        critical, shift = stats.t.ppf(0.975, pairs - 1), abs(effect_size) * math.sqrt(pairs)
        if stats.nct.sf(critical, pairs - 1, shift) >= _POWER:
            return pairs
    return None


def answer(comparison: Mapping[str, Any], reporter: Reporter) -> list[str | Table]:
    """A sentence on each arm but the first, the best first; any caveats; and the details."""
    (baseline, first), *others = arms = [(k, x["figures"]) for k, x in comparison["arms"].items()]
    keys = [key for key in reporter.comparable(comparison) if all(key in x for _, x in arms)]
    is_adversary = comparison.get("varies_adversary", False)
    sentences = ["We cannot tell which arm is better: they share no validation metric to rank by."]
    if key := next((key for key in reporter.headline if key in keys), None):
        sign = -1 if reporter.higher_is_better else 1
        others.sort(key=lambda arm: sign * arm[1][key]["difference"])
        sentences = [
            _sentence(
                "the adversary" if is_adversary else f"setting {name} in place of {baseline}",
                reporter.plain_name(key),
                first[key],
                figures[key],
                is_gain=sign * figures[key]["difference"] < 0,
            )
            for name, figures in others
        ]
    tables = [
        Table(
            ["metric", baseline, name, "difference", "95% interval", ""],
            [
                [reporter.plain_name(key), *_cells(first[key], figures[key])]
                for key in keys
                if key in reporter.headline
                or len({*first[key]["values"], *figures[key]["values"]}) > 1
            ],
        )
        for name, figures in others
    ]
    return ["\n".join(sentences), _caveats(comparison), *tables]


def as_plain_text(parts: Sequence[str | Table]) -> str:
    """An `answer`, for a terminal."""
    return "\n\n".join(
        part if isinstance(part, str) else tabulate(part.rows, part.header, disable_numparse=True)
        for part in parts
    )


def _sentence(
    subject: str, metric: str, before: Mapping[str, Any], after: Mapping[str, Any], is_gain: bool
) -> str:
    seeds, change = len(after["values"]), after["difference"]
    differences = np.subtract(after["values"], before["values"])
    unclear = f"We cannot tell what {subject} does"
    if not differences.any():
        return f"{unclear}: {metric} is the same with every seed."
    share = f" ({change / abs(before['mean']):+.1%})" if before["mean"] else ""
    facts = f"{metric} changes by {_signed(change)}{share} from {number(before['mean'])}"
    if after["interval"] is None:
        return f"{unclear}: {facts}, but one seed gives no interval, so run 3 seeds or more."
    facts += f", with a 95% interval of {_interval(after)}"
    if after["includes_zero"]:
        needed = seeds_needed(change / differences.std(ddof=1))
        count = f"about {needed}" if needed else f"over {_MAX_SEEDS}"
        return f"{unclear}: {facts}, and it would take {count} seeds, not {seeds}, to settle it."
    verdict = f"{subject[0].upper()}{subject[1:]} {'helps' if is_gain else 'hurts'}"
    return f"{verdict}: {facts}, so these {seeds} seeds settle it."


def _caveats(comparison: Mapping[str, Any]) -> str:
    seeds = ", ".join(map(str, comparison["seeds"]))
    lines = [
        f"The values are means over paired runs (seeds: {seeds}).",
        "One interval in twenty leaves out zero by chance alone.",
    ]
    if comparison["partial"]:
        lines.append("Only a part of the data was evaluated.")
    if comparison.get("varies_data"):
        lines.append("The arms read different data: check that they are scored on the same.")
    return " ".join(lines)


def _cells(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    direction = "higher" if after["difference"] > 0 else "lower"
    clear = direction if after["includes_zero"] is False else ""
    means = number(before["mean"]), number(after["mean"])
    return [*means, _signed(after["difference"]), _interval(after), clear]


def _interval(paired: Mapping[str, Any]) -> str:
    return " to ".join(map(_signed, paired["interval"] or []))


def _signed(value: float) -> str:
    return f"+{number(value)}" if value > 0 else number(value)
