import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adv_core.noise import Noise
from adv_core.state import Batch, ModelState
from adv_lm import losses
from adv_lm.adversary import Adversary
from adv_lm.language import evaluation
from adv_lm.language.body import Dropout
from adv_lm.language.model import LanguageModel
from adv_lm.language.objective import TrainingLoss
from adv_lm.lstm.body import LSTM
from tests.adv_lm import reference
from tests.support import assert_close, assert_same_bits

AWD, MOS = LanguageModel(LSTM, 9, 4, (5, 3, 4)), LanguageModel(LSTM, 9, 4, (5, 3), experts=3)
NOISY = {"dropout": Dropout(0.2, 0.3, 0.4, 0.2, 0.3, 0.3), "input_noise": 0.2}
KEY, ROWS, LENGTH = jax.random.key(0), 3, 6

both_models = pytest.mark.parametrize("model", [AWD, MOS], ids=["awd", "mos"])


def example(model, rows=ROWS):
    """Weights large enough to make every term count, a state that is not zero, and tokens."""
    random = np.random.default_rng(0)
    tokens = random.integers(model.vocab_size, size=(rows, LENGTH + 1))
    state = model.initial_state(rows)
    shapes = jax.eval_shape(model.init, KEY, tokens, state)["params"]
    fill = lambda x: np.float32(0.6 * random.normal(size=x.shape))  # noqa: E731
    return jax.tree.map(fill, shapes), jax.tree.map(fill, state), tokens[:, :-1], tokens[:, 1:]


# Compiled as a whole, which is several times quicker than operation by operation.
read = jax.jit(LanguageModel.read, static_argnums=0)


def mean_loss(loss, params, state, inputs, targets, padding=0, reset=False):
    """The loss per token, its gradient and the carried state."""
    rows = {"inputs": inputs, "targets": targets, "weights": np.ones(inputs.shape, np.float32)}
    rows = jax.tree.map(lambda x: np.pad(x, [(0, 0), (0, padding)]), rows)
    batch = Batch(rows, {"length": LENGTH, "reset": reset}, row_ids=np.arange(len(inputs)))

    def mean(params):
        total, aux = loss(params, ModelState(state), batch, KEY)
        return total / aux.count, aux.model_state.rows

    (value, new_state), gradient = jax.jit(jax.value_and_grad(mean, has_aux=True))(params)
    return value, gradient, new_state


@pytest.mark.parametrize(
    ("model", "rows", "platform"),
    [(AWD, 1, "cpu"), (AWD, 11, "cpu"), (MOS, ROWS, "cpu"), (AWD, ROWS, "gpu"), (MOS, ROWS, "gpu")],
)
def test_loss_and_gradients_match_an_independent_implementation(model, rows, platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)  # a GPU's path pads and unrolls
    params, state, inputs, targets = example(model, rows)
    settings = {"activation": 2.0, "temporal": 1.0}

    def formula(params):
        return reference.language_model_loss(params, inputs, targets, state, alpha=0.3, **settings)

    value, gradient, _ = mean_loss(
        TrainingLoss(model, Adversary(0.3), **settings), params, state, inputs, targets
    )
    assert_close(value, formula(reference.float64(params)))
    assert_close(gradient, reference.gradient(formula, params))


@pytest.mark.parametrize("gate", [True, False])
def test_a_fixed_radius_obeys_the_gate(gate):
    params, state, inputs, targets = example(AWD)
    hidden, embedding = np.float64(read(AWD, params, inputs, state).last_layer), params["embedding"]
    epsilon = 0.4 * ((hidden * embedding[targets]).sum(-1) > (0 if gate else -np.inf))
    expected = reference.cross_entropy(hidden, embedding, targets, epsilon, params["output_bias"])
    value, _, _ = mean_loss(
        TrainingLoss(AWD, Adversary(epsilon=0.4, gate=gate)), params, state, inputs, targets
    )
    assert_close(value, expected.mean())


@both_models
def test_future_tokens_do_not_change_past_predictions(model):
    params, state, inputs, _ = example(model)
    changed = np.concatenate([inputs[:, :3], (inputs[:, 3:] + 1) % model.vocab_size], axis=1)
    noisy = jax.jit(model.clone(**NOISY).read)
    before, after = (
        jax.jit(evaluation.next_token_logits)(
            params, noisy(params, tokens, state, None, Noise(KEY, np.arange(ROWS)))
        )
        for tokens in (inputs, changed)
    )
    assert_same_bits(before[:, :3], after[:, :3])
    assert np.abs(before[:, 3:] - after[:, 3:]).max() > 1e-3


