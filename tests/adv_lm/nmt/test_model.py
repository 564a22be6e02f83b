import dataclasses
import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adv_core.state import ModelState
from adv_lm.adversary import Adversary
from adv_lm.data.rows import Examples, Packed, Rows
from adv_lm.data.store import Store
from adv_lm.nmt.beam_search import LengthPenalty, beam_search, top_k
from adv_lm.nmt.model import Transformer
from adv_lm.nmt.objective import TranslationLoss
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
            is_attention = isinstance(context.module, Attention)
            if is_attention and context.method_name in ("__call__", "extend"):
                found.append(arguments[-1])
            return method(*arguments, **keywords)

        with nn.intercept_methods(record):
            apply(source, target)
            cache = apply(source, 1, 1, method="begin")
            ancestors = np.zeros((3, 1, 1), int)
            apply(cache, np.full((3, 1), BOS), ancestors, jnp.int32(0), method="advance")
        return found

    assert [bool(mask.any(axis=-1).all()) for mask in masks()] == [True] * 6


def next_log_p(source, prefix, spec=POST):
    params = float64(weights(spec))
    return log_softmax(reference.hidden(params, source, [*prefix, 0], spec) @ params["embedding"].T)


@pytest.mark.parametrize("spec", [POST, PRE], ids=["post-norm", "pre-norm"])
def test_cached_decoding_equals_the_full_forward_pass_as_beams_change_places(spec):
    apply = functools.partial(Transformer(WORDS, spec, BOS).apply, {"params": weights(spec)})
    advance = jax.jit(functools.partial(apply, method="advance"))
    cache = jax.jit(lambda: apply(padded(SOURCES, 7), 2, 4, method="begin"))()
    random = np.random.default_rng(0)
    inputs, ancestors = np.full((3, 2, 5), BOS), np.full((3, 2, 4), -1)
    for step in range(4):
        ancestors[..., step] = [0, 1]
        logits, cache = advance(cache, inputs[..., step], ancestors, step)
        for row, beam in np.ndindex(3, 2):
            expected = next_log_p(SOURCES[row], inputs[row, beam, 1 : step + 1], spec)[-1]
            assert_close(log_softmax(np.asarray(logits[row, beam])), expected, 1e-4)
        parents = random.integers(2, size=(3, 2, 1))
        inputs, ancestors = (np.take_along_axis(x, parents, 1) for x in (inputs, ancestors))
        inputs[..., step + 1] = random.choice(WRITABLE, (3, 2))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _search(source, limits, penalty, beams, results):
    apply = functools.partial(Transformer(WORDS, POST, BOS).apply, {"params": weights(POST)})
    is_writable = np.isin(np.arange(WORDS), [EOS, *WRITABLE])
    advance, cache = (
        functools.partial(apply, method="advance"),
        apply(source, beams, 6, method="begin"),
    )
    return beam_search(
        advance,
        cache,
        limits,
        is_writable,
        penalty,
        beams=beams,
        results=results,
        steps=6,
        start_id=BOS,
        eos_id=EOS,
    )


def search(sources, limits, beams, results=1, penalty=(0.0, 1.0), length=5):
    weights(POST)
    found = _search(
        padded(sources, length), np.array(limits), LengthPenalty(*penalty), beams, results
    )
    tokens = [[row[: row.index(EOS)] for row in rows] for rows in found.tokens.tolist()]
    return tokens, np.asarray(found.scores)


def test_one_beam_is_greedy_search():
    def greedy(source, limit):
        tokens = []
        while len(tokens) < limit - 1:
            log_p = next_log_p(source, tokens)[-1]
            word = max(WRITABLE + [EOS] * bool(tokens), key=log_p.__getitem__)
            if word == EOS:
                break
            tokens.append(word)
        return [tokens]

    sources = [[*words, EOS] for words in itertools.product(WRITABLE, repeat=3)]
    limits = [2 + index % 5 for index in range(len(sources))]
    assert search(sources, limits, 1)[0] == list(map(greedy, sources, limits))


@pytest.mark.parametrize(("offset", "power"), [(0.0, 0.0), (0.0, 1.0), (5.0, 0.6), (0.0, 2.0)])
def test_a_wide_beam_finds_the_exhaustive_optimum_and_its_runners_up(offset, power):
    everything = [list(t) for n in (1, 2, 3) for t in itertools.product(WRITABLE, repeat=n)]
    tokens, scores = search(SOURCES, [4] * 3, 36, 3, (offset, power))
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


def test_a_translation_depends_on_neither_its_batch_nor_its_padding():
    limits = [3, 6, 5]
    tokens, scores = search([*SOURCES, []], [*limits, 0], 3, 2, length=9)
    assert np.all(scores[3] == -np.inf)
    for row, source in enumerate(SOURCES):
        alone = search([source], [limits[row]], 3, 2)
        assert alone[0] == [tokens[row]]
        assert_close(alone[1][0], scores[row])


@pytest.mark.parametrize(("size", "k"), [(6, 6), (401, 1), (401, 5), (30_001, 100)])
def test_top_k_by_blocks_is_a_stable_sort_even_among_ties_and_impossible_tokens(size, k):
    random = np.random.default_rng(0)
    rows = np.float32([random.normal(size=size), *random.integers(size // 3, size=(4, size))])
    rows[2, :-2], rows[3], rows[4] = -np.inf, -np.inf, np.sort(rows[4])
    values, places = jax.jit(top_k, static_argnums=1)(rows, k)
    expected = np.argsort(-rows, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(places, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(rows, expected, axis=1))


def test_the_search_stops_once_nothing_alive_can_win():
    steps_taken = []

    def advance(cache, tokens, ancestors, step):
        jax.debug.callback(steps_taken.append, step)
        return 20.0 * jax.nn.one_hot(jnp.where(tokens == BOS, 3, EOS), WORDS), cache

    found = beam_search(
        advance, None, np.array([50]), np.ones(WORDS, bool), LengthPenalty(0.0, 1.0),
        beams=3, results=1, steps=50, start_id=BOS, eos_id=EOS,
    )  # fmt: skip
    jax.effects_barrier()
    assert found.tokens[0, 0, :2].tolist() == [3, EOS]
    assert len(steps_taken) == 2
