import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from adv_lm import fused, losses
from tests.adv_lm import reference
from tests.support import assert_close, assert_same_bits

FORMS = ["definition", "softmax", "softmax_sum", "smoothed", "smoothed_sum", "mos", "mos_sum"]
FUSED, SUMS = FORMS[1:], [form for form in FORMS if form.endswith("_sum")]
PER_TOKEN = ("hidden", "prior", "targets", "epsilon", "weights")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(fused, "_CPU_CHUNK_ROWS", 6)
    monkeypatch.setattr(fused, "_ACCELERATOR_CHUNK_ROWS", 6)


def example(form, shape=(13,), vocab_size=11, width=5, scale=1.0, seed=0):
    """What is differentiated, and what is constant."""
    random, experts = np.random.default_rng(seed), (3,) if "mos" in form else ()
    sizes = {
        "hidden": (*shape, *experts, width),
        "embedding": (vocab_size, width),
        "bias": (vocab_size,),
    }
    sizes |= {"prior": (*shape, *experts)} if experts else {}
    x = {name: np.float32(scale * random.normal(size=size)) for name, size in sizes.items()}
    return x, {
        "targets": random.integers(vocab_size, size=shape),
        "epsilon": np.float32(random.uniform(0, 0.5, (*shape, *experts))),
        "weights": np.float32(random.uniform(0.5, 2, shape)),
    }


def call_fused(form, x, c, *weights):
    heads = (x["hidden"], x["prior"]) if "mos" in form else (x["hidden"],)
    options = {"bias": x["bias"]} | ({"label_smoothing": 0.1} if "smoothed" in form else {})
    name = "adversarial_mos_cross_entropy" if "mos" in form else "adversarial_cross_entropy"
    function = getattr(losses, f"{name}_sum" if weights else name)
    return function(*heads, x["embedding"], c["targets"], c["epsilon"], *weights, **options)


def each(form, x, c):
    """The losses, unreduced."""
    if form != "definition":
        return call_fused(form, x, c)
    arguments = x["hidden"], x["embedding"], c["targets"], c["epsilon"]
    log_p = losses.perturbed_log_softmax(*arguments, bias=x["bias"])
    return -jnp.take_along_axis(log_p, c["targets"][..., None], -1, mode="clip")[..., 0]


def ours(form, x, c):
    """The weighted sum of the losses, through one of the public functions."""
    if form in SUMS:
        return call_fused(form, x, c, c["weights"])
    return jnp.sum(c["weights"] * each(form, x, c))


# Tests with the same shapes share a compilation.
our_value = jax.jit(ours, static_argnums=0)
our_value_and_gradient = jax.jit(jax.value_and_grad(ours, 1), static_argnums=0)


def true_value_and_gradient(form, x, c):
    def formula(x):
        rest = (x["embedding"], c["targets"], np.float64(c["epsilon"]), x["bias"])
        if "mos" in form:
            return np.sum(
                c["weights"] * reference.mos_cross_entropy(x["hidden"], x["prior"], *rest)
            )
        smoothing = 0.1 * ("smoothed" in form)
        return np.sum(c["weights"] * reference.cross_entropy(x["hidden"], *rest, smoothing))

    return formula(reference.float64(x)), reference.gradient(formula, reference.float64(x))


