import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adv_lm.lstm import recurrence
from tests.support import assert_close


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.02)])
def test_the_fast_passes_equal_autodiff_of_the_definition(platform, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    random = np.random.default_rng(0)
    shapes = [(12, 10, 200), (200,), (50, 200), (10, 50), (10, 50), (12, 10, 50), (12, 10, 50)]
    inputs, bias, matrix, *rest = (np.float32(random.normal(size=shape)) for shape in shapes)
    arguments = inputs, bias, (matrix / 7).astype(dtype), tuple(rest[:2])

    @functools.partial(jax.jit, static_argnums=0)
    def results(function, arguments):
        value, backward = jax.vjp(function, *arguments)
        return function(*arguments), value, backward(tuple(rest[2:]))

    expected = jax.tree.map(np.float32, results(recurrence.plain_lstm, arguments))
    assert_close(results(recurrence.lstm, arguments), expected, tolerance)
