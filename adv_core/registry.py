"""Finding an installed task by the name that a config gives."""

import importlib.metadata
from typing import TYPE_CHECKING

from adv_core.errors import UserError

if TYPE_CHECKING:
    from adv_core.task import Task


def find_task(name: str) -> "type[Task]":
    """The installed task of this name."""
    tasks = importlib.metadata.entry_points(group="advtext.tasks")
    if name not in tasks.names:
        raise UserError(
            f"There is no task {name!r}. Installed: {', '.join(sorted(tasks.names)) or 'none'}. "
            "Install the package that has it; in a checkout, `pip install -r requirements.txt`."
        )
    try:
        return tasks[name].load()
    except ModuleNotFoundError as error:
        raise UserError(
            f"The task {name!r} cannot be loaded: {error}. Install its package again; in a "
            "checkout, `pip install -r requirements.txt`."
        ) from error


def describe_task(name: str) -> str:
    """What the help and messages call a task: its entry in the `TITLES` beside its commands."""
    for entry in importlib.metadata.entry_points(group="advtext.commands", name=name):
        titles = getattr(importlib.import_module(entry.module), "TITLES", {})
        if name in titles:
            return titles[name]
    return f"the task {name}"
