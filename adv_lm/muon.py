"""Muon (Jordan et al. 2024), which replaces a matrix's momentum by the nearest orthogonal matrix.

The updates and the state are those of `optax.contrib.muon` with `consistent_rms`. Here matrices of
one shape share their kernels, and a wide matrix takes less arithmetic.

Shape key: N matrices, S the short side, L the long side.
"""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

_MOMENTUM = 0.95
_RMS = 0.2  # about that of Adam's updates, so that the two share one learning rate
_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_STACK_SIZE = 1 << 22  # elements; so many keep a device busy, and more only take its memory


def muon(schedule: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    """Muon on the last two axes of every weight, with decoupled weight decay."""
    links = optax.chain(
        optax.GradientTransformation(optax.contrib.scale_by_muon().init, _nesterov),
        optax.stateless(lambda updates, _: _orthogonalise_all(updates)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(schedule),
    )
    # Stored checkpoints have optax's state, with its Adam that moves no weight.
    parts = {"muon": links, "adam": optax.adamw(schedule)}
    return optax.partition(parts, lambda params: jax.tree.map(lambda _: "muon", params))


def _nesterov(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
    """The momentum one step ahead, without the bias of its start at 0."""
    count = optax.safe_increment(state.count)
    momentum = optax.tree.update_moment(updates, state.mu, _MOMENTUM, 1)
    old = _MOMENTUM / (1 - _MOMENTUM ** (count + 1))
    new = (1 - _MOMENTUM) / (1 - _MOMENTUM**count)
    ahead = jax.tree.map(lambda m, g: old * m + new * g, momentum, updates)
    return ahead, state._replace(count=count, mu=momentum)


def _orthogonalise_all(updates: Any) -> Any:
    """Orthogonalises each matrix, in stacks of one shape."""
    leaves, structure = jax.tree.flatten(updates)
    by_shape = collections.defaultdict(list)
    for index, x in enumerate(leaves):
        by_shape[x.shape].append(index)
    for shape, indices in by_shape.items():
        most = max(1, _STACK_SIZE // math.prod(shape))
        for start in range(0, len(indices), most):
            chosen = indices[start : start + most]
            stack = _orthogonalise(jnp.stack([leaves[index] for index in chosen]))
            for index, x in zip(chosen, jnp.unstack(stack), strict=True):
                leaves[index] = _RMS * math.sqrt(max(shape[-2:])) * x
    return jax.tree.unflatten(structure, leaves)


def _orthogonalise(x: Array) -> Array:
    """Five Newton–Schulz steps, which take the singular values of each matrix near to 1."""
    short, long = x.shape[-2:]
    if short > long:
        return _orthogonalise(x.mT).mT
    x /= jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-8
    # Steps that share a Gram matrix trade two matmuls of the long side for three of the short one.
    # Each multiplies that matrix's rounding error by 12, so three are the most.
    for steps in (2, 3) if 2 * long > 3 * short else (1, 1, 1, 1, 1):
        x = _newton_schulz(x @ x.mT, steps) @ x
    return x


def _newton_schulz(gram_NSS: Array, steps: int) -> Array:
    """From X·Xᵀ, the [N, S, S] factor by which so many steps multiply an [N, S, L] X.

    A step is X ← P·X, with P = a + b·X·Xᵀ + c·(X·Xᵀ)². The next Gram matrix is then P·X·Xᵀ·P,
    which needs no matmul of the long side.
    """
    a, b, c = _COEFFICIENTS
    identity_SS = jnp.eye(gram_NSS.shape[-1], dtype=gram_NSS.dtype)
    factor_NSS = a * identity_SS + b * gram_NSS + c * (gram_NSS @ gram_NSS)
    if steps == 1:
        return factor_NSS
    return _newton_schulz(factor_NSS @ gram_NSS @ factor_NSS, steps - 1) @ factor_NSS
