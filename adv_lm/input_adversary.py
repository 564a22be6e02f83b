"""The adversary on the input embeddings (Miyato et al. 2017).

It adds r = ε·g/‖g‖ to them, where g is the loss's gradient by them, and training takes the mean of
the clean and the perturbed loss. Both passes have the same dropout masks.

Shape key: B rows, T positions, D width.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from adv_core.state import Aux, Params

RISE = "adversary_input_rise"  # the logged metric: the perturbed loss less the clean one

Offsets = Mapping[str, Array]  # for each of a model's inputs, [B, T, D] to add to its embeddings


def perturbation(gradient_BTD: Array, segments_BT: Array, epsilon: float) -> Array:
    """ε·g/‖g‖, with the norm over each sequence, and zero where that is zero.

    Args:
      gradient_BTD: g.
      segments_BT: which of its row's sequences each position is in, from 0 to T.
      epsilon: the length of a sequence's perturbation.

    >>> gradient = jnp.array([[[3.0], [4.0], [-0.5]]])
    >>> perturbation(gradient, jnp.array([[1, 1, 2]]), 5.0).ravel().tolist()
    [3.0, 4.0, -5.0]
    """

    def sequence_sums(squares_T: Array, segments_T: Array) -> Array:
        return jax.ops.segment_sum(squares_T, segments_T, len(segments_T) + 1)[segments_T]

    squares_BT = jax.vmap(sequence_sums)(jnp.sum(gradient_BTD**2, axis=-1), segments_BT)
    norm_BT1 = jnp.sqrt(squares_BT)[..., None]
    return epsilon * gradient_BTD / jnp.where(norm_BT1 > 0, norm_BT1, jnp.inf)


def with_input_adversary(
    loss: Callable[[Params, Offsets], tuple[Array, Aux]],
    params: Params,
    segments: Mapping[str, Array],
    width: int,
    epsilon: float,
) -> tuple[Array, Aux]:
    """The mean of the clean and the perturbed loss, with the clean pass's state and metrics.

    Args:
      loss: an objective's total and `Aux`, given the offsets of any inputs that have one.
      params: the weights.
      segments: for each input, [B, T] as `perturbation` takes them.
      width: D.
      epsilon: the radius. At 0 there is only the clean pass.
    """
    if not epsilon:
        return loss(params, {})
    zeros = {name: jnp.zeros((*x.shape, width)) for name, x in segments.items()}
    # One backward pass finds both gradients, so a step costs two passes and not three.
    differentiate = jax.value_and_grad(loss, argnums=(0, 1), has_aux=True)
    (clean, aux), (by_params, by_inputs) = differentiate(lax.stop_gradient(params), zeros)
    clean = _with_gradient(clean, params, by_params)

    offsets = {name: perturbation(by_inputs[name], x, epsilon) for name, x in segments.items()}
    perturbed, _ = loss(params, offsets)
    return (clean + perturbed) / 2, aux.replace(metrics=aux.metrics | {RISE: perturbed - clean})


@jax.custom_vjp
def _with_gradient(value: Array, params: Params, gradient: Params) -> Array:
    """`value`, whose gradient by `params` is known to be `gradient`."""
    return value


def _backward(gradient: Params, cotangent: Array) -> tuple[Any, ...]:
    return None, jax.tree.map(lambda g: (cotangent * g).astype(g.dtype), gradient), None


_with_gradient.defvjp(lambda value, _, gradient: (value, gradient), _backward)
