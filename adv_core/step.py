"""The one training step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adv_core.sharding import Layout
from adv_core.state import Batch, ModelState, Objective, Params, TrainState


class StepReport(NamedTuple):
    """What one step measured."""

    metrics: dict[str, tuple[Array, Array]]  # a total and a count for each name
    count: Array  # the first objective's count, for the speed
    finite: Array  # False if the step was skipped


def make_step(
    objectives: Sequence[Objective], layout: Layout
) -> Callable[[TrainState, Batch], tuple[TrainState, StepReport]]:
    """Compiles the step, which takes a placed batch and uses up the state it is given.

    Objectives take their turns in order, and each sees the updates before it. If any loss or
    gradient is not finite, the step advances `step` and changes nothing else.
    """

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, StepReport]:
        params, model_state = state.params, state.model_state
        optimizer_states, metrics, finite = [], {}, jnp.bool(True)
        for turn, objective in enumerate(objectives):
            key = jax.random.fold_in(jax.random.fold_in(state.key, state.step), turn)
            differentiate = layout.sum_over_rows(functools.partial(_differentiate, objective))
            (gradients, totals, count), model_state = differentiate(params, model_state, batch, key)
            gradients = optax.tree.scale(1 / jnp.maximum(count, 1), gradients)
            finite &= jnp.isfinite(totals[objective.name] + optax.tree.norm(gradients))

            own = objective.own(params)
            updates, optimizer_state = objective.optimizer.update(
                gradients, state.optimizer_states[turn], own
            )
            params = params | optax.tree.add_scale(own, batch.rate_scale, updates)
            optimizer_states.append(optimizer_state)
            metrics |= {name: (total, count) for name, total in totals.items()}

        new = state.replace(
            params=params, model_state=model_state, optimizer_states=tuple(optimizer_states)
        )
        new = optax.tree.where(finite, _average(new), state).replace(step=state.step + 1)
        return new, StepReport(metrics, metrics[objectives[0].name][1], finite)

    return jax.jit(step, donate_argnums=0, out_shardings=layout.replicated)


def _differentiate(
    objective: Objective, params: Params, model_state: ModelState, batch: Batch, key: Array
) -> tuple[Any, ModelState]:
    (total, aux), gradients = jax.value_and_grad(
        lambda own: objective.loss(params | own, model_state, batch, key), has_aux=True
    )(objective.own(params))
    return (gradients, {objective.name: total, **aux.metrics}, aux.count), aux.model_state


def _average(state: TrainState) -> TrainState:
    if state.averaged is None:
        return state
    steps = state.averaged_steps + 1
    # In this form a weight that holds still keeps its average, however small 1/steps gets.
    averaged = jax.tree.map(lambda a, p: a + (p - a) / steps, state.averaged, state.params)
    return state.replace(averaged=averaged, averaged_steps=steps)
