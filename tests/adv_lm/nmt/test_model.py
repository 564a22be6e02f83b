import dataclasses
import functools
import itertools
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adv_core.state import ModelState
from adv_lm.adversary import Adversary
from adv_lm.data.rows import Examples, Packed, Rows
from adv_lm.data.store import Store
from adv_lm.nmt.beam_search import BeamSearch, LengthPenalty, likeliest
from adv_lm.nmt.model import Transformer
from adv_lm.nmt.objective import TranslationLoss
from adv_lm.nmt.translator import Translator
from adv_lm.transformer.attention import Attention
from adv_lm.transformer.blocks import Architecture
from tests.adv_lm.nmt import reference
from tests.adv_lm.reference import cross_entropy, float64, gradient, log_softmax
from tests.support import assert_close

EOS, BOS = 1, 2
WORDS, WRITABLE = 6, [3, 4, 5]
POST = Architecture(layers=2, width=4, feed_forward=3, heads=2)
PRE = dataclasses.replace(POST, layers=1, pre_norm=True)
SOURCES = [[3, 4, 5, 3, EOS], [5, EOS], [4, 4, EOS]]
TARGETS = [[4, 3, EOS], [3, 5, 5, 4, EOS], [EOS]]


@functools.cache
def weights(spec):
    rows, random = Rows(*np.zeros((4, 1, 1), int)), np.random.default_rng(3)
    model = Transformer(WORDS, spec, BOS)
    shapes = jax.eval_shape(model.init, jax.random.key(0), rows, rows)["params"]
    return jax.tree.map(lambda x: np.float32(0.8 * random.normal(size=x.shape)), shapes)


@functools.cache
def summed_loss(spec, r_drop=0.0, adversary=None, **changes):
    """The value and gradient on the pairs, packed into two rows beside an empty one."""
    packed = Packed(Examples(source=Store.of(SOURCES), target=Store.of(TARGETS)), np.arange(3), 8)
    assert len(packed) == 2
    batch = packed.batch(np.arange(2), 3)._replace(row_ids=np.arange(3))
    model = Transformer(WORDS, dataclasses.replace(spec, **changes), BOS)
    adversary = adversary or Adversary(alpha=0.3)
    loss = TranslationLoss(model, adversary, label_smoothing=0.1, r_drop=r_drop)
    (total, aux), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(
        weights(spec), ModelState(), batch, jax.random.key(0)
    )
    assert aux.count == sum(map(len, TARGETS))
    return total, gradients


def assert_same_loss(actual, expected, tolerance):
    flat = [
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(g)]) for _, g in (actual, expected)
    ]
    assert_close((actual[0], flat[0]), (expected[0], flat[1]), tolerance)


@pytest.mark.parametrize("spec", [POST, PRE], ids=["post-norm", "pre-norm"])
def test_packed_loss_and_gradients_match_an_independent_implementation_of_each_pair(spec):
    def formula(params):
        pairs = zip(SOURCES, TARGETS, strict=True)
        return sum(reference.loss(params, *pair, spec, alpha=0.3, smoothing=0.1) for pair in pairs)

    expected = formula(float64(weights(spec))), gradient(formula, weights(spec))
    assert_same_loss(summed_loss(spec), expected, 1e-4)


@pytest.mark.parametrize("r_drop", [0.0, 5.0])
def test_a_margin_is_a_constant_off_the_targets_logit(r_drop):
    def formula(params):
        total = 0
        for source, target in zip(SOURCES, TARGETS, strict=True):
            hidden = reference.hidden(params, source, target, PRE)
            arguments = hidden, params["embedding"], np.array(target), 0
            total += cross_entropy(*arguments, -1.5 * np.eye(WORDS)[target], 0.1).sum()
        return total

    expected = formula(float64(weights(PRE))), gradient(formula, weights(PRE))
    assert_same_loss(summed_loss(PRE, r_drop, Adversary(margin=1.5)), expected, 1e-4)


def test_r_drop_penalises_only_what_dropout_changes():
    assert_same_loss(summed_loss(PRE, r_drop=5.0), summed_loss(PRE), 1e-5)
    weak, strong = (summed_loss(PRE, r_drop=alpha, dropout=0.2)[0] for alpha in (1.0, 5.0))
    assert strong > weak + 0.1


