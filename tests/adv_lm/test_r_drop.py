"""R-Drop's fused loss against the paper's definition, in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adv_lm.r_drop import r_drop_loss_sum
from tests.support import assert_close


def inputs(seed, tokens, width, words, dtype=jnp.float32):
    random = np.random.default_rng(seed)
    hidden = random.normal(size=(tokens, 1, width)) + 0.5 * random.normal(size=(tokens, 2, width))
    embedding = 3 * random.normal(size=(words, width)) / np.sqrt(width)
    return (
        jnp.asarray(hidden, dtype),
        jnp.asarray(embedding, dtype),
        random.integers(words, size=tokens),
        np.float32(0.1 * random.random((tokens, 2))),
        np.float32(random.integers(3, size=tokens) / 2),
    )


def definition(hidden, embedding, targets, epsilon, weights, *, alpha, label_smoothing, margin=0):
    is_target = jax.nn.one_hot(targets, len(embedding))[:, None]
    direction = hidden / jnp.linalg.norm(hidden, axis=-1, keepdims=True)
    delta = jax.lax.stop_gradient(-epsilon[..., None] * direction)
    logits = hidden @ embedding.T + is_target * ((delta * hidden).sum(-1, keepdims=True) - margin)
    wanted = (1 - label_smoothing) * is_target + label_smoothing / len(embedding)
    both = jax.nn.log_softmax(logits)
    log_p, log_q = both[:, 0], both[:, 1]
    divergences = jnp.exp(log_p) * (log_p - log_q) + jnp.exp(log_q) * (log_q - log_p)
    papers = -(wanted * both).sum((1, 2)) + alpha / 2 * divergences.sum(-1)
    return jnp.sum(weights * papers) / 2


def expected(hidden, embedding, *rest, **settings):
    with jax.enable_x64():
        wide = (np.asarray(x).astype(np.float64) for x in (hidden, embedding))
        function = jax.value_and_grad(functools.partial(definition, **settings), (0, 1))
        return jax.device_get(jax.jit(function)(*wide, *rest))


def actual(*arrays, **settings):
    loss = functools.partial(r_drop_loss_sum, **settings)
    return jax.jit(jax.value_and_grad(loss, (0, 1)))(*arrays)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 1e-2), (jnp.float16, 2e-3)]
)
def test_the_value_and_gradients_match_at_a_translator_s_size(dtype, tolerance):
    arrays, settings = inputs(0, 300, 128, 5000, dtype), {"alpha": 3.0, "label_smoothing": 0.1}
    assert_close(actual(*arrays, **settings), expected(*arrays, **settings), tolerance)


@pytest.mark.parametrize(
    ("alpha", "smoothing", "chunk_size"),
    [(0.0, 0.2, 1), (5.0, 0.0, 6), (5.0, 0.2, 1), (0.0, 0.0, None)],
)
def test_any_chunks_and_settings_match(alpha, smoothing, chunk_size):
    arrays, settings = inputs(1, 11, 4, 7), {"alpha": alpha, "label_smoothing": smoothing}
    fused = actual(*arrays, **settings, chunk_size=chunk_size)
    assert_close(fused, expected(*arrays, **settings), 1e-5)


def test_a_token_of_weight_zero_may_hold_anything():
    hidden, embedding, targets, epsilon, weights = inputs(0, 11, 4, 7)
    is_padding = weights == 0
    assert is_padding.any()
    clean = actual(hidden, embedding, targets, epsilon, weights, alpha=3.0)
    epsilon[is_padding] = np.nan
    dirty = actual(
        hidden.at[is_padding].set(np.nan), embedding, targets, epsilon, weights, alpha=3.0
    )
    jax.tree.map(np.testing.assert_array_equal, dirty, clean)
    assert not np.any(dirty[1][0][is_padding])


def test_a_margin_comes_off_the_targets_logit_in_both_passes():
    arrays, settings = inputs(0, 9, 4, 12), {"alpha": 3.0, "label_smoothing": 0.1, "margin": 1.5}
    assert_close(actual(*arrays, **settings), expected(*arrays, **settings), 1e-4)
