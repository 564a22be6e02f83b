"""`margin`, `ignore_index`, `z_loss`, `soft_cap` and `chunk_size`, and `margin_epsilon`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from adv_lm import losses
from tests.adv_lm import reference
from tests.adv_lm.test_losses import example
from tests.adv_lm.test_losses_precision import BOUND, rounded, text_like
from tests.support import assert_close

ALL = {"margin": 1.5, "soft_cap": 2.0, "z_loss": 0.05, "label_smoothing": 0.1}


def ours(x, c, is_sum, **options):
    heads = (x["hidden"], x["prior"]) if "prior" in x else (x["hidden"],)
    name = "adversarial_mos_cross_entropy" if "prior" in x else "adversarial_cross_entropy"
    arguments, options["bias"] = (*heads, x["embedding"], c["targets"], c["epsilon"]), x["bias"]
    if is_sum:
        return getattr(losses, f"{name}_sum")(*arguments, c["weights"], **options)
    return jnp.sum(c["weights"] * getattr(losses, name)(*arguments, **options))


def formula(x, c, soft_cap=None, z_loss=0, label_smoothing=0, margin=0):
    hidden, words = x["hidden"], len(x["bias"])
    is_target = np.eye(words)[c["targets"][:, None] if "prior" in x else c["targets"]]
    drop = c["epsilon"] * np.sqrt((hidden * hidden).sum(axis=-1))
    drop = (drop.T + np.transpose(margin)).T  # a token's margin is each of its experts'
    logits = hidden @ x["embedding"].T + x["bias"] - is_target * drop[..., None]
    logits = soft_cap * np.tanh(logits / soft_cap) if soft_cap else logits
    wanted = (1 - label_smoothing) * is_target + label_smoothing / words
    loss = -(wanted * reference.log_softmax(logits)).sum(axis=-1)
    loss = loss + z_loss * reference.log_sum_exp(logits)[..., 0] ** 2
    if "prior" in x:
        loss = -reference.log_sum_exp(reference.log_softmax(x["prior"]) - loss)[..., 0]
    return np.sum(c["weights"] * loss)


def expected(x, c, **options):
    x = reference.float64(x)
    return formula(x, c, **options), reference.gradient(lambda x: formula(x, c, **options), x)


def actual(x, c, is_sum, **options):
    return jax.jit(jax.value_and_grad(lambda x: ours(x, c, is_sum, **options)))(x)


@pytest.mark.parametrize("is_sum", [False, True])
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("softmax", {"z_loss": 0.05}),
        ("softmax", {"soft_cap": 2.0}),
        ("softmax", {"z_loss": 0.05, "label_smoothing": 0.1}),
        ("softmax", ALL),
        ("softmax", {"margin": 1.5, "label_smoothing": 0.1}),
        ("mos", {"margin": 1.5}),
        ("mos", {"soft_cap": 2.0}),
    ],
    ids=str,
)
def test_value_and_gradients_match_the_float64_formula(form, options, is_sum):
    x, c = example(form)
    assert_close(actual(x, c, is_sum, chunk_size=5, **options), expected(x, c, **options))


def test_the_capped_definition_matches_the_formula():
    x, c = example("definition")
    options = {"soft_cap": 2, "margin": np.linspace(0, 2, 13)}

    def loss(x):
        arguments = x["hidden"], x["embedding"], c["targets"], c["epsilon"]
        log_p = losses.perturbed_log_softmax(*arguments, bias=x["bias"], **options)
        return -jnp.sum(c["weights"] * log_p[np.arange(13), c["targets"]])

    assert_close(jax.jit(jax.value_and_grad(loss))(x), expected(x, c, **options))


@pytest.mark.parametrize("is_sum", [False, True])
@pytest.mark.parametrize(("form", "shape"), [("softmax", (3,)), ("mos", (3,)), ("mos", (3, 3))])
def test_each_token_may_have_its_own_margin_which_gets_no_gradient(form, shape, is_sum):
    x, c = example(form, (3,))  # as many tokens as experts
    c["epsilon"], margin = 0.0, np.float32(np.random.default_rng(0).uniform(0, 3, shape))
    function = jax.value_and_grad(lambda x, m: ours(x, c, is_sum, margin=m), (0, 1))
    value, (gradient, of_margin) = jax.jit(function)(x, margin)
    assert_close((value, gradient), expected(x, c, margin=margin))
    assert not of_margin.any()


@pytest.mark.parametrize("length", [0.0, 1e-3, 30.0])
def test_a_margin_does_not_pull_on_the_context_vector(length):
    def loss(hidden):
        return losses.adversarial_cross_entropy(hidden, np.zeros((5, 2)), np.array(1), margin=1.5)

    value, gradient = jax.jit(jax.value_and_grad(loss))(length * np.float32([0.6, 0.8]))
    assert value == pytest.approx(np.log(1 + 4 * np.exp(1.5)))
    assert not gradient.any()


@pytest.mark.parametrize("is_sum", [False, True])
def test_a_margin_of_nan_spoils_a_token_only_if_it_counts(is_sum):
    (x, c), margin = example("softmax"), np.float32([np.nan, *[1] * 12])
    assert np.isnan(actual(x, c, is_sum, margin=margin)[0])
    c["weights"][0] = 0
    wanted = expected(x, c, **ALL | {"margin": 1})
    c["targets"][0] = -100
    assert_close(actual(x, c, is_sum, ignore_index=-100, **ALL | {"margin": margin}), wanted)


@pytest.mark.parametrize(("form", "shape"), [("softmax", (13, 1)), ("mos", (3,))])
def test_a_margin_of_another_shape_is_refused_by_name(form, shape):
    with pytest.raises(ValueError, match="margin must"):
        ours(*example(form), False, margin=np.ones(shape))


@pytest.mark.parametrize("is_sum", [False, True])
@pytest.mark.parametrize(("form", "index"), [("softmax", -100), ("softmax", 0), ("mos", -100)])
def test_an_ignored_target_counts_as_if_its_token_were_not_there(form, index, is_sum):
    (x, c), options = example(form), ALL if form == "softmax" else {}
    c["targets"][::4] = index
    kept = c["targets"] != index
    value, gradient = expected(
        x, c | {"targets": c["targets"] * kept, "weights": c["weights"] * kept}, **options
    )
    x["hidden"][~kept], c["epsilon"][~kept] = np.nan, np.nan
    assert_close(actual(x, c, is_sum, ignore_index=index, **options), (value, gradient))


def test_ignoring_one_target_hides_no_other_bad_one():
    targets = jnp.array([-100, -1, 1])
    loss = losses.adversarial_cross_entropy(
        jnp.zeros((3, 2)), jnp.eye(2), targets, 0, ignore_index=-100
    )
    np.testing.assert_allclose(loss, [0, np.nan, np.log(2)], rtol=1e-6)


def test_a_cap_does_not_bring_back_a_word_whose_bias_is_minus_infinity():
    x, c = example("softmax")
    padded = x | {
        "embedding": np.vstack([x["embedding"], np.ones((1, 5), np.float32)]),
        "bias": np.append(x["bias"], np.float32(-np.inf)),
    }
    value, gradient = expected(x, c, **ALL)
    gradient["embedding"] = np.vstack([gradient["embedding"], np.zeros(5)])
    gradient["bias"] = np.append(gradient["bias"], 0)
    assert_close(actual(padded, c, True, **ALL), (value, gradient))


def test_the_options_work_under_shard_map_with_traced_weights():
    x, c = example("softmax", shape=(16,))
    specs = {"hidden": P("rows"), "embedding": P(), "bias": P()}, P("rows"), P(), P()
    mesh = Mesh(np.array(jax.devices()[:4]), "rows")

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P())
    def total(x, c, z_loss, smoothing):
        options = ALL | {"z_loss": z_loss, "label_smoothing": smoothing}
        return jax.lax.psum(ours(x, c, True, **options), "rows")

    assert_close(jax.jit(jax.value_and_grad(total))(x, c, 0.05, 0.1), expected(x, c, **ALL))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_gradients_match_autodiff_through_optax_at_a_real_size(dtype):
    x, targets = text_like(512, 10_000, 64, 1)
    x = rounded(
        {"hidden": x["hidden"][:, 0], "embedding": x["embedding"], "bias": x["bias"]}, dtype
    )
    c = {"targets": targets, "epsilon": 0.0, "weights": np.full(512, 1 / 512, np.float32)}

    def plain(x):
        is_target = jax.nn.one_hot(targets, 10_000)
        logits = 15 * jnp.tanh((x["hidden"] @ x["embedding"].T + x["bias"] - 1.3 * is_target) / 15)
        labels = optax.smooth_labels(is_target, 0.1)
        z = jax.nn.logsumexp(logits, axis=-1)
        return jnp.mean(optax.softmax_cross_entropy(logits, labels) + 1e-2 * z**2)

    wanted = jax.jit(jax.grad(plain))(rounded(x, np.float32))
    _, found = actual(x, c, True, margin=1.3, soft_cap=15, z_loss=1e-2, label_smoothing=0.1)
    for name, true in wanted.items():
        error = np.linalg.norm(np.float32(found[name]) - true) / np.linalg.norm(true)
        assert error < (1e-5 if dtype == jnp.float32 else BOUND), name


def test_memory_follows_the_chunk_size_at_gpt2s_size():
    tokens, words = 4096, 50_257
    shapes = {"hidden": (tokens, 768), "embedding": (words, 768), "bias": (words,)}
    x = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    c = {"targets": np.zeros(tokens, int), "epsilon": 0.1, "weights": np.ones(tokens, np.float32)}

    def temporary(chunk_size):
        step = jax.jit(jax.grad(lambda x: ours(x, c, True, chunk_size=chunk_size, **ALL)))
        return step.lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporary(64) < 4 * tokens * words < temporary(tokens)


@pytest.mark.parametrize("option", [{"soft_cap": 0}, {"soft_cap": np.inf}, {"chunk_size": 0.5}])
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        ours(*example("softmax"), False, **option)


@given(st.floats(0, 5, width=32), st.floats(-3, 3), st.integers(0, 99))
def test_a_margin_lowers_the_targets_logit_by_that_many_nats_at_any_scale(margin, power, seed):
    x, c = example("softmax", seed=seed)
    hidden, embedding = np.float32(x["hidden"] * 10**power), np.float32(x["embedding"] / 10**power)
    epsilon = losses.margin_epsilon(hidden, margin)
    logits = np.float64(hidden) @ embedding.T - margin * np.eye(11)[c["targets"]]
    log_p = losses.perturbed_log_softmax(hidden, embedding, c["targets"], epsilon)
    np.testing.assert_allclose(log_p, reference.log_softmax(logits), atol=2e-5)


def test_the_margins_radius_has_no_gradient_and_does_not_overflow_in_float16():
    hidden = jnp.array([[300, 400], [0, 0]], jnp.float16)
    np.testing.assert_allclose(losses.margin_epsilon(hidden, 0.5), [1e-3, 0], rtol=1e-6)
    assert not jax.grad(lambda h: losses.margin_epsilon(h, 0.5).sum())(hidden).any()


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "soft_cap": 3.0, "z_loss": 0.1}])
def test_an_accelerators_padded_and_unrolled_chunks_change_nothing(options, monkeypatch):
    random = np.random.default_rng(0)
    inputs = [np.float32(random.normal(size=shape)) for shape in [(9, 8), (200, 8), (200,)]]
    targets = np.array([0, 199, 5, -100, 7, 7, 7, 1, 2])

    def total(hidden, embedding, bias):
        arguments, keywords = (hidden, embedding, targets, 0.1), options | {"chunk_size": 5}
        return losses.adversarial_cross_entropy_sum(*arguments, targets >= 0, bias=bias, **keywords)

    expected = jax.jit(jax.value_and_grad(total, (0, 1, 2)))(*inputs)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    on_gpu = jax.jit(jax.value_and_grad(total, (0, 1, 2)))
    assert "256x8" in (program := on_gpu.lower(*inputs).as_text())
    assert "while" not in program
    assert_close(on_gpu(*inputs), expected)
