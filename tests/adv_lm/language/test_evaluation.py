import jax
import numpy as np
import pytest

from adv_core.evaluation import Score
from adv_lm.language import dynamic
from adv_lm.language.adaptation import hedged
from adv_lm.language.data.text import Stream
from adv_lm.language.evaluation import evaluate
from adv_lm.language.model import LanguageModel
from adv_lm.lstm.body import LSTM
from tests.adv_lm import reference
from tests.adv_lm.language.test_model import example, read
from tests.support import assert_close, assert_same_bits

MODEL = LanguageModel(LSTM, 6, 2, (2,), experts=2)
PARAMS = example(MODEL)[0]


def stream(tokens):
    return Stream(np.random.default_rng(1).integers(6, size=tokens), np.arange(6, dtype=np.int32))


def columns_of(text, columns):
    """Inputs and targets, for a stream that divides evenly."""
    return np.append(0, text[:-1]).reshape(columns, -1), text[:].reshape(columns, -1)


def zeros(rows):
    return reference.float64(MODEL.initial_state(rows))


@pytest.mark.parametrize(("tokens", "columns", "devices"), [(237, 1, 1), (345, 3, 1), (345, 3, 8)])
def test_evaluation_equals_one_unbroken_pass(tokens, columns, devices, use_devices):
    use_devices(devices)
    text = stream(tokens)
    score = evaluate(MODEL, PARAMS, text, columns, None)
    expected = reference.language_model_loss(PARAMS, *columns_of(text, columns), zeros(columns))
    assert score.tokens == tokens
    assert score.perplexity == pytest.approx(np.exp(expected), rel=1e-6)


def test_a_stream_that_does_not_divide_loses_no_token_and_a_cap_shows_in_the_count():
    assert evaluate(MODEL, PARAMS, stream(346), 3, None).tokens == 346
    assert evaluate(MODEL, PARAMS, stream(346), 3, 1).tokens == 300


def test_gradient_statistics_are_the_root_mean_square_over_windows_of_five():
    text = stream(1000)
    inputs, targets = columns_of(text, 100)
    carried = reference.float64(read(MODEL, PARAMS, inputs[:, :5], MODEL.initial_state(100)).state)
    first, second = (
        reference.gradient(
            lambda p, t=t, s=s: reference.language_model_loss(p, inputs[:, t], targets[:, t], s),
            PARAMS,
        )
        for t, s in [(slice(0, 5), zeros(100)), (slice(5, 10), carried)]
    )
    expected = jax.tree.map(lambda a, b: np.sqrt((a * a + b * b) / 2), first, second)
    assert_close(dynamic.gradient_statistics(MODEL, PARAMS, text, None), expected, 1e-4)


@pytest.mark.parametrize("bias_factor", [1, 8])
def test_dynamic_evaluation_follows_the_published_update(bias_factor):
    """The paper's form has sums where ours has means; the settings convert as the docs say."""
    text, batches, (rate, decay, floor) = stream(23), 9, (0.05, 4.0, 0.01)
    ours = dynamic.gradient_statistics(MODEL, PARAMS, stream(1000), None)
    roots = jax.tree.map(lambda r: np.float64(r) * batches**0.5, ours)
    tensors = jax.tree.leaves(roots)
    pulls = jax.tree.map(lambda r: np.minimum(r / sum(map(np.mean, tensors)), 1 / decay), roots)
    assert any(np.any(pull == 1 / decay) for pull in jax.tree.leaves(pulls))

    rates = jax.tree.map(lambda _: rate, PARAMS) | {"output_bias": rate * bias_factor}
    params, state, total = reference.float64(PARAMS), zeros(1), 0
    for inputs, targets in zip(*(np.hsplit(x, range(5, 23, 5)) for x in columns_of(text, 1))):  # noqa: B905

        def loss(p, inputs=inputs, targets=targets, state=state):
            return reference.language_model_loss(p, inputs, targets, state)

        total += loss(params) * inputs.size
        features = read(MODEL, params, inputs, jax.tree.map(np.float32, state))
        state = reference.float64(features.state)
        params = jax.tree.map(
            lambda p, p0, d, g, r, rate: p + decay * d * (p0 - p) - rate * g / (r + floor),
            *(params, PARAMS, pulls, reference.gradient(loss, params), roots, rates),
        )

    settings = dynamic.Settings(rate / batches**0.5, decay / len(tensors), floor / batches**0.5)
    settings = settings._replace(bias_factor=bias_factor)
    score = dynamic.DynamicModel(MODEL, PARAMS, ours, settings).evaluate(text, None)
    assert score.tokens == 23
    assert score.loss == pytest.approx(total / 23, rel=1e-5)


