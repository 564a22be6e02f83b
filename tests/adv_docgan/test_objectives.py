import functools
import itertools

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.preprocessing import normalize

from adv_core import Objective, TrainState
from adv_core.devices.sharding import Layout
from adv_core.noise import Noise
from adv_core.state import Batch, ModelState
from adv_core.step import make_step
from adv_docgan import models
from adv_docgan.data.batches import PackedBatches, Shuffled, ViewBatches
from adv_docgan.objectives import Game, contrastive_loss, docnade_loss
from tests.adv_lm.reference import float64, gradient
from tests.support import assert_close, assert_same_bits

KEY, WORDS, ROWS = jax.random.key(0), 6, 5
BAGS = np.float32(np.random.default_rng(0).random((ROWS, WORDS)) < 0.5)


def filled(module, *example):
    random, shapes = np.random.default_rng(1), jax.eval_shape(module.init, KEY, *example)["params"]
    return jax.tree.map(lambda x: np.float32(0.5 * random.normal(size=x.shape)), shapes)


@functools.partial(jax.jit, static_argnums=0)
def apply(module, params, *inputs):
    return module.apply({"params": params}, *inputs)


def encoded(model, x):
    code = x @ model["encoder"]["kernel"] + model["encoder"]["bias"]
    return np.where(code.real > 0, code, 0.2 * code)


def energy(model, x, keep):
    code = encoded(model, x * keep)
    return ((x - code @ model["decoder"]["kernel"] - model["decoder"]["bias"]) ** 2).sum(axis=1)


def generated(weights, x):
    for i in range(2):
        x = x @ weights[f"layer_{i}"]["kernel"] + weights[f"layer_{i}"]["bias"]
        x = (x - x.mean(axis=0)) / np.sqrt(((x - x.mean(axis=0)) ** 2).mean(axis=0) + 1e-3)
        x = x * weights.get(f"scale_{i}", 1) + weights[f"shift_{i}"]
        x = np.where(x.real > 0, x, 0)
    return 1 / (1 + np.exp(-x @ weights["output"]["kernel"] - weights["output"]["bias"]))


@pytest.mark.parametrize(
    ("margin", "pull_away", "devices", "scaled"),
    [(100.0, 0, 1, False), (0.0, 9, 1, True), (100.0, 9, 8, False)],
)
def test_one_step_is_glovers_and_each_player_leaves_the_other_untouched(
    margin, pull_away, devices, scaled, monkeypatch, use_devices
):
    use_devices(devices)
    monkeypatch.setattr(models, "_GENERATOR_LAYERS", (3, 3))
    autoencoder = models.Autoencoder(WORDS, 2, 0.2)
    settings = "generator", False, margin, 0.4, True, pull_away
    network = models.Generator(WORDS, learned_scale=scaled)
    game = Game(autoencoder, network.clone(sharded=True), *settings)
    params = {
        "model": filled(autoencoder, BAGS),
        "generator": filled(network, np.zeros((ROWS, 50)), np.ones(ROWS, bool)),
    }
    assert ("scale_0" in params["generator"]) == scaled
    players = [
        Objective(game.discriminator_loss, optax.sgd(0.1), ("model",)),
        Objective(game.generator_loss, optax.sgd(0.1), ("generator",), "generator_loss"),
    ]

    def after(objectives):
        state = TrainState.create(jax.random.key(0), params, ModelState(), objectives)
        return make_step(objectives, Layout())(state, Layout().shard(Batch({"bags": BAGS})))[
            0
        ].params

    def draws(turn):
        noise = Noise(jax.random.fold_in(jax.random.fold_in(KEY, 0), turn), np.arange(ROWS))
        return float64(
            (noise.normal("z", (50,)), noise.shared_mask("corruption", 0.4, (WORDS,)) > 0)
        )

    def descend(loss, weights):
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradient(loss, weights))

    def f_d(model):
        fake = energy(model, generated(float64(params["generator"]), first_z), first_keep).mean()
        return energy(model, BAGS, first_keep).mean() + (margin - fake) * (fake.real < margin)

    def f_g(weights):
        fake = generated(weights, z)
        pairs = itertools.permutations(encoded(model, fake), 2)
        alike = np.mean([(a @ b) ** 2 / (a @ a) / (b @ b) for a, b in pairs])
        return energy(model, fake, keep).mean() + pull_away * alike

    (first_z, first_keep), (z, keep) = draws(0), draws(1)
    model = descend(f_d, params["model"])
    generator = descend(f_g, params["generator"])
    assert_close(after(players), {"model": model, "generator": generator}, 1e-4)
    assert_same_bits(after(players[:1])["generator"], params["generator"])
    assert_same_bits(after(players[1:])["model"], params["model"])


