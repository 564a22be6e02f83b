import jax
import numpy as np
import pytest
from scipy import stats

from adv_core.noise import Noise


def noise(seed=0, rows=range(200)):
    return Noise(jax.random.key(seed), np.array(rows))


@pytest.mark.parametrize(("kind", "law"), [("uniform", "uniform"), ("normal", "norm")])
def test_values_follow_their_law(kind, law):
    assert stats.kstest(np.ravel(getattr(noise(), kind)("a", (1000,))), law).pvalue > 0.001


def test_a_mask_drops_its_share_and_has_a_mean_of_one():
    mask = np.asarray(noise().shared_mask("a", 0.3, (400, 500)))
    assert np.unique(mask) == pytest.approx([0, 1 / 0.7])
    assert stats.binomtest(np.count_nonzero(mask), mask.size, 0.7).pvalue > 0.001


def test_neighbouring_places_rows_names_and_keys_are_independent():
    base = np.asarray(noise().uniform("a", (1024,)))
    others = [np.roll(base, shift, axis) for shift in (1, 2, 64) for axis in (0, 1)]
    others += [noise().uniform("b", (1024,)), noise(seed=1).uniform("a", (1024,))]
    for other in others:
        table, *_ = np.histogram2d(base.ravel(), np.ravel(other), bins=16)
        assert stats.chi2_contingency(table).pvalue > 0.001


def test_a_row_keeps_its_values_beside_any_other_rows_and_at_any_length():
    whole = np.asarray(noise().normal("a", (9, 4)))
    np.testing.assert_array_equal(noise(rows=[7, 3]).normal("a", (5, 4)), whole[[7, 3], :5])


def test_rows_given_twice_get_the_noise_of_the_source_and_then_of_its_fork():
    noise = Noise(jax.random.key(3), np.array([5, 0, 2]))
    for rate in (0.0, 0.5):
        apart = [x.mask("mask", rate, (4, 6)) for x in (noise, noise.fork("second"))]
        together = noise.with_fork("second").mask("mask", rate, (4, 6))
        np.testing.assert_array_equal(together, np.concatenate(apart))


def test_a_fork_is_independent_of_its_source_and_of_other_forks_but_not_of_its_row():
    noise = Noise(jax.random.key(0), np.arange(4))
    streams = noise, noise.fork("second"), noise.fork("third"), noise.fork("second").fork("second")
    draws = [stream.normal("x", (5000,)) for stream in streams]
    correlations = np.corrcoef(np.reshape(draws, (4, -1)))
    assert np.abs(correlations - np.eye(4)).max() < 4 / np.sqrt(20_000)
    last_row = Noise(noise.key, np.array([3])).fork("second")
    np.testing.assert_array_equal(last_row.normal("x", (5000,)), draws[1][3:])
