"""From a config to a finished run."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core import resuming
from adv_core.config import flatten, with_overrides
from adv_core.devices import backend, hosts
from adv_core.display import duration, say
from adv_core.errors import UserError
from adv_core.loop import Trainer
from adv_core.progress import Progress, diverged
from adv_core.registry import find_task
from adv_core.resuming import PathLike, open_run, optional_path, stored_config
from adv_core.run import Run
from adv_core.task import Task
from adv_core.workdir.folder import RunFolder
from adv_core.workdir.manifest import Manifest, write_manifest
from adv_core.workdir.mirror import is_in_bucket

_LAPTOP_FLOPS = 1e11  # a second, in training
_MAX_LAPTOP_SECONDS = 86_400


def train(config: ConfigDict, workdir: PathLike, *, data_dir: PathLike | None = None) -> Any:
    """Runs the config's whole recipe in `workdir`, or resumes it there, and returns the `Run`.

    Args:
      config: from `load_config`.
      workdir: the run folder, or gs://BUCKET/FOLDER. A mistake in the config or the data leaves it
        as it was.
      data_dir: the folder of named corpora; by default `$ADVTEXT_DATA`.
    """
    config = checked_config(config)
    return _train(config, RunFolder(workdir), optional_path(data_dir), as_stored=False)


def resume(workdir: PathLike, overrides: Mapping[str, str], data_dir: PathLike | None) -> Run:
    """`train` under a run's own config, with keys changed as on the command line."""
    folder = RunFolder(workdir)
    config = with_overrides(stored_config(folder), overrides)
    return _train(checked_config(config), folder, optional_path(data_dir), as_stored=True)


def checked_config(config: ConfigDict) -> ConfigDict:
    """The config as a run stores it: with every key, checked, and with absolute paths."""
    task_class = find_task(config.task)
    config = resuming.resolve(task_class, flatten(config))
    task_class.check_config(config)
    config.data.path, config.init_from = _absolute(config.data.path), _absolute(config.init_from)
    hosts.check_same(flatten(config) | {"data.path": None, "init_from": bool(config.init_from)})
    return config


def _train(config: ConfigDict, folder: RunFolder, data_dir: Path | None, as_stored: bool) -> Run:
    # Several commands may read one finished run at once, so that takes no lock.
    if hosts.on_leader(lambda: _is_finished(config, folder)):
        return _finished_run(config, folder, data_dir, as_stored)
    with folder.locked():
        if not hosts.on_leader(lambda: _is_finished(config, folder)):
            return _train_locked(config, folder, data_dir)
    return _finished_run(config, folder, data_dir, as_stored)


def _is_finished(config: ConfigDict, folder: RunFolder) -> bool:
    if (manifest := folder.manifest()) is None:
        return False
    changed = resuming.changed_keys(find_task(config.task), config, manifest, folder)
    return changed <= resuming.INERT_KEYS | resuming.path_keys(manifest) and bool(folder.results())


def _finished_run(
    config: ConfigDict, folder: RunFolder, data_dir: Path | None, as_stored: bool
) -> Run:
    """The stored run, once its inputs have proved to be those of `config`."""
    manifest, run = folder.manifest(), open_run(folder, data_dir)
    assert manifest is not None
    config = _inherit(config, resuming.kept_settings(manifest))
    parent = _parent_of_begun_run(config, manifest, only_if_moved=as_stored)
    task, now = _read_inputs(config, data_dir, folder.path, parent)
    resuming.check_data(manifest, now, folder)
    hosts.on_leader(
        lambda: resuming.check_dependencies(manifest, now, folder, strict=not as_stored)
    )
    if not run.results or folder.manifest() != manifest:
        raise UserError(f"Another process has changed the run in {folder.name}. Try again.")
    paths = {key: config[key] for key in resuming.path_keys(manifest)}
    run.config.update_from_flattened_dict(paths)
    run.dataset = task.dataset
    moved = any(path != manifest.settings[key] for key, path in paths.items())
    if moved and not hosts.are_several():
        # Later commands should find the data at its new place, but this one need not fail for it.
        with contextlib.suppress(UserError), folder.locked():
            if folder.manifest() == manifest:
                folder.ledger.create()
                write_manifest(folder.path, run.config, manifest)
                folder.upload(prune=False)
    say(f"The run in {folder.name} is already finished.")
    return run


def _train_locked(config: ConfigDict, folder: RunFolder, data_dir: Path | None) -> Run:
    """Checks the folder and the inputs, and only then writes, trains and evaluates."""
    task_class, manifest = find_task(config.task), folder.manifest()
    changed = _check_folder(task_class, config, manifest, folder, data_dir)
    kept = resuming.kept_settings(manifest) if manifest else {}
    # A run with no checkpoint yet begins again, from its inputs as they are now.
    begun = manifest if hosts.on_leader(folder.checkpoints.steps) else None
    parent = resuming.load_parent(config) if config.init_from and not begun else None
    inherited = {}
    if parent:
        inherited = resuming.parent_settings(config, parent)
    elif not begun:
        inherited = task_class.starting_settings(config)
    config = _inherit(config, kept | inherited)
    backend.check_precision(config.precision)
    task_class.check_devices(config)
    _advise_on_hardware(task_class, config)

    if begun:
        moved_parent = _parent_of_begun_run(config, begun, only_if_moved=True)
        task, now = _read_inputs(config, data_dir, folder.path, moved_parent)
        hosts.on_leader(lambda: resuming.check_dependencies(begun, now, folder, strict=False))
    else:
        task, now = _read_inputs(config, data_dir, parent.workdir if parent else None, parent)
        hosts.check_same({"a hash of the other inputs": now.dependencies})
    if manifest:
        resuming.check_data(manifest, now, folder)
    initial = resuming.initialiser(task, parent)

    inputs = begun or (manifest or now)._replace(
        dependencies=now.dependencies, inherited=tuple(inherited)
    )
    folder.begin(config, inputs, {} if begun else _vocabulary_files(task))
    discard_derived = functools.partial(folder.discard_derived, task.result_files)
    if "max_eval_batches" in changed:
        discard_derived()
    say(f"{task.summary}\nTraining on {backend.describe_devices()}, in {folder.name}.")
    with contextlib.closing(Trainer(config, folder, initial, discard_derived)) as trainer:
        task.recipe(trainer.fit)
    return _evaluate(task, trainer, config, folder, data_dir)


