"""From a run folder back to a run."""

import os
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core.errors import UserError
from adv_core.registry import find_task
from adv_core.resuming import resolve
from adv_core.run import Run
from adv_core.workdir.folder import RunFolder

PathLike = str | os.PathLike[str]


def load_run(workdir: PathLike, *, data_dir: PathLike | None = None) -> Any:
    """The `Run` in a folder, finished or not. It needs no corpus and runs no code from there."""
    return open_run(RunFolder(workdir), optional_path(data_dir))


def open_run(folder: RunFolder, data_dir: Path | None) -> Run:
    """`load_run`, for a folder that is already at hand."""
    config = stored_config(folder)
    run = find_task(config.task).run_class(folder, config, folder.selected_step(), data_dir)
    run.check_vocabulary()
    return run


def stored_config(folder: RunFolder) -> ConfigDict:
    """The config that a run has, whatever has become of the file that it came from."""
    if (manifest := folder.manifest()) is None:
        raise UserError(f"There is no run in {folder.name}: it has no config.json.")
    return resolve(find_task(manifest.settings["task"]), manifest.settings)


def optional_path(path: PathLike | None) -> Path | None:
    """A path as the user gave it, with any ~ expanded."""
    return None if path is None else Path(path).expanduser()