@pytest.mark.slow
def test_rematerialising_keeps_the_dropout_masks_and_half_precision_stays_near():
    noisy = {"dropout": 0.2, "input_noise": 0.1}
    plain = summed_loss(PRE, **noisy)
    assert abs(plain[0] - summed_loss(PRE)[0]) > 0.01
    assert_same_loss(summed_loss(PRE, **noisy, rematerialise=True), plain, 1e-5)
    half = summed_loss(PRE, **noisy, dtype=jnp.bfloat16)
    assert half[0] != plain[0]
    assert_same_loss(half, plain, 0.1)


def padded(sources, length):
    tokens = np.array([[*source, *[5] * (length - len(source))] for source in sources])
    positions = np.tile(np.arange(length), (len(sources), 1))
    is_token = positions < [[len(source)] for source in sources]
    return Rows(tokens, np.int32(is_token), positions, is_token)


def test_every_query_sees_a_key_even_where_only_one_side_has_padding_or_a_row_is_empty():
    source, target = padded([[3, 4, EOS], [EOS], []], 3), padded([[EOS], [3, 4, EOS], []], 3)
    apply = functools.partial(Transformer(WORDS, PRE, BOS).apply, {"params": weights(PRE)})

    @jax.jit
    def masks():
        found = []

        def record(method, arguments, keywords, context):
            if isinstance(context.module, Attention) and context.method_name == "__call__":
                found.append(arguments[-1])
            return method(*arguments, **keywords)

        with nn.intercept_methods(record):
            apply(source, target)
        return found

    assert [bool(mask.any(axis=-1).all()) for mask in masks()] == [True] * 3


def next_log_p(source, prefix, spec=POST):
    params = float64(weights(spec))
    return log_softmax(reference.hidden(params, source, [*prefix, 0], spec) @ params["embedding"].T)


@pytest.mark.parametrize("spec", [POST, PRE], ids=["post-norm", "pre-norm"])
def test_cached_decoding_equals_the_full_forward_pass_as_beams_change_places(spec):
    apply = functools.partial(Transformer(WORDS, spec, BOS).apply, {"params": weights(spec)})
    advance = jax.jit(functools.partial(apply, method="advance"))
    cache = jax.jit(lambda: apply(padded(SOURCES, 7), 8, method="begin"))()
    random = np.random.default_rng(0)
    inputs, mask = np.full((3, 2, 5), BOS), np.zeros((3, 2, 8), bool)
    slots = np.array([random.permutation(8).reshape(2, 4) for _ in SOURCES])
    for step in range(4):
        mask = mask | (slots[..., [step]] == np.arange(8))
        logits, cache = advance(cache, inputs[..., step], np.full(3, step), slots[..., step], mask)
        for column, (row, beam) in enumerate(np.ndindex(3, 2)):
            expected = next_log_p(SOURCES[row], inputs[row, beam, 1 : step + 1], spec)[-1]
            assert_close(log_softmax(np.asarray(logits)[:, column]), expected, 1e-4)
        parents = random.integers(2, size=(3, 2, 1))
        inputs, mask = (np.take_along_axis(x, parents, 1) for x in (inputs, mask))
        inputs[..., step + 1] = random.choice(WRITABLE, (3, 2))


def search(sources, limits, beams, results=1, penalty=(0.0, 1.0), specs=(POST,)):
    """The translator's own search, with a length limit for each source."""
    is_writable = np.isin(np.arange(WORDS), [EOS, *WRITABLE])
    subwords = SimpleNamespace(is_writable=is_writable, start_id=BOS, eos_id=EOS)
    models = tuple(Transformer(WORDS, spec, BOS) for spec in specs)
    arguments = models, tuple(map(weights, specs)), subwords, "en", 16, 1.0, LengthPenalty(*penalty)

    class Limited(Translator):
        def _limit(self, source_length):
            return np.take(limits, source_length, mode="clip")

    found = Limited(*arguments)._search(list(map(tuple, sources)), beams, results)
    found = [found[tuple(source)] for source in sources]
    tokens = [[row[: row.index(EOS)] for row in one.tokens.tolist()] for one in found]
    return tokens, np.array([one.scores for one in found])


def plain_beam_search(source, limit, beams, results, specs):
    """Beam search of one sentence in float64, with no cache and no early stop."""
    alive, finished = [(0.0, [])], []
    for length in range(1, limit + 1):
        words = WRITABLE * (length < limit) + [EOS] * (length > 1)
        longer = []
        for log_p, tokens in alive:
            p = np.mean([np.exp(next_log_p(source, tokens, spec)[-1]) for spec in specs], axis=0)
            longer += [(log_p + np.log(p[word]), [*tokens, word]) for word in words]
        kept = sorted(longer, reverse=True)[:beams]
        alive = [(log_p, tokens) for log_p, tokens in kept if tokens[-1] != EOS]
        finished += [(log_p / length, tokens[:-1]) for log_p, tokens in kept if tokens[-1] == EOS]
    return sorted(finished, reverse=True)[:results]


