import decimal

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies as st

from adv_lm.losses import with_margin
from tests.adv_lm import reference
from tests.support import assert_close

value_and_slope = jax.jit(jax.vmap(jax.value_and_grad(with_margin)))


def exact(loss, margin):
    """The loss and its derivative, from the two probabilities, in 120 digits."""
    with decimal.localcontext(prec=120):
        p = (-decimal.Decimal(float(loss))).exp()
        lowered = p * (-decimal.Decimal(float(margin))).exp()
        total = lowered + (1 - p)
        return float(-(lowered / total).ln()), float(1 / total)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 3e-15)])
def test_value_and_derivative_keep_their_digits_from_the_easiest_token_to_the_hardest(
    dtype, tolerance
):
    losses = [0, 1e-25, 1e-9, 1e-3, 0.5, 0.999, 1, 3, 20, 87, 200, 1e5]
    losses, margins = (x.ravel() for x in np.meshgrid(dtype(losses), dtype([-3, 0, 1e-4, 1.5, 30])))
    with jax.enable_x64(dtype == np.float64):
        found = value_and_slope(losses, margins)
    expected = np.transpose([exact(*pair) for pair in zip(losses, margins, strict=True)])
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=0)


@hypothesis.given(st.floats(-20, 4), st.floats(-20, 500))
def test_any_loss_and_margin_give_the_exact_value(exponent, margin):
    loss, margin = np.float32([10.0**exponent]), np.float32([margin])
    found = value_and_slope(loss, margin)
    np.testing.assert_allclose(np.ravel(found), exact(loss[0], margin[0]), rtol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 1e-2)])
def test_over_optax_it_is_the_cross_entropy_of_the_lowered_logit(dtype, tolerance):
    random = np.random.default_rng(0)
    logits = np.float32(4 * random.normal(size=(512, 10_000)))
    targets, margins = random.integers(10_000, size=512), np.float32(random.uniform(0, 3, 512))
    logits[np.arange(512), targets] += random.uniform(0, 25, 512)

    def total(logits):
        plain = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        losses = with_margin(plain.astype(dtype), margins)
        return losses.sum(), losses

    gradient, losses = jax.jit(jax.grad(total, has_aux=True))(logits)
    is_target = targets[:, None] == np.arange(10_000)
    log_p = reference.log_softmax(np.float64(logits) - margins[:, None] * is_target)
    assert losses.dtype == jnp.float32
    assert_close((losses, gradient), (-log_p[is_target], np.exp(log_p) - is_target), tolerance)


def test_the_margin_gets_no_gradient_and_must_fit_the_losses():
    assert jax.grad(with_margin, argnums=1)(0.5, 1.0) == 0
    with pytest.raises(ValueError, match="margin must broadcast"):
        with_margin(jnp.ones(3), jnp.ones((3, 1)))
