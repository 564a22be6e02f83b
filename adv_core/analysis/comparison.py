"""Training paired runs over seeds, after any search, and storing their differences."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ml_collections import ConfigDict

from adv_core.analysis.arms import plan_arms
from adv_core.analysis.measures import Condition, Mismatches, mismatches, obstacles
from adv_core.analysis.pairing import SharedInputs, check_limits, older_rules
from adv_core.analysis.reporter import find_reporter, result_metrics
from adv_core.analysis.search import choose
from adv_core.analysis.verdict import paired_difference
from adv_core.config import find_task, flatten
from adv_core.display import say
from adv_core.errors import DivergenceError, UserError
from adv_core.own_files import COMPARISON, EVALUATION, MANIFEST, is_comparison_folder
from adv_core.plan import checked_config, is_finished, make_plan, with_settings
from adv_core.run import PathLike, Run, optional_path
from adv_core.storage import digest, read_json, write_json
from adv_core.training import train
from adv_core.workdir.folder import RunFolder
from adv_core.workdir.mirror import is_in_bucket

_MAX_NAME_LENGTH = 200  # bytes; a file system takes 255
_DIVERGED = f"{EVALUATION}/diverged.txt"  # further training removes it, like all in that folder


def compare(
    config: ConfigDict,
    workdir: PathLike,
    seeds: int = 3,
    vary: Sequence[str] = (),
    data_dir: PathLike | None = None,
    *,
    tune: Sequence[str] = (),
    metric: str | None = None,
) -> dict[str, Any]:
    """Trains or resumes each arm with each seed, and returns what `comparison.json` then holds.

    Args:
      config: what the arms share. Seeds count up from its own, which any search takes for itself.
      workdir: gets a run folder at SETTING/seed-N, and the comparison's metrics.
      seeds: how many paired runs the verdict rests on.
      vary: KEY=A,B for each key; the arms are all their combinations. By default, the adversary.
      data_dir: the folder of named corpora.
      tune: KEY=A,B for each key; an arm takes the combination that validates best.
      metric: the validation score that decides, such as `bleu`; by default the task's own.
    """
    return Comparison(config, workdir, seeds, vary, tune, data_dir, metric=metric).finish()


class _Job(NamedTuple):
    """One run of a comparison."""

    setting: str
    config: ConfigDict
    folder: RunFolder

    @property
    def mark(self) -> bytes:
        """What its folder holds once it has diverged under this config."""
        return digest([], flatten(self.config)).encode()

    def is_marked(self) -> bool:
        """Whether it has diverged under this config."""
        if self.folder.results() or not self.folder.ledger.owns(_DIVERGED):
            return False
        return (self.folder.path / _DIVERGED).read_bytes() == self.mark


class Comparison:
    """The runs that `compare` may need, each named by its subfolder. Making it writes nothing.

    `given_keys` are those that the user has set, whose values nothing may replace.
    """

    def __init__(
        self,
        config: ConfigDict,
        workdir: PathLike,
        seeds: int,
        vary: Sequence[str],
        tune: Sequence[str],
        data_dir: PathLike | None,
        given_keys: Collection[str] = (),
        metric: str | None = None,
    ) -> None:
        self._folder, self._data_dir = _checked_folder(str(workdir)), optional_path(data_dir)
        if seeds < 1:
            raise UserError(f"--seeds must be at least 1, not {seeds}.")
        self._varies_adversary, self._metric = not vary, metric
        self._reporter = find_reporter(config.task, metric)
        scoring = self._reporter.choices[metric].settings if metric else {}
        tuned_keys = [text.removeprefix("config.").partition("=")[0] for text in tune]
        self._changed = {} if vary else _adversary_settings(config, [*given_keys, *tuned_keys])
        if self._changed:
            config = with_settings(config, self._changed)
        self._arms = plan_arms(config, vary, tune, given_keys)
        self._tuned_arms = [arm for arm in self._arms if len(arm) > 1]
        self._search_seed = config.seed
        first_seed = config.seed + 1 if tune else config.seed
        self._seeds = list(range(first_seed, first_seed + seeds))
        self._trials = [_run_name(name, config.seed) for arm in self._tuned_arms for name in arm]

        settings = {name: setting for arm in self._arms for name, setting in arm.items()}
        self._jobs = {}
        for seed, name in itertools.product(range(config.seed, first_seed + seeds), settings):
            run_name = _run_name(name, seed)
            if seed in self._seeds or run_name in self._trials:
                own = checked_config(with_settings(settings[name], {"seed": seed, **scoring}))
                self._jobs[run_name] = _Job(name, own, RunFolder(self._folder / run_name))
        rules = older_rules([job.folder for job in self._jobs.values()], list(settings.values()))
        for job in self._jobs.values():
            job.config.update_from_flattened_dict(rules)
        self._inputs = SharedInputs()
        self._diverged: set[str] = set()

    def runs_left(self) -> list[str]:
        """Returns the unfinished runs of the search or, after that, those of the verdict."""
        self._check()
        left = list(filter(self._is_left, self._trials))
        if left:
            return left
        return list(filter(self._is_left, self._paired_runs(self._chosen(self._search()))))

    def train(self, name: str) -> Run | None:
        """Returns one run, once it is finished, or None if it diverges or is known to."""
        if name not in self._jobs:
            raise UserError(f"This comparison has no run {name}. --jobs lists those that are left.")
        job, run = self._jobs[name], None
        say(f"{job.setting}, seed {job.config.seed}:")
        if name in self._diverged:
            say(f"The run in {job.folder.name} has diverged. Remove that folder to train it again.")
            return None
        try:
            run = train(job.config, job.folder.path, data_dir=self._data_dir)
            job.folder.checkpoints.share_frozen([x.folder.checkpoints for x in self._jobs.values()])
        except DivergenceError as error:
            say(str(error))
            job.folder.ledger.write(_DIVERGED, job.mark)
            self._diverged.add(name)
        manifest = job.folder.manifest()
        assert manifest is not None  # training has begun
        self._inputs.add_run(job.config, manifest, job.folder.name)
        return run

    def finish(self) -> dict[str, Any]:
        """Trains what is left, holds every arm against the first, and stores and returns that.

        An arm that diverges with any seed is recorded so, and is left out of the differences.
        """
        self._check()
        search = self._search()
        chosen = self._chosen(search)
        metrics: dict[str, list[dict[str, float]]] = {name: [] for name in chosen}
        conditions: dict[str, list[list[Condition]]] = {name: [] for name in chosen}
        is_partial = False
        for run_name in self._paired_runs(chosen):
            name, run = self._jobs[run_name].setting, self.train(run_name)
            metrics[name].append(self._reporter.metrics(run) if run else {})
            if run:
                conditions[name].append(list(self._reporter.conditions(run)))
                is_partial |= run.results["partial"]
        if self._inputs.has_several_datasets():  # that must be the arms' doing, and not an edit's
            for name in chosen:
                self.train(_run_name(name, self._seeds[-1]))

        sound = [name for name in chosen if all(metrics[name])]
        found = mismatches([one for name in sound for one in conditions[name]])
        arms = {
            name: {
                "runs": [_run_name(name, seed) for seed in self._seeds],
                "diverged": [s for s in self._seeds if _run_name(name, s) in self._diverged],
                "figures": figures,
            }
            for name, figures in _summarise(metrics, found).items()
        }
        comparison = {
            "seeds": self._seeds,
            "metric": self._metric,
            "partial": is_partial,
            "varies_adversary": self._varies_adversary,
            "adversary_settings": self._changed,
            "mismatches": found,
            "arms": arms,
            "search": search,
        }
        write_json(self._folder / COMPARISON, comparison)
        return comparison

    def _check(self) -> None:
        """Refuses what any run would refuse or could not be paired, and finds the diverged ones."""
        planned = set()
        for name, job in self._jobs.items():
            setting, config, folder = job
            stored = folder.manifest()
            if stored is None and setting in planned:  # another seed would show nothing new
                continue
            planned.add(setting)
            check_limits(folder, config)
            if stored and folder.checkpoints.steps():
                self._inputs.add_run(config, stored, folder.name)
            plan = make_plan(config, folder, self._data_dir)
            if self._metric and not self._reporter.choices[self._metric].exists_for(plan.config):
                raise UserError(f"{setting} has no {self._metric}. Choose another --metric.")
            now = {**plan.manifest.dependencies, **plan.task.dependencies}
            self._inputs.add_run(config, plan.manifest._replace(dependencies=now), "a new run")
            if stored and stored.dependencies == now and job.is_marked():
                self._diverged.add(name)

    def _is_left(self, name: str) -> bool:
        job = self._jobs[name]
        return name not in self._diverged and not is_finished(job.config, job.folder)

    def _search(self) -> dict[str, Any] | None:
        """Trains the trials, and returns their record; None if no arm has a choice."""
        if not self._trials:
            return None
        metrics, conditions = {}, []
        for name in self._trials:
            run = self.train(name)
            if run:
                metrics[self._jobs[name].setting] = result_metrics(run)
                conditions.append(list(self._reporter.conditions(run)))
        record = choose(self._tuned_arms, metrics, mismatches(conditions), self._reporter)
        return {"seed": self._search_seed, **record}

    def _chosen(self, search: Mapping[str, Any] | None) -> list[str]:
        """The name of each arm's best or only setting."""
        trials = search["trials"] if search else {}
        names = itertools.chain(*self._arms)
        return [name for name in names if name not in trials or trials[name]["chosen"]]

    def _paired_runs(self, chosen: Sequence[str]) -> list[str]:
        return [_run_name(name, seed) for seed in self._seeds for name in chosen]


