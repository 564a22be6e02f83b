"""From a config and a run folder to a plan. Whatever cannot work is refused here, before training.

A new run takes some keys from its parent or its pretrained model. A run that has begun keeps those,
and must find the config and the inputs that it began with.
"""

import contextlib
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from adv_core.config import describe_task, find_task, flatten, resolve
from adv_core.devices import backend, hosts
from adv_core.display import say
from adv_core.errors import UserError
from adv_core.migrations import misreading_note
from adv_core.run import Run, open_run
from adv_core.state import Initial, Params, shape_mismatch, shapes_of
from adv_core.storage import digest
from adv_core.task import Task
from adv_core.workdir.folder import Manifest, RunFolder
from adv_core.workdir.mirror import is_in_bucket


class Plan(NamedTuple):
    """All that training needs, checked.

    Attributes:
      config: the final config.
      task: the model, with its data read.
      manifest: what the run folder is to record of the inputs.
      initial: the task's, under `jax.jit`, so that it is traced only once.
      changed: the keys that differ from those that the folder has stored.
      starting_weights: reads the weights that a new run starts from, if they are not random.
      has_begun: whether the folder has a checkpoint, and so its vocabulary.
    """

    config: ConfigDict
    task: Task
    manifest: Manifest
    initial: Initial
    changed: set[str]
    starting_weights: Callable[[], Params] | None = None
    has_begun: bool = False


def checked_config(config: ConfigDict) -> ConfigDict:
    """The config as a run stores it: with every key, checked, and with absolute paths."""
    config = with_settings(config, {})
    find_task(config.task).check_config(config)
    config.data.path, config.init_from = _absolute(config.data.path), _absolute(config.init_from)
    hosts.check_same(flatten(config) | {"data.path": None, "init_from": bool(config.init_from)})
    return config


def with_settings(config: ConfigDict, settings: Mapping[str, Any]) -> ConfigDict:
    """A copy of a config, with these dotted keys changed."""
    return resolve(flatten(config) | dict(settings))


def with_choices(config: ConfigDict, stored: Manifest | None) -> ConfigDict:
    """The config, with what a stored run's task chose for the keys that it leaves None."""
    if stored is None or stored.settings["task"] != config.task:
        return config
    unset = [key for key in stored.chosen if config[key] is None]
    before = flatten(resolve(stored.settings))
    return with_settings(config, {key: before[key] for key in unset})


def _absolute(path: str) -> str:
    if not path or is_in_bucket(path):
        return path
    return str(Path(path).expanduser().resolve())


def make_plan(config: ConfigDict, folder: RunFolder, data_dir: Path | None) -> Plan:
    """Returns the plan to train a checked config in a folder. It writes nothing there."""
    task_class, stored = find_task(config.task), folder.manifest()
    config = with_choices(config, stored)
    changed: set[str] = set()
    kept = {}
    if stored:
        changed, kept = _check_run(config, stored, folder, data_dir), stored.kept_settings
    else:
        folder.check_unused(task_class.result_files)

    if stored and hosts.on_leader(folder.checkpoints.steps):
        config = _for_training(config, kept)
        task = _read_again(config, stored, folder, data_dir, strict=False)
        return Plan(config, task, stored, jax.jit(task.initial), changed, has_begun=True)

    # A run with no checkpoint yet begins again, from its inputs as they are now.
    parent = load_parent(config) if config.init_from else None
    inherited = parent_settings(config, parent) if parent else task_class.starting_settings(config)
    config = _for_training(config, kept | inherited)
    task, now = _read_inputs(config, data_dir, parent.workdir if parent else None, parent)
    hosts.check_same({"a hash of the other inputs": now.dependencies})
    if stored:
        _check_data(stored, now, folder)
    manifest = (stored or now)._replace(dependencies=now.dependencies, inherited=tuple(inherited))
    initial = jax.jit(task.initial)
    return Plan(config, task, manifest, initial, changed, _starting_weights(task, initial, parent))


def is_finished(config: ConfigDict, folder: RunFolder) -> bool:
    """Whether the folder has results that this config would not change."""
    stored = folder.manifest()
    if stored is None:
        return False
    config = with_choices(config, stored)
    inert = find_task(config.task).keys.resuming(config, "inert") | _path_keys(config, stored)
    return _changed_keys(config, stored, folder) <= inert and bool(folder.results())