def test_docnade_is_a_distribution_over_sequences_whatever_is_packed_before_them():
    model = models.DocNADE(3, 4)
    documents = np.array(list(itertools.product(range(3), repeat=3)))
    params = filled(model, documents, 0 * documents)
    alone = apply(model, params, documents, 0 * documents)
    assert np.exp(-alone.sum(axis=1)).sum() == pytest.approx(1)

    encoder, decoder = float64((params["encoder"], params["decoder"]))
    state = np.tanh(encoder["bias"] + encoder["kernel"][documents[:, :2]].sum(axis=1))
    chances = np.exp(state @ decoder["kernel"] + decoder["bias"])
    assert_close(
        alone[:, 2], -np.log(chances[np.arange(27), documents[:, 2]] / chances.sum(axis=1))
    )

    words, starts = np.hstack([documents[::-1, :2], documents]), np.tile([0, 0, 2, 2, 2], (27, 1))
    assert_close(apply(model, params, words, starts)[:, 2:], alone)


@pytest.mark.parametrize("words", [1, 2, 5, 8])
def test_the_tree_shares_all_probability_among_the_words_by_its_turns(words):
    model = models.DocNADE(words, 4, tree=True)
    documents = np.stack([np.zeros(words, int), np.arange(words)], axis=1)
    params = filled(model, documents, 0 * documents)
    found = np.exp(-apply(model, params, documents, 0 * documents)[:, 1])

    encoder, nodes = float64((params["encoder"], params["tree"]))
    state = np.tanh(encoder["bias"] + encoder["kernel"][0])
    reached = {1: 1.0}
    for node in range(1, words):
        right = 1 / (1 + np.exp(-nodes["kernel"][node] @ state - nodes["bias"][node]))
        chance = reached.pop(node)
        reached |= {2 * node: chance * (1 - right), 2 * node + 1: chance * right}
    assert_close(np.sort(found), np.sort(list(reached.values())))


@pytest.mark.parametrize(("tree", "gather"), [(False, np.sum), (True, np.mean)])
def test_docnades_loss_adds_up_its_documents_and_no_padding(tree, gather):
    model, documents = models.DocNADE(5, 4, tree=tree), [[3, 1, 4], [2, 0], [4]]
    rows = {
        "words": np.array([[3, 1, 4, 2, 0, 0], [4, 0, 0, 0, 0, 0], [0] * 6]),
        "starts": np.array([[0, 0, 0, 3, 3, 0], [0] * 6, [0] * 6]),
        "weights": np.array([[1, 1, 1, 1, 1, 0], [1, 0, 0, 0, 0, 0], [0] * 6]),
    }
    params = filled(model, rows["words"], rows["starts"])
    loss = jax.jit(docnade_loss, static_argnums=0)
    total, aux = loss(model, {"model": params}, ModelState(), Batch(rows), KEY)
    alone = (np.array([document]) for document in documents)
    assert_close(total, sum(gather(apply(model, params, x, 0 * x)) for x in alone))
    assert aux.count == 3


