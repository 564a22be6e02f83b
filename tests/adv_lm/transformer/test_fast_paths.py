import functools

import jax
import numpy as np
import pytest

from adv_lm.transformer.attention import cpu_attention
from adv_lm.transformer.layers import add_bias, cpu_matmul, relu
from tests.support import assert_close


def assert_same_function(fast, plain, *shapes):
    random = np.random.default_rng(0)
    inputs = [np.float32(random.normal(size=shape)) for shape in shapes]
    cotangent = np.float32(random.normal(size=jax.eval_shape(plain, *inputs).shape))

    @functools.partial(jax.jit, static_argnums=0)
    def value_and_gradients(function, inputs):
        value, backward = jax.vjp(function, *inputs)
        return value, backward(cotangent)

    assert_close(value_and_gradients(fast, inputs), value_and_gradients(plain, inputs))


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


@pytest.mark.parametrize(("inner", "outer"), [(128, 512), (512, 128)])
def test_the_cpus_matmul_is_a_matmul(inner, outer):
    assert_same_function(cpu_matmul, jax.numpy.matmul, (4, 50, inner), (inner, outer))


def test_the_bias_and_the_relu_are_the_plain_ones():
    fast, plain = (lambda y, b: relu(add_bias(y, b))), (lambda y, b: jax.nn.relu(y + b))
    assert_same_function(fast, plain, (4, 50, 128), (128,))
