"""Makes a case's weights and batches, from the real task and corpus."""

import dataclasses
import functools
import itertools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from adv_core.config import flatten, load_config
from adv_core.devices import heap
from adv_core.loop import Phase
from adv_core.noise import Noise
from adv_core.plan import Plan, checked_config, make_plan
from adv_core.workdir.folder import RunFolder
from adv_docgan.models import NOISE_SIZE
from adv_lm.hub import llama
from adv_lm.language.dynamic import WINDOW_LENGTH
from adv_lm.language.evaluation import BATCH_LENGTH
from adv_lm.lora import ADAPTERS
from benchmarks import inputs
from benchmarks.cases import HEAD_TOKENS, Steps, Workload

__all__ = ["HEAD_TOKENS", "first_phase", "prepare"]

_POOLED_STEPS = 100  # whose sentences PyTorch may sort by length: about an epoch of Multi30k
_prepared: dict[str, tuple[Plan, Phase, Any]] = {}  # by config, until our side takes it

heap.compute_in_calling_thread()  # as `train` does, before JAX starts


def first_phase(config: ConfigDict) -> tuple[Plan, Phase, Any]:
    """Returns a new run's plan, its first phase, and its weights and model state on the host."""
    return _prepared.pop(_key(config), None) or _first_phase(checked_config(config))


def _key(config: ConfigDict) -> str:
    return json.dumps(flatten(config), sort_keys=True)


def _first_phase(config: ConfigDict) -> tuple[Plan, Phase, Any]:
    plan = make_plan(config, RunFolder("runs/no-such-run"), None)
    phases: list[Phase] = []
    plan.task.recipe(phases.append)
    key = jax.random.key(0)
    if plan.starting_weights:
        initial = plan.starting_weights(), jax.jit(lambda: plan.task.initial(key)[1])()
    else:
        initial = jax.jit(plan.task.initial)(key)
    return plan, phases[0], jax.device_get(initial)


