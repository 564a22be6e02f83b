"""A prompt that stops inside what would be a token in mid-text."""

import collections

import jax
import numpy as np
import pytest

from adv_lm.gpt.body import Transformer
from adv_lm.language import evaluation
from adv_lm.language.model import LanguageModel
from adv_lm.language.sampling import Sampler, _joint_log_probabilities, continue_texts
from adv_lm.lstm.body import LSTM
from adv_lm.tokenizers.byte_pairs import BytePairs

PAIRS = BytePairs.fit(["the theme then thaws , the end"], 270).for_corpus(has_records=True)
SIZES = (("context", 8), ("feed_forward", 8), ("heads", 1), ("layers", 1))
MODELS = {
    "lstm": LanguageModel(LSTM, len(PAIRS), 8, (8,)),
    "transformer": LanguageModel(Transformer, len(PAIRS), 8, (), options=SIZES),
}


def random_params(model):
    shapes, random = (
        jax.eval_shape(model.initial_params, jax.random.key(0)),
        np.random.default_rng(0),
    )
    return jax.tree.map(lambda x: random.normal(0, 0.4, x.shape).astype(np.float32), shapes)


def log_p(model, params, lines):
    lines = [np.array(ids, np.int32) for ids in lines]
    measure = evaluation.log_probabilities
    return [
        x.sum() for x in evaluation.measure_lines(model, params, lines, measure, PAIRS.start_id)
    ]


@pytest.mark.parametrize("prompt", ["the ", "the th", "t", "end\n\n", "the 語", "a<|endoftext|>"])
def test_every_ending_spells_the_prompt_and_mid_text_tokens_are_among_them(prompt):
    endings = PAIRS.endings(prompt)
    covers = {(*before, token) for before, last, _ in endings for token in last}
    assert all(PAIRS.decode(cover).startswith(prompt) for cover in covers)
    for rest in ("", "e end", "theme"):
        (ids,) = PAIRS.encode_open([prompt + rest])
        assert any(tuple(ids[:length]) in covers for length in range(1, len(ids) + 1))


@pytest.mark.parametrize("body", MODELS)
@pytest.mark.parametrize("shared", [0, 6, 11])
def test_endings_are_weighed_as_evaluation_would_across_a_sliding_window(body, shared):
    model, start = MODELS[body], list(range(40, 40 + shared))
    params, tails = random_params(model), [[], [3], [5, 6, 7]]
    contexts = [(PAIRS.start_id, *start, *tail) for tail in tails]
    ours = np.array([row[9] for row in _joint_log_probabilities(model, params, contexts)])
    expected = np.array(log_p(model, params, [[*start, *tail, 9] for tail in tails]))
    np.testing.assert_allclose(ours - ours[0], expected - expected[0], atol=1e-4)


def test_a_half_word_is_finished_as_often_as_the_model_says():
    model, prompt = MODELS["lstm"], "the the"
    params, random = random_params(model), np.random.default_rng(0)
    covers = [(*before, token) for before, last, _ in PAIRS.endings(prompt) for token in last]
    weights = np.exp(log_p(model, params, covers))
    expected = collections.Counter()
    for cover, weight in zip(covers, weights / weights.sum(), strict=True):
        expected[PAIRS.decode(cover).removeprefix(prompt)] += weight
    sampler = Sampler(banned=tuple(range(256)))  # so that "n" can only come from the prompt's token
    drawn = continue_texts(model, params, PAIRS, [prompt] * 300, 1, sampler, [random] * 300)
    for rest in ("me", "n"):
        assert expected[rest] > 0.1
        assert drawn.count(prompt + rest) / 300 == pytest.approx(expected[rest], abs=0.08)
