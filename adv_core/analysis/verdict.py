"""What a comparison's paired differences say: their statistics, and the answer in words."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from scipy import stats
from tabulate import tabulate

from adv_core.analysis.measures import obstacles
from adv_core.analysis.page import Table
from adv_core.analysis.reporter import Reporter
from adv_core.config import flatten
from adv_core.display import number

_NO_VERDICT = "We cannot tell which arm is better"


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


def sound_arms(comparison: Mapping[str, Any]) -> dict[str, Any]:
    """The arms that diverged with no seed. The first is the baseline."""
    return {name: arm for name, arm in comparison["arms"].items() if not arm.get("diverged")}


def answer(comparison: Mapping[str, Any], reporter: Reporter) -> list[str | Table]:
    """A sentence on each arm but the baseline, the best first; any caveats; and the details."""
    arms = {name: arm["figures"] for name, arm in sound_arms(comparison).items()}
    notes = [*_divergences(comparison), *_changed_settings(comparison, reporter)]
    if len(arms) < 2:
        finished = f"only {next(iter(arms))}" if arms else "no arm"
        return ["\n".join([f"{_NO_VERDICT}: {finished} finished with every seed.", *notes])]

    (baseline, first), *others = arms.items()
    found = comparison["mismatches"]
    shared = [key for key in first if all(key in figures for figures in arms.values())]
    keys = [key for key in shared if not obstacles([key], found)]
    sentences = [f"{_NO_VERDICT}: no validation score is the same measure in every arm."]
    key = next((key for key in reporter.headline if key in keys), None)
    if key:
        sign = -1 if reporter.higher_is_better else 1
        others.sort(key=lambda arm: sign * arm[1][key]["difference"])
        sentences = []
        for name, figures in others:
            subject = f"setting {name} in place of {baseline}"
            if comparison.get("varies_adversary"):
                subject = "the adversary"
            metric, is_gain = reporter.plain_name(key), sign * figures[key]["difference"] < 0
            sentences.append(_sentence(subject, metric, first[key], figures[key], is_gain))
    caveats = _caveats(comparison)
    unlike = [key for key in shared if key not in keys]
    if unlike:
        caveats += f" Metrics are left out where the arms differ in {obstacles(unlike, found)}."
    parts: list[str | Table] = ["\n".join([*sentences, *notes]), caveats]
    for name, figures in others:
        rows = []
        for key in keys:
            values = {*first[key]["values"], *figures[key]["values"]}
            if key in reporter.headline or len(values) > 1:
                rows.append([reporter.plain_name(key), *_cells(first[key], figures[key])])
        if rows:
            parts.append(Table(["metric", baseline, name, "difference", "95% interval", ""], rows))
    return parts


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
    unclear = f"We cannot tell what {subject} does"
    if after["values"] == before["values"]:
        return f"{unclear}: {metric} is the same with every seed."
    share = f" ({change / abs(before['mean']):+.1%})" if before["mean"] else ""
    facts = f"{metric} changes by {_signed(change)}{share} from {number(before['mean'])}"
    if after["interval"] is None:
        return f"{unclear}: {facts}, but one seed gives no interval, so run 3 seeds or more."
    facts += f", with a 95% interval of {_interval(after)}"
    if after["includes_zero"]:
        low, high = after["interval"]  # it leaves out zero once the change is over half its width
        smallest = f"the smallest difference that these {seeds} seeds could have shown"
        return f"{unclear}: {facts}, and {smallest} is {number((high - low) / 2)}."
    verdict = f"{subject[0].upper()}{subject[1:]} {'helps' if is_gain else 'hurts'}"
    return f"{verdict}: {facts}, so these {seeds} seeds settle it."


def _divergences(comparison: Mapping[str, Any]) -> Iterator[str]:
    for name, arm in comparison["arms"].items():
        seeds = arm.get("diverged")
        if seeds:
            count = f"{len(seeds)} of {len(comparison['seeds'])} seeds"
            yield f"{name} diverged with {count} ({', '.join(map(str, seeds))}), and is left out."


def _changed_settings(comparison: Mapping[str, Any], reporter: Reporter) -> Iterator[str]:
    changed = comparison.get("adversary_settings")
    if changed:
        settings = ", ".join(f"{key}={value}" for key, value in flatten(changed).items())
        yield reporter.adversary_test
        yield f"In place of the config's values, both arms have {settings}."


def _caveats(comparison: Mapping[str, Any]) -> str:
    seeds = ", ".join(map(str, comparison["seeds"]))
    lines = [
        f"The values are means over paired runs (seeds: {seeds}).",
        "One interval in twenty leaves out zero by chance alone.",
    ]
    if comparison.get("search"):
        lines.append(
            "Each arm has its best setting from the search, which used none of these seeds."
        )
    if comparison["partial"]:
        lines.append("Only a part of the data was evaluated.")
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
