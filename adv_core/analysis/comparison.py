"""Training paired runs over seeds, and storing their differences."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ml_collections import ConfigDict

from adv_core.analysis.pairing import SharedInputs, as_their_runs_began, check_limits
from adv_core.analysis.reporter import find_reporter
from adv_core.analysis.verdict import paired_difference
from adv_core.config import flatten, with_overrides
from adv_core.display import say
from adv_core.errors import UserError
from adv_core.own_files import COMPARISON, MANIFEST, is_comparison_folder
from adv_core.registry import find_task
from adv_core.resuming import with_settings
from adv_core.storage import read_json, write_json
from adv_core.training import train
from adv_core.warm_start import load_parent, parent_settings
from adv_core.workdir.folder import RunFolder
from adv_core.workdir.mirror import is_in_bucket

_MAX_NAME_LENGTH = 200  # bytes; a file system takes 255


def compare(
    config: ConfigDict, workdir: str, seeds: int, vary: Sequence[str], data_dir: str | None
) -> dict[str, Any]:
    """Trains or resumes each arm with each seed, and holds every arm against the first.

    Args:
      config: what the arms share. Seeds count up from its own.
      workdir: gets a run folder at ARM/seed-N, and the comparison's metrics.
      seeds: how many.
      vary: KEY=A,B for each key; the arms are all their combinations. By default, the adversary.
      data_dir: the folder of named corpora.
    """
    folder, task = Path(workdir).expanduser(), find_task(config.task)
    if is_in_bucket(workdir) or folder.is_file() or (folder / MANIFEST).exists():
        raise UserError(f"A comparison needs a local folder of its own, not {workdir}.")
    if (folder / COMPARISON).exists() and read_comparison(folder) is None:
        raise UserError(f"{folder / COMPARISON} is not advtext's. Choose another --workdir.")
    if seeds < 1:
        raise UserError(f"--seeds must be at least 1, not {seeds}.")
    if not vary:
        config = with_settings(config, task.adversary_settings(config))
    arms = _arms(config, vary or [task.adversary_switch(config)])
    for arm in arms.values():
        task.check_config(arm)

    numbers = range(config.seed, config.seed + seeds)
    subfolders = {name: [f"{quote(name, '=,')}/seed-{seed}" for seed in numbers] for name in arms}
    runs = {name: [RunFolder(folder / one) for one in subfolders[name]] for name in arms}
    arms = as_their_runs_began(arms, runs)
    inputs = SharedInputs()
    for name, arm in arms.items():
        for stored in runs[name]:
            check_limits(stored, arm, {"max_steps"} | task.resumable_keys(arm))
            if (manifest := stored.manifest()) and stored.checkpoints.steps():
                inputs.add_run(arm, manifest, stored.name)
    for name, arm in arms.items():
        inputs.add_parent(arm)
        if arm.init_from and not any(stored.manifest() for stored in runs[name]):
            parent_settings(arm, load_parent(arm))  # it refuses a parent that the arm cannot use
    metrics: dict[str, list[dict[str, float]]] = {name: [] for name in arms}
    is_partial, reporter = False, find_reporter(config.task)
    for index, (name, arm) in itertools.product(range(seeds), arms.items()):
        arm.seed = numbers[index]
        say(f"{name}, seed {arm.seed}:")
        run = train(arm, folder / subfolders[name][index], data_dir=data_dir)
        inputs.add_run(arm, run.folder.manifest(), run.folder.name)
        metrics[name].append(reporter.metrics(run))
        is_partial |= run.results["partial"]
    if inputs.has_several_datasets():  # that must be the arms' doing, and not an edit's
        for name, arm in arms.items():
            train(arm, folder / subfolders[name][-1], data_dir=data_dir)

    summaries = _summarise(metrics)
    comparison = {
        "seeds": list(numbers),
        "partial": is_partial,
        "varies_adversary": not vary,
        "varies_data": inputs.has_several_datasets(),
        "arms": {name: {"runs": subfolders[name], "figures": summaries[name]} for name in arms},
    }
    write_json(folder / COMPARISON, comparison)
    return comparison


def read_comparison(folder: Path) -> dict[str, Any] | None:
    """What `compare` stored in a folder; None if it stored nothing there."""
    return read_json(folder / COMPARISON) if is_comparison_folder(folder) else None


def _arms(config: ConfigDict, vary: Sequence[str]) -> dict[str, ConfigDict]:
    choices: dict[str, list[str]] = {}
    parent_keys = tuple(f"{key}." for key in find_task(config.task).parent_keys)
    for text in vary:
        key, _, listed = text.removeprefix("config.").partition("=")
        values = [value.strip() for value in re.split(r",(?![^(\[]*[)\]])", listed)]
        if len(values) < 2:
            raise UserError(f"--vary takes a key and two values or more, KEY=A,B; not {text}.")
        if key in ("seed", "task"):
            raise UserError(f"--vary cannot take {key}.")
        if config.init_from and f"{key}.".startswith(parent_keys):
            raise UserError(f"--vary cannot take {key}, since init_from sets it.")
        if key in choices:
            raise UserError(f"--vary cannot take {key} twice.")
        choices[key] = values
    arms: dict[str, ConfigDict] = {}
    for chosen in itertools.product(*choices.values()):
        arm = with_overrides(config, dict(zip(choices, chosen, strict=True)))
        # Named by the parsed values, so that 1e-3 and 0.001 find the same runs.
        name = ",".join(f"{key}={flatten(arm)[key]}" for key in choices)
        if name in arms:
            raise UserError(f"--vary names {name} twice.")
        if len(quote(name, "=,")) > _MAX_NAME_LENGTH:
            raise UserError(f"{name} is too long to name a folder. Vary fewer or shorter values.")
        arms[name] = arm
    ignored = [find_task(config.task).ignored_keys(arm) for arm in arms.values()]
    if useless := sorted(set(choices).intersection(*ignored)):
        raise UserError(f"--vary cannot take {useless[0]}, which has no effect on this model.")
    return arms


def _summarise(metrics: Mapping[str, list[dict[str, float]]]) -> dict[str, dict[str, Any]]:
    """For each arm and metric, the seeds' values, their mean, and the change from the first arm."""
    columns = {
        name: {key: [run[key] for run in runs] for key in runs[0] if all(key in r for r in runs)}
        for name, runs in metrics.items()
    }
    baseline = next(iter(columns.values()))

    def summary(key: str, values: list[float]) -> dict[str, Any]:
        is_paired = key in baseline and values is not baseline[key]
        paired = paired_difference(values, baseline[key]) if is_paired else {}
        return {"values": values, "mean": sum(values) / len(values)} | paired

    return {name: {k: summary(k, v) for k, v in column.items()} for name, column in columns.items()}