@both_models
def test_evaluation_drops_nothing(model):
    params, state, inputs, _ = example(model)
    noisy = model.clone(**NOISY)
    assert_same_bits(read(noisy, params, inputs, state), read(model, params, inputs, state))


@pytest.mark.parametrize("kind", [*(f.name for f in dataclasses.fields(Dropout)), "input_noise"])
def test_each_kind_of_noise_acts_in_training(kind):
    params, state, inputs, _ = example(MOS)
    change = {kind: 0.5} if kind == "input_noise" else {"dropout": Dropout(**{kind: 0.5})}
    noisy = read(MOS.clone(**change), params, inputs, state, None, Noise(KEY, np.arange(ROWS)))
    assert np.abs(noisy.hidden - read(MOS, params, inputs, state).hidden).max() > 1e-2


def test_locked_dropout_has_one_mask_for_all_steps_and_one_for_each_row_and_expert():
    params, state, inputs, _ = example(MOS)
    model = MOS.clone(dropout=Dropout(output=0.5, latent=0.5))
    features = read(model, params, inputs, state, None, Noise(KEY, np.arange(ROWS)))
    scale, dropped = features.dropped_last_layer / features.last_layer, features.hidden == 0
    assert set(np.unique(scale)) == {0, 2}
    assert np.all(scale == scale[:, :1])
    assert np.all(dropped == dropped[:, :1])
    assert np.any(dropped != dropped[:1])
    assert np.any(dropped != dropped[:, :, :1])


def test_word_dropout_and_drop_connect_equal_masking_the_weights_of_the_input_side():
    params, state, inputs, _ = example(AWD)
    noise, masked = Noise(KEY, np.arange(ROWS)), jax.tree.map(np.copy, params)
    masked["embedding"] *= noise.shared_mask("word", 0.3, (AWD.vocab_size, 1))
    for name in ("layer_0", "layer_1", "layer_2"):
        masked[name]["recurrent"] *= noise.shared_mask(name, 0.5, masked[name]["recurrent"].shape)
    model = AWD.clone(dropout=Dropout(word=0.3, recurrent=0.5))
    assert_close(read(model, params, inputs, state, None, noise), read(AWD, masked, inputs, state))


@both_models
def test_a_padded_window_equals_the_unpadded_one_with_dropout_on(model):
    loss = TrainingLoss(model.clone(**NOISY), Adversary(0.3), activation=2.0, temporal=1.0)
    assert_close(mean_loss(loss, *example(model), padding=4), mean_loss(loss, *example(model)))


def test_a_reset_forgets_the_carried_state():
    params, state, *tokens = example(AWD)
    fresh = mean_loss(TrainingLoss(AWD), params, AWD.initial_state(ROWS), *tokens)
    assert_close(mean_loss(TrainingLoss(AWD), params, state, *tokens, reset=True), fresh)


def test_mos_probabilities_sum_to_one_and_equal_those_that_are_sampled_from():
    params, state, inputs, _ = example(MOS)
    features = read(MOS, params, inputs, state)

    def probability(word):
        arguments = features.hidden, features.prior_logits, params["embedding"]
        targets, bias = jnp.full(inputs.shape, word), params["output_bias"]
        return jnp.exp(-losses.adversarial_mos_cross_entropy(*arguments, targets, 0.0, bias=bias))

    probabilities = jax.jit(jax.vmap(probability, out_axes=-1))(jnp.arange(MOS.vocab_size))
    assert_close(probabilities.sum(-1), np.ones(inputs.shape))
    log_p = jax.jit(evaluation.next_token_logits)(params, features)
    assert_close(np.exp(log_p), probabilities)


@both_models
def test_mixed_precision_stays_near_float32_and_keeps_float32_gradients(model):
    half = mean_loss(TrainingLoss(model.clone(dtype=jnp.bfloat16)), *example(model))
    full = mean_loss(TrainingLoss(model), *example(model))
    assert {leaf.dtype for leaf in jax.tree.leaves(half)} == {np.dtype(np.float32)}
    assert half[0] != full[0]
    assert_close(half, full, 5e-2)


def test_weights_start_uniform_within_the_published_limits():
    model = LanguageModel(LSTM, 500, 60, (100, 64), experts=5)
    params = jax.jit(model.init)(KEY, np.zeros((1, 1), int), model.initial_state(1))["params"]
    limits = dict.fromkeys(["layer_1", "prior", "latent", "latent_bias"], 1 / 8)
    for name, limit in (limits | {"embedding": 0.1, "layer_0": 0.1, "output_bias": 0}).items():
        for leaf in jax.tree.leaves(params[name]):
            assert 0.95 * limit <= np.abs(leaf).max() <= limit
