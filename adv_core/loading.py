"""From a run folder back to a run."""

import os
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core.devices import hosts
from adv_core.errors import UserError
from adv_core.registry import find_task
from adv_core.resuming import resolve
from adv_core.run import Run
from adv_core.workdir.folder import RunFolder

PathLike = str | os.PathLike[str]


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
