"""Makes a case's weights and batches, from the real task and corpus."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from adv_core.config import find_task, flatten, load_config
from adv_core.loop import Phase
from adv_core.noise import Noise
from adv_core.task import Task
from adv_docgan.models import NOISE_SIZE
from adv_lm.language.dynamic import WINDOW_LENGTH
from adv_lm.language.evaluation import BATCH_LENGTH
from benchmarks.cases import Case, Workload

HEAD_TOKENS = 4096
_POOLED_STEPS = 100  # whose sentences PyTorch may sort by length: about an epoch of Multi30k


def first_phase(config: ConfigDict) -> tuple[Task, Phase]:
    """The task, and the first phase of its recipe."""
    task = find_task(config.task)(config, None, None)
    phases: list[Phase] = []
    task.recipe(phases.append)
    return task, phases[0]


def prepare(case: Case, is_tiny: bool, is_check: bool) -> Workload:
    """The workload to time or, for the check, two steps of it with no noise, in float32."""
    config = load_config(case.config + ":tiny" * is_tiny)
    config.update_from_flattened_dict(case.changes)
    if is_check or is_tiny:
        window_steps = BATCH_LENGTH // WINDOW_LENGTH
        case = case._replace(steps=window_steps if case.kind == "dynamic" else min(case.steps, 2))
    if is_check:
        noisy = ("dropout", "adversary.input_noise", "model.corruption")
        config.update_from_flattened_dict({k: 0.0 for k in flatten(config) if k.startswith(noisy)})
        config.precision = "float32"
        if "alpha" in config.adversary:  # so that the adversary and the first update both show
            config.adversary["margin" if config.adversary.margin else "alpha"] = 0.5
            config.optimizer.warmup_steps = 1
    task, phase = first_phase(config)
    params = jax.device_get(task.initial(jax.random.key(0))[0])
    if case.kind == "loss":
        return _head(case, config, params)
    if case.kind == "sampling":  # each step fills one window
        seeds = [{"seed": seed} for seed in range(case.steps)]
        return Workload(case, config, params, seeds, 2 * _weights(params))
    make = {"lstm": _windows, "translation": _sentences, "documents": _documents}[config.task]
    batches, flops = make(case, phase, params, is_check)
    return Workload(case, config, params, batches, flops)


def _head(case: Case, config: ConfigDict, params: dict) -> Workload:
    (words, width), random = params["embedding"].shape, np.random.default_rng(0)
    batch = {
        "hidden": random.normal(size=(HEAD_TOKENS, width)).astype(np.float32),
        "targets": random.integers(words, size=HEAD_TOKENS),
    }
    params = {name: params[name] for name in ("embedding", "output_bias")}
    return Workload(case, config, params, [batch], 6 * words * width)


def _windows(case: Case, phase: Phase, params: dict, is_check: bool) -> tuple[list, float]:
    experts = params["prior"].shape[1] if "prior" in params else 1
    flops = 6 * (_weights(params) + (experts - 1) * params["embedding"].size)
    if case.kind == "dynamic":  # one column of the training text stands for the text to score
        batches = map(phase.batch_at, range(case.steps))
        tokens = np.concatenate([b.rows["targets"][0, : b.shared["length"]] for b in batches])
        targets = tokens[: case.steps * WINDOW_LENGTH]
        inputs = np.concatenate([phase.batch_at(0).rows["inputs"][0, :1], targets[:-1]])
        windows = zip(*(x.reshape(-1, 1, WINDOW_LENGTH) for x in (inputs, targets)), strict=True)
        return [{"inputs": x, "targets": y} for x, y in windows], flops
    return [
        {name: batch.rows[name][:, : batch.shared["length"]] for name in ("inputs", "targets")}
        | {"rate_scale": batch.rate_scale}
        for batch in map(phase.batch_at, range(case.steps))
    ], flops


def _sentences(case: Case, phase: Phase, params: dict, is_check: bool) -> tuple[list, float]:
    """PyTorch gets one sentence a row: ours for the check, and else batches of like lengths."""
    groups = [_unpack(phase.batch_at(step).rows) for step in range(_POOLED_STEPS)]
    pairs = sorted(itertools.chain(*groups), key=lambda pair: (len(pair[1]), len(pair[0])))
    sources, targets = np.cumsum([[len(side) for side in pair] for pair in pairs], axis=0).T
    if not is_check:
        edges = np.searchsorted(targets, np.linspace(0, targets[-1], _POOLED_STEPS + 1), "right")
        chosen = (2 * np.arange(case.steps) + 1) * _POOLED_STEPS // (2 * case.steps)
        groups = [pairs[edges[index] : edges[index + 1]] for index in chosen]
    batches = [
        {
            name: _pad([pair[side] for pair in group])
            for side, name in enumerate(("source", "target"))
        }
        for group in groups[: case.steps]
    ]
    on_source = _weights(params, "encoder_", ".source.key", ".source.value")
    return batches, 6 * (_weights(params) + on_source * (sources[-1] / targets[-1] - 1))


def _documents(case: Case, phase: Phase, params: dict, is_check: bool) -> tuple[list, float]:
    """Row numbers into the bags and, for the check, the noise that our two players will draw."""
    batches = [dict(phase.batch_at(step).rows) for step in range(case.steps)]
    batches[0]["bags"] = phase.resident["bags"]
    for step, batch in enumerate(batches if is_check else []):
        key = jax.random.fold_in(jax.random.key(0), step)
        noise = Noise(key, jax.numpy.arange(len(batch["rows"])))
        turns = (dataclasses.replace(noise, key=jax.random.fold_in(key, turn)) for turn in range(2))
        batch["z"] = np.stack([turn.normal("z", (NOISE_SIZE,)) for turn in turns])
    # The generator runs forward twice and backward once. The autoencoder learns from a real and a
    # fake document, with no gradient for its input, and then passes a gradient to the generator.
    return batches, 8 * _weights(params["generator"]) + 14 * _weights(params["model"])


def _weights(params: dict[str, Any], *parts: str) -> int:
    """The size of all matrices, or of those whose name holds one of `parts`."""
    matrices = {name: x for name, x in flatten(params).items() if x.ndim == 2}
    return sum(x.size for name, x in matrices.items() if any(p in name for p in parts or [""]))


def _unpack(rows: dict[str, Any]) -> list[tuple[np.ndarray, ...]]:
    return [
        tuple(side.tokens[row, side.segments[row] == place] for side in rows.values())
        for row, count in enumerate(rows["target"].segments.max(axis=1))
        for place in range(1, count + 1)
    ]


def _pad(sentences: list[np.ndarray]) -> np.ndarray:
    longest = max(map(len, sentences))
    return np.stack([np.pad(s, (0, longest - len(s)), constant_values=-1) for s in sentences])
