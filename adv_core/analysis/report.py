"""The report on some runs of one task, or on a comparison."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from adv_core.analysis import comparison
from adv_core.analysis.measures import Mismatches, mismatches, obstacles
from adv_core.analysis.page import Image, Section, Table, render
from adv_core.analysis.plots import line_plot
from adv_core.analysis.reporter import Reporter, find_reporter, result_metrics
from adv_core.analysis.search import describe_search
from adv_core.analysis.verdict import answer, sound_arms
from adv_core.config import describe_task, flatten
from adv_core.errors import UserError
from adv_core.own_files import REPORT, check_output, writing
from adv_core.run import Run, load_run, stored_config
from adv_core.workdir.folder import RunFolder
from adv_core.workdir.metrics import read_log
from adv_core.workdir.mirror import is_in_bucket

_TITLE = "advtext: "
_MAX_POINTS = 300
_SETTING = re.compile(r"((?:^|,)[\w.]+=)")  # what stands before each value in an arm's name


def write_report(workdirs: Sequence[str], data_dir: str | None) -> str:
    """Writes report.html into the first folder, and says where that is.

    People pass reports on, so it shows only the end of an absolute path.
    """
    folder, names = Path(workdirs[0]).expanduser(), _shortened(workdirs)
    title = _TITLE + ", ".join(names.values())
    compared = comparison.read_comparison(folder) if len(workdirs) == 1 else None
    if compared:
        _write(folder / REPORT, title, _on_comparison(folder, compared, data_dir))
        return f"{folder}/{REPORT}"
    runs = {names[workdir]: load_run(workdir, data_dir=data_dir) for workdir in workdirs}
    tasks = {describe_task(run.config.task) for run in runs.values()}
    if len(tasks) > 1:
        raise UserError(f"A report is on one task, not on {' and '.join(sorted(tasks))}.")
    first = next(iter(runs.values()))
    reporter = find_reporter(first.config.task)
    _write(first.workdir / REPORT, title, _on_runs(runs, reporter, _mismatches(runs, reporter)))
    first.folder.upload(prune=False)
    return f"{first.folder.name}/{REPORT}"


def _write(path: Path, title: str, sections: Iterable[Section]) -> None:
    check_output(path, [], path.parent)
    if path.is_file() and f"<title>{_TITLE}".encode() not in path.read_bytes():
        raise UserError(f"{path} is not a report of advtext's. Move it.")
    page = render(title, sections)
    with writing(path) as file:
        file.write(page.encode(errors="replace"))


def _shortened(texts: Iterable[str]) -> dict[str, str]:
    """Each text as it is or, for an absolute path, the shortest end that tells it from the rest.

    >>> list(_shortened(["/home/me/a/run", "/home/me/b/run", "/data/x.txt", "runs/c"]).values())
    ['a/run', 'b/run', 'x.txt', 'runs/c']
    """
    parts = {text: PurePath(text).parts for text in texts}

    def short(text: str) -> str:
        if not (os.path.isabs(text) or text.startswith("~") or is_in_bucket(text)):  # noqa: PTH117
            return text
        own, others = parts[text][1:], set(parts.values()) - {parts[text]}
        ends = (own[-size:] for size in range(1, len(own)))
        unique = (end for end in ends if all(other[-len(end) :] != end for other in others))
        return "/".join(next(unique, own))

    return {text: short(text) for text in parts}


def _with_short_names(arms: Mapping[str, Any]) -> dict[str, Any]:
    pieces = [_SETTING.split(name) for name in arms]
    short = _shortened(piece for name in pieces for piece in name)
    names = ("".join(short[piece] for piece in name) for name in pieces)
    return dict(zip(names, arms.values(), strict=True))


def _on_comparison(
    folder: Path, compared: dict[str, Any], data_dir: str | None
) -> Iterator[Section]:
    compared = compared | {"arms": _with_short_names(compared["arms"])}
    any_run = next(iter(compared["arms"].values()))["runs"][0]
    reporter = find_reporter(
        stored_config(RunFolder(folder / any_run)).task, compared.get("metric")
    )
    runs = {
        name: load_run(folder / arm["runs"][0], data_dir=data_dir)
        for name, arm in sound_arms(compared).items()
    }
    if "mismatches" not in compared:  # an earlier release stored none
        compared["mismatches"] = _mismatches(runs, reporter)
    parts = answer(compared, reporter)
    if runs:
        parts.append(f"The sections from Results on show seed {compared['seeds'][0]}.")
    yield Section("Comparison", parts)
    search = compared.get("search")
    if search:
        search["trials"] = _with_short_names(search["trials"])
        yield Section("Search", describe_search(search, reporter))
    if runs:
        yield from _on_runs(runs, reporter, compared["mismatches"])


def _mismatches(runs: Mapping[str, Run], reporter: Reporter) -> Mismatches:
    if len(runs) < 2:
        return []
    if not all(run.has_dataset() for run in runs.values()):
        reporter = Reporter()  # whose stricter conditions need no corpus
    return mismatches([list(reporter.conditions(run)) for run in runs.values()])


def _on_runs(runs: Mapping[str, Run], reporter: Reporter, found: Mismatches) -> Iterator[Section]:
    """What is not one measure in all the runs is shown for each by itself."""
    yield _results(runs, reporter, found)
    yield _curves(runs, reporter, found)
    for group in _groups(runs, are_apart=bool(found)):
        yield from reporter.sections(group)
    yield _settings(runs)


def _groups(items: Mapping[str, Any], are_apart: bool) -> list[Mapping[str, Any]]:
    return [{label: item} for label, item in items.items()] if are_apart else [items]


def _results(runs: Mapping[str, Run], reporter: Reporter, found: Mismatches) -> Section:
    together: dict[str, dict[str, Any]] = {}
    apart: dict[str, dict[str, float]] = {}
    for label, run in runs.items():
        metrics = result_metrics(run)
        apart[label] = {key: value for key, value in metrics.items() if obstacles([key], found)}
        together[label] = {"step": run.step, "parameters": f"{run.parameters:,}"}
        together[label] |= {key: value for key, value in metrics.items() if key not in apart[label]}
    parts: list[Any] = [Table.of_columns("metric", together)]
    causes = obstacles([key for own in apart.values() for key in own], found)
    if causes:
        parts.append(f"The scores below cannot be compared, since the runs differ in {causes}.")
        parts += [Table.of_columns("metric", {label: own}) for label, own in apart.items() if own]
    for label, run in runs.items():
        if not run.results:
            parts.append(f"{label} has not finished.")
        elif run.results["partial"]:
            parts.append(f"{label} was evaluated on only a part of its data.")
    published = reporter.published(next(iter(runs.values())))
    if published:
        parts += ["Published on this corpus, at full size and after full training:", published]
    return Section("Results", parts)


def _curves(runs: Mapping[str, Run], reporter: Reporter, found: Mismatches) -> Section:
    logs = {label: _log(run, reporter.training_loss) for label, run in runs.items()}
    parts: list[Any] = list(_plots(logs, reporter.curves, found))
    if any("valid_loss" in log for log in logs.values()):
        parts.append(
            "The training loss has dropout, noise, the adversary and any label smoothing in it, "
            "and the validation loss has none. So the gap's trend says more than its level."
        )
    return Section("Learning curves", parts or ["No step has been logged."])


def _plots(
    logs: Mapping[str, dict[str, np.ndarray]], curves: Mapping[str, str], found: Mismatches
) -> Iterator[Image]:
    titles = {"training": "Training loss", **curves, "gap": "Validation less training loss"}
    for key, title in titles.items():
        lines = {label: tuple(_thinned(log[key])) for label, log in logs.items() if key in log}
        if lines:
            measure = key if key in curves else "valid_loss"  # which has the training loss's unit
            for group in _groups(lines, are_apart=bool(obstacles([measure], found))):
                yield line_plot(group, "Step", title)


def _log(run: Run, training_loss: str) -> dict[str, np.ndarray]:
    """[2, N] steps and values for each name."""
    points: dict[str, list[tuple[float, float]]] = {}
    since_check = []
    for line in read_log(run.workdir):
        if "loss" in line:
            line["training"] = line.get(training_loss, line["loss"])
            since_check.append(line["training"])
        if "valid_loss" in line and since_check:
            line["gap"], since_check = line["valid_loss"] - float(np.mean(since_check)), []
        for key, value in line.items():
            points.setdefault(key, []).append((line["step"], value))
    return {key: np.array(pairs).T for key, pairs in points.items()}


def _thinned(points_2N: np.ndarray) -> np.ndarray:
    pieces = np.array_split(points_2N, min(_MAX_POINTS, points_2N.shape[1]), axis=1)
    return np.stack([piece.mean(axis=1) for piece in pieces], axis=1)


def _settings(runs: Mapping[str, Run]) -> Section:
    columns = {
        label: {key: str(value) for key, value in flatten(run.config).items()}
        for label, run in runs.items()
    }
    header, rows = Table.of_columns("key", columns)
    rows = [[key, *map(_shortened(values).get, values)] for key, *values in rows]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    shared = Table(["key", "value"], [row[:2] for row in rows if row not in differing])
    return Section("Config", [Table(header, differing), shared] if differing else [shared])
