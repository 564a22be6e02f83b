"""Taking up what is stored: opening a run, resuming it, and starting from trained weights."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from adv_core.config import RESUMABLE_KEYS, check_known, flatten
from adv_core.devices import hosts
from adv_core.errors import UserError
from adv_core.migrations import misreading_note
from adv_core.registry import find_task
from adv_core.run import Run
from adv_core.state import ModelState, Params, shape_mismatch
from adv_core.storage import digest
from adv_core.task import Task
from adv_core.workdir.folder import RunFolder
from adv_core.workdir.manifest import Manifest

PathLike = str | os.PathLike[str]
# They change neither weights nor results, rounding aside, so a finished run has nothing to do.
INERT_KEYS = frozenset(
    {"checkpoint_every", "log_every", "micro_batch_size", "rematerialise", "shard_state"}
)
_READING_KEYS = frozenset(
    {"data.path", "data.format", "data.quoting", "data.layout"}
    | {"data.text_column", "data.label_column", "data.columns"}
)


def load_run(
    workdir: PathLike, *, data_dir: PathLike | None = None, step: int | str | None = None
) -> Any:
    """The `Run` in a folder, finished or not. It needs no corpus and runs no code from there.

    Args:
      workdir: the run folder, or gs://BUCKET/FOLDER.
      data_dir: the folder of named corpora; by default `$ADVTEXT_DATA`.
      step: the kept checkpoint to take the weights from, or "last"; by default the selected one.
        The run's `results` are those of the selected one in any case.
    """
    return open_run(RunFolder(workdir), optional_path(data_dir), step)


def open_run(folder: RunFolder, data_dir: Path | None, step: int | str | None = None) -> Run:
    """`load_run`, for a folder that is already at hand."""
    config = stored_config(folder)
    run = find_task(config.task).run_class(folder, config, _choose_step(folder, step), data_dir)
    run.check_vocabulary()
    return run


def _choose_step(folder: RunFolder, step: int | str | None) -> int:
    kept = hosts.on_leader(folder.checkpoints.steps)
    if step is None or not kept:
        return folder.selected_step()  # which refuses a run with no checkpoint
    if step == "last":
        return kept[-1]
    if str(step) not in map(str, kept):
        raise UserError(
            f"The run in {folder.name} has not kept step {step}. "
            f"Choose {', '.join(map(str, kept))} or last."
        )
    return int(step)


def stored_config(folder: RunFolder) -> ConfigDict:
    """The config that a run has, whatever has become of the file that it came from."""
    if (manifest := folder.manifest()) is None:
        raise UserError(f"There is no run in {folder.name}: it has no config.json.")
    return resolve(find_task(manifest.settings["task"]), manifest.settings)


def optional_path(path: PathLike | None) -> Path | None:
    """A path as the user gave it, with any ~ expanded."""
    return None if path is None else Path(path).expanduser()


def resolve(task_class: type[Task], settings: Mapping[str, Any]) -> ConfigDict:
    """Returns the task's config with these settings, and the defaults of any other keys."""
    config = task_class.default_config()
    open_sections = tuple(_open_sections(config))
    check_known([key for key in settings if not key.startswith(open_sections)], flatten(config))
    with config.unlocked():
        config.update_from_flattened_dict(settings)
    return config


def _open_sections(config: ConfigDict, prefix: str = "") -> Iterator[str]:
    """The prefixes of the sections that are empty by default, and so take any keys."""
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            yield from _open_sections(value, f"{prefix}{key}.") if value else [f"{prefix}{key}."]


def kept_settings(manifest: Manifest) -> dict[str, Any]:
    """Returns the values that a stored run keeps, whatever the config that resumes it."""
    return {key: manifest.settings[key] for key in (*manifest.inherited, *manifest.kept)}


def with_settings(config: ConfigDict, settings: Mapping[str, Any]) -> ConfigDict:
    """A copy of a config, with these dotted keys changed."""
    return resolve(find_task(config.task), flatten(config) | dict(settings))


def path_keys(manifest: Manifest) -> set[str]:
    """The keys that say where inputs are and how to read them. The content is what must stay."""
    inputs = {key for key, known in manifest.dependencies.items() if known}
    return inputs | (_READING_KEYS & manifest.settings.keys())


def changed_keys(
    task_class: type[Task], config: ConfigDict, manifest: Manifest, folder: RunFolder
) -> set[str]:
    """The keys that differ from the stored config. It refuses those that may not."""
    now, before = flatten(config), manifest.settings
    if before["task"] != config.task:
        raise _another_config(folder, ["task"], before, now)
    resumable = RESUMABLE_KEYS | task_class.resumable_keys(config)
    before = flatten(resolve(task_class, before))
    now |= kept_settings(manifest)
    changed = [key for key in now | before if before.get(key) != now.get(key)]
    if refused := [key for key in changed if key not in resumable | path_keys(manifest)]:
        raise _another_config(folder, refused, before, now)
    return set(changed)


