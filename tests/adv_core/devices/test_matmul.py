import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adv_core.config import find_task, flatten, resolve
from adv_core.devices import backend
from adv_core.devices.matmul import matmul
from adv_core.migrations import migrate_settings
from adv_core.state import TrainState
from tests.models import config_of, write_data


def three_products(x, kernel, d_y, dtype, is_transposed=False):
    def layer(x, kernel):
        return matmul(x, kernel.T if is_transposed else kernel, dtype)

    y, backward = jax.vjp(layer, x, kernel.T if is_transposed else kernel)
    d_x, d_kernel = backward(d_y)
    return y, d_x, d_kernel.T if is_transposed else d_kernel


def compiled(rows, inputs, outputs, dtype, is_transposed=False):
    random, shapes = np.random.default_rng(0), [(rows, inputs), (inputs, outputs), (rows, outputs)]
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    function = jax.jit(three_products, static_argnums=(3, 4))
    return function.lower(*arrays, dtype, is_transposed).compile(), arrays


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("sizes", [(200, 128, 512), (400, 512, 64), (1, 128, 64), (200, 128, 1)])
def test_all_three_products_are_exact_but_for_rounding_their_operands(sizes, dtype):
    function, arrays = compiled(*sizes, dtype)
    x, kernel, d_y = (np.float64(x.astype(dtype)) for x in arrays)
    for found, exact in zip(
        function(*arrays), (x @ kernel, d_y @ kernel.T, x.T @ d_y), strict=True
    ):
        assert found.dtype == jnp.float32
        np.testing.assert_allclose(found, exact, atol=2e-4)


@pytest.mark.skipif(not backend.is_cpu() or not backend._cpu_has_bfloat16(), reason="no bfloat16")
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("sizes", [(200, 128, 512), (400, 512, 64)])
def test_a_cpu_runs_all_three_products_in_bfloat16(sizes, is_transposed):
    """XLA widens some forms of a matmul without a word, and fails on others as it runs them."""
    function, arrays = compiled(*sizes, jnp.bfloat16, is_transposed)
    jax.block_until_ready(function(*arrays))
    text = function.as_text()
    operands = re.findall(r" dot\((%[\w.]+),", text)
    types = [re.search(rf"{re.escape(name)} = (\w+)", text)[1] for name in operands]
    assert types == ["bf16"] * 3


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_gradient_that_leaves_a_jit_does_not_scramble_the_other_outputs(dtype):
    x, kernel = np.arange(600.0).reshape(20, 30), np.ones((30, 2))

    @jax.jit
    def gradient_and_transpose(x, kernel):
        return jax.grad(lambda kernel: matmul(x, kernel, dtype).sum())(kernel), (2 * x).T

    np.testing.assert_array_equal(gradient_and_transpose(x, kernel)[1] + 1, 2 * x.T + 1)


@pytest.mark.parametrize(("model", "key"), [("gpt", "embedding_size"), ("nmt", "width")])
def test_auto_takes_a_cpus_bfloat16_only_for_a_new_run_that_is_wide_enough(
    model, key, tmp_path, monkeypatch
):
    path = write_data(model, tmp_path)

    def dtype(width, format_version=3, has_bfloat16=True):
        monkeypatch.setattr(backend, "_cpu_has_bfloat16", lambda: has_bfloat16)
        settings = flatten(config_of(model, path, precision="auto")) | {f"model.{key}": width}
        if format_version < 3:
            del settings["cpu_bfloat16"]
        config, phases = resolve(migrate_settings(settings, format_version)), []
        find_task(config.task)(config, None, None).recipe(phases.append)
        trained = phases[0].objectives[0].loss.model
        return getattr(trained, "spec", trained).dtype

    assert dtype(64) == jnp.bfloat16
    assert dtype(32) == dtype(64, format_version=2) == dtype(64, has_bfloat16=False) == jnp.float32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "devices", "keys"),
    [
        ("lm", 1, {"batch_size": 1, "model.experts": 2, "adversary.input_epsilon": 0.1}),
        ("lm", 2, {"sampled_softmax.share": 1.0, "sampled_softmax.words": 8, "shard_state": True}),
        ("gpt", 2, {"model.tied": False, "micro_batch_size": 1, "shard_state": True}),
        ("gpt", 1, {"model.body": "llama", "model.key_value_heads": 1, "lora.rank": 1}),
        ("nmt", 2, {"r_drop": 1.0, "rematerialise": True, "adversary.input_epsilon": 0.1}),
    ],
)
def test_a_step_in_bfloat16_runs_and_is_near_float32s(model, devices, keys, tmp_path, use_devices):
    """Whether XLA can run a bfloat16 matmul on a CPU depends on the operations around it."""
    use_devices(devices)
    sizes = {"lm": {"model.layer_sizes": (64,)}, "gpt": {}, "nmt": {}}[model]
    sizes["model.width" if model == "nmt" else "model.embedding_size"] = 64
    path = write_data(model, tmp_path)

    def loss(precision):
        config, phases, key = config_of(model, path, precision=precision), [], jax.random.key(0)
        config.update_from_flattened_dict(sizes | keys)
        task = find_task(config.task)(config, None, None)
        task.recipe(phases.append)
        state = TrainState.create(key, *jax.jit(task.initial)(key), phases[0].objectives)
        state = phases[0].layout(config).place(state)
        (report,) = phases[0].compile(config)(state, [phases[0].batch_at(0)])[1]()
        assert report.finite
        return report.metrics["loss"][0]

    assert loss("bfloat16") == pytest.approx(loss("float32"), rel=5e-3)
