"""Training paired runs over seeds, and storing their differences."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ml_collections import ConfigDict

from adv_core.analysis.measures import Condition, Mismatches, mismatches, obstacles
from adv_core.analysis.pairing import SharedInputs, as_their_runs_began, check_limits
from adv_core.analysis.reporter import find_reporter
from adv_core.analysis.verdict import paired_difference
from adv_core.config import find_task, flatten, with_overrides
from adv_core.display import say
from adv_core.errors import DivergenceError, UserError
from adv_core.own_files import COMPARISON, EVALUATION, MANIFEST, is_comparison_folder
from adv_core.plan import load_parent, parent_settings, with_settings
from adv_core.run import Run
from adv_core.storage import digest, read_json, write_json
from adv_core.training import train
from adv_core.workdir.folder import RunFolder
from adv_core.workdir.mirror import is_in_bucket

_MAX_NAME_LENGTH = 200  # bytes; a file system takes 255
_DIVERGED = f"{EVALUATION}/diverged.txt"  # further training removes it, like all in that folder


def compare(
    config: ConfigDict,
    workdir: str,
    seeds: int,
    vary: Sequence[str],
    data_dir: str | None,
    given_keys: Collection[str] = (),
) -> dict[str, Any]:
    """Trains or resumes each arm with each seed, and holds every arm against the first.

    An arm that diverges with any seed is recorded so, and is left out of the differences.

    Args:
      config: what the arms share. Seeds count up from its own.
      workdir: gets a run folder at ARM/seed-N, and the comparison's metrics.
      seeds: how many.
      vary: KEY=A,B for each key; the arms are all their combinations. By default, the adversary.
      data_dir: the folder of named corpora.
      given_keys: those that the user has set, whose values nothing may replace.
    """
    folder, task = Path(workdir).expanduser(), find_task(config.task)
    if is_in_bucket(workdir) or folder.is_file() or (folder / MANIFEST).exists():
        raise UserError(f"A comparison needs a local folder of its own, not {workdir}.")
    if (folder / COMPARISON).exists() and read_comparison(folder) is None:
        raise UserError(f"{folder / COMPARISON} is not advtext's. Choose another --workdir.")
    if seeds < 1:
        raise UserError(f"--seeds must be at least 1, not {seeds}.")
    changed = {} if vary else _adversary_settings(config, given_keys)
    config = with_settings(config, changed)
    arms = _arms(config, vary or [task.adversary_switch(config)])
    for key in given_keys:
        values = [flatten(arm)[key] for arm in arms.values()]
        # The adversary's switch may take its strength from the config.
        if len(set(values)) > 1 and (vary or flatten(config)[key] not in values):
            raise UserError(f"The arms differ in {key}, so --config.{key} cannot set it.")
    for arm in arms.values():
        task.check_config(arm)

    numbers = range(config.seed, config.seed + seeds)
    subfolders = {name: [f"{quote(name, '=,')}/seed-{seed}" for seed in numbers] for name in arms}
    runs = {name: [RunFolder(folder / one) for one in subfolders[name]] for name in arms}
    arms = as_their_runs_began(arms, runs)
    inputs = SharedInputs()
    for name, arm in arms.items():
        for stored in runs[name]:
            check_limits(stored, arm, task.keys.resuming(arm, "free") - {"max_eval_batches"})
            manifest = stored.manifest()
            if manifest and stored.checkpoints.steps():
                inputs.add_run(arm, manifest, stored.name)
    for name, arm in arms.items():
        inputs.add_parent(arm)
        if arm.init_from and not any(stored.manifest() for stored in runs[name]):
            parent_settings(arm, load_parent(arm))  # it refuses a parent that the arm cannot use
    metrics: dict[str, list[dict[str, float]]] = {name: [] for name in arms}
    conditions: dict[str, list[list[Condition]]] = {name: [] for name in arms}
    diverged: dict[str, list[int]] = {name: [] for name in arms}
    is_partial, reporter = False, find_reporter(config.task)
    for index, (name, arm) in itertools.product(range(seeds), arms.items()):
        arm.seed, stored = numbers[index], runs[name][index]
        say(f"{name}, seed {arm.seed}:")
        run = _train_unless_diverged(arm, stored, data_dir)
        inputs.add_run(arm, stored.manifest(), stored.name)
        if run is None:
            diverged[name].append(arm.seed)
            metrics[name].append({})
            continue
        metrics[name].append(reporter.metrics(run))
        conditions[name].append(list(reporter.conditions(run)))
        is_partial |= run.results["partial"]
    if inputs.has_several_datasets():  # that must be the arms' doing, and not an edit's
        for name, arm in arms.items():
            _train_unless_diverged(arm, runs[name][-1], data_dir)

    found = mismatches([one for name in arms if not diverged[name] for one in conditions[name]])
    figures = _summarise(metrics, found)
    comparison = {
        "seeds": list(numbers),
        "partial": is_partial,
        "varies_adversary": not vary,
        "adversary_settings": changed,
        "mismatches": found,
        "arms": {
            name: {"runs": subfolders[name], "diverged": diverged[name], "figures": figures[name]}
            for name in arms
        },
    }
    write_json(folder / COMPARISON, comparison)
    return comparison


def read_comparison(folder: Path) -> dict[str, Any] | None:
    """What `compare` stored in a folder; None if it stored nothing there."""
    return read_json(folder / COMPARISON) if is_comparison_folder(folder) else None


def _adversary_settings(config: ConfigDict, given_keys: Collection[str]) -> dict[str, Any]:
    """The keys that change for both arms. The user's own hold, unless they leave the value open."""
    task, before = find_task(config.task), flatten(config)
    held = set(given_keys) - {name for name, key in task.keys.items() if key.automatic}
    settings = task.adversary_settings(config).items()
    return {key: value for key, value in settings if key not in held and value != before[key]}


