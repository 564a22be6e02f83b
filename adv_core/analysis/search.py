"""Choosing each arm's best setting by its validation score, and saying what was tried."""

from collections.abc import Mapping, Sequence
from typing import Any

from adv_core.analysis.arms import Arm
from adv_core.analysis.measures import Mismatches, obstacles
from adv_core.analysis.page import Table
from adv_core.analysis.reporter import Reporter
from adv_core.config import flatten
from adv_core.errors import UserError


def choose(
    arms: Sequence[Arm],
    metrics: Mapping[str, Mapping[str, float]],
    found: Mismatches,
    reporter: Reporter,
) -> dict[str, Any]:
    """Returns the `metric` that decides, and the `trials`, with each arm's best one `chosen`.

    Args:
      arms: those that have several settings.
      metrics: by setting, for those that did not diverge.
      found: what keeps some of the metrics from being one measure in all the trials.
      reporter: names the validation metrics that may decide.
    """
    shared = [key for key in reporter.headline if all(key in own for own in metrics.values())]
    metric = next((key for key in shared if not obstacles([key], found)), None)
    if metric is None:
        causes = obstacles(shared, found) or "what is measured"
        raise UserError(f"The search cannot rank its runs, since they differ in {causes}.")
    best_of = max if reporter.higher_is_better else min
    trials: dict[str, dict[str, Any]] = {}
    for index, arm in enumerate(arms):
        scores = {name: metrics[name][metric] for name in arm if name in metrics}
        if not scores:
            raise UserError(f"Every setting of an arm diverged: {'; '.join(arm)}. Try others.")
        best = best_of(scores, key=scores.__getitem__)
        for name in arm:
            trials[name] = {"arm": index, "score": scores.get(name), "chosen": name == best}
        trials[best]["edges"] = _edges(arm, best)
    return {"metric": metric, "trials": trials}


def _edges(arm: Arm, best: str) -> dict[str, str]:
    """The tuned numbers that are the lowest or the highest of their grid. None goes below 0."""
    edges = {}
    for key, value in flatten(arm[best]).items():
        tried = (flatten(setting).get(key) for setting in arm.values())  # an option may be unset
        values = {x for x in tried if isinstance(x, int | float)}
        if type(value) not in (int, float) or len(values) < 2:
            continue
        if value == max(values):
            edges[key] = "highest"
        elif value == min(values) and value != 0:
            edges[key] = "lowest"
    return edges


def describe_search(search: Mapping[str, Any], reporter: Reporter) -> list[str | Table]:
    """Returns a table of the trials, and a sentence on each best value at the edge of its grid."""
    rows, warnings = [], []
    for name, trial in search["trials"].items():
        score = "diverged" if trial["score"] is None else f"{trial['score']:.6g}"
        rows.append([name, score, "chosen" if trial["chosen"] else ""])
        for key, side in trial.get("edges", {}).items():
            warnings.append(f"{name} has the {side} {key} that was tried. Widen the grid.")
    opening = (
        f"The search tried these settings with seed {search['seed']}. The best of several is "
        "partly luck, so its scores take no part in the verdict."
    )
    table = Table(["setting", reporter.plain_name(search["metric"]), ""], rows)
    return [opening, table, "\n".join(warnings)] if warnings else [opening, table]
