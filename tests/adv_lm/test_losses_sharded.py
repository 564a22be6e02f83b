"""The losses on arrays that lie on a mesh, against the same losses on one device."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from adv_lm import losses
from tests.support import assert_close

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto

# The mesh's axes, and how they split [batch, time] and [vocabulary, width].
LAYOUTS = {
    "batch": ((EXPLICIT,), P("a"), P()),
    "time": ((EXPLICIT,), P(None, "a"), P()),
    "batch and time": ((EXPLICIT, EXPLICIT), P("a", "b"), P()),
    "batch and vocabulary": ((EXPLICIT, EXPLICIT), P("a"), P("b")),
    "automatic batch": ((AUTO,), P("a"), P()),
    "automatic time and width": ((AUTO, AUTO), P(None, "a"), P(None, "b")),
    "mixed": ((EXPLICIT, AUTO), P("a", "b"), P()),
}


def softmax(hidden, embedding, bias, targets, weights):
    epsilon = losses.relative_epsilon(hidden, embedding, targets, 0.1)
    options = {"margin": weights, "bias": bias, "label_smoothing": 0.1, "chunk_size": 8}
    each = losses.adversarial_cross_entropy(hidden, embedding, targets, epsilon, **options)
    return jnp.sum(weights * each)


def summed(hidden, embedding, bias, targets, weights):
    arguments = hidden, embedding, targets, losses.margin_epsilon(hidden, 0.1), weights
    options = {"z_loss": 0.1, "soft_cap": 3.0, "ignore_index": 0, "chunk_size": 8}
    return losses.adversarial_cross_entropy_sum(*arguments, **options)


def mixture(hidden, embedding, bias, targets, weights):
    experts, prior = jnp.stack([hidden, -hidden], axis=-2), hidden[..., :2]
    epsilon = losses.relative_epsilon(experts, embedding, targets[..., None], 0.1)
    arguments = experts, prior, embedding, targets, epsilon, weights
    return losses.adversarial_mos_cross_entropy_sum(*arguments, bias=bias, chunk_size=8)


def definition(hidden, embedding, bias, targets, weights):
    log_p = losses.perturbed_log_softmax(hidden, embedding, targets, 0.1, margin=1.0, bias=bias)
    return jnp.sum(weights * log_p.mean(axis=-1))


def inputs():
    random = np.random.default_rng(0)
    arrays = [np.float32(random.normal(size=shape)) for shape in [(8, 16, 8), (512, 8), (512,)]]
    return *arrays, random.integers(512, size=(8, 16)), np.float32(random.random((8, 16)))


def placed(layout):
    kinds, tokens, table = LAYOUTS[layout]
    if jax.device_count() < 8:
        pytest.skip("needs 8 devices")
    shape = (8,) if len(kinds) == 1 else (4, 2)
    mesh = jax.make_mesh(shape, ("a", "b")[: len(kinds)], axis_types=kinds)
    specs = tokens, table, P(*table[:1]), tokens, tokens
    return mesh, jax.device_put(inputs(), tuple(NamedSharding(mesh, spec) for spec in specs))


def with_gradients(loss):
    return jax.value_and_grad(loss, (0, 1, 2))


def run(loss, arguments):
    """The value and gradients, and one device's FLOPs. XLA counts only one turn of a loop."""
    compiled = jax.jit(with_gradients(loss)).lower(*arguments).compile()
    turns = re.findall(r'known_trip_count":\{"n":"(\d+)', compiled.as_text())
    flops = compiled.cost_analysis()["flops"] * max(map(int, turns), default=1)
    return jax.device_get(compiled(*arguments)), flops


@functools.cache
def on_one_device(loss):
    return run(loss, inputs())


@pytest.mark.parametrize(
    ("layout", "loss"),
    [(layout, summed) for layout in LAYOUTS]
    + [("batch and vocabulary", loss) for loss in (softmax, mixture, definition)]
    + [("automatic batch", softmax)],
)
def test_eight_devices_give_the_same_result_with_an_eighth_of_the_work_each(layout, loss):
    (found, flops), (wanted, all_flops) = run(loss, placed(layout)[1]), on_one_device(loss)
    assert_close(found, wanted)
    assert flops < all_flops / 6


@pytest.mark.parametrize("loss", [softmax, summed, mixture, definition])
def test_the_value_needs_neither_jit_nor_a_mesh_that_is_set(loss):
    assert_close(loss(*placed("time")[1]), on_one_device(loss)[0][0])


def test_the_gradients_need_no_jit_under_a_mesh_that_is_set():
    mesh, arguments = placed("batch")
    with jax.set_mesh(mesh):
        found = with_gradients(softmax)(*arguments)
    assert_close(jax.device_get(found), on_one_device(softmax)[0])


def test_each_tokens_loss_lies_where_its_token_does():
    hidden, embedding, _, targets, _ = placed("batch and vocabulary")[1]
    each = jax.eval_shape(losses.adversarial_cross_entropy, hidden, embedding, targets)
    assert each.sharding.spec == P("a", None)


@pytest.mark.parametrize(
    ("layout", "how"),
    [
        ("batch", "vmap"),
        ("batch and time", "vmap"),
        ("automatic batch", "spmd_axis_name"),
        ("batch and time", "shard_map"),
    ],
)
@pytest.mark.slow
def test_a_caller_may_map_over_a_mesh_axis_itself(layout, how):
    mesh, arguments = placed(layout)

    def total(*arguments):
        if how == "shard_map":
            specs = {"in_specs": (P("a"), P(), P(), P("a"), P("a")), "out_specs": P("a")}
            mapped = jax.shard_map(
                lambda *x: summed(*x)[None], mesh=mesh, axis_names={"a"}, **specs
            )
        else:
            name = "a" if how == "spmd_axis_name" else None
            mapped = jax.vmap(summed, (0, None, None, 0, 0), spmd_axis_name=name)
        return mapped(*arguments).sum()

    assert_close(run(total, arguments)[0], on_one_device(summed)[0])
