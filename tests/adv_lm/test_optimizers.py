import jax
import numpy as np
import optax
import pytest

from adv_core import load_config, train
from adv_core.state import LAYER_STACK
from adv_lm import muon
from adv_lm.language.objective import make_optimizer
from adv_lm.optimizers import build_optimizer
from tests.models import config_of, write_data
from tests.support import assert_close, assert_same_run, logged


def near_one(values):
    """What five Newton–Schulz steps make of a matrix's singular values."""
    values = values / np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return values


def test_muon_orthogonalises_the_hidden_matrices_and_leaves_the_rest_to_adamw():
    random, rate, decay = np.random.default_rng(0), 0.01, 0.1
    shapes = {"embedding": (90, 64), "positions": (20, 64), "bias": (64,), "kernel": (256, 1024)}
    params, gradients = (
        {name: np.float32(random.normal(size=shape)) for name, shape in shapes.items()}
        for _ in range(2)
    )
    optimizer = build_optimizer("muon", lambda _: rate, decay, b2=0.99)
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(params), params)

    expected = jax.tree.map(np.sign, gradients)  # Adam's first step
    left, values, right = np.linalg.svd(np.float64(gradients["kernel"]), full_matrices=False)
    expected["kernel"] = 0.2 * 1024**0.5 * left * near_one(values) @ right
    expected = jax.tree.map(lambda x, w: -rate * (x + decay * w), expected, params)
    assert_close(updates, expected, 1e-3)


def test_adam_adds_the_decay_of_matrices_to_the_clipped_gradient():
    random, rate, decay, b2 = np.random.default_rng(0), 0.01, 0.003, 0.99
    shapes = {"embedding": (90, 64), "bias": (64,)}
    params = {name: np.float32(random.normal(size=shape)) for name, shape in shapes.items()}
    optimizer = build_optimizer("adam", lambda _: rate, decay, b2, False, clip_norm=0.5)
    state, first, second = optimizer.init(params), {}, {}
    for step in (1, 2, 3):
        gradients = {name: np.float32(random.normal(size=x.shape)) for name, x in params.items()}
        updates, state = optimizer.update(gradients, state, params)
        gradients, wide_params = jax.tree.map(np.float64, (gradients, params))
        norm = np.sqrt(sum(np.sum(x**2) for x in gradients.values()))
        for name, weights in wide_params.items():
            g = 0.5 * gradients[name] / norm + (decay * weights if name == "embedding" else 0)
            first[name] = 0.9 * first.get(name, 0) + 0.1 * g
            second[name] = b2 * second.get(name, 0) + (1 - b2) * g**2
            spread = np.sqrt(second[name] / (1 - b2**step)) + 1e-8
            assert_close(updates[name], -rate * first[name] / (1 - 0.9**step) / spread, 1e-3)


@pytest.mark.parametrize("l2", [0.0, 0.5])
def test_beside_muon_the_embedding_has_its_own_rate_and_any_l2_replaces_its_decay(l2):
    random, shapes = np.random.default_rng(0), {"embedding": (90, 8), "bias": (8,), "w": (8, 32)}
    params, gradients = (
        {name: np.float32(random.normal(size=shape)) for name, shape in shapes.items()}
        for _ in range(2)
    )
    settings = load_config("ptb_small").optimizer
    settings.update(warmup_steps=0, clip_norm=1e3, weight_decay=0.1)

    def first_updates():
        optimizer = make_optimizer(settings, 0.01, None)
        return optimizer.update(gradients, optimizer.init(params), params)[0]

    alike = first_updates()
    settings.update(embedding_factor=3.0, embedding_l2=l2)
    weights, gradient = np.float64(params["embedding"]), np.float64(gradients["embedding"])
    step = np.sign(gradient + l2 * weights) if l2 else np.sign(gradient) + 0.1 * weights
    expected = {"embedding": -0.03 * step, "bias": 3 * alike["bias"], "w": alike["w"]}
    assert_close(first_updates(), expected, 1e-4)


def test_muon_has_the_updates_and_the_state_of_optax_which_takes_each_matrix_apart(monkeypatch):
    monkeypatch.setattr(muon, "_STACK_SIZE", 2 * 16 * 16)  # so that one shape fills two stacks
    random, shapes = np.random.default_rng(0), [(16, 16)] * 3 + [(40, 8), (40, 8), (2, 8, 40)]
    params = [np.float32(random.normal(size=shape)) for shape in shapes]
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    definition = optax.contrib.muon(
        lambda step: 0.1 / (1 + step),
        weight_decay=0.05,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(lambda _: axes, params),
    )
    ours = muon.muon(lambda step: 0.1 / (1 + step), 0.05)
    state, updaters = definition.init(params), [jax.jit(x.update) for x in (ours, definition)]
    assert jax.tree.structure(ours.init(params)) == jax.tree.structure(state)
    for _ in range(3):  # each from optax's state, as a stored run has it
        gradients = [np.float32(random.normal(size=x.shape)) * 9**n for n, x in enumerate(params)]
        gradients[0] *= 0
        actual, (updates, state) = (update(gradients, state, params) for update in updaters)
        assert_close(actual, (updates, state), 1e-4)


@pytest.mark.parametrize("decay", [0.0, 0.5, 0.9])
def test_muon_keeps_its_accuracy_on_a_wide_gradient_of_low_rank(decay):
    random = np.random.default_rng(0)
    left, _, right = np.linalg.svd(random.normal(size=(64, 256)), full_matrices=False)
    values = decay ** np.arange(64.0)
    gradient, optimizer = np.float32(left * values @ right), muon.muon(lambda _: 1.0, 0.0)
    update, _ = jax.jit(optimizer.update)(gradient, optimizer.init(gradient), gradient)
    assert_close(update, -0.2 * 256**0.5 * left * near_one(values) @ right, 1e-3)


def test_a_stack_of_layers_is_updated_as_each_layer_would_be_alone():
    random, shapes = np.random.default_rng(0), {"scale": (2, 6), "kernel": (2, 6, 4)}
    stack = {name: np.float32(random.normal(size=shape)) for name, shape in shapes.items()}
    optimizer = build_optimizer("muon", lambda _: 0.01, 0.5, b2=0.99, decays_vectors=False)
    params = {LAYER_STACK: stack, "alone": {name: x[1] for name, x in stack.items()}}
    updates, _ = jax.jit(optimizer.update)(params, optimizer.init(params), params)
    assert_close({name: x[1] for name, x in updates[LAYER_STACK].items()}, updates["alone"])


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt", "nmt"])
def test_a_transformer_learns_with_muon_and_resumes_exactly(model, tmp_path):
    def config(steps):
        changes = {"optimizer.name": "muon", "max_steps": steps}
        return config_of(model, write_data(model, tmp_path), **changes)

    whole = train(config(12), tmp_path / "whole")
    for steps in (5, 12):
        train(config(steps), tmp_path / "parts")
    assert_same_run(tmp_path / "parts", whole)
    assert logged(whole.workdir)[-1]["loss"] < logged(whole.workdir)[0]["loss"] - 0.2
