"""From a config to a finished run, and from a run folder back to a run."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax import Array
from ml_collections import ConfigDict

from adv_core import hosts
from adv_core.config import RESUMABLE_KEYS, check_known, flatten
from adv_core.copies import is_in_bucket
from adv_core.display import say
from adv_core.errors import UserError
from adv_core.loop import Trainer
from adv_core.progress import Progress
from adv_core.run import Run
from adv_core.run_folder import Record, RunFolder
from adv_core.state import ModelState, Params
from adv_core.task import Task, find_task

PathLike = str | os.PathLike[str]


def train(config: ConfigDict, workdir: PathLike, *, data_dir: PathLike | None = None) -> Any:
    """Runs the config's whole recipe in `workdir`, or resumes it there, and returns the `Run`.

    Args:
      config: from `load_config`.
      workdir: the run folder, or gs://BUCKET/FOLDER. Nothing is written to it until the config and
        data have passed.
      data_dir: the folder of named corpora; by default `$ADVTEXT_DATA`.
    """
    task_class = find_task(config.task)
    config = _resolve(task_class, flatten(config))
    task_class.check_config(config)
    config.data.path, config.init_from = _absolute(config.data.path), _absolute(config.init_from)
    hosts.check_same(flatten(config) | {"data.path": None, "init_from": bool(config.init_from)})

    folder = RunFolder(workdir)
    record = folder.record()
    # Paths may differ from host to host, so only the leader's are held against the record.
    changed = hosts.on_leader(
        lambda: _changed_keys(task_class, config, record, folder) if record else {}
    )
    resuming = bool(hosts.on_leader(folder.checkpoints.steps))
    parent = None if resuming or not config.init_from else _load_parent(config)
    vocabulary_from = folder.path if resuming else parent.workdir if parent else None
    task = task_class(config, _path(data_dir), vocabulary_from)
    hosts.check_same({"the data's fingerprint": task.data_fingerprint, "the data": task.summary})
    sizes = task.summary.splitlines()[0]
    if record and record.data_fingerprint != task.data_fingerprint:
        moved = f" ({changed['data.path']})" if "data.path" in changed else ""
        raise UserError(
            f"The data is not what the run in {folder.name} began with{moved}. "
            "Restore the data, or choose another --workdir."
            f"\n  was {record.data_fingerprint[:8]}: {record.data_summary}"
            f"\n  now {task.data_fingerprint[:8]}: {sizes}"
        )
    if not changed and folder.results():
        say(f"The run in {folder.name} is already finished.")
        return _open(folder, data_dir)
    initial = _initialiser(task, parent)

    with folder.locked():
        if changed:
            folder.discard_results()
        folder.write_record(config, task.data_fingerprint, sizes)
        if not resuming:
            task.save_vocabulary(folder.path)
        folder.upload()
        devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
        devices += f" of {jax.process_count()} hosts" * hosts.are_several()
        say(f"{task.summary}\nTraining on {devices}, in {folder.name}.")
        with contextlib.closing(Trainer(config, folder, initial)) as trainer:
            task.recipe(trainer.fit)
        say("Evaluating.")
        step = _select(task, folder, trainer.progress)
        run = task.run_class(folder, config, step, _path(data_dir))
        about = {"step": trainer.progress.step, "selected_step": step, "parameters": run.parameters}
        run.results = about | task.results(run, finished=not trainer.cut_short)
        folder.write_results(run.results)
        folder.upload()
    return run


def load_run(workdir: PathLike, *, data_dir: PathLike | None = None) -> Any:
    """The `Run` in a folder, finished or not. It needs no corpus and runs no code from there."""
    return _open(RunFolder(workdir), data_dir)


def stored_config(workdir: PathLike) -> ConfigDict:
    """The config that a run has, whatever has become of the file that it came from."""
    return _config_of(RunFolder(workdir))


def _config_of(folder: RunFolder) -> ConfigDict:
    if (record := folder.record()) is None:
        raise UserError(f"There is no run in {folder.name}: it has no config.json.")
    return _resolve(find_task(record.settings["task"]), record.settings)


def _open(folder: RunFolder, data_dir: PathLike | None) -> Run:
    config = _config_of(folder)
    return find_task(config.task).run_class(folder, config, folder.selected_step(), _path(data_dir))


def _resolve(task_class: type[Task], settings: dict[str, Any]) -> ConfigDict:
    """The task's defaults under `settings`, so that a run older than a key still has it."""
    config = task_class.default_config()
    check_known(settings, flatten(config))
    config.update_from_flattened_dict(settings)
    return config


def _changed_keys(
    task_class: type[Task], config: ConfigDict, record: Record, folder: RunFolder
) -> dict[str, str]:
    """Describes each difference from the saved config, and refuses those that matter."""
    now, before = flatten(config), record.settings
    if before["task"] == config.task:
        before = flatten(_resolve(task_class, before))
    changed = {
        key: f"{key} was {before[key]!r}, now {value!r}"
        for key, value in now.items()
        if key in before and before[key] != value
    }
    # Data may move: its fingerprint tells whether it is the same.
    allowed = RESUMABLE_KEYS | task_class.resumable_keys(config) | {"data.path"}
    if refused := [text for key, text in changed.items() if key not in allowed]:
        refused = [changed["task"]] if "task" in changed else refused
        shown = refused[:4] + [f"and {len(refused) - 4} more"] * (len(refused) > 4)
        raise UserError(
            f"{folder.name} holds a run of another config: {'; '.join(shown)}. "
            "Choose another --workdir, or give --workdir alone to resume it as it was."
        )
    return changed


def _load_parent(config: ConfigDict) -> Run:
    try:
        parent = load_run(config.init_from)
    except UserError as error:
        raise UserError(f"init_from: {error}") from None
    if parent.config.task != config.task:
        raise UserError(f"init_from holds a {parent.config.task} run, not a {config.task} run.")
    return parent


def _initialiser(task: Task, parent: Run | None) -> Callable[[Array], tuple[Params, ModelState]]:
    initial = jax.jit(task.initial)
    if parent is None:
        return initial
    wanted, _ = jax.eval_shape(lambda: initial(jax.random.key(0)))
    ours, theirs = (
        flatten(jax.tree.map(lambda x: str(x.shape), params)) for params in (wanted, parent.params)
    )
    for name in sorted(ours | theirs):
        if ours.get(name) != theirs.get(name):
            raise UserError(
                f"init_from holds a model of another size: its {name} is "
                f"{theirs.get(name, 'absent')}, and here {ours.get(name, 'absent')}. "
                "Give the model keys that it was trained with."
            )
    return lambda key: (parent.params, initial(key)[1])


def _select(task: Task, folder: RunFolder, progress: Progress) -> int:
    """The best checked step, or the last if it stopped between checks and validates better."""
    if progress.best_step is None:
        return progress.step
    if progress.checks and progress.checks[-1][0] == progress.step:
        return progress.best_step
    better = min(
        (progress.best_step, progress.step),
        key=lambda step: task.validate(folder.checkpoints.weights(step)).score,
    )
    return hosts.on_leader(lambda: better)


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _absolute(path: str) -> str:
    return path if not path or is_in_bucket(path) else str(Path(path).expanduser().resolve())