@given(size=st.integers(1, 40), batch=st.integers(1, 50))
def test_every_document_comes_exactly_once_an_epoch(size, batch):
    shuffled = Shuffled(size, 0)
    rows = np.concatenate([shuffled.take(step * batch, batch) for step in range(size)])
    assert np.all(np.sort(rows.reshape(batch, size)) == np.arange(size))


@given(seed=st.integers(0, 1000))
def test_packing_keeps_each_documents_words_together(seed):
    counts = np.random.default_rng(seed).poisson(0.7, size=(9, 8))
    rows = PackedBatches(sparse.csr_array(counts), 9, seed).batch_at(3).rows
    found = [
        np.bincount(words[(starts == start) & (weights > 0)], minlength=8).tolist()
        for words, starts, weights in zip(
            rows["words"], rows["starts"], rows["weights"], strict=True
        )
        for start in set(starts[weights > 0])
    ]
    assert sorted(found) == sorted(row for row in counts.tolist() if any(row))


@pytest.mark.parametrize(("devices", "rows", "size"), [(1, 256, 50), (8, 13, 4)])
def test_a_contrastive_step_follows_its_definition(devices, rows, size, use_devices):
    use_devices(devices)
    random = np.random.default_rng(0)
    terms, values = random.integers(900, size=(rows, 2, 30)), random.random((rows, 2, 30))
    values[0, 1] = 0  # a view that lost everything
    kernel, direction = np.float32(random.normal(size=(2, 900, size)))

    def definition(kernel):
        codes = np.einsum("bvl,bvlh->vbh", values, np.float64(kernel)[terms])
        first, second = (normalize(view - codes.mean(axis=(0, 1))) for view in codes)
        odds = np.exp(first @ second.T / 0.4)
        return np.mean([-np.log(odds.diagonal() / odds.sum(axis)) for axis in (0, 1)])

    loss = functools.partial(contrastive_loss, models.Projection(900, size), 0.4)
    objectives, layout = [Objective(loss, optax.sgd(1.0))], Layout()
    params = {"model": {"encoder": {"kernel": kernel}}}
    batch = layout.shard(Batch({"terms": terms, "values": np.float32(values)}))
    state = TrainState.create(jax.random.key(0), params, ModelState(), objectives)
    state, report = make_step(objectives, layout)(state, batch)
    assert np.divide(*report.metrics["loss"]) == pytest.approx(definition(kernel), rel=1e-5)
    slope = np.sum((kernel - state.params["model"]["encoder"]["kernel"]) * direction)
    ahead, behind = (definition(kernel + h * np.float64(direction)) for h in (1e-5, -1e-5))
    assert slope == pytest.approx((ahead - behind) / 2e-5, rel=2e-3)


def test_a_view_drops_whole_words_and_then_terms_and_a_long_one_fits_its_row():
    words = sparse.csr_array(np.int32([[1] * 20 + [0] * 4980, [1] * 5000]))

    def views(*dropout):
        two_terms_a_word = functools.partial(sparse.kron, B=[[1.0, 1.0]], format="csr")
        rows = ViewBatches(words, two_terms_a_word, dropout, 200, 0).batch_at(3).rows
        kept = [t[v > 0] for t, v in zip(*(x.reshape(400, -1) for x in rows.values()), strict=True)]
        return [x for x in kept if x.max(initial=0) < 40], [
            x for x in kept if x.max(initial=0) >= 40
        ]

    short, _ = views(0.3, 0.0)
    assert all(np.array_equal(x[::2] + 1, x[1::2]) for x in short)
    short, long = views(0.3, 0.6)
    assert np.mean([len(x) for x in short]) == pytest.approx(40 * 0.7 * 0.4, rel=0.05)
    assert np.mean([len(x) for x in long]) == pytest.approx(100, rel=0.03)
    assert np.mean(np.concatenate(long)) == pytest.approx(5000, rel=0.02)
    assert words.nnz == 5020
