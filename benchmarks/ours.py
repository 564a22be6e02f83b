"""Our side of each case of steps, through the code that a run uses."""

import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from ml_collections import ConfigDict

from adv_core.devices import heap
from adv_core.devices.backend import matmul_dtype, matmul_precision
from adv_core.state import TrainState
from adv_lm.adversary import Adversary
from adv_lm.language.data.text import Stream
from adv_lm.language.dynamic import DynamicModel, Settings
from adv_lm.losses import adversarial_cross_entropy_sum
from benchmarks.cases import Outcome, Round, Workload
from benchmarks.workloads import first_phase

_for_life = contextlib.ExitStack()  # of the process


def start(
    workload: Workload, changes: Mapping[str, Any] | None = None, chunk_size: int | None = None
) -> Round:
    """`changes` are to the config, and `chunk_size` is that of a loss alone."""
    config = copy.deepcopy(workload.config)
    config.update_from_flattened_dict(dict(changes or {}))
    workload = workload._replace(config=config)
    if workload.case.kind == "loss":
        return _loss(workload, chunk_size)
    return _steps(workload) if workload.case.kind == "training" else _dynamic(workload)


def device() -> dict[str, Any]:
    """Returns the device's name, the cores, and whether it multiplies bfloat16 in hardware."""
    first, about = jax.local_devices()[0], Path("/proc/cpuinfo")
    name, has_bfloat16 = first.device_kind, matmul_dtype("auto") == jnp.bfloat16
    if first.platform == "cpu" and about.exists():
        lines = (line.partition(":") for line in about.read_text(encoding="utf-8").splitlines())
        fields = {key.strip(): value.strip() for key, _, value in lines}
        name, has_bfloat16 = fields.get("model name", name), "bf16" in fields.get("flags", "")
    return {"device": name, "cores": os.cpu_count(), "bfloat16": bool(has_bfloat16)}


def loss_and_gradient(config: ConfigDict, variant: str, chunk_size: int | None = None) -> Any:
    """The output layer alone, jitted: a function of its arrays by name, and of the targets."""
    dtype = matmul_dtype(config.precision, config.model.embedding_size)
    fused = functools.partial(_fused, Adversary.of(config), chunk_size)
    head: Callable[..., Array] = _optax if variant == "optax" else fused

    def total(inputs: dict[str, Array], targets: Array) -> Array:
        hidden, embedding = (inputs[name].astype(dtype) for name in ("hidden", "embedding"))
        return head(hidden, embedding, inputs["output_bias"], targets)

    # As in the training step, which these losses are timed outside of.
    precision = jax.default_matmul_precision(matmul_precision(dtype).name.lower())
    return jax.jit(precision(jax.value_and_grad(total)))


def _steps(workload: Workload) -> Round:
    plan, phase, (params, model_state) = first_phase(workload.config)
    layout = phase.layout(plan.config)
    trained, frozen = phase.split(layout.place(params))
    create = jax.jit(functools.partial(TrainState.create, objectives=phase.objectives))
    state = layout.place(create(jax.random.key(0), trained, model_state).replace(frozen=frozen))
    dispatch, most = phase.compile(plan.config), phase.steps_per_dispatch
    batches = [phase.batch_at(step) for step in range(workload.case.steps)]
    _for_life.enter_context(heap.keeping_freed_memory())

    def run() -> Outcome:
        nonlocal state
        fetches = []
        for first in range(0, len(batches), most):
            state, fetch = dispatch(state, batches[first : first + most])
            fetches.append(fetch)
        jax.block_until_ready(state)
        sums = [report.metrics["loss"] for report in itertools.chain(*(f() for f in fetches))]
        totals, counts = np.array(sums).T
        return Outcome((totals / counts)[:2].tolist(), float(counts.sum()))

    return run


def _dynamic(workload: Workload) -> Round:
    task: Any = first_phase(workload.config)[0].task
    params, settings = jax.device_put(workload.params), workload.config.dynamic
    statistics = jax.tree.map(lambda x: jnp.abs(x) / 100, params)  # any positive values will do
    tokens = np.concatenate([batch["targets"][0] for batch in workload.batches])
    stream = Stream(tokens, np.arange(task.model.vocab_size, dtype=np.int32))
    chosen = Settings(settings.rate, settings.decay, settings.floor)

    def run() -> Outcome:
        score = DynamicModel(task.model, params, statistics, chosen).evaluate(stream, None)
        return Outcome([score.loss], score.tokens)

    return run


def _loss(workload: Workload, chunk_size: int | None) -> Round:
    (batch,) = workload.batches
    arguments = jax.device_put((workload.params | {"hidden": batch["hidden"]}, batch["targets"]))
    function = loss_and_gradient(workload.config, "ours", chunk_size)
    norm = jax.jit(optax.tree.norm)

    def run() -> Outcome:
        total, gradients = function(*arguments)
        return Outcome([float(total), float(norm(gradients))], len(batch["targets"]))

    return run


def _fused(
    adversary: Adversary,
    chunk_size: int | None,
    hidden: Array,
    embedding: Array,
    bias: Array,
    targets: Array,
) -> Array:
    epsilon, weights = adversary.radius(hidden, embedding, targets), jnp.ones(targets.shape)
    return adversarial_cross_entropy_sum(
        hidden,
        embedding,
        targets,
        epsilon,
        weights,
        margin=adversary.margin,
        bias=bias,
        chunk_size=chunk_size,
    )


def _optax(hidden: Array, embedding: Array, bias: Array, targets: Array) -> Array:
    logits = hidden @ embedding.T + bias
    return jnp.sum(optax.softmax_cross_entropy_with_integer_labels(logits, targets))