def prepare(case: Steps, folder: Path, is_tiny: bool) -> Workload:
    """Returns the workload. A tiny one is two steps of a toy model, with no noise."""
    config = load_config(case.config + ":tiny" * is_tiny)
    config.update_from_flattened_dict(dict(case.changes))
    if case.corpus:
        config.data.path = inputs.corpus(case.corpus, folder)
    if is_tiny:
        window_steps = BATCH_LENGTH // WINDOW_LENGTH
        case = case._replace(steps=window_steps if case.kind == "dynamic" else min(case.steps, 2))
        case = case._replace(sizes=tuple(max(2, size // 64) for size in case.sizes))
        _make_exact(config)
    if case.kind == "loss":
        return Workload(case, config, *_head(*case.sizes))
    if is_tiny and case.kind == "training":
        case = case._replace(steps=2)  # so that the first update shows

    plan, phase, initial = first_phase(config)
    _prepared[_key(plan.config)], params = (plan, phase, initial), initial[0]
    if config.task == "translation":
        batches = _sentences(case, phase, is_tiny)
    elif config.task == "documents":
        batches = _documents(case, phase, is_tiny)
    else:
        batches = _stream(case, phase) if case.kind == "dynamic" else _windows(case, phase)
    if config.model.get("body") == "llama":  # whose frozen weights `transformers` reads for itself
        params = _for_peft(params[ADAPTERS], plan.config.model.layers)
    return Workload(case, plan.config, params, batches)


def _make_exact(config: ConfigDict) -> None:
    noisy = ("dropout", "adversary.input_noise", "model.corruption")
    config.update_from_flattened_dict({k: 0.0 for k in flatten(config) if k.startswith(noisy)})
    config.precision = "float32"
    if "alpha" in config.adversary:  # so that the adversary and the first update both show
        config.optimizer.warmup_steps = 1
        for key in ("alpha", "margin"):
            if config.adversary[key]:
                config.adversary[key] = 0.5


def _for_peft(adapters: dict[str, Any], layers: int) -> dict[str, np.ndarray]:
    named = llama.LLAMA.their_adapters(adapters, layers)
    return {f"base_model.model.{module}.lora_A.weight": np.asarray(a) for module, a, _ in named}


def _head(tokens: int, width: int, words: int) -> tuple[dict, list]:
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    params = {"embedding": normal((words, width)) / width**0.5, "output_bias": normal(words)}
    targets = np.random.default_rng(1).integers(words, size=tokens)
    return params, [{"hidden": normal((tokens, width)), "targets": targets}]


def _windows(case: Steps, phase: Phase) -> list[dict]:
    windows = []
    for batch in map(phase.batch_at, range(case.steps)):
        length = batch.shared["length"]
        window = {name: batch.rows[name][:, :length] for name in ("inputs", "targets")}
        if "negatives" in batch.shared:
            window["negatives"] = batch.shared["negatives"]._asdict()
        windows.append(window | {"rate_scale": batch.rate_scale})
    return windows


def _stream(case: Steps, phase: Phase) -> list[dict]:
    """One column of the training text stands for the text to score."""
    windows = _windows(case, phase)
    tokens = np.concatenate([windows[0]["inputs"][0, :1], *(x["targets"][0] for x in windows)])
    tokens = tokens[: case.steps * WINDOW_LENGTH + 1]
    sides = (x.reshape(-1, 1, WINDOW_LENGTH) for x in (tokens[:-1], tokens[1:]))
    return [{"inputs": x, "targets": y} for x, y in zip(*sides, strict=True)]


def _sentences(case: Steps, phase: Phase, is_tiny: bool) -> list[dict]:
    """PyTorch gets one sentence a row: ours for the check, and else batches of like lengths."""
    steps = case.steps if is_tiny else _POOLED_STEPS
    groups = [_unpack(phase.batch_at(step).rows) for step in range(steps)]
    if not is_tiny:
        pairs = sorted(itertools.chain(*groups), key=lambda pair: (len(pair[1]), len(pair[0])))
        ends = np.cumsum([len(target) for _, target in pairs])
        edges = np.searchsorted(ends, np.linspace(0, ends[-1], _POOLED_STEPS + 1), "right")
        chosen = (2 * np.arange(case.steps) + 1) * _POOLED_STEPS // (2 * case.steps)
        groups = [pairs[edges[index] : edges[index + 1]] for index in chosen]
    sides = (zip(*group, strict=True) for group in groups)
    return [{"source": _pad(sources), "target": _pad(targets)} for sources, targets in sides]


def _documents(case: Steps, phase: Phase, is_tiny: bool) -> list[dict]:
    """The views or, for the GAN, row numbers into the bags, with our noise for the check."""
    batches = [dict(phase.batch_at(step).rows) for step in range(case.steps)]
    if "terms" in batches[0]:
        return batches
    batches[0]["bags"] = phase.resident["bags"]
    for step, batch in enumerate(batches if is_tiny else []):
        key = jax.random.fold_in(jax.random.key(0), step)
        noise = Noise(key, jax.numpy.arange(len(batch["rows"])))
        turns = (dataclasses.replace(noise, key=jax.random.fold_in(key, turn)) for turn in range(2))
        batch["z"] = np.stack([turn.normal("z", (NOISE_SIZE,)) for turn in turns])
    return batches


def _unpack(rows: dict[str, Any]) -> list[tuple[np.ndarray, ...]]:
    return [
        tuple(side.tokens[row, side.segments[row] == place] for side in rows.values())
        for row, count in enumerate(rows["target"].segments.max(axis=1))
        for place in range(1, count + 1)
    ]


def _pad(sentences: tuple[np.ndarray, ...]) -> np.ndarray:
    longest = max(map(len, sentences))
    return np.stack([np.pad(s, (0, longest - len(s)), constant_values=-1) for s in sentences])
