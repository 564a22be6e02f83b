"""Our side of each case, through the code that a run uses."""

import copy
import functools
import itertools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from ml_collections import ConfigDict

from adv_core.devices.backend import matmul_dtype, matmul_precision
from adv_core.devices.sharding import Layout
from adv_core.loop import Phase
from adv_core.state import TrainState
from adv_lm.adversary import Adversary
from adv_lm.language.data.text import Stream
from adv_lm.language.dynamic import DynamicModel, Settings
from adv_lm.language.sampling import Sampler, sample
from adv_lm.losses import adversarial_cross_entropy_sum
from benchmarks.cases import Outcome, Round, Workload
from benchmarks.workloads import first_phase


def start(workload: Workload, variant: str) -> Round:
    """`variant` is "ours", "plain" (with no adversary) or, for the loss, "optax"."""
    if workload.case.kind == "loss":
        return _loss(workload, variant)
    if workload.case.kind == "sampling":
        return _sampling(workload)
    return _steps(workload, variant) if workload.case.kind == "step" else _dynamic(workload)


def peak_flops(size: int) -> float:
    """The best rate of a large square matmul, in the type that training uses."""
    x = jnp.ones((size, size), matmul_dtype("auto"))
    square = jax.jit(lambda x: x @ x)
    return 2 * size**3 / min(timeit.repeat(lambda: square(x).block_until_ready(), number=1))


def device() -> tuple[str, int | None]:
    """The device's name and, unless it is a CPU, the most bytes that it has held."""
    first = jax.local_devices()[0]
    return first.device_kind, (first.memory_stats() or {}).get("peak_bytes_in_use")


def temporary_bytes(workload: Workload, variant: str) -> int:
    """What the compiled loss needs beside its arguments and results."""
    function, arguments = _loss_and_arguments(workload, variant)
    return function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def compiled_flops(workload: Workload, variant: str) -> float:
    """XLA's count for the loss and its gradient, a token. It counts a loop's body only once."""
    phase, state = _phase_and_state(workload, variant)
    batch, (objective,) = Layout().shard(phase.batch_at(0)), phase.objectives
    function = jax.jit(jax.value_and_grad(objective.loss, has_aux=True))
    compiled = function.lower(state.params, state.model_state, batch, state.key).compile()
    (_, aux), _ = compiled(state.params, state.model_state, batch, state.key)
    costs: Any = compiled.cost_analysis()
    return costs["flops"] / float(aux.count)


def loss_and_gradient(config: ConfigDict, variant: str) -> Any:
    """The output layer alone, jitted: a function of its arrays by name, and of the targets."""
    dtype, fused = matmul_dtype(config.precision), functools.partial(_fused, Adversary.of(config))
    head: Callable[..., Array] = _optax if variant == "optax" else fused

    def total(inputs: dict[str, Array], targets: Array) -> Array:
        hidden, embedding = (inputs[name].astype(dtype) for name in ("hidden", "embedding"))
        return head(hidden, embedding, inputs["output_bias"], targets)

    # As in the training step, which these losses are timed outside of.
    precision = jax.default_matmul_precision(matmul_precision(dtype).name.lower())
    return jax.jit(precision(jax.value_and_grad(total)))


def _phase_and_state(workload: Workload, variant: str) -> tuple[Phase, TrainState]:
    config, key = copy.deepcopy(workload.config), jax.random.key(0)
    if variant == "plain":
        config.adversary.update(alpha=0.0, margin=0.0)
    task, phase = first_phase(config)
    _, model_state = jax.jit(task.initial)(key)
    state = TrainState.create(key, workload.params, model_state, phase.objectives)
    return phase, jax.device_put(state, Layout().replicated)


def _steps(workload: Workload, variant: str) -> Round:
    phase, state = _phase_and_state(workload, variant)
    dispatch = phase.compile(workload.config)
    steps, most = range(workload.case.steps), phase.steps_per_dispatch

    def run() -> Outcome:
        nonlocal state
        fetches = []
        for first in steps[::most]:
            state, fetch = dispatch(state, [*map(phase.batch_at, steps[first : first + most])])
            fetches.append(fetch)
        sums = [report.metrics["loss"] for report in itertools.chain(*(f() for f in fetches))]
        totals, counts = np.array(sums).T
        return Outcome((totals / counts).tolist(), float(counts.sum()))

    return run


def _dynamic(workload: Workload) -> Round:
    task: Any = first_phase(workload.config)[0]
    params, settings = jax.device_put(workload.params), workload.config.dynamic
    statistics = jax.tree.map(lambda x: jnp.abs(x) / 100, params)  # any positive values will do
    tokens = np.concatenate([batch["targets"][0] for batch in workload.batches])
    stream = Stream(tokens, np.arange(task.model.vocab_size, dtype=np.int32))
    chosen = Settings(settings.rate, settings.decay, settings.floor)

    def run() -> Outcome:
        score = DynamicModel(task.model, params, statistics, chosen).evaluate(stream, None)
        return Outcome([score.loss], score.tokens)

    return run


def _sampling(workload: Workload) -> Round:
    task: Any = first_phase(workload.config)[0]
    model, params = task.model, jax.device_put(workload.params)

    def run() -> Outcome:
        randoms = (np.random.default_rng(batch["seed"]) for batch in workload.batches)
        texts = (sample(model, params, [[0]], model.max_length, Sampler(), [x])[0] for x in randoms)
        ids = [1.0 + token for text in texts for token in text]
        return Outcome(ids, len(ids))

    return run


def _loss(workload: Workload, variant: str) -> Round:
    function, arguments = _loss_and_arguments(workload, variant)
    tokens = len(arguments[1])
    norm = jax.jit(optax.tree.norm)

    def run() -> Outcome:
        total, gradients = function(*arguments)
        return Outcome([float(total), float(norm(gradients))], tokens)

    return run


def _loss_and_arguments(workload: Workload, variant: str) -> tuple[Any, tuple[dict, Array]]:
    (batch,) = workload.batches
    arguments = jax.device_put((workload.params | {"hidden": batch["hidden"]}, batch["targets"]))
    return loss_and_gradient(workload.config, variant), arguments


def _fused(
    adversary: Adversary, hidden: Array, embedding: Array, bias: Array, targets: Array
) -> Array:
    epsilon, weights = adversary.radius(hidden, embedding, targets), jnp.ones(targets.shape)
    return adversarial_cross_entropy_sum(
        hidden, embedding, targets, epsilon, weights, margin=adversary.margin, bias=bias
    )


def _optax(hidden: Array, embedding: Array, bias: Array, targets: Array) -> Array:
    logits = hidden @ embedding.T + bias
    return jnp.sum(optax.softmax_cross_entropy_with_integer_labels(logits, targets))