def flat(tree):
    return np.concatenate([np.ravel(np.asarray(leaf)) for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize("shape", [(), (12,), (13,), (2, 7)])
@pytest.mark.parametrize("form", FORMS)
def test_value_and_every_gradient_match_the_float64_formula(form, shape):
    x, c = example(form, shape)
    expected = true_value_and_gradient(form, x, c)
    assert_close(our_value_and_gradient(form, x, c), expected)
    assert_close(our_value(form, x, c), expected[0])


@pytest.mark.parametrize("form", FUSED)
def test_float64_inputs_keep_float64_accuracy(form):
    x, c = example(form)
    with jax.enable_x64():
        wide = c | reference.float64({name: c[name] for name in ("epsilon", "weights")})
        actual = our_value_and_gradient(form, reference.float64(x), wide)
        assert_close(actual, true_value_and_gradient(form, x, c), 1e-12)


@pytest.mark.parametrize("form", FORMS)
def test_logits_in_the_thousands_are_safe(form):
    x, c = example(form, scale=40.0)
    assert_close(our_value_and_gradient(form, x, c), true_value_and_gradient(form, x, c), 1e-3)


@pytest.mark.parametrize("form", FUSED)
def test_bfloat16_inputs_accumulate_in_float32(form):
    x, c = example(form, (150,), vocab_size=40, width=3)
    x = jax.tree.map(lambda v: v.astype(jnp.bfloat16), x)
    value, gradient = our_value_and_gradient(form, x, c)
    true_value, true_gradient = true_value_and_gradient(form, x, c)
    assert value.dtype == jnp.float32
    assert {leaf.dtype for leaf in jax.tree.leaves(gradient)} == {jnp.dtype(jnp.bfloat16)}
    assert_close(value, true_value)
    assert_close(gradient, true_gradient, 2e-2)


@pytest.mark.parametrize("mapped", ["hidden", "embedding", "cotangent"])
def test_bfloat16_gradients_hold_under_vmap_of_transposed_inputs(mapped, monkeypatch):
    monkeypatch.setattr(fused, "_CPU_CHUNK_ROWS", 64)  # enough for a CPU's bfloat16 kernels
    x, c = example("softmax", (128,), vocab_size=200, width=48, scale=0.3)
    x = jax.tree.map(lambda v: v.astype(jnp.bfloat16), x)

    def gradient(inputs):
        upright = {name: inputs[name].T for name in x}
        _, pull_back = jax.vjp(lambda x: each("softmax", x, c), upright)
        return pull_back(inputs["cotangent"])[0]

    inputs = jax.tree.map(jnp.transpose, x) | {"cotangent": c["weights"]}
    inputs[mapped] = jnp.stack([0 * inputs[mapped], inputs[mapped]])
    axes = dict.fromkeys(inputs) | {mapped: 0}
    both = jax.jit(jax.vmap(gradient, (axes,)))(inputs)
    _, expected = our_value_and_gradient("definition", jax.tree.map(np.float32, x), c)
    assert_close(jax.tree.map(lambda v: v[1], both), expected, 2e-2)


@pytest.mark.parametrize("form", ["definition", "softmax"])
def test_bfloat16_gradients_hold_through_a_vmap_over_the_columns_of_hidden(form):
    """XLA would fold that transpose into a matmul, which a CPU then fails to run."""
    x, c = example(form, (70,), vocab_size=131, width=66, scale=0.3)
    x = jax.tree.map(lambda v: v.astype(jnp.bfloat16), x)

    def total(x):
        losses = jax.vmap(lambda h, c: each(form, x | {"hidden": h}, c), (1, 0))(x["hidden"], c)
        return losses @ c["weights"]

    gradient = jax.jit(jax.grad(total))(x | {"hidden": x["hidden"].T})
    _, expected = our_value_and_gradient("definition", jax.tree.map(np.float32, x), c)
    assert_close(gradient | {"hidden": gradient["hidden"].T}, expected, 2e-2)


@pytest.mark.parametrize("form", FORMS)
def test_the_adversary_does_nothing_at_zero_hidden(form):
    x, c = example(form)
    x["hidden"] *= 0
    plain = true_value_and_gradient(form, x, c | {"epsilon": 0.0})
    actual = our_value_and_gradient(form, x, c)
    np.testing.assert_allclose(flat(actual), flat(plain), atol=1e-5)


def test_zero_epsilon_is_optax_cross_entropy():
    x, c = example("softmax")
    logits = x["hidden"] @ x["embedding"].T
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, c["targets"])
    actual = losses.adversarial_cross_entropy(x["hidden"], x["embedding"], c["targets"], 0)
    assert_close(actual, expected)


def test_a_loss_near_zero_keeps_its_digits():
    loss = losses.adversarial_cross_entropy(jnp.array([40.0, 0]), jnp.eye(2), jnp.array(0), 0.25)
    assert float(loss) == pytest.approx(np.exp(-30), rel=1e-5, abs=0)


@pytest.mark.parametrize("form", FORMS)
def test_epsilon_gets_no_gradient(form):
    x, c = example(form)
    gradient = jax.jit(jax.grad(lambda e: ours(form, x, c | {"epsilon": e})))(c["epsilon"])
    assert not np.any(gradient)


@pytest.mark.parametrize("form", SUMS)
def test_weight_zero_adds_exactly_nothing_whatever_the_token_holds(form):
    x, c = example(form)
    c["weights"][:4] = 0
    before = jax.block_until_ready(our_value_and_gradient(form, x, c))
    c["targets"][:3], c["epsilon"][:4], x["hidden"][3] = [-1, -100, 11], np.nan, np.inf
    after = our_value_and_gradient(form, x, c)
    assert_same_bits(after, before)
    assert np.isfinite(after[0])
    assert not np.any(after[1]["hidden"][:4])


@pytest.mark.parametrize("target", [-1, -100, 11])
@pytest.mark.parametrize("form", FORMS)
def test_a_target_outside_the_vocabulary_gives_nan(form, target):
    x, c = example(form)
    c["targets"][2] = target
    assert np.isnan(our_value(form, x, c))


def masked(form, x, c, is_kept):
    """The usual padding recipe: `relative_epsilon` on the labels, and a mask on the losses."""
    labels = c["targets"][:, None] if "mos" in form else c["targets"]
    epsilon = losses.relative_epsilon(x["hidden"], x["embedding"], labels, 0.1)
    c = c | {"targets": c["clipped"], "epsilon": epsilon}
    if form in SUMS:
        return ours(form, x, c | {"weights": jnp.where(is_kept, c["weights"], 0)})
    return jnp.sum(jnp.where(is_kept, c["weights"] * each(form, x, c), 0))


masked_value_and_gradient = jax.jit(jax.value_and_grad(masked, 1), static_argnums=0)


def with_relative_epsilon(form, x, c):
    vectors = x["embedding"][c["targets"]]
    vectors = vectors[:, None] if "mos" in form else vectors
    is_open = np.sum(vectors * x["hidden"], axis=-1) > 0
    return c | {"epsilon": 0.1 * np.linalg.norm(vectors, axis=-1) * is_open}


@pytest.mark.parametrize("form", FORMS)
def test_a_masked_bad_target_adds_exactly_nothing_to_any_gradient(form):
    x, c = example(form)
    is_kept, function = np.arange(13) >= 4, masked_value_and_gradient
    kept = with_relative_epsilon(form, x, c) | {"weights": is_kept * c["weights"]}
    expected = true_value_and_gradient(form, x, kept)
    c["clipped"] = c["targets"].copy()
    before = jax.block_until_ready(function(form, x, c, is_kept))  # its inputs change next
    # The last bad label reaches the loss only as a NaN epsilon.
    c["targets"][:4], c["clipped"][:3] = [-100, -1, 11, -100], [-100, -1, 11]
    x["hidden"][0], x["hidden"][1] = np.nan, np.inf
    if "mos" in form:
        x["prior"][0] = np.nan
    after = function(form, x, c, is_kept)
    assert_close(after, expected)
    assert_same_bits(after, before)
    assert not np.any(after[1]["hidden"][:4])
    for bad in range(4):
        assert np.isnan(function(form, x, c, is_kept | (np.arange(13) == bad))[0])


@pytest.mark.parametrize("form", FORMS)
def test_a_word_with_a_bias_of_minus_infinity_is_not_in_the_vocabulary(form):
    function = masked_value_and_gradient
    for words in ([1, 2, 3, 5, 6, 7, 8, 9, 10], [7]):  # 0, which stands in for bad targets, is out
        x, c = example(form)
        c["targets"] %= len(words)
        is_kept = np.arange(13) >= 3
        small = x | {name: x[name][words] for name in ("embedding", "bias")}
        kept = with_relative_epsilon(form, small, c) | {"weights": is_kept * c["weights"]}
        true_value, true_gradient = true_value_and_gradient(form, small, kept)

        is_word = np.isin(np.arange(11), words)
        x["bias"][~is_word] = -np.inf
        c["targets"] = np.array([0, 4, -100, *np.take(words, c["targets"][3:])])
        c["clipped"] = c["targets"]
        value, gradient = jax.device_get(function(form, x, c, is_kept))
        for name in ("embedding", "bias"):
            assert not np.any(gradient[name][~is_word])
            gradient[name] = gradient[name][is_word]
        actual, expected = flat((value, gradient)), flat((true_value, true_gradient))
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
        assert np.isnan(function(form, x, c, is_kept | (np.arange(13) == 0))[0])


def test_a_bad_target_spoils_only_its_own_loss():
    loss = losses.adversarial_cross_entropy(jnp.ones((3, 2)), jnp.eye(2), jnp.array([0, 2, 1]), 0.1)
    assert np.isnan(loss).tolist() == [False, True, False]


@pytest.mark.parametrize("name", ["hidden", "prior", "bias", "targets", "epsilon", "weights"])
def test_a_mismatch_of_shapes_raises(name):
    x, c = example("mos_sum")
    holder = x if name in x else c
    holder[name] = holder[name][..., :-1]
    with pytest.raises(ValueError, match=name):
        ours("mos_sum", x, c)


def test_an_epsilon_per_token_is_not_taken_for_one_per_expert():
    x, c = example("mos", (3,))
    with pytest.raises(ValueError, match="epsilon"):
        ours("mos", x, c | {"epsilon": np.ones(3)})


@pytest.mark.parametrize("form", FUSED)
def test_an_empty_batch_sums_to_zero(form):
    value, gradient = our_value_and_gradient(form, *example(form, (0,)))
    assert value == 0
    assert not np.any(gradient["embedding"])


def spread(how, form):
    """`ours` summed over a leading axis of 8, with the embedding and bias shared."""

    def function(x, c):
        own = {k: v for k, v in (x | c).items() if k in PER_TOKEN}
        shared = {k: v for k, v in x.items() if k not in PER_TOKEN}

        def one(own, shared):
            return ours(form, own | shared, own)

        if how == "shard_map":
            return jax.shard_map(
                lambda own, shared: jax.lax.psum(one(own, shared), "d"),
                mesh=Mesh(np.array(jax.devices()), ("d",)),
                in_specs=(P("d"), P()),
                out_specs=P(),
            )(own, shared)
        return getattr(jax, how)(one, in_axes=(0, None))(own, shared).sum()

    return function


@pytest.mark.parametrize("how", ["vmap", "pmap", "shard_map"])
@pytest.mark.parametrize("form", ["definition", "softmax", "smoothed_sum", "mos", "mos_sum"])
def test_transformations_keep_value_and_gradients(form, how):
    x, c = example(form, (8, 7), width=2)
    function = jax.value_and_grad(spread(how, form))
    actual = function(x, c) if how == "pmap" else jax.jit(function)(x, c)
    assert_close(actual, true_value_and_gradient(form, x, c))


@pytest.mark.parametrize("form", FUSED)
def test_no_array_of_tokens_by_vocabulary_is_held(form, monkeypatch):
    monkeypatch.undo()  # the real chunk size
    tokens, vocab_size = 20_011, 3001
    x, c = example(form, (tokens,), vocab_size)
    compiled = jax.jit(jax.value_and_grad(lambda x, c: ours(form, x, c))).lower(x, c).compile()
    shapes = re.findall(r"\w\[([\d,]+)\]", compiled.as_text())
    assert max(np.prod([int(n) for n in shape.split(",")]) for shape in shapes) <= 512 * vocab_size
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * tokens * vocab_size / 10


def test_temporary_memory_is_linear_in_vocab_size_and_more_tokens_add_only_their_own(monkeypatch):
    monkeypatch.undo()

    def temporary(tokens, vocab_size):
        function = jax.jit(jax.value_and_grad(lambda x, c: ours("softmax_sum", x, c)))
        compiled = function.lower(*example("softmax_sum", (tokens,), vocab_size)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    base = temporary(2048, 10_000)
    assert temporary(20_480, 10_000) - base < 200 * (20_480 - 2048)  # its logits are 40,000 bytes
    assert temporary(2048, 100_000) < 10.1 * base


@pytest.mark.parametrize("form", FUSED)
def test_a_radius_of_plain_zero_gives_the_same_loss_with_none_of_the_adversarys_work(form):
    x, c = example(form)
    function = jax.jit(jax.value_and_grad(lambda x: ours(form, x, c | {"epsilon": 0.0})))
    assert_close(function(x), true_value_and_gradient(form, x, c | {"epsilon": 0 * c["epsilon"]}))
    assert "sqrt" not in function.lower(x).as_text()


@pytest.mark.parametrize(("form", "matmuls"), [("softmax", 4), ("softmax_sum", 3)])
def test_a_sum_saves_one_of_four_matmuls(form, matmuls):
    x, c = example(form)
    text = jax.jit(jax.value_and_grad(lambda x: ours(form, x, c))).lower(x).as_text()
    operands = re.findall(r"dot_general.*: \((.*)\)", text)
    assert sum(pair.count("x") == 4 for pair in operands) == matmuls  # matrix by matrix


@pytest.mark.parametrize("seed", range(4))
def test_the_closed_form_is_what_projected_gradient_descent_finds(seed):
    x, c = example("softmax", (), seed=seed)
    hidden, embedding, bias = reference.float64((x["hidden"], x["embedding"], x["bias"]))
    target, radius = int(c["targets"]), 0.7

    def log_likelihood(delta):
        moved = embedding + np.outer(np.arange(len(embedding)) == target, delta)
        return reference.log_softmax(moved @ hidden + bias)[target]

    delta = np.random.default_rng(seed).normal(size=len(hidden))
    for _ in range(200):
        slope = reference.gradient(log_likelihood, delta)
        delta -= 0.2 * slope / np.linalg.norm(slope)
        delta *= min(1, radius / np.linalg.norm(delta))

    assert_close(losses.worst_case_perturbation(x["hidden"], radius), delta)
    loss = losses.adversarial_cross_entropy(
        x["hidden"], x["embedding"], c["targets"], radius, bias=x["bias"]
    )
    assert_close(loss, -log_likelihood(delta))


@given(seed=st.integers(0, 2**31), epsilon=st.floats(0.1, 1.5))
def test_a_word_that_wins_against_the_adversary_is_epsilon_from_all_others(seed, epsilon):
    random = np.random.default_rng(seed)
    embedding, hidden = random.normal(size=(12, 3)), random.normal(size=(600, 3))
    # Word 1 sits just inside ε of word 0, so neither may win. Word 2 is far from all, and must.
    embedding[1] = embedding[0] + [0.95 * epsilon, 0, 0]
    embedding[2] = [0, 20, 0]
    targets = np.arange(600) % 12
    log_p = jax.jit(losses.perturbed_log_softmax)(hidden, embedding, targets, epsilon)
    winners = np.unique(targets[np.argmax(log_p, axis=-1) == targets])
    distances = np.linalg.norm(embedding[:, None] - embedding, axis=-1) + 1e9 * np.eye(12)
    assert 2 in winners
    assert distances[winners].min() > epsilon - 1e-5


@pytest.mark.parametrize("gate", [True, False])
def test_relative_epsilon_gates_each_expert_by_its_own_vector(gate):
    x, c = example("mos")
    vectors = x["embedding"][c["targets"]][:, None]
    is_open = (vectors * x["hidden"]).sum(-1) > (0 if gate else -np.inf)

    def epsilon(x):
        targets = c["targets"][..., None]
        return losses.relative_epsilon(x["hidden"], x["embedding"], targets, 0.3, gate=gate)

    assert_close(epsilon(x), 0.3 * np.linalg.norm(vectors, axis=-1) * is_open)
    assert not any(map(np.any, jax.grad(lambda x: epsilon(x).sum())(x).values()))
