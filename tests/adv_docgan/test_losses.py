import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from adv_docgan import losses
from tests.support import assert_close

X, Y, FAKE = np.float32(np.random.default_rng(0).normal(size=(3, 8, 3, 5)))


def both(x, y, fake):
    real, fake = losses.reconstruction_energy(x, y), losses.reconstruction_energy(fake, y)
    return losses.discriminator_loss(real, fake, 9.0) + 3 * losses.generator_loss(fake)


@pytest.mark.parametrize("how", ["jit", "vmap", "pmap", "shard_map"])
def test_values_and_gradients_match_the_formulas(how):
    mesh = {"mesh": Mesh(np.array(jax.devices()), ("d",)), "in_specs": P("d"), "out_specs": P("d")}
    function = getattr(jax, how)(both, **(mesh if how == "shard_map" else {}))
    if how == "shard_map":  # op by op, it would compile each for eight devices
        function = jax.jit(function)
    real, fake = (((np.float64(x) - Y) ** 2).sum(-1) for x in (X, FAKE))
    assert 0 < np.mean(fake < 9) < 1
    assert_close(function(X, Y, FAKE), real + np.maximum(0, 9 - fake) + 3 * fake)
    d_x, d_fake = 2 * (X - Y), 2 * (FAKE - Y) * (3 - (fake < 9))[..., None]
    gradients = jax.grad(lambda *xs: function(*xs).sum(), (0, 1, 2))(X, Y, FAKE)
    assert_close(gradients, (d_x, -d_x - d_fake, d_fake))


def test_the_mean_divides_by_the_words_and_bfloat16_sums_in_float32():
    ones = jnp.ones(1001, jnp.bfloat16)
    assert losses.reconstruction_energy(ones, 0 * ones) == np.float32(1001)
    assert losses.reconstruction_energy(ones, -ones, reduction="mean") == pytest.approx(4)


def test_a_mismatch_of_shapes_or_an_unknown_reduction_raises():
    with pytest.raises(ValueError, match="one shape"):
        losses.reconstruction_energy(X, Y[:1])
    with pytest.raises(ValueError, match="one shape"):
        losses.discriminator_loss(X, Y[..., :1], 1.0)
    with pytest.raises(ValueError, match="reduction"):
        losses.reconstruction_energy(X, Y, reduction="max")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_energies_are_summed_and_scaled_in_float32(dtype):
    energies = jnp.ones(5000, dtype)

    def total(margin):
        return losses.discriminator_loss(energies, energies, margin).sum()

    assert total(dtype(100)) == 100 * 5000
    assert jax.grad(total)(dtype(100)) == dtype(5000)
    scaled = jax.grad(lambda x: 2.0**16 * losses.generator_loss(x).mean())(energies)
    np.testing.assert_allclose(np.float64(scaled), 2**16 / 5000, rtol=0.01)
