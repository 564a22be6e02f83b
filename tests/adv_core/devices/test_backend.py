"""What can be checked of an accelerator without one."""

import re
import types

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params

from adv_core import UserError, load_config, train
from adv_core.config import find_task
from adv_core.devices import backend
from adv_core.state import TrainState
from adv_core.step import make_step
from adv_core.training import checked_config
from adv_lm.language import sampling
from adv_lm.language.model import LanguageModel
from adv_lm.lstm.body import LSTM
from tests.adv_docgan.test_joined import VECTORS, write_vectors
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


def step_and_arguments(config, index=0):
    task, phases = find_task(config.task)(config, None, None), []
    task.recipe(phases.append)
    phase, key = phases[index], jax.random.key(0)
    layout = phase.layout(config)
    state = jax.eval_shape(lambda: TrainState.create(key, *task.initial(key), phase.objectives))
    resident = phase.resident_of(task.initial(key)[0]) if phase.resident_of else phase.resident
    batch = layout.shard(phase.batch_at(0))._replace(resident=resident)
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


@pytest.mark.parametrize("keys", [{}, {"model.body": "llama", "lora.rank": 2}], ids=["gpt", "lora"])
def test_a_transformers_sharded_step_lowers_for_tpu_and_cuda(
    keys, tmp_path, use_devices, on_accelerator
):
    use_devices(8)
    keys = keys | {"precision": "bfloat16", "shard_state": True}
    config = config_of("gpt", write_data("gpt", tmp_path), **keys)
    program = on_accelerator(*step_and_arguments(config))
    assert "all_gather" in program
    assert "reduce_scatter" in program


def test_both_steps_of_a_model_that_is_joined_with_vectors_lower_for_tpu_and_cuda(
    tmp_path, use_devices, on_accelerator
):
    use_devices(8)
    config = load_config("adm_encoder:tiny")
    config.model.encoder, config.data.vector_column = "", "v"  # which needs no extra
    config.data.path = write_vectors(tmp_path / "posts.jsonl", VECTORS.tolist())
    for index in range(2):
        assert "callback" not in on_accelerator(*step_and_arguments(config, index))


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
    rest = token[0], token, jnp.zeros((1, 1, 20)), jnp.array([False]), 1
    arguments = model, sampling.Sampler(), params, state, *rest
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


def test_a_resumed_run_in_mixed_precision_ends_with_the_same_weights(tiny, tmp_path):
    train(tiny(precision="bfloat16", max_steps=3), tmp_path / "resumed")
    resumed, unbroken = (
        train(tiny(precision="bfloat16", max_steps=6), tmp_path / name)
        for name in ("resumed", "unbroken")
    )
    assert_same_bits(resumed.params, unbroken.params)


def use_card(monkeypatch, kind, capability):
    card = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    monkeypatch.setattr(backend, "devices", lambda: [card])


def test_xla_accepts_every_option_that_we_mean_to_set(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    if backend.is_cpu():
        assert backend.small_matmul_options() == backend._SMALL_MATMUL_OPTIONS
    use_card(monkeypatch, "NVIDIA H100", "9.0")
    assert backend.step_options() == backend._GPU_OPTIONS
    assert backend.transformer_options() == backend._GPU_TRANSFORMER_OPTIONS
    graphs = backend.step_options()["xla_gpu_enable_command_buffer"].split(",")
    assert {"WHILE", "FUSION", "CUBLAS"} <= set(graphs)  # a loop is a graph only if its body is


def test_an_option_that_xla_refuses_is_left_out_and_named(capsys):
    assert backend._usable({"xla_gpu_enable_command_buffer": "NO_SUCH_KIND"}) == {}
    assert "xla_gpu_enable_command_buffer=NO_SUCH_KIND" in capsys.readouterr().err


def test_a_users_flag_replaces_only_the_option_of_that_very_name(monkeypatch):
    use_card(monkeypatch, "NVIDIA H100", "9.0")
    flags = "--xla_gpu_enable_cublaslt=false --xla_gpu_enable_triton_gemm_int4=true"
    monkeypatch.setenv("XLA_FLAGS", flags)
    left_out = backend._GPU_TRANSFORMER_OPTIONS.keys() - backend.transformer_options().keys()
    assert left_out == {"xla_gpu_enable_cublaslt"}


@pytest.mark.parametrize(("length", "sound"), [(64, 0), (96, 1), (128, 1), (192, 0), (256, 1)])
def test_masked_cudnn_attention_is_used_only_at_sound_lengths(length, sound, tmp_path, monkeypatch):
    config = config_of("nmt", write_data("nmt", tmp_path), precision="auto")
    config.data.max_length, config.batch_size, config.model.width = length, 256, 32
    task, phases = find_task(config.task)(config, None, None), []
    use_card(monkeypatch, "NVIDIA H100", "9.0")
    task.recipe(phases.append)
    assert phases[0].objectives[0].loss.model.spec.attention == ("cudnn" if sound else "xla")
    assert backend.has_cudnn_attention(jnp.bfloat16, 64, length, masked=False)


@pytest.mark.parametrize(
    ("name", "card", "settings"),
    [
        ("nmt", ("cpu", ""), {"attention": "cudnn", "precision": "bfloat16"}),
        ("nmt", ("NVIDIA H100", "9.0"), {"attention": "cudnn", "precision": "float32"}),
        ("nmt", ("NVIDIA H100", "9.0"), {"attention": "cudnn", "data.max_length": 192}),
        ("nmt", ("Tesla T4", "7.5"), {"precision": "bfloat16"}),
        ("gpt", ("Tesla T4", "7.5"), {"precision": "bfloat16"}),
    ],
)
def test_what_a_device_cannot_run_is_refused_before_the_data_is_read(
    name, card, settings, tmp_path, monkeypatch
):
    config = load_config(name)
    config.data.path = str(tmp_path / "missing")
    config.update_from_flattened_dict({"data.max_length": 128} if name == "nmt" else {})
    config.update_from_flattened_dict(settings)
    use_card(monkeypatch, *card)
    checked_config(config)  # it may be meant for another machine
    with pytest.raises(UserError, match=f"Set {next(iter(settings))}=auto"):
        train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()