def test_dynamic_evaluation_scores_each_token_before_learning_from_it():
    params = jax.device_put(PARAMS)
    statistics, settings = jax.tree.map(np.ones_like, PARAMS), dynamic.Settings(2.0, 0.0, 1.0)

    def loss(*tokens):
        text = Stream(np.array(tokens), np.arange(6, dtype=np.int32))
        score = dynamic.DynamicModel(MODEL, params, statistics, settings).evaluate(text, None)
        return score.loss * score.tokens

    # Had it peeked, every possible last word would gain, and their chances would sum to over 1.
    past = [3, 3, 3, 3, 3, 3, 1]
    chances = [np.exp(loss(*past) - loss(*past, word)) for word in range(6)]
    assert sum(chances) == pytest.approx(1, abs=1e-4)
    assert loss(*[3] * 10) - loss(*[3] * 5) < loss(*[3] * 5) / 2
    assert_same_bits(params, PARAMS)


@pytest.mark.parametrize(("rate", "is_scaled"), [(1e-4, False), (1.0, True)])
def test_a_step_is_bounded_for_weights_that_training_never_moved_and_as_a_whole(rate, is_scaled):
    text, settings = stream(10), dynamic.Settings(rate, 0.0, 1e-6)
    inputs, targets = columns_of(text, 1)

    def first_loss(params):
        return reference.language_model_loss(params, inputs[:, :5], targets[:, :5], zeros(1))

    gradient = reference.gradient(first_loss, PARAMS)
    step = jax.tree.map(lambda g: rate * np.clip(g / 1e-6, -4000, 4000), gradient)
    gain = 5 * sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, step)))
    assert (gain > 150) == is_scaled
    params = jax.tree.map(lambda p, s: p - s * min(1, 150 / gain), PARAMS, step)
    state = reference.float64(read(MODEL, PARAMS, inputs[:, :5], MODEL.initial_state(1)).state)
    second_loss = reference.language_model_loss(params, inputs[:, 5:], targets[:, 5:], state)

    statistics = jax.tree.map(lambda p: np.full_like(p, 1e-20), PARAMS)
    score = dynamic.DynamicModel(MODEL, PARAMS, statistics, settings).evaluate(text, None)
    assert score.loss == pytest.approx((first_loss(PARAMS) + second_loss) / 2, rel=1e-3)


@pytest.mark.parametrize("tokens", [1, 6, 500])
@pytest.mark.parametrize("skill", [1e-9, 1, 1.9])
def test_a_hedged_score_is_that_of_mixing_token_by_token_and_within_one_percent(tokens, skill):
    chances = np.random.default_rng(0).uniform(0.1, 0.5, size=(tokens, 2)) * [1, skill]
    posterior, total = np.array([100, 1]) / 101, 0
    for pair in chances:
        total -= np.log(posterior @ pair)
        posterior = posterior * pair / (posterior @ pair)
    base, adapted = (Score(loss, tokens) for loss in -np.log(chances).mean(axis=0))
    assert hedged(base, adapted) == pytest.approx((total / tokens, tokens))
    assert hedged(base, adapted).perplexity <= 1.01 * base.perplexity


def test_the_search_backs_away_from_settings_that_diverge():
    best = dynamic.search(lambda s: np.nan if s.rate > 0.5 else -s.rate, dynamic.Settings(1, 1, 1))
    assert best.rate == 0.5
