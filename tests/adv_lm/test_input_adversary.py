import dataclasses

import jax
import numpy as np
import pytest

from adv_core.state import Batch, ModelState
from adv_lm.data.rows import Examples, Packed
from adv_lm.data.store import Store
from adv_lm.gpt.body import Transformer as Gpt
from adv_lm.input_adversary import RISE, perturbation
from adv_lm.language.model import LanguageModel
from adv_lm.language.objective import TrainingLoss
from adv_lm.lstm.body import LSTM
from adv_lm.nmt.model import Transformer
from adv_lm.nmt.objective import TranslationLoss
from tests.adv_lm import reference
from tests.adv_lm.language.test_model import KEY, LENGTH, example, mean_loss
from tests.adv_lm.nmt import reference as translator
from tests.adv_lm.nmt.test_model import BOS, PRE, SOURCES, TARGETS, WORDS, assert_same_loss, weights
from tests.support import assert_close

MODEL = LanguageModel(LSTM, 9, 4, (4,))


def unit(x):
    return x / np.linalg.norm(x)


def test_each_sequence_gets_the_whole_radius_and_padding_none():
    gradient = np.random.default_rng(0).normal(size=(8, 256, 64)).astype(np.float32)
    segments = np.tile(np.repeat([1, 2, 3, 0], [100, 1, 55, 100]), (8, 1))
    gradient *= np.float32([0, 1e-12, 1, 1e6])[segments][..., None]
    found = np.asarray(jax.jit(perturbation)(gradient, segments, 0.5))
    for row, segment in np.ndindex(8, 3):
        chosen = segments[row] == segment + 1
        assert_close(found[row, chosen], 0.5 * unit(np.float64(gradient[row, chosen])))
    assert not found[segments == 0].any()


def test_a_language_models_loss_is_the_mean_of_two_passes_and_the_perturbation_is_a_constant():
    params, state, inputs, targets = example(MODEL)

    def formula(params, offsets):
        x = params["embedding"][inputs] + offsets
        hidden = reference.lstm_layer(params["layer_0"], x, *state[0])
        head = params["embedding"], targets, 0, params["output_bias"]
        return reference.cross_entropy(hidden, *head).mean()

    zeros, wide = np.zeros((*inputs.shape, 4)), reference.float64(params)
    by_inputs = reference.gradient(lambda offsets: formula(wide, offsets), zeros)
    offsets = np.stack([0.7 * unit(row) for row in by_inputs])

    def both(params):
        return (formula(params, zeros) + formula(params, offsets)) / 2

    loss = TrainingLoss(MODEL, input_epsilon=0.7)
    value, gradient, carried = mean_loss(loss, params, state, inputs, targets, padding=2)
    assert both(wide) > formula(wide, zeros) + 0.01
    assert_close(value, both(wide))
    assert_close(gradient, reference.gradient(both, params))
    clean = reference.lstm_layer(wide["layer_0"], wide["embedding"][inputs], *state[0])
    assert_close(carried[0][0], clean[:, -1])


@pytest.mark.parametrize("r_drop", [0.0, 5.0])
def test_each_side_of_each_packed_pair_has_its_own_perturbation(r_drop):
    def formula(params, source, target, offsets):
        def stack(side, tokens, offset, memory):
            own = params | {"embedding": params["embedding"][tokens] + offset / PRE.width**0.5}
            return translator.stack(own, side, list(range(len(tokens))), memory, PRE)

        memory = stack("encoder", source, offsets[0], None)
        hidden = stack("decoder", [BOS, *target[:-1]], offsets[1], memory)
        return reference.cross_entropy(hidden, params["embedding"], np.array(target), 0, 0).sum()

    def worst(*pair):
        zeros = [np.zeros((len(side), PRE.width)) for side in pair]
        return [0.4 * unit(g) for g in reference.gradient(lambda x: formula(wide, *pair, x), zeros)]

    wide, pairs = reference.float64(weights(PRE)), list(zip(SOURCES, TARGETS, strict=True))
    offsets = [worst(*pair) for pair in pairs]

    def passes(params):
        clean = sum(formula(params, *pair, [0, 0]) for pair in pairs)
        return clean, sum(formula(params, *pair, x) for pair, x in zip(pairs, offsets, strict=True))

    packed = Packed(Examples(source=Store.of(SOURCES), target=Store.of(TARGETS)), np.arange(3), 8)
    batch = packed.batch(np.arange(2), 3)._replace(row_ids=np.arange(3))
    loss = TranslationLoss(Transformer(WORDS, PRE, BOS), r_drop=r_drop, input_epsilon=0.4)
    differentiate = jax.jit(jax.value_and_grad(loss, has_aux=True))
    (total, aux), gradients = differentiate(weights(PRE), ModelState(), batch, KEY)
    clean, perturbed = passes(wide)
    expected = reference.gradient(lambda params: sum(passes(params)) / 2, wide)
    assert_same_loss((total, gradients), ((clean + perturbed) / 2, expected), 1e-4)
    assert aux.metrics[RISE] == pytest.approx(perturbed - clean, rel=1e-3)


def test_a_sequence_is_a_record_only_for_a_body_that_reads_records_apart():
    tokens, model = np.array([[5, 0, 6, 7, 0]]), dataclasses.replace(MODEL, record_start=0)
    assert not model.segments(tokens).any()
    assert model.clone(body=Gpt).segments(tokens).tolist() == [[0, 1, 1, 1, 2]]


def test_a_step_costs_two_passes_and_not_three():
    model = LanguageModel(LSTM, 4000, 32, (32,))
    params, state, inputs, targets = example(model)
    rows = {"inputs": inputs, "targets": targets, "weights": np.ones(inputs.shape, np.float32)}
    batch = Batch(rows, {"length": LENGTH, "reset": False}, row_ids=np.arange(len(inputs)))

    def matmuls(epsilon):
        step = jax.jit(jax.grad(TrainingLoss(model, input_epsilon=epsilon), has_aux=True))
        lines = step.lower(params, ModelState(state), batch, KEY).as_text().splitlines()
        return sum("dot_general" in line and "4000x32" in line for line in lines)

    assert (matmuls(0.0), matmuls(1.0)) == (3, 6)
