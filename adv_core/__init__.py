"""What advtext's models share: one train state, one step, one loop, one run folder.

`Task`, `Objective` and `TrainState` are provisional: they may change between releases.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adv_core.analysis.comparison import compare as compare
    from adv_core.config import load_config as load_config
    from adv_core.ensemble import load_ensemble as load_ensemble
    from adv_core.errors import UserError as UserError
    from adv_core.run import Run as Run
    from adv_core.run import load_run as load_run
    from adv_core.state import Objective as Objective
    from adv_core.state import TrainState as TrainState
    from adv_core.task import Task as Task
    from adv_core.training import train as train

# Imported on first use, so that `advtext --help` does not wait for JAX.
_HOMES = {
    "Objective": "state",
    "Run": "run",
    "Task": "task",
    "TrainState": "state",
    "UserError": "errors",
    "compare": "analysis.comparison",
    "load_config": "config",
    "load_ensemble": "ensemble",
    "load_run": "run",
    "train": "training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
