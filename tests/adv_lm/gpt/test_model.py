import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adv_core import UserError
from adv_core.devices.sharding import Layout, is_sharded
from adv_core.state import Batch, ModelState
from adv_lm.adversary import Adversary
from adv_lm.gpt.body import Transformer
from adv_lm.hub.gpt2 import GPT2
from adv_lm.language import checks, dynamic, evaluation, sampling
from adv_lm.language.data.text import Stream
from adv_lm.language.evaluation import evaluate
from adv_lm.language.model import LanguageModel
from adv_lm.language.objective import TrainingLoss
from adv_lm.language.sampling import Sampler, sample
from tests.adv_lm.gpt import reference
from tests.adv_lm.reference import cross_entropy


def example(words=11, width=8, layers=2, heads=2, context=8, scale=0.4):
    options = {"layers": layers, "heads": heads, "feed_forward": 4 * width, "context": context}
    model = LanguageModel(Transformer, words, width, (), options=tuple(options.items()))
    tensors = reference.random_tensors(words, width, layers, context, scale)
    return model, GPT2.our_params(tensors, layers), tensors


MODEL, PARAMS, TENSORS = example()
TEXT = np.random.default_rng(1).integers(11, size=23)


def visible(tokens, context=8):
    """What the next token is predicted from: all of them at first, then over half a window."""
    start = 0
    while len(tokens) - start > context:
        start += context // 2
    return tokens[start:]


def sliding_log_probabilities(text):
    tokens = [0, *text]
    return [
        reference.next_token(TENSORS, 2, visible(tokens[:end]))[-1, tokens[end]]
        for end in range(1, len(tokens))
    ]


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-4), (jnp.bfloat16, 0.03)])
def test_loss_and_gradients_match_float64_at_the_size_of_the_gpt_config(dtype, tolerance):
    model, params, tensors = example(words=1300, width=128, heads=4, context=128, scale=0.05)
    random = np.random.default_rng(2)
    tokens = random.integers(1300, size=(2, 129))
    rows = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": np.ones((2, 128), "f")}
    batch = Batch(rows, {"length": 128, "reset": False}, row_ids=np.arange(2))
    loss = TrainingLoss(model.clone(dtype=dtype), Adversary(margin=0.3))
    value, gradient = jax.jit(
        jax.value_and_grad(lambda p: loss(p, ModelState(()), batch, jax.random.key(0))[0])
    )(params)

    def formula(tensors):
        h = np.vstack([reference.hidden(tensors, 4, row[:-1]) for row in tokens])
        targets = tokens[:, 1:].ravel()
        bias = -0.3 * np.eye(1300)[targets]
        return cross_entropy(h, tensors["wte.weight"], targets, 0, bias).sum()

    assert value == pytest.approx(formula(tensors), rel=tolerance / 10)
    gradient = GPT2.their_tensors(jax.device_get(gradient), 2)
    for part in ("wte", "wpe", "ln_", "c_attn", "attn.c_proj", "mlp"):  # by the complex step
        ours = {name: gradient[f"transformer.{name}"] for name in tensors if part in name}
        steps = {name: np.sign(x) * random.random(x.shape) for name, x in ours.items()}
        moved = {name: x + 1e-30j * steps.get(name, np.zeros(1)) for name, x in tensors.items()}
        slope = sum(np.sum(steps[name] * x) for name, x in ours.items())
        assert slope == pytest.approx(formula(moved).imag * 1e30, rel=tolerance), part


def test_lines_longer_than_the_window_are_scored_through_a_sliding_one():
    lines = [TEXT[:length] for length in (23, 1, 8, 9, 12, 13)]
    scores = evaluation.measure_lines(MODEL, PARAMS, lines, evaluation.log_probabilities, 0)
    expected = sliding_log_probabilities(TEXT)
    for line, log_p in zip(lines, scores, strict=True):
        np.testing.assert_allclose(log_p, expected[: len(line)], atol=1e-4)


@pytest.mark.parametrize("length", [3, 8, 9, 23])
def test_evaluation_counts_each_token_once_with_the_same_window(length):
    text = Stream(TEXT[:length], np.arange(11, dtype=np.int32))
    score = evaluate(MODEL, PARAMS, text, 1, None)
    assert score.tokens == length
    assert score.loss == pytest.approx(-np.mean(sliding_log_probabilities(text[:])), rel=1e-5)


