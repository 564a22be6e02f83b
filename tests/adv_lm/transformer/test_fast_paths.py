import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adv_lm.language.model import LanguageModel
from adv_lm.llama.body import Llama
from adv_lm.lora import Lora
from adv_lm.transformer.attention import attend, cpu_attention
from adv_lm.transformer.layers import add_bias, relu
from tests.support import assert_close


def assert_same_function(fast, plain, *shapes, tolerance=1e-5):
    random = np.random.default_rng(0)
    inputs = [np.float32(random.normal(size=shape)) for shape in shapes]
    cotangent = np.float32(random.normal(size=jax.eval_shape(plain, *inputs).shape))

    @functools.partial(jax.jit, static_argnums=0)
    def value_and_gradients(function, inputs):
        value, backward = jax.vjp(function, *inputs)
        return value, backward(cotangent)

    assert_close(value_and_gradients(fast, inputs), value_and_gradients(plain, inputs), tolerance)


@pytest.mark.parametrize("steps", [5, 65, 301])
def test_attention_in_blocks_is_causal_attention(steps):
    plain = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    assert_same_function(cpu_attention, plain, *[(2, steps, 3, 32)] * 3)


def test_attention_under_a_mask_is_the_librarys_even_for_a_query_that_sees_nothing():
    mask = np.random.default_rng(0).random((2, 64, 50)) < 0.3
    mask[0, 3] = False
    fast = functools.partial(cpu_attention, mask_BTL=mask)
    plain = functools.partial(jax.nn.dot_product_attention, mask=mask[:, None])
    assert_same_function(fast, plain, (2, 64, 4, 32), *[(2, 50, 4, 32)] * 2)


@pytest.mark.parametrize("is_causal", [True, False])
def test_grouped_attention_is_the_librarys(is_causal):
    mask = (
        np.tri(40, dtype=bool)[None]
        if is_causal
        else np.random.default_rng(0).random((2, 40, 40)) < 0.5
    )
    fast = functools.partial(
        attend, mask_BTL=None if is_causal else mask, dtype=jnp.float32, implementation="xla"
    )
    plain = functools.partial(jax.nn.dot_product_attention, mask=mask[:, None])
    assert_same_function(fast, plain, (2, 40, 6, 32), *[(2, 40, 2, 32)] * 2)


@pytest.mark.parametrize("groups", [2, 4])
def test_a_cpus_attention_in_bfloat16_is_as_near_float32s_as_the_librarys(groups):
    random = np.random.default_rng(0)
    shapes = [(2, 130, heads, 32) for heads in (4, groups, groups)]
    inputs = [1 + random.standard_normal(shape, np.float32) for shape in shapes]

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def results(given, dtype):
        def function(*inputs):
            return attend(*(x.astype(given) for x in inputs), None, dtype, "xla").astype(
                jnp.float32
            )

        value, backward = jax.vjp(function, *inputs)
        return value, *backward(np.sin(inputs[0]))

    exact, ours = results(jnp.float32, jnp.float32), results(jnp.float32, jnp.bfloat16)
    for x, own, librarys in zip(exact, ours, results(jnp.bfloat16, jnp.bfloat16), strict=True):
        assert 0 < np.linalg.norm(own - x) < 1.1 * np.linalg.norm(librarys - x)


@pytest.mark.parametrize(("rows", "groups", "lora"), [(1, 1, None), (2, 2, Lora(16, 2.0))])
def test_a_llamas_gradient_in_bfloat16_runs_and_is_near_float32s(rows, groups, lora):
    """Whether XLA can run a bfloat16 matmul on a CPU depends on the operations around it."""
    sizes = {"layers": 2, "heads": 2, "key_value_heads": groups, "head_size": 64}
    options = tuple((sizes | {"feed_forward": 256, "context": 128}).items())
    model = LanguageModel(Llama, 50, 128, (), options=options, lora=lora)
    params = jax.tree.map(lambda x: x + 0.01, jax.jit(model.initial_params)(jax.random.key(0)))
    tokens = np.random.default_rng(0).integers(50, size=(rows, 128))

    def gradient(dtype):
        def loss(params):
            return jnp.sin(model.clone(dtype=dtype).read(params, tokens, ()).hidden).sum()

        return np.concatenate([x.ravel() for x in jax.tree.leaves(jax.jit(jax.grad(loss))(params))])

    half, full = gradient(jnp.bfloat16), gradient(jnp.float32)
    assert 0 < np.linalg.norm(half - full) < 0.02 * np.linalg.norm(full)


def test_the_bias_and_the_relu_are_the_plain_ones():
    fast, plain = (lambda y, b: relu(add_bias(y, b))), (lambda y, b: jax.nn.relu(y + b))
    assert_same_function(fast, plain, (4, 50, 128), (128,))
