"""The search's adversaries for the contrastive model are what they are said to be."""

import jax.numpy as jnp
import numpy as np
import pytest
from ml_collections import ConfigDict
from scipy.special import log_softmax

from adv_core.state import Batch
from adv_docgan.models import Projection
from experiments.contrastive import adversarial_loss


def reference(kernel, terms, values, margin=0.0):
    codes = np.sum(kernel[terms] * values[..., None], axis=2)
    codes -= codes.mean(axis=(0, 1))
    codes /= np.linalg.norm(codes, axis=-1, keepdims=True)
    logits = codes[:, 0] @ codes[:, 1].T / 0.15 - margin * np.eye(len(codes))
    return -sum(log_softmax(logits, axis).trace() for axis in (0, 1)) / 2


@pytest.mark.parametrize("adversary", ["none", "margin", "input"])
def test_the_loss_is_that_of_float64(adversary):
    random = np.random.default_rng(0)
    kernel, terms = random.normal(size=(40, 8)), random.integers(40, size=(6, 2, 5))
    values = random.uniform(0.5, 2, terms.shape) * (np.arange(5) < 4)  # the last is padding
    expected = reference(kernel, terms, values, margin=2.0 * (adversary == "margin"))
    if adversary == "input":
        nudges = 1e-6 * np.eye(values.size).reshape(-1, *values.shape)
        rises = [reference(kernel, terms, values + nudge) - expected for nudge in nudges]
        worst = np.reshape(rises, values.shape) * (values > 0)
        worst *= (0.3 * np.linalg.norm(values, axis=-1) / np.linalg.norm(worst, axis=-1))[..., None]
        expected = (expected + reference(kernel, terms, values + worst)) / 2

    views = {"adversary": adversary, "margin": 2.0, "epsilon": 0.3}
    config = ConfigDict({"views": views, "model": {"temperature": 0.15}})
    params = {"model": {"encoder": {"kernel": jnp.float32(kernel)}}}
    batch = Batch({"terms": terms, "values": jnp.float32(values)}, is_real=np.ones(6, bool))
    loss, _ = adversarial_loss(Projection(40, 8), config, params, None, batch, None)
    assert loss == pytest.approx(expected, rel=1e-4)
