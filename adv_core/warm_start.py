"""Starting a run from trained weights: those of `init_from`, or a task's own."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from adv_core.config import flatten
from adv_core.errors import UserError
from adv_core.loading import load_run
from adv_core.registry import find_task
from adv_core.resuming import with_settings
from adv_core.run import Run
from adv_core.state import ModelState, Params, shape_mismatch
from adv_core.storage import digest
from adv_core.task import Task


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