def check_limits(
    task_class: type[Task], config: ConfigDict, changed: set[str], folder: RunFolder
) -> None:
    """Refuses a limit, such as `max_steps`, that has been lowered to where the run is past it."""
    if not changed - INERT_KEYS or not (progress := folder.checkpoints.newest()):
        return
    for key, reached in {"max_steps": progress.step, **task_class.reached(progress)}.items():
        if key in changed and config[key] is not None and config[key] < reached:
            raise UserError(
                f"The run in {folder.name} has reached {reached}, so it cannot go back to "
                f"{key}={config[key]}. Choose another --workdir."
            )


def check_data(manifest: Manifest, now: Manifest, folder: RunFolder) -> None:
    """Refuses data that is not what the run began with."""
    if manifest.data_fingerprint == now.data_fingerprint:
        return
    paths = manifest.settings["data.path"], now.settings["data.path"]
    moved = "" if paths[0] == paths[1] else f" (data.path was {paths[0]!r}, now {paths[1]!r})"
    raise UserError(
        f"The data is not what the run in {folder.name} began with{moved}. "
        f"Restore the data, or choose another --workdir.{misreading_note(manifest.first_version)}"
        f"\n  was {manifest.data_fingerprint[:8]}: {manifest.data_summary}"
        f"\n  now {now.data_fingerprint[:8]}: {now.data_summary}"
    )


def check_dependencies(
    manifest: Manifest, now: Manifest, folder: RunFolder, *, strict: bool
) -> None:
    """Refuses an `init_from` or the like that holds something else than the run began with.

    A run keeps what it took from there, so it can go on when that is gone or has changed. With
    `strict`, a change is refused; and a new path must always hold the same.
    """
    for key, known in manifest.dependencies.items():
        current = now.dependencies.get(key)
        is_moved = manifest.settings[key] != now.settings[key]
        if known and known != current and (is_moved or (strict and current)):
            raise UserError(
                f"{key}={now.settings[key]} does not hold what the run in {folder.name} began "
                "with. Choose another --workdir, or give --workdir alone for the run as it was."
            )


def _another_config(
    folder: RunFolder, keys: list[str], before: Mapping[str, Any], now: Mapping[str, Any]
) -> UserError:
    shown = [f"{key} was {before.get(key)!r}, now {now.get(key)!r}" for key in keys[:4]]
    if len(keys) > len(shown):
        shown.append(f"and {len(keys) - len(shown)} more")
    return UserError(
        f"{folder.name} holds a run of another config: {'; '.join(shown)}. "
        "Choose another --workdir, or give --workdir alone to resume it as it was."
    )


def load_parent(config: ConfigDict) -> Run:
    """The run that `init_from` names."""
    try:
        parent = load_run(config.init_from)
    except UserError as error:
        raise UserError(f"init_from: {error}") from None
    if parent.config.task != config.task:
        raise UserError(f"init_from holds a {parent.config.task} run, not a {config.task} run.")
    return parent


def parent_settings(config: ConfigDict, parent: Run) -> dict[str, Any]:
    """The keys that a run takes from its parent: the model's sizes, and the like."""
    task = find_task(config.task)
    keys = task.parent_keys
    # Under another split of the same data, the parent would have trained on the held-out examples.
    if (config.data.path, config.data.name) == (parent.config.data.path, parent.config.data.name):
        keys += ("data.hold_out",)
    settings = {
        key: value
        for key, value in flatten(parent.config).items()
        if any(key == name or key.startswith(f"{name}.") for name in keys)
    }
    if automatic := task.automatic_settings(parent.config):
        task.check_config(with_settings(config, settings := settings | automatic))
    return settings


def parent_digest(parent: Run) -> str:
    """A hash of all that a run takes from its parent."""
    arrays = (np.ascontiguousarray(x) for x in jax.tree.leaves(parent.params))
    weights = [hashlib.sha256(x.data).hexdigest() for x in arrays]
    return digest([], weights, list(getattr(parent, "vocabulary", ())))


def initialiser(task: Task, parent: Run | None) -> Callable[[Array], tuple[Params, ModelState]]:
    """`task.initial`, with the parent's weights if there is one, or else the task's own."""
    initial = jax.jit(task.initial)
    if parent:
        weights, cause = lambda: parent.params, "init_from holds another model"
        cure = " Give the keys that it was trained with."
    elif task.starting_weights:
        weights, cause = task.starting_weights, "The pretrained weights do not fit their model"
        cure = ""
    else:
        return initial
    wanted, _ = jax.eval_shape(lambda: initial(jax.random.key(0)))
    if mismatch := shape_mismatch(task.adapt_weights(weights()), wanted):
        raise UserError(f"{cause}: {mismatch}.{cure}")
    model_state = jax.jit(lambda key: task.initial(key)[1])  # which draws no weights
    # The weights are read again, so that no copy stays in memory.
    return lambda key: (task.adapt_weights(weights()), model_state(key))
