"""What the step takes and gives: the train state, batches and objectives."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct, traverse_util
from jax import Array

Params = dict[str, Any]

LAYER_STACK = "layer_stack"  # a module whose weights all have the layer as their first axis


class ModelState(NamedTuple):
    """What a model carries from step to step without training it."""

    rows: Any = None  # arrays whose first axis is the batch's: an LSTM's carried state
    shared: Any = None  # arrays that are the same on every device: batch statistics


Initial = Callable[[Array], tuple[Params, ModelState]]  # an untrained model, from a key


class Batch(NamedTuple):
    """One step's data. A task makes the global batch, and a loss sees one device's share of it."""

    rows: dict[str, Any]  # arrays whose first axis is split over devices, and padded with zeros
    shared: Any = None  # what every device sees whole
    rate_scale: Any = 1.0  # multiplies this step's update
    resident: Any = None  # the phase's data that stays on the devices; set by the loop
    row_ids: Any = None  # [B] each row's index in the global batch; set by `Layout.shard`
    is_real: Any = None  # [B] False for padding rows; set by `Layout.shard`
    step: Any = None  # the number of steps before this one; set by the step


class Aux(struct.PyTreeNode):
    """What a loss returns beside its total. Totals and counts add up over rows."""

    count: Array  # what the total is to be divided by: tokens, say
    model_state: ModelState
    metrics: dict[str, Array]  # more totals, logged after the same division


@dataclasses.dataclass(frozen=True)
class Objective:
    """A pure loss, the parameters it moves, and their optimiser. Provisional.

    Attributes:
      loss: `(params, model_state, batch, key) -> (total, Aux)`. It runs on each device's own rows,
        where collectives over `sharding.AXIS` are allowed, and must give padding rows no weight.
      optimizer: receives the gradient of the global total divided by the global count.
      moves: top-level keys of the parameters; None for all.
      name: the loss's name in the metrics.
    """

    loss: Callable[[Params, ModelState, Batch, Array], tuple[Array, Aux]]
    optimizer: optax.GradientTransformation
    moves: tuple[str, ...] | None = None
    name: str = "loss"

    def own(self, params: Params) -> Params:
        """The part of `params` that this objective moves."""
        return params if self.moves is None else {key: params[key] for key in self.moves}


class TrainState(struct.PyTreeNode):
    """All that training changes, and any frozen weights, as one pytree. Provisional."""

    step: Array
    key: Array  # the root key; a step folds its own from it
    params: Params
    model_state: ModelState
    optimizer_states: tuple[optax.OptState, ...]  # one an objective
    averaged: Params | None  # the running mean of `params`, once averaging has begun
    averaged_steps: Array
    # Top-level keys of the weights that never change. They keep their type, and are saved once.
    frozen: Params = struct.field(default_factory=dict)

    @classmethod
    def create(
        cls,
        key: Array,
        params: Params,
        model_state: ModelState,
        objectives: Sequence[Objective],
        step: int = 0,
    ) -> "TrainState":
        """A state with fresh optimisers and no average."""
        return cls(
            step=jnp.int32(step),
            key=key,
            params=params,
            model_state=model_state,
            optimizer_states=tuple(o.optimizer.init(o.own(params)) for o in objectives),
            averaged=None,
            averaged_steps=jnp.int32(0),
        )

    @property
    def weights(self) -> Params:
        """The parameters to evaluate: the average, when there is one, and the frozen ones."""
        return self.frozen | (self.params if self.averaged is None else self.averaged)


def layer_axes(path: tuple[Any, ...], x: Any) -> int:
    """The number of axes that the weight at this path has in one layer."""
    return len(getattr(x, "shape", ())) - (jax.tree_util.DictKey(LAYER_STACK) in path)


def shapes_of(initial: Callable[[Array], Any]) -> Any:
    """The shapes and types of what a function makes from a key. It uses no device."""
    return jax.eval_shape(lambda: initial(jax.random.key(0)))


def shape_mismatch(stored: Params, wanted: Params) -> str:
    """A phrase on the first parameter whose shape differs between two models; "" if none does.

    >>> shape_mismatch({"layer": {"bias": jnp.zeros(2)}}, {"layer": {"bias": jnp.zeros(3)}})
    'layer.bias is (2,) there, and (3,) here'
    """
    theirs, ours = (
        {name: x.shape for name, x in traverse_util.flatten_dict(params, sep=".").items()}
        for params in (stored, wanted)
    )
    for name in sorted(theirs | ours):
        if theirs.get(name) != ours.get(name):
            there, here = theirs.get(name, "absent"), ours.get(name, "absent")
            return f"{name} is {there} there, and {here} here"
    return ""
