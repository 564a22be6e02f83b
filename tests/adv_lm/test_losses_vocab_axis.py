"""The losses with `vocab_axis`, against the float64 formula and the losses on one device."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from adv_lm import fused, losses
from tests.adv_lm import reference
from tests.support import assert_close

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")

VOCAB_SIZE = 40


def softmax(hidden, embedding, bias, targets, weights, **axis):
    epsilon = losses.relative_epsilon(hidden, embedding, targets, 0.1, **axis)
    options = {"margin": weights, "bias": bias, "label_smoothing": 0.1, "chunk_size": 3}
    each = losses.adversarial_cross_entropy(hidden, embedding, targets, epsilon, **options, **axis)
    return jnp.sum(weights * jnp.where(weights > 0, each, 0))


def summed(hidden, embedding, bias, targets, weights, **axis):
    options = {"z_loss": 0.1, "soft_cap": 3.0, "label_smoothing": 0.1, "ignore_index": 7}
    arguments = hidden, embedding, targets, 0.2, weights
    return losses.adversarial_cross_entropy_sum(*arguments, bias=bias, **options, **axis)


def mixture(hidden, embedding, bias, targets, weights, **axis):
    experts, prior = jnp.stack([hidden, -hidden], axis=-2), hidden[..., :2]
    epsilon = losses.relative_epsilon(experts, embedding, targets[..., None], 0.1, **axis)
    arguments = experts, prior, embedding, targets, epsilon
    each = losses.adversarial_mos_cross_entropy(*arguments, bias=bias, **axis)
    total = losses.adversarial_mos_cross_entropy_sum(*arguments, weights, bias=bias, **axis)
    return total + jnp.sum(jnp.where(weights > 0, each, 0))


def inputs(tokens=16, vocab_size=VOCAB_SIZE, width=8):
    """The last quarter of the words are padding, and three tokens of weight 0 have no word."""
    random, words = np.random.default_rng(0), vocab_size * 3 // 4
    shapes = (tokens, width), (vocab_size, width), (vocab_size,)
    hidden, embedding, bias = (np.float32(random.normal(size=shape)) for shape in shapes)
    targets, weights = random.integers(words, size=tokens), np.float32(random.random(tokens))
    bias[words:] = -np.inf
    targets[:6], weights[:3] = (-100, vocab_size, words, 0, 7, words - 1), 0
    return hidden, embedding, bias, targets, weights


def on_a_mesh(function, out_specs, tokens="a", words="b", **options):
    mesh = Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("a", "b"))
    specs = P(tokens), P(words), P(words), P(tokens), P(tokens)
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=out_specs, **options)


def total_of(loss, **options):
    def total(*arguments):
        return jax.lax.psum(loss(*arguments, vocab_axis="b"), "a")

    return on_a_mesh(total, P(), **options)


def with_gradients(loss):
    return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))


@functools.cache
def on_one_device(loss):
    return with_gradients(loss)(*inputs())


@pytest.mark.parametrize(
    ("loss", "check_vma"), [(softmax, True), (summed, True), (mixture, True), (softmax, False)]
)
def test_a_split_vocabulary_gives_the_same_value_and_gradients(loss, check_vma):
    found = with_gradients(total_of(loss, check_vma=check_vma))(*inputs())
    assert_close(found, on_one_device(loss))


def test_the_gradient_may_be_taken_on_each_device_and_over_two_axes():
    axes = ("a", "b")
    step = with_gradients(functools.partial(summed, vocab_axis=axes))
    mapped = on_a_mesh(step, (P(), (P(), P(axes), P(axes))), tokens=None, words=axes)
    assert_close(jax.jit(mapped)(*inputs()), on_one_device(summed))


def test_an_accelerators_padding_is_not_taken_for_the_next_devices_words(monkeypatch):
    wanted = on_one_device(summed)
    monkeypatch.setattr(fused, "_is_cpu", lambda: False)
    assert_close(with_gradients(total_of(summed))(*inputs()), wanted)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_each_tokens_loss_is_the_float64_formulas_at_a_real_size(dtype):
    hidden, embedding, bias, targets, weights = inputs(32, 32_000, 64)
    hidden, embedding = jnp.asarray(4 * hidden, dtype), jnp.asarray(embedding, dtype)

    def each(hidden, embedding, bias, targets, _):
        arguments = hidden, embedding, targets, 0.5
        return losses.adversarial_cross_entropy(*arguments, bias=bias, vocab_axis="b")

    found = jax.jit(on_a_mesh(each, P("a")))(hidden, embedding, bias, targets, weights)
    hidden, embedding, bias = reference.float64((hidden[3:], embedding[:24_000], bias[:24_000]))
    log_p = reference.perturbed_log_softmax(hidden, embedding, targets[3:], np.full(29, 0.5), bias)
    assert np.isnan(found[:3]).all()
    assert_close(found[3:], -log_p[np.arange(29), targets[3:]])


def test_the_devices_of_the_vocabulary_exchange_no_words_and_one_gradient_of_the_context():
    def loss(hidden, embedding, bias, targets, weights):
        return softmax(hidden, embedding, bias, targets, weights, vocab_axis="b")

    step = with_gradients(on_a_mesh(loss, P(), tokens=None))
    text = step.lower(*inputs(tokens=16, width=7)).as_text()
    exchanged = re.findall(r'all_reduce".*?\}\) : \(tensor<(\w+)>', text, flags=re.DOTALL)
    assert "all_gather" not in text
    assert [shape for shape in exchanged if "7" in shape] == ["16x1x7xf32"]