def finished_run(
    config: ConfigDict, folder: RunFolder, data_dir: Path | None, *, strict: bool
) -> Run:
    """The folder's finished run, once its inputs have proved to be those of `config`."""
    stored, run = folder.manifest(), open_run(folder, data_dir)
    assert stored is not None
    config = _inherit(with_choices(config, stored), stored.kept_settings)
    run.dataset = _read_again(config, stored, folder, data_dir, strict=strict).dataset
    if not run.results or folder.manifest() != stored:
        raise UserError(f"Another process has changed the run in {folder.name}. Try again.")
    paths = {key: config[key] for key in _path_keys(config, stored)}
    run.config.update_from_flattened_dict(paths)
    has_moved = any(path != stored.settings[key] for key, path in paths.items())
    if has_moved and not hosts.are_several():
        # Later commands should find the data at its new place, but this one need not fail for it.
        with contextlib.suppress(UserError), folder.locked():
            if folder.manifest() == stored:
                folder.write_manifest(run.config, stored)
                folder.upload(prune=False)
    return run


def _check_run(
    config: ConfigDict, stored: Manifest, folder: RunFolder, data_dir: Path | None
) -> set[str]:
    """Refuses a stored run that cannot go on under a config, and returns the keys that change."""
    # Paths may differ from host to host, so only the leader's are held against the manifest.
    changed = hosts.on_leader(lambda: _changed_keys(config, stored, folder))
    _check_limits(config, changed, folder)
    if folder.results():
        open_run(folder, data_dir)  # which refuses a damaged run, before its results go
    return changed


def _for_training(config: ConfigDict, inherited: Mapping[str, Any]) -> ConfigDict:
    """The config with the keys that it inherits, if these devices can train with it."""
    config = _inherit(config, inherited)
    backend.check_precision(config.precision)
    find_task(config.task).check_devices(config)
    return config


def _inherit(config: ConfigDict, inherited: Mapping[str, Any]) -> ConfigDict:
    given = flatten(config)
    differing = [f"{key}={x}" for key, x in inherited.items() if given.get(key) not in (x, None)]
    if differing:
        say(f"Keeping {', '.join(differing)}, as the weights were trained.")
    return with_settings(config, inherited)


def _read_inputs(
    config: ConfigDict, data_dir: Path | None, vocabulary_from: Path | None, parent: Run | None
) -> tuple[Task, Manifest]:
    """The task with its data, and the manifest of its inputs as they are now."""
    task = find_task(config.task)(config, data_dir, vocabulary_from)
    hosts.check_same({"the data's fingerprint": task.data_fingerprint, "the data": task.summary})
    dependencies: dict[str, str | None] = dict(task.dependencies)
    if parent:
        dependencies["init_from"] = parent_digest(parent)
    sizes = task.summary.splitlines()[0]
    manifest = Manifest(flatten(config), task.data_fingerprint, sizes, dependencies)
    return task, manifest._replace(chosen=task.chosen)


def _path_keys(config: ConfigDict, stored: Manifest) -> set[str]:
    """The keys that say where inputs are and how to read them. The content is what must stay."""
    inputs = {key for key, known in stored.dependencies.items() if known}
    return inputs | find_task(config.task).keys.resuming(config, "reading")


def _changed_keys(config: ConfigDict, stored: Manifest, folder: RunFolder) -> set[str]:
    """The keys that differ from the stored config. It refuses those that may not."""
    task_class, now = find_task(config.task), flatten(config) | stored.kept_settings
    if stored.settings["task"] != config.task:
        raise UserError(
            f"{folder.name} holds a run of {describe_task(stored.settings['task'])}, not of "
            f"{describe_task(config.task)}. Choose another --workdir."
        )
    before = flatten(resolve(stored.settings))
    changed = [key for key in now | before if before.get(key) != now.get(key)]
    allowed = task_class.keys.resuming(config, "free", "inert", "scoring")
    allowed |= _path_keys(config, stored)
    refused = [key for key in changed if key not in allowed]
    if not refused:
        return set(changed)
    shown = [f"{key} was {before.get(key)!r}, now {now.get(key)!r}" for key in refused[:4]]
    if len(refused) > len(shown):
        shown.append(f"and {len(refused) - len(shown)} more")
    raise UserError(
        f"{folder.name} holds a run of another config: {'; '.join(shown)}. "
        "Choose another --workdir, or give --workdir alone to resume it as it was."
    )


def _check_limits(config: ConfigDict, changed: set[str], folder: RunFolder) -> None:
    """Refuses a limit, such as `max_steps`, that has been lowered to where the run is past it."""
    for name, key in find_task(config.task).keys.items():
        if key.reached and name in changed and config[name] is not None:
            progress = folder.checkpoints.newest()
            if progress and config[name] < key.reached(progress):
                raise UserError(
                    f"The run in {folder.name} has reached {key.reached(progress)}, so it cannot "
                    f"go back to {name}={config[name]}. Choose another --workdir."
                )