def _train_unless_diverged(arm: ConfigDict, folder: RunFolder, data_dir: str | None) -> Run | None:
    """The finished run, or None if it diverges under this config or has done so before."""
    mark = digest([], flatten(arm)).encode()
    is_marked = folder.ledger.owns(_DIVERGED) and (folder.path / _DIVERGED).read_bytes() == mark
    if is_marked and not folder.results():
        say(f"The run in {folder.name} has diverged. Remove that folder to train it again.")
        return None
    try:
        return train(arm, folder.path, data_dir=data_dir)
    except DivergenceError as error:
        say(str(error))
        folder.ledger.write(_DIVERGED, mark)
        return None


def _arms(config: ConfigDict, vary: Sequence[str]) -> dict[str, ConfigDict]:
    choices: dict[str, list[str]] = {}
    keys = find_task(config.task).keys
    for text in vary:
        key, _, listed = text.removeprefix("config.").partition("=")
        values = [value.strip() for value in re.split(r",(?![^(\[]*[)\]])", listed)]
        if len(values) < 2:
            raise UserError(f"--vary takes a key and two values or more, KEY=A,B; not {text}.")
        if key in ("seed", "task"):
            raise UserError(f"--vary cannot take {key}.")
        if config.init_from and keys.is_inherited(key):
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
    for key in sorted(choices.keys() & keys.keys()):
        if all(map(keys[key].ignored_if, arms.values())):
            raise UserError(f"--vary cannot take {key}, which has no effect on this model.")
    return arms


def _summarise(
    metrics: Mapping[str, list[dict[str, float]]], found: Mismatches
) -> dict[str, dict[str, Any]]:
    """For each arm and metric, the seeds' values, their mean, and the change from the baseline.

    A run that diverged has no metrics. The baseline is the first arm without such a run.
    """
    figures = {name: _figures(runs) for name, runs in metrics.items()}
    sound = [figures[name] for name, runs in metrics.items() if all(runs)]
    for arm in sound[1:]:
        for key, figure in arm.items():
            if key in sound[0] and not obstacles([key], found):
                figure |= paired_difference(figure["values"], sound[0][key]["values"])
    return figures


def _figures(runs: Sequence[dict[str, float]]) -> dict[str, dict[str, Any]]:
    finished = [run for run in runs if run]
    keys = dict.fromkeys(itertools.chain(*finished))
    return {
        key: {
            "values": [run.get(key) for run in runs],
            "mean": sum(run[key] for run in finished) / len(finished),
        }
        for key in keys
        if all(key in run for run in finished)
    }