@pytest.mark.parametrize(
    ("beams", "results", "specs"),
    [(1, 1, (POST,)), (3, 2, (POST, PRE))],
    ids=["greedy", "ensemble"],
)
def test_a_queue_of_sentences_gets_what_plain_beam_search_gives_each(
    beams, results, specs, monkeypatch
):
    monkeypatch.setattr("adv_lm.nmt.translator._CPU_BATCH", 4 * beams)  # four rows
    sources = [[*words, EOS] for n in (1, 2, 3) for words in itertools.product(WRITABLE, repeat=n)]
    limits = [0, 0, 3, 8, 5, 8]  # by the source's length
    tokens, scores = search(sources, limits, beams, results, specs=specs)
    for row, source in enumerate(sources):
        expected = plain_beam_search(source, limits[len(source)], beams, results, specs)
        assert tokens[row] == [own for _, own in expected]
        assert_close(scores[row], np.array([score for score, _ in expected]), 1e-4)


def test_a_sentence_whose_beams_outgrow_the_cache_is_searched_again(monkeypatch):
    monkeypatch.setattr("adv_lm.nmt.translator._usual_slots", lambda *_: 4)
    tokens, _ = search(SOURCES, [0, 6], 3, 2)
    for found, source in zip(tokens, SOURCES, strict=True):
        assert found == [own for _, own in plain_beam_search(source, 6, 3, 2, (POST,))]


@pytest.mark.parametrize(("offset", "power"), [(0.0, 0.0), (0.0, 1.0), (5.0, 0.6), (0.0, 2.0)])
def test_a_wide_beam_finds_the_exhaustive_optimum_and_its_runners_up(offset, power):
    everything = [list(t) for n in (1, 2, 3) for t in itertools.product(WRITABLE, repeat=n)]
    tokens, scores = search(SOURCES, [0, 4], 36, 3, (offset, power))
    for row, source in enumerate(SOURCES):
        exact = np.array(
            [
                next_log_p(source, t)[range(len(t) + 1), [*t, EOS]].sum()
                / ((offset + len(t) + 1) / (offset + 1)) ** power
                for t in everything
            ]
        )
        best = np.argsort(-exact)[:3]
        assert tokens[row] == [everything[index] for index in best]
        assert_close(scores[row], exact[best], 1e-4)


@pytest.mark.parametrize(("words", "beams"), [(6, 6), (401, 1), (401, 5), (3001, 100)])
def test_top_k_by_blocks_is_a_stable_sort_even_among_ties_and_banned_words(words, beams):
    random = np.random.default_rng(0)
    logits = np.float32(random.integers(words // 3, size=(3, beams, words)))
    logits[0], logits[1] = random.normal(size=(beams, words)), np.sort(logits[1])
    before, is_allowed = np.float32(random.integers(3, size=(3, beams))), np.arange(words) % 5 > 0
    sums, parents, chosen = jax.jit(likeliest)(logits.reshape(-1, words).T, is_allowed, before)
    everything = np.where(is_allowed, logits + before[..., None], -np.inf).reshape(3, -1)
    expected = np.argsort(-everything, axis=1, kind="stable")[:, :beams]
    np.testing.assert_array_equal(words * parents + chosen, expected)
    np.testing.assert_array_equal(sums, np.take_along_axis(everything, expected, axis=1))


def test_the_search_stops_once_nothing_alive_can_win():
    steps_taken = []

    def advance(cache, tokens, steps, slots, mask):
        jax.debug.callback(steps_taken.append, steps)
        return 20.0 * jax.nn.one_hot(jnp.where(tokens[0] == BOS, 3, EOS), WORDS).T, cache

    search = BeamSearch(rows=1, beams=3, results=1, steps=50, slots=150, start_id=BOS, eos_id=EOS)
    arguments = jnp.array([50]), jnp.ones(WORDS, bool), LengthPenalty(0.0, 1.0)
    found, _ = jax.jit(functools.partial(search, lambda _: (), advance))(*arguments)
    jax.effects_barrier()
    assert found.tokens[0, 0, :2].tolist() == [3, EOS]
    assert len(steps_taken) == 2
