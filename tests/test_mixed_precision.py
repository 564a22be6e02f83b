"""Every parameter's gradient in bfloat16 against float32's, on real text and trained weights.

`pytest -s` prints the largest relative L2 errors.
"""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from adv_core import load_config
from adv_core.config import find_task
from adv_core.state import TrainState
from adv_core.step import _differentiate
from adv_lm.transformer import layers

BOUND = 0.02

_LSTM = {"optimizer.name": "adamw", "optimizer.learning_rate": 0.012, "sampled_softmax.share": 0.0}
_MIXTURE = {"model.experts": 3, "model.embedding_size": 64, "model.layer_sizes": (128, 128)}
_TRANSLATOR = {"model.layers": 1, "data.subwords": 4000, "optimizer.warmup_steps": 20}
_PLAIN = {"r_drop": 0.0, "optimizer.name": "adamw"}

# The config, its changes, the steps of training, and the batch size of the comparison.
CASES = {
    "lstm": ("ptb_small", _LSTM | {"batch_size": 20}, 40, 160),
    "sampled": ("ptb_small", {"batch_size": 20}, 40, 160),
    "mixture": ("ptb_small", _LSTM | _MIXTURE | {"batch_size": 12}, 40, 30),
    "translator": ("multi30k_tiny", _TRANSLATOR | _PLAIN, 40, 4096),
    "r_drop": ("multi30k_tiny", _TRANSLATOR, 40, 4096),
    "gan": ("news20_adm", {}, 500, 64),
    "docnade": ("news20_docnade", {}, 40, 64),
}


def first_phase(config, data_dir):
    task, phases = find_task(config.task)(config, data_dir, None), []
    task.recipe(phases.append)
    return task, phases[0]


def trained_state(config, data_dir, steps):
    (task, phase), key = first_phase(config, data_dir), jax.random.key(0)
    state = TrainState.create(key, *jax.jit(task.initial)(key), phase.objectives)
    dispatch, most = phase.compile(config), phase.steps_per_dispatch
    for first in range(0, steps, most):
        state, fetch = dispatch(state, [phase.batch_at(first + i) for i in range(most)])
        assert all(report.finite for report in fetch())
    return state


def gradients(config, data_dir, state):
    task, phase = first_phase(config, data_dir)
    layout, found = phase.layout(config), {}
    batch = layout.shard(phase.batch_at(int(state.step)))._replace(resident=phase.resident)
    model_state = jax.jit(lambda key: task.initial(key)[1])(state.key)
    for objective in phase.objectives:
        function = jax.jit(layout.sum_over_rows(functools.partial(_differentiate, objective)))
        with jax.default_matmul_precision("float32"):
            found |= function(state.params, model_state, batch, state.key)[0][0]
    return {name: np.float64(x) for name, x in flatten_dict(found, sep="/").items()}


def flax_dense(size, dtype, kernel_init=None, use_bias=True):
    return nn.Dense(size, use_bias, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_gradient_in_mixed_precision_is_near_float32s(case, real_data, monkeypatch):
    name, changes, steps, batch_size = CASES[case]
    config = load_config(name)
    config.update_from_flattened_dict(changes | {"precision": "float32"})
    state = trained_state(config, real_data, steps)
    config.batch_size = batch_size
    exact = gradients(config, real_data, state)
    config.precision = "bfloat16"

    def errors():
        half = gradients(config, real_data, state)
        return {k: np.linalg.norm(half[k] - x) / np.linalg.norm(x) for k, x in exact.items()}

    # Batch normalisation undoes these biases, so their true gradient is 0.
    for layer in range(2):
        exact.pop(f"generator/layer_{layer}/bias", None)
    found, bounds = {"this device": errors()}, dict.fromkeys(exact, BOUND)
    if config.task == "translation":  # a CPU's dense layers keep their results in float32
        monkeypatch.setattr(layers, "is_cpu", lambda: False)
        found["as on an accelerator"] = errors()
    for where, ours in found.items():
        worst = sorted(ours, key=ours.get)[::-1][:5]
        print(f"{case}, {where}", *(f"{k} {ours[k]:.2%}" for k in worst), sep="\n  ")
    if config.task == "translation":
        # Any rounding flips some ReLUs, so the layer before them is held to what Flax's gets.
        monkeypatch.setattr(layers, "Dense", flax_dense)
        bounds |= {k: max(BOUND, 1.1 * x) for k, x in errors().items() if "expand" in k}
    for ours in found.values():
        assert {k: x for k, x in ours.items() if not x < bounds[k]} == {}
