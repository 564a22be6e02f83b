import shutil

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adv_core import load_run, train
from adv_core.evaluation import Score
from adv_lm.language import dynamic, evaluation, neural_cache
from adv_lm.language.evaluation import evaluate
from adv_lm.language.neural_cache import Predictions, Settings, with_cache
from tests.adv_lm.language.test_evaluation import MODEL, PARAMS, stream
from tests.adv_lm.language.test_model import read


def example(tokens, width=8, words=30, seed=0):
    """A uniform model, on a text in which the vector gives the word away four times in five."""
    random = np.random.default_rng(seed)
    kinds = random.integers(words, size=tokens)
    hidden = random.normal(size=(words, width))[kinds] + 0.3 * random.normal(size=(tokens, width))
    targets = np.where(random.random(tokens) < 0.8, kinds, random.integers(words, size=tokens))
    return Predictions(np.full(tokens, -np.log(words), np.float32), np.float32(hidden), targets)


def batches(text, length):
    starts = range(0, len(text.targets), length)
    return [Predictions(*(x[start : start + length] for x in text)) for start in starts]


def evaluate_with_cache(batches, settings):
    return [evaluation.score_of_mean([log_p]) for log_p in with_cache(batches, settings)]


def true_loss(text, size, sharpness, weight):
    hidden, p = np.float64(text.hidden), np.exp(np.float64(text.log_p))
    similarity = hidden @ hidden.T
    for t in range(1, len(p)):
        past = slice(max(0, t - size), t)
        logits = sharpness * similarity[t, past]
        votes = np.exp(logits - logits.max())
        cached = votes[text.targets[past] == text.targets[t]].sum() / votes.sum()
        p[t] = (1 - weight) * p[t] + weight * cached
    return -np.log(p).mean()


@settings(max_examples=10)
@given(st.sampled_from([1, 7, 50]), st.floats(0, 30), st.floats(0, 0.9), st.integers(0, 99))
def test_the_cache_follows_the_papers_formula_across_batches(size, sharpness, weight, seed):
    text = example(30, words=5, seed=seed)
    score, _ = evaluate_with_cache(batches(text, 10), Settings(size, sharpness, weight))
    assert score.tokens == 30
    assert score.loss == pytest.approx(true_loss(text, size, sharpness, weight), rel=1e-4)


def test_the_formula_holds_at_the_published_size():
    text, published = example(4550, width=400, words=2000), Settings(3785, 0.662, 0.1279)
    text = text._replace(hidden=text.hidden / 6)
    loss = evaluate_with_cache(batches(text, 100), published)[0].loss
    assert loss == pytest.approx(true_loss(text, *published), rel=1e-6)


def test_tuning_finds_the_same_gain_at_any_scale_and_no_cache_for_noise():
    text = example(400)
    large = text._replace(hidden=128 * text.hidden)
    best, best_large = (neural_cache.tune(batches(one, 100)) for one in (text, large))
    assert true_loss(text, *best) < 0.7 * np.log(30)
    assert best_large == pytest.approx(best._replace(sharpness=best.sharpness / 128**2))
    assert neural_cache.tune(batches(text._replace(targets=np.arange(400)), 100)).weight == 0


def test_the_score_without_the_cache_is_that_of_plain_or_dynamic_evaluation():
    text, cache, rest = stream(237), Settings(7, 1.0, 0.3), (None, neural_cache.predictions)
    plain = list(evaluation.StaticModel(MODEL, PARAMS).measure(text, *rest))
    _, without = evaluate_with_cache(plain, cache)
    assert without == pytest.approx(evaluate(MODEL, PARAMS, text, 1, None))
    assert evaluate_with_cache(plain, cache._replace(weight=0.0))[0] == without
    inputs = np.append(0, text[:-1])[None]
    hidden = read(MODEL, PARAMS, inputs, MODEL.initial_state(1)).last_layer[0]
    np.testing.assert_allclose(np.concatenate([b.hidden for b in plain]), hidden, atol=1e-5)

    statistics = jax.tree.map(np.ones_like, PARAMS)
    adapting = dynamic.DynamicModel(MODEL, PARAMS, statistics, dynamic.Settings(0.5, 0.1, 1))
    _, adapted = evaluate_with_cache(adapting.measure(text, *rest), cache)
    assert adapted == pytest.approx(adapting.evaluate(text, None))


def test_a_recipe_ends_with_the_cache_which_then_needs_no_corpus(tiny, corpus, tmp_path):
    text = tmp_path / "text.txt"
    text.write_bytes(corpus.read_bytes())
    keys = {"cache__enabled": True, "dynamic__enabled": True, "dynamic__tune": False}
    run = train(tiny(data__path=str(text), **keys), tmp_path / "run")
    results = run.results
    assert results["valid_dynamic_cache_perplexity"] <= 1.0001 * results["valid_dynamic_perplexity"]
    assert results["test_cache_perplexity"] == run.evaluate(cache=True)["perplexity"]
    both = run.evaluate(cache=True, dynamic=True)
    assert results["test_dynamic_cache_perplexity"] == both["perplexity"]
    alone = run.evaluate(dynamic=True)["perplexity"]
    assert results["test_dynamic_perplexity"] == pytest.approx(alone, rel=1e-6)
    text.unlink()
    reopened = load_run(tmp_path / "run")
    assert reopened.evaluate("the ferry", cache=True)["cache"] == results["cache_settings"]
    assert reopened.evaluate("the ferry", cache=True, dynamic=True)["cache"] == both["cache"]


@pytest.fixture
def run(trained, tmp_path):
    """A copy of the shared run, with nothing tuned."""
    ignored = shutil.ignore_patterns("*cache_settings*", "dynamic_*")
    return load_run(shutil.copytree(trained.workdir, tmp_path / "run", ignore=ignored))


def test_settings_that_ruin_the_model_cost_at_most_one_percent(run, monkeypatch):
    monkeypatch.setattr(neural_cache, "tune", lambda _: Settings(250, 1.0, 0.99))
    monkeypatch.setattr(dynamic.DynamicModel, "evaluate", lambda *x: Score(np.nan, len(x[1])))
    run.config.dynamic.rate = 10.0
    for text in ("the", "dawn at façade a sketches keeper the ."):
        plain = run.evaluate(text)["perplexity"]
        for is_dynamic, has_cache in [(True, False), (False, True), (True, True)]:
            adapted = run.evaluate(text, dynamic=is_dynamic, cache=has_cache)
            assert adapted["perplexity"] < 1.01 * plain
            assert adapted.get("without_cache", adapted)["perplexity"] < 1.01 * plain


@pytest.mark.parametrize(("tune_tokens", "passes"), [(10**6, 1), (50, 2)])
def test_text_that_tuned_the_cache_is_scored_without_a_second_pass(
    run, monkeypatch, tune_tokens, passes
):
    run.config.cache.tune_tokens = tune_tokens
    measure, lengths = evaluation.StaticModel.measure, []

    def counted(model, stream, *rest):
        lengths.append(len(stream))  # only once the pass is read
        yield from measure(model, stream, *rest)

    monkeypatch.setattr(evaluation.StaticModel, "measure", counted)
    first = run.evaluate(split="valid", cache=True)
    assert len(lengths) == passes
    assert first == run.evaluate(split="valid", cache=True)