def _check_folder(
    task_class: type[Task],
    config: ConfigDict,
    manifest: Manifest | None,
    folder: RunFolder,
    data_dir: Path | None,
) -> set[str]:
    """Refuses a folder that this config cannot train in. Returns the keys that it changes there."""
    if manifest is None:
        folder.check_unused(task_class.result_files)
        return set()
    # Paths may differ from host to host, so only the leader's are held against the manifest.
    changed = hosts.on_leader(lambda: resuming.changed_keys(task_class, config, manifest, folder))
    resuming.check_limits(task_class, config, changed, folder)
    if folder.results():
        open_run(folder, data_dir)  # it raises for a damaged run, before its results are removed
    return changed


def _inherit(config: ConfigDict, inherited: Mapping[str, Any]) -> ConfigDict:
    given = flatten(config)
    if differing := [f"{k}={x}" for k, x in inherited.items() if given.get(k) not in (x, None)]:
        say(f"Keeping {', '.join(differing)}, as the weights were trained.")
    return resuming.with_settings(config, inherited)


def _parent_of_begun_run(config: ConfigDict, begun: Manifest, *, only_if_moved: bool) -> Run | None:
    """What `init_from` holds now, if anything. A run that has begun needs it only to compare."""
    is_moved = hosts.on_leader(lambda: config.init_from != begun.settings["init_from"])
    # On several hosts, the leader's failure to load it would leave the others waiting.
    if config.init_from and (is_moved or not (only_if_moved or hosts.are_several())):
        with contextlib.suppress(UserError):
            return resuming.load_parent(config)
    return None


def _read_inputs(
    config: ConfigDict, data_dir: Path | None, vocabulary_from: Path | None, parent: Run | None
) -> tuple[Task, Manifest]:
    """The task with its data, and the manifest of its inputs as they are now."""
    task = find_task(config.task)(config, data_dir, vocabulary_from)
    hosts.check_same({"the data's fingerprint": task.data_fingerprint, "the data": task.summary})
    dependencies: dict[str, str | None] = dict(task.dependencies)
    if parent:
        dependencies["init_from"] = resuming.parent_digest(parent)
    sizes = task.summary.splitlines()[0]
    return task, Manifest(flatten(config), task.data_fingerprint, sizes, dependencies)


def _vocabulary_files(task: Task) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as name:
        task.save_vocabulary(scratch := Path(name))
        files = filter(Path.is_file, sorted(scratch.rglob("*")))
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files}


def _advise_on_hardware(task_class: type[Task], config: ConfigDict) -> None:
    seconds = task_class.flops(config) / _LAPTOP_FLOPS
    if backend.is_cpu() and seconds > _MAX_LAPTOP_SECONDS:
        say(
            "This recipe needs an accelerator (a GPU or a TPU), and JAX has found only a CPU. On a "
            f"laptop it would take roughly {duration(seconds)}.\nA laptop finishes "
            f"{' and '.join(f'--config={name}' for name in task_class.laptop_configs)}. "
            "For a trial of this one in seconds, add :tiny to its name."
        )


def _evaluate(
    task: Task, trainer: Trainer, config: ConfigDict, folder: RunFolder, data_dir: Path | None
) -> Run:
    say("Evaluating.")
    step = _select(task, folder, trainer.progress)
    run = task.run_class(folder, config, step, data_dir)
    run.dataset = task.dataset
    about = {"step": trainer.progress.step, "selected_step": step, "parameters": run.parameters}
    run.results = about | task.results(run, finished=not trainer.cut_short)
    run.results |= {f"start_{name}": x for name, x in trainer.progress.start_metrics.items()}
    if step == 0 < trainer.progress.step:
        say(
            "Training did not beat the starting weights, so they are selected. Try a lower "
            "optimizer.learning_rate. `export --step=last` writes the trained ones."
        )
    for key, value in flatten(run.results).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise diverged(f"its {key} is {value}")
    folder.write_results(run.results)
    folder.upload()
    return run


def _select(task: Task, folder: RunFolder, progress: Progress) -> int:
    """The best validated step, or the last if it is unvalidated and turns out better."""
    if progress.best_step is None:
        return progress.step
    if progress.checks and progress.checks[-1][0] == progress.step:
        return progress.best_step
    better = min(
        (progress.best_step, progress.step),
        key=lambda step: task.validate(folder.checkpoints.weights(step)).score,
    )
    return hosts.on_leader(lambda: better)


def _absolute(path: str) -> str:
    return path if not path or is_in_bucket(path) else str(Path(path).expanduser().resolve())
