"""The neural cache (Grave et al. 2017): a word is likelier where it followed a similar context.

    p = (1 − λ)·p_model + λ·p_cache,    p_cache(w) ∝ Σ exp(θ·h_t·h_i)

The sum is over those of the last N positions i whose next word was w, and h is the body's output.

Shape key: T tokens of one batch, N cached positions, H hidden.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adv_core.devices.backend import float32_matmuls
from adv_core.state import Params
from adv_lm.language.evaluation import log_probabilities
from adv_lm.language.model import Features

_SIZES = (250, 1000, 4000)
_SHARPNESSES = 2.0 ** np.arange(-2, 4.5, 0.5)  # θ, in units of 1 / the spread of h_t·h_i
_WEIGHTS = np.arange(0, 0.5, 0.005)
_SPREAD_TOKENS = 1000


class Settings(NamedTuple):
    """The cache's size N, its sharpness θ, and its weight λ."""

    size: int
    sharpness: float
    weight: float


class Predictions(NamedTuple):
    """What the cache needs from a model, for a run of tokens."""

    log_p: Array  # [T] of each target
    hidden: Array  # [T, H] the body's output that predicts it
    targets: Array  # [T]


def predictions(params: Params, features: Features, targets: Array) -> Predictions:
    """An `evaluation.Measure` for the cache."""
    return Predictions(log_probabilities(params, features, targets), features.last_layer, targets)


def with_cache(batches: Iterable[Predictions], settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Returns log p of each token of one text, with a cache that starts empty and without it."""
    model, (cache,) = _model_and_cache(batches, settings.size, np.array([settings.sharpness]))
    return _mix(model, cache, settings.weight), model


def tune(batches: Sequence[Predictions]) -> Settings:
    """The settings with the least loss on these batches, from a grid that suits any scale of h."""
    first = batches[: math.ceil(_SPREAD_TOKENS / len(batches[0].targets))]
    hidden_TH = np.concatenate([batch.hidden for batch in first], dtype=np.float64)
    sharpnesses = _SHARPNESSES / ((hidden_TH @ hidden_TH.T).std(axis=1).mean() or 1)
    losses = {Settings(_SIZES[0], 0.0, 0.0): np.inf}  # no cache, if no loss is finite
    for size in _SIZES:
        model, cache = _model_and_cache(batches, size, sharpnesses)
        for weight in _WEIGHTS:
            totals = -_mix(model, cache, weight).sum(axis=-1)
            settings = Settings(size, float(sharpnesses[totals.argmin()]), round(float(weight), 3))
            losses[settings] = totals.min()
    return min(losses, key=losses.__getitem__)


def _mix(log_p_model: np.ndarray, log_p_cache: np.ndarray, weight: float) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.logaddexp(np.log1p(-weight) + log_p_model, np.log(weight) + log_p_cache)


def _model_and_cache(
    batches: Iterable[Predictions], size: int, sharpnesses: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each token's log p_model, and [sharpnesses, tokens] log p_cache, in float64."""
    past, model, cache = None, [], []
    for batch in batches:
        if past is None:
            past = jnp.zeros((size, batch.hidden.shape[-1])), jnp.full(size, -1)
        log_p_cache, past = _look_up(past, batch, sharpnesses)
        model.append(np.asarray(batch.log_p, np.float64))
        cache.append(np.asarray(log_p_cache, np.float64))
    return np.concatenate(model), np.concatenate(cache, axis=1)


@jax.jit
def _look_up(
    past: tuple[Array, Array], batch: Predictions, sharpnesses: ArrayLike
) -> tuple[Array, tuple[Array, Array]]:
    """The batch's log p_cache for each θ, and the last N vectors and words after it.

    The word −1 marks an empty position. An empty cache agrees with the model.
    """
    size, steps = len(past[1]), len(batch.targets)
    keys, words = jnp.concatenate([past[0], batch.hidden]), jnp.append(past[1], batch.targets)
    age = size + jnp.arange(steps)[:, None] - jnp.arange(size + steps)
    is_cached = (age >= 1) & (age <= size) & (words >= 0)
    is_hit = is_cached & (words == batch.targets[:, None])
    with float32_matmuls():
        similarity = batch.hidden @ keys.T

    def log_p_cache(sharpness: Array) -> Array:
        hits, everything = (
            jax.nn.logsumexp(sharpness * similarity, axis=-1, where=mask)
            for mask in (is_hit, is_cached)
        )
        return jnp.where(is_cached.any(axis=-1), hits - everything, batch.log_p)

    return jax.lax.map(log_p_cache, sharpnesses), (keys[steps:], words[steps:])