def _checked_folder(workdir: str) -> Path:
    folder = Path(workdir).expanduser()
    if is_in_bucket(workdir) or folder.is_file() or (folder / MANIFEST).exists():
        raise UserError(f"A comparison needs a local folder of its own, not {workdir}.")
    if (folder / COMPARISON).exists() and read_comparison(folder) is None:
        raise UserError(f"{folder / COMPARISON} is not advtext's. Choose another --workdir.")
    return folder


def _run_name(setting: str, seed: int) -> str:
    subfolder = quote(setting, "=,")
    if len(subfolder) > _MAX_NAME_LENGTH:
        raise UserError(f"{setting} is too long to name a folder. Give fewer or shorter values.")
    return f"{subfolder}/seed-{seed}"


def read_comparison(folder: Path) -> dict[str, Any] | None:
    """What `compare` stored in a folder; None if it stored nothing there."""
    return read_json(folder / COMPARISON) if is_comparison_folder(folder) else None


def _adversary_settings(config: ConfigDict, given_keys: Collection[str]) -> dict[str, Any]:
    """The keys that change for both arms. The user's own hold, unless they leave the value open."""
    task, before = find_task(config.task), flatten(config)
    held = set(given_keys) - {name for name, key in task.keys.items() if key.automatic}
    settings = task.adversary_settings(config).items()
    return {key: value for key, value in settings if key not in held and value != before[key]}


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
