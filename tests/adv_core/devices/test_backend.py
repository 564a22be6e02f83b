"""What can be checked of an accelerator without one."""

import re
import types

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params

from adv_core import train
from adv_core.devices import backend
from adv_core.registry import find_task
from adv_core.state import TrainState
from adv_core.step import make_step
from adv_lm.language import sampling
from adv_lm.language.model import LanguageModel
from adv_lm.lstm.body import LSTM
from tests.models import MODELS, config_of, write_data
from tests.support import assert_same_bits


@pytest.fixture
def on_accelerator(monkeypatch):
    """Call it with a jitted function and its arguments, for its program on a TPU or a GPU."""

    def lower(function, *arguments):
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # so that no CPU's path is taken
        with jax.default_matmul_precision(None):
            return jax.export.export(function, platforms=["tpu", "cuda"])(*arguments).mlir_module()

    return lower


def step_and_arguments(config):
    task, phases = find_task(config.task)(config, None, None), []
    task.recipe(phases.append)
    phase, key = phases[0], jax.random.key(0)
    layout = phase.layout(config)
    state = jax.eval_shape(lambda: TrainState.create(key, *task.initial(key), phase.objectives))
    batch = layout.shard(phase.batch_at(0))._replace(resident=phase.resident)
    return make_step(phase.objectives, layout), state, batch


def matmuls(program):
    return re.findall(r"stablehlo\.dot_general.*", program)


def assert_true_float32(program):
    assert matmuls(program)
    assert [line for line in matmuls(program) if "[HIGHEST, HIGHEST]" not in line] == []
    assert "bf16" not in program


@pytest.mark.parametrize("model", MODELS)
def test_the_mixed_precision_step_lowers_for_tpu_and_cuda(
    model, tmp_path, use_devices, on_accelerator
):
    use_devices(8)
    config = config_of(model, write_data(model, tmp_path), precision="bfloat16", shard_state=True)
    program = on_accelerator(*step_and_arguments(config))
    assert re.search(r"dot_general.*bf16>, tensor", program)
    assert "all_reduce" in program
    assert "callback" not in program  # no round trip to the host
    # Only the generator's two narrow layers pay for true float32: twice forward (4), and backward
    # (3). Each matmul is lowered once for each of the two platforms.
    exact = [line for line in matmuls(program) if "HIGHEST" in line]
    assert len(exact) == (2 * 7 if model == "adm" else 0)
    assert all("300x" in line for line in exact)


@pytest.mark.parametrize("model", MODELS)
def test_mixed_precision_sums_nothing_in_half_precision(model, tmp_path):
    config = config_of(model, write_data(model, tmp_path), precision="bfloat16")
    step, *arguments = step_and_arguments(config)

    def half_sums(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name in ("reduce_sum", "scatter-add", "cumsum", "add_any"):
                source, result = equation.invars[-1].aval, equation.outvars[0].aval
                is_reshape = equation.primitive.name == "reduce_sum" and source.size == result.size
                if result.dtype == jnp.bfloat16 and not is_reshape:
                    yield equation.primitive.name, result.shape
            for inner in jaxprs_in_params(equation.params):
                yield from half_sums(inner)

    assert list(half_sums(step.trace(*arguments).jaxpr)) == []


@pytest.mark.parametrize("model", MODELS)
def test_every_matmul_of_a_float32_step_is_true_float32(model, tmp_path, on_accelerator):
    config = config_of(model, write_data(model, tmp_path), precision="float32")
    assert_true_float32(on_accelerator(*step_and_arguments(config)))


def test_every_matmul_of_sampling_is_true_float32(on_accelerator):
    model, token = LanguageModel(LSTM, 20, 4, (6,), experts=2), jnp.zeros((1, 1), int)
    state = model.initial_state(1)
    params = jax.eval_shape(model.init, jax.random.key(0), token, state)["params"]
    arguments = model, sampling.Sampler(), params, state, 0, jnp.zeros((3, 20)), 3
    assert_true_float32(on_accelerator(sampling._draw, *arguments))


@pytest.mark.parametrize(
    ("platform", "kind", "capability", "dtype", "is_ampere"),
    [
        ("cpu", "cpu", None, jnp.float32, False),
        ("tpu", "TPU v4", None, jnp.bfloat16, False),
        ("gpu", "Tesla V100-SXM2-16GB", "7.0", jnp.float32, False),
        ("gpu", "Tesla T4", "7.5", jnp.float32, False),
        ("gpu", "NVIDIA GeForce RTX 2080 Ti", "7.5", jnp.float32, False),
        ("gpu", "A100-SXM4-40GB", "8.0", jnp.bfloat16, True),
        ("gpu", "NVIDIA B200", "10.0", jnp.bfloat16, True),
        ("gpu", "AMD Instinct MI250X", "gfx90a", jnp.bfloat16, False),
        ("gpu", "AMD Instinct MI300X", "gfx942", jnp.bfloat16, False),
        ("gpu", "AMD Radeon RX 7900 XTX", "gfx1100", jnp.bfloat16, False),
        ("gpu", "AMD Instinct MI50", "gfx906", jnp.float32, False),
        ("gpu", "AMD Radeon RX 6800", "gfx1030", jnp.float32, False),
        ("METAL", "Metal", None, jnp.float32, False),
    ],
)
def test_auto_is_bfloat16_only_where_the_device_has_it(
    platform, kind, capability, dtype, is_ampere, monkeypatch
):
    device = types.SimpleNamespace(platform=platform, device_kind=kind)
    if capability:
        device.compute_capability = capability
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(backend, "devices", lambda: [device])
    assert backend.matmul_dtype("auto") == dtype
    assert backend.matmul_dtype("float32") == jnp.float32
    assert backend.matmul_dtype("bfloat16") == jnp.bfloat16
    assert backend.has_cudnn_attention(jnp.bfloat16, 64, 128) == is_ampere


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_resumed_run_ends_with_the_same_weights(precision, tiny, tmp_path):
    train(tiny(precision=precision, max_steps=3), tmp_path / "resumed")
    resumed, unbroken = (
        train(tiny(precision=precision, max_steps=6), tmp_path / name)
        for name in ("resumed", "unbroken")
    )
    assert_same_bits(resumed.params, unbroken.params)