def _read_again(
    config: ConfigDict, stored: Manifest, folder: RunFolder, data_dir: Path | None, *, strict: bool
) -> Task:
    """The task of a run that has begun. It refuses inputs other than those that the run began with.

    A run keeps what it took from `init_from` and the like, so it can go on when that is gone or has
    changed. With `strict`, a change is refused; and a new path must always hold the same.
    """
    moved = hosts.on_leader(
        lambda: {key for key in stored.dependencies if config[key] != stored.settings[key]}
    )
    parent = None
    # On several hosts, the leader's failure to load it would leave the others waiting.
    if config.init_from and ("init_from" in moved or (strict and not hosts.are_several())):
        with contextlib.suppress(UserError):
            parent = load_parent(config)
    task, now = _read_inputs(config, data_dir, folder.path, parent)
    _check_code(task, stored, now, folder)
    hashes = hosts.on_leader(lambda: now.dependencies)
    for key, known in stored.dependencies.items():
        current = hashes.get(key)
        if known and known != current and (key in moved or (strict and current)):
            raise UserError(
                f"{key}={config[key]} does not hold what the run in {folder.name} began with. "
                "Choose another --workdir, or give --workdir alone for the run as it was."
            )
    _check_data(stored, now, folder)
    return task


def _check_code(task: Task, stored: Manifest, now: Manifest, folder: RunFolder) -> None:
    """Refuses a user's code that is not what the run began with."""
    for name, key in task.keys.items():
        hashes = {stored.dependencies.get(name), now.dependencies.get(name)} - {None}
        if key.names_code and len(hashes) > 1:
            raise UserError(
                f"The code of {name}={now.settings[name]} has changed since the run in "
                f"{folder.name} began. Restore it, or choose another --workdir."
            )


def _check_data(stored: Manifest, now: Manifest, folder: RunFolder) -> None:
    """Refuses data that is not what the run began with."""
    if stored.data_fingerprint == now.data_fingerprint:
        return
    paths = stored.settings["data.path"], now.settings["data.path"]
    moved = "" if paths[0] == paths[1] else f" (data.path was {paths[0]!r}, now {paths[1]!r})"
    raise UserError(
        f"The data is not what the run in {folder.name} began with{moved}. "
        f"Restore the data, or choose another --workdir.{misreading_note(stored.first_version)}"
        f"\n  was {stored.data_fingerprint[:8]}: {stored.data_summary}"
        f"\n  now {now.data_fingerprint[:8]}: {now.data_summary}"
    )


def load_parent(config: ConfigDict) -> Run:
    """The run that `init_from` names. Its weights are in NumPy, which leaves the devices free."""
    try:
        parent = open_run(RunFolder(config.init_from), None, shard_state=config.shard_state)
    except UserError as error:
        raise UserError(f"init_from: {error}") from None
    if parent.config.task != config.task:
        raise UserError(
            f"init_from holds a run of {describe_task(parent.config.task)}, not of "
            f"{describe_task(config.task)}."
        )
    parent.params = hosts.fetch(parent.params)
    return parent


def parent_settings(config: ConfigDict, parent: Run) -> dict[str, Any]:
    """The keys that a run takes from its parent: the model's sizes, and the like."""
    task_class, theirs = find_task(config.task), flatten(parent.config)
    keys = task_class.keys
    settings = {name: value for name, value in theirs.items() if keys.is_inherited(name)}
    has_same_data = all(config[key] == theirs[key] for key in ("data.path", "data.name"))
    if has_same_data:
        settings = {name: theirs[name] for name, key in keys.items() if key.splits} | settings
    automatic = {name: key.automatic(parent.config) for name, key in keys.items() if key.automatic}
    if automatic:
        task_class.check_config(with_settings(config, settings | automatic))
    return settings | automatic


def parent_digest(parent: Run) -> str:
    """A hash of all that a run takes from its parent."""
    arrays = (np.ascontiguousarray(x) for x in jax.tree.leaves(parent.params))
    weights = [hashlib.sha256(x.view(np.uint8).data).hexdigest() for x in arrays]
    return digest([], weights, list(getattr(parent, "vocabulary", ())))


def _starting_weights(
    task: Task, initial: Initial, parent: Run | None
) -> Callable[[], Params] | None:
    """Reads the parent's weights if there is one, or else the task's own; None for random ones."""
    weights = (lambda: parent.params) if parent else task.starting_weights
    if weights is None:
        return None
    wanted, _ = shapes_of(initial)
    mismatch = shape_mismatch(task.adapt_weights(weights()), wanted)
    if mismatch:
        raise UserError(
            f"The starting weights are another model's: {mismatch}. Give the keys that they were "
            "trained with."
        )
    # The weights are read again, so that no copy stays in memory.
    return lambda: task.adapt_weights(weights())
