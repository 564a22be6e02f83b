"""The one training step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec

from adv_core.devices import hosts
from adv_core.devices.backend import float32_matmuls
from adv_core.devices.sharding import Layout
from adv_core.devices.slices import as_taken_by
from adv_core.state import Aux, Batch, ModelState, Objective, Params, TrainState


class StepReport(NamedTuple):
    """What one step measured."""

    metrics: dict[str, tuple[Any, Any]]  # a total and a count for each name
    examples: Any  # the first objective's count, for the speed
    finite: Any  # False if the step was skipped


Dispatch = Callable[
    [TrainState, Sequence[Batch]], tuple[TrainState, Callable[[], list[StepReport]]]
]


def make_step(
    objectives: Sequence[Objective], layout: Layout
) -> Callable[[TrainState, Batch], tuple[TrainState, StepReport]]:
    """Compiles the step, which takes a sharded batch and donates the state it is given.

    Objectives take their turns in order, and each sees the updates before it. If any loss or
    gradient is not finite, the step advances `step` and changes nothing else. A matmul of
    float32 operands is true float32 on every device, unless it states another precision.
    """

    # Around the whole step, since a custom gradient is traced after its loss has returned.
    @float32_matmuls()
    def step(state: TrainState, batch: Batch) -> tuple[TrainState, StepReport]:
        frozen, state = state.frozen, state.replace(frozen={})
        params, model_state = state.params, state.model_state
        batch = batch._replace(step=state.step)
        optimizer_states, finite = [], jnp.bool(True)
        metrics: dict[str, tuple[Array, Array]] = {}
        for turn, objective in enumerate(objectives):
            key = jax.random.fold_in(jax.random.fold_in(state.key, state.step), turn)
            own = objective.own(params)
            specs = layout.specs(own), PartitionSpec(), PartitionSpec()
            on_rows = functools.partial(_differentiate, objective)
            differentiate = layout.sum_over_rows(on_rows, specs)
            sums, model_state = differentiate(frozen | params, model_state, batch, key)
            gradients, totals, count = sums
            vectors = [x.ravel() for x in jax.tree.leaves(gradients) if x.ndim < 2]
            gradients = optax.tree.scale(1 / jnp.maximum(count, 1), gradients)
            matrices = [x for x in jax.tree.leaves(gradients) if x.ndim >= 2]
            # Clipping shares the matrices' sums. The vectors' would each be a tiny kernel.
            norm = optax.tree.norm([jnp.concatenate([jnp.zeros(0), *vectors]), *matrices])
            finite &= jnp.isfinite(totals[objective.name] + norm)

            updates, optimizer_state = objective.optimizer.update(
                gradients, state.optimizer_states[turn], own
            )
            params = params | optax.tree.add_scale(own, batch.rate_scale, updates)
            optimizer_states.append(optimizer_state)
            metrics |= {name: (total, count) for name, total in totals.items()}

        new = state.replace(
            params=params, model_state=model_state, optimizer_states=tuple(optimizer_states)
        )
        new = optax.tree.where(finite, _average(new), state)
        new = new.replace(step=state.step + 1, frozen=frozen)
        new = jax.lax.with_sharding_constraint(new, layout.shardings(new))
        return new, StepReport(metrics, metrics[objectives[0].name][1], finite)

    return jax.jit(step, donate_argnums=0)


def make_dispatch(
    objectives: Sequence[Objective],
    layout: Layout,
    max_steps: int,
    resident: Any = None,
    compiler_options: dict[str, Any] | None = None,
) -> Dispatch:
    """The step for up to `max_steps` global batches at once, as short steps need.

    It does not wait for the devices. It returns the state and a function that fetches the reports.
    """
    step, resident = make_step(objectives, layout), hosts.put(resident, layout.replicated)
    compiled = functools.partial(
        jax.jit,
        donate_argnums=0,
        out_shardings=(None if layout.shard_state else layout.replicated, layout.replicated),
        compiler_options=compiler_options,
    )
    once = compiled(step)

    # The count is an argument, so that a run gives the same bits however its steps are grouped.
    @compiled
    def repeat(state: TrainState, stacked: Batch, count: Array, resident: Any) -> Any:
        def batch_at(index: Any) -> Batch:
            return jax.tree.map(lambda x: x[index], stacked)._replace(resident=resident)

        def advance(index: Array, carry: tuple[TrainState, StepReport]) -> Any:
            state, report = step(carry[0], batch_at(index))
            return state, jax.tree.map(lambda xs, x: xs.at[index].set(x), carry[1], report)

        _, report = jax.eval_shape(step, state, batch_at(0))
        reports = jax.tree.map(lambda x: jnp.zeros(max_steps, x.dtype), report)
        return jax.lax.fori_loop(0, count, advance, (state, reports))

    def dispatch(state: TrainState, batches: Sequence[Batch]) -> Any:
        if max_steps == 1:
            state, report = once(state, layout.shard(batches[0])._replace(resident=resident))
            return state, lambda: [jax.device_get(report)]
        stacked = layout.shard_stacked([*batches, *[batches[0]] * (max_steps - len(batches))])
        state, reports = repeat(state, stacked, len(batches), resident)
        return state, lambda: _unstack(jax.device_get(reports))[: len(batches)]

    return dispatch


def _unstack(reports: StepReport) -> list[StepReport]:
    leaves, structure = jax.tree.flatten(reports)
    return [jax.tree.unflatten(structure, values) for values in zip(*leaves, strict=True)]


def _differentiate(
    objective: Objective, params: Params, model_state: ModelState, batch: Batch, key: Array
) -> tuple[Any, ModelState]:
    def loss(own: Params) -> tuple[Array, Aux]:
        return objective.loss(as_taken_by(objective.loss, params | own), model_state, batch, key)

    (total, aux), gradients = jax.value_and_grad(loss, has_aux=True)(objective.own(params))
    return (gradients, {objective.name: total, **aux.metrics}, aux.count), aux.model_state


def _average(state: TrainState) -> TrainState:
    if state.averaged is None:
        return state
    steps = state.averaged_steps + 1
    # In this form a weight that holds still keeps its average, however small 1/steps gets.
    averaged = jax.tree.map(lambda a, p: a + (p - a) / steps, state.averaged, state.params)
    return state.replace(averaged=averaged, averaged_steps=steps)