@pytest.mark.parametrize("prompt_length", [0, 5, 8, 20])
def test_sampling_from_the_cache_sees_what_evaluation_sees(prompt_length):
    tokens = [0, *TEXT[:prompt_length].tolist()]
    (drawn,) = sample(MODEL, PARAMS, [tokens], 20, Sampler(), [np.random.default_rng(3)])
    for gumbel in np.random.default_rng(3).gumbel(size=(20, 11)):
        tokens.append(np.argmax(reference.next_token(TENSORS, 2, visible(tokens))[-1] + gumbel))
    assert drawn == tokens[-20:]


@pytest.mark.parametrize("can_rewind", [True, False])
def test_each_prompt_of_a_batch_gets_the_sample_that_it_would_get_alone(can_rewind, monkeypatch):
    monkeypatch.setattr(Transformer, "can_rewind", can_rewind)
    monkeypatch.setattr("adv_lm.language.sampling._TOKENS_PER_CALL", 3)
    prompts = [[0, 5, *TEXT[:length].tolist()] for length in (9, 1, 4, 2, 1)]
    randoms = [np.random.default_rng(seed) for seed in range(len(prompts))]
    samples = sample(MODEL, PARAMS, prompts, 12, Sampler(stops=(9,)), randoms)
    for seed, (prompt, drawn) in enumerate(zip(prompts, samples, strict=True)):
        tokens = list(prompt)
        for gumbel in np.random.default_rng(seed).gumbel(size=(12, 11)):
            tokens.append(np.argmax(reference.next_token(TENSORS, 2, visible(tokens))[-1] + gumbel))
        new = [*tokens[-12:], 9]
        assert drawn == new[: new.index(9)]
    assert min(map(len, samples)) < max(map(len, samples))


def test_sharded_weights_give_the_same_samples(use_devices):
    use_devices(2)
    sharded, prompts = Layout(shard_state=True).place(PARAMS), [[0, 5, 3], [0, 4, 2, 7]]
    assert is_sharded(sharded)
    greedy, randoms = Sampler(temperature=0), 2 * [np.random.default_rng(0)]
    expected = sample(MODEL, PARAMS, prompts, 4, greedy, randoms)
    assert sample(MODEL, sharded, prompts, 4, greedy, randoms) == expected


def test_short_prompts_do_not_pay_for_a_long_one(monkeypatch):
    fill_in, shapes = sampling._fill_in, []

    def counted(model, params, tokens_BT, *rest):
        shapes.append(tokens_BT.shape)
        fill_in(model, params, tokens_BT, *rest)

    monkeypatch.setattr(sampling, "_fill_in", counted)
    prompts, greedy = [[0, *np.tile(TEXT, 40).tolist()], [0, 5]], Sampler(temperature=0)
    randoms = [np.random.default_rng(0)]
    samples = sample(MODEL, PARAMS, prompts, 4, greedy, 2 * randoms)
    assert shapes == [(1, 6), (1, 925)]
    assert samples == [sample(MODEL, PARAMS, [one], 4, greedy, randoms)[0] for one in prompts]


def test_a_body_with_a_window_but_no_cache_is_refused():
    class Forgetful(Transformer):
        def empty_cache(self, rows, length):
            return ()

    checks.check_cache(MODEL)
    with pytest.raises(UserError, match="Define empty_cache"):
        checks.check_cache(MODEL.clone(body=Forgetful))


def test_dynamic_evaluation_learns_from_a_token_only_after_scoring_it():
    statistics, settings = jax.tree.map(np.ones_like, PARAMS), dynamic.Settings(0.1, 0.0, 1.0)

    def loss(*tokens):
        text = Stream(np.array(tokens), np.arange(11, dtype=np.int32))
        score = dynamic.DynamicModel(MODEL, PARAMS, statistics, settings).evaluate(text, None)
        return score.loss * score.tokens

    past = [3] * 14
    chances = [np.exp(loss(*past) - loss(*past, word)) for word in range(11)]
    assert sum(chances) == pytest.approx(1, abs=1e-4)
    assert loss(*past) < -sum(sliding_log_probabilities(past)) - 1


def test_records_in_one_window_score_as_each_does_alone():
    records = [[3, 4, 0], [5, 0], [6, 7, 0]]
    text = Stream(np.concatenate(records), np.arange(11, dtype=np.int32), start_id=0)
    alone = [reference.log_probabilities(TENSORS, 2, [0, *record]) for record in records]
    expected = -np.concatenate(alone).mean()
    assert evaluate(MODEL.clone(record_start=0), PARAMS, text, 1, None).loss == pytest.approx(
        expected, rel=1e-5
    )
    assert evaluate(MODEL, PARAMS, text, 1, None).loss != pytest.approx(expected, rel=1e-3)
