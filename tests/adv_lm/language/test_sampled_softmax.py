import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adv_core import train
from adv_lm.language.sampled_softmax import draw, inclusion_chances, sampled_cross_entropy
from tests.adv_lm import reference
from tests.adv_lm.language.test_task import phases_of
from tests.support import assert_close, assert_same_run, logged


def zipf(vocab_size):
    return np.random.default_rng(0).permutation(50_000 // np.arange(1, vocab_size + 1))


def head(tokens, width, vocab_size):
    random = np.random.default_rng(1)
    shapes = (tokens, width), (vocab_size, width), (vocab_size,)
    arrays = [np.float32(random.normal(scale=width**-0.25, size=shape)) for shape in shapes]
    return arrays, random.integers(vocab_size, size=tokens)


@functools.partial(jax.jit, static_argnames=("dtype", "margin"))
def ours(arrays, targets, negatives, dtype=jnp.float32, margin=0.0):
    return sampled_cross_entropy(*arrays[:2], targets, 0.1, negatives, arrays[2], dtype, margin)


def by_definition(arrays, targets, negatives, margin=0.0):
    """The full softmax, with a bias that weighs the sampled words and all but removes the rest."""
    hidden, embedding, bias = arrays
    shift = np.full((len(targets), len(bias)), -1e4)
    shift[:, negatives.ids] = -negatives.log_chances
    shift[np.arange(len(targets)), targets] = -margin
    return reference.cross_entropy(hidden, embedding, targets, 0.1, bias + shift)


@given(st.lists(st.integers(0, 10**9), min_size=2, max_size=300), st.data())
def test_a_sample_has_its_size_and_no_word_twice(counts, data):
    size = data.draw(st.integers(2, len(counts)))
    chances = inclusion_chances(np.array(counts), size)
    assert chances.sum() == pytest.approx(size)
    assert np.all((chances > 0) & (chances <= 1))
    assert np.all(np.diff(chances[np.argsort(counts)]) >= 0)
    ids = draw(chances, np.random.default_rng(size)).ids
    assert len(ids) == len(set(ids)) == size


def test_each_word_is_drawn_at_its_chance_so_the_normaliser_has_no_bias():
    chances, random = inclusion_chances(zipf(500), 100), np.random.default_rng(0)
    weights = np.zeros(500)
    for _ in range(20_000):
        ids, log_chances = draw(chances, random)
        weights[ids] += np.exp(-log_chances) / 20_000
    assert weights == pytest.approx(1, abs=0.1)
    assert weights.mean() == pytest.approx(1, abs=5e-3)


def test_the_loss_is_its_definitions_at_a_real_size():
    arrays, targets = head(200, 256, 10_000)
    negatives = draw(inclusion_chances(zipf(10_000), 1024), np.random.default_rng(0))
    assert 0 < np.isin(targets, negatives.ids).sum() < 200
    expected = by_definition(reference.float64(arrays), targets, negatives)
    assert_close(ours(arrays, targets, negatives), expected)
    assert_close(ours(arrays, targets, negatives, jnp.bfloat16), expected, 2e-3)


def test_a_margin_is_a_constant_off_the_targets_logit():
    arrays, targets = head(9, 4, 12)
    negatives = draw(inclusion_chances(zipf(12), 5), np.random.default_rng(0))
    found = jax.jit(jax.grad(lambda x: ours(x, targets, negatives, margin=1.5).sum()))(arrays)
    wanted = reference.gradient(lambda x: by_definition(x, targets, negatives, 1.5).sum(), arrays)
    assert_close(found, wanted)


@pytest.mark.parametrize("size", [5, 12])
def test_the_gradients_are_its_definitions_and_a_whole_sample_is_the_full_softmax(size):
    arrays, targets = head(9, 4, 12)
    negatives = draw(inclusion_chances(zipf(12), size), np.random.default_rng(0))
    expected = reference.gradient(lambda x: by_definition(x, targets, negatives).sum(), arrays)
    assert_close(jax.jit(jax.grad(lambda x: ours(x, targets, negatives).sum()))(arrays), expected)
    full = reference.cross_entropy(*arrays[:2], targets, 0.1, arrays[2])
    assert np.allclose(ours(arrays, targets, negatives), full, atol=1e-5) == (size == 12)


@pytest.mark.parametrize(
    ("share", "words", "epochs"), [(0.0, 8, 0), (0.29, 8, 29), (0.995, 8, 99), (1.0, 999, 0)]
)
def test_only_the_first_share_of_the_epochs_is_sampled(share, words, epochs, tiny):
    config = tiny(epochs=100, sampled_softmax__share=share, sampled_softmax__words=words)
    task, (phase,) = phases_of(config)
    steps = range(task.windows.first_step(100))
    sampled = [step for step in steps if "negatives" in phase.batch_at(step).shared]
    assert sampled == list(range(task.windows.first_step(epochs)))


def test_a_mixture_trains_with_the_full_softmax(tiny):
    config = tiny(model__experts=2, sampled_softmax__share=1.0, sampled_softmax__words=8)
    _, (phase,) = phases_of(config)
    assert "negatives" not in phase.batch_at(0).shared


def test_a_share_of_under_one_epoch_samples_that_share_of_the_steps(tiny):
    config = tiny(epochs=1, sampled_softmax__share=0.5, sampled_softmax__words=8)
    task, (phase,) = phases_of(config)
    steps = task.windows.first_step(1)
    sampled = [step for step in range(steps) if "negatives" in phase.batch_at(step).shared]
    assert sampled == list(range((steps + 1) // 2))
    assert phase.steps_per_dispatch == 1


@pytest.mark.slow
def test_a_run_with_muon_resumes_exactly_and_is_the_same_on_any_devices(
    tiny, tmp_path, use_devices
):
    def config(**keys):
        sampling = {"sampled_softmax__share": 0.7, "sampled_softmax__words": 10}
        return tiny(optimizer__name="muon", **sampling, **keys)

    whole = train(config(), tmp_path / "whole")
    assert whole.results["valid_perplexity"] < 7  # of over 20 words
    train(config(max_steps=7), tmp_path / "parts")
    train(config(), tmp_path / "parts")
    assert_same_run(tmp_path / "parts", whole)
    use_devices(2)
    split = train(config(max_steps=5, micro_batch_size=3, shard_state=True), tmp_path / "split")
    losses = [[line["loss"] for line in logged(run.workdir)[:5]] for run in (split, whole)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
