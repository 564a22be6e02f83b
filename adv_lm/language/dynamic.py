"""Dynamic evaluation (Krause et al. 2018): score a few tokens, then learn from them.

    θ += min(λ·r/r̄, 1)·(θ₀ − θ) − η·g/(r + e)

g is the gradient of the window's mean loss, r its root mean square on the training text, and r̄ the
mean over tensors of each tensor's mean r. The output bias may have a larger η, to follow the
text's word frequencies. It runs on one device, on a copy of the weights.
A body with a sliding window learns once for each position of that window.

On text of another kind g is far above r, which is about 0 for a word that training never saw. So
the step is bounded, for each weight and as a whole.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adv_core.devices import memory
from adv_core.devices.backend import float32_matmuls
from adv_core.errors import UserError
from adv_core.evaluation import Score
from adv_core.state import Params, shapes_of
from adv_lm.language.body import State
from adv_lm.language.data.text import Stream
from adv_lm.language.data.windows import Window, evaluation_windows
from adv_lm.language.evaluation import Measure, at_real_tokens, batches_of, plain_loss
from adv_lm.language.model import Features, LanguageModel

WINDOW_LENGTH = 5
STATISTICS_TOKENS = 100 * WINDOW_LENGTH  # in a batch

_LEAST_BYTES_PER_WEIGHT = 16  # θ₀, θ, g and r

# Both are bounds on a window's total loss, so they are tight for a long one, which varies less.
_MAX_RATIO = 20_000.0  # of a weight's gradient to r + e
_MAX_GAIN = 150.0  # nats that the step gains, to first order

_SEARCHED = ("rate", "decay", "floor")
_SEARCH_FACTOR = 2.0
_MAX_TRIALS = 24
_MIN_GAIN = 2e-4  # nats a token; a smaller one is not worth another step of the search


class Settings(NamedTuple):
    """The update's learning rate η, decay λ and floor e, and the output bias's multiple of η."""

    rate: float
    decay: float
    floor: float
    bias_factor: float = 1.0


def check_room(model: LanguageModel, cure: str) -> None:
    """Refuses a model that one device has no room to adapt, with a message that ends in `cure`."""
    limit = memory.device_bytes()
    if limit is None:
        return
    params = shapes_of(model.initial_params)
    needed = _LEAST_BYTES_PER_WEIGHT * sum(x.size for x in jax.tree.leaves(params))
    if needed > limit:
        raise UserError(
            f"Dynamic evaluation runs on one device, which has {limit / 1e9:.3g} GB, and this "
            f"model needs over {needed / 1e9:.3g} GB. {cure}"
        )


def gradient_statistics(
    model: LanguageModel, params: Params, train: Stream, max_batches: int | None
) -> Params:
    """Each parameter's root mean square gradient, r, over the training text."""
    length = model.max_length or WINDOW_LENGTH
    columns = math.ceil(min(STATISTICS_TOKENS, len(train)) / length)
    squares, state, batches = jax.tree.map(jnp.zeros_like, params), model.initial_state(columns), 0
    for window in itertools.islice(evaluation_windows(train, columns, length), max_batches):
        squares, state = _add_squares(model, params, squares, state, window)
        batches += 1
    return jax.tree.map(lambda x: jnp.sqrt(x / batches), squares)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DynamicModel:
    """A model that learns from the text that it scores. Each text starts from `params` again."""

    model: LanguageModel = dataclasses.field(metadata={"static": True})
    params: Params
    statistics: Params
    settings: Settings

    def evaluate(self, stream: Stream, max_batches: int | None) -> Score:
        """Scores every token once, in one column, before any update has seen it."""
        batches = self._read(stream, max_batches, None)
        return Score.of((total, batch["weights"].sum()) for batch, total, _ in batches)

    def measure(self, stream: Stream, max_batches: int | None, measure: Measure) -> Iterator[Any]:
        """`StaticModel.measure`, under the weights that `evaluate` scores with."""
        for batch, _, values in self._read(stream, max_batches, measure):
            yield at_real_tokens(values, batch)

    def _read(
        self, stream: Stream, max_batches: int | None, measure: Measure | None
    ) -> Iterator[tuple[Window, Array, Any]]:
        """Yields each batch, its total loss, and what `measure` gives for it."""
        typical = jnp.mean(jnp.array([r.mean() for r in jax.tree.leaves(self.statistics)]))
        carry = jax.tree.map(jnp.copy, self.params), self.model.initial_state(1)
        for batch in batches_of(self.model, stream, 1, max_batches):
            carry, total, values = _adapt(self, measure, carry, typical, batch)
            yield batch, total, values


def search(loss: Callable[[Settings], float], start: Settings) -> Settings:
    """Doubles or halves η, λ or e at a time while that lowers `loss`, within a budget of trials.

    >>> search(lambda s: abs(s.rate - 4) + abs(s.decay - 0.5), Settings(1.0, 1.0, 1.0))
    Settings(rate=4.0, decay=0.5, floor=1.0, bias_factor=1.0)
    """
    tried: dict[Settings, float] = {}

    def measure(settings: Settings) -> float:
        if settings not in tried and len(tried) < _MAX_TRIALS:
            value = loss(settings)
            tried[settings] = value if math.isfinite(value) else math.inf
        return tried.get(settings, math.inf)

    best, before = start, None
    while best != before:
        before = best
        for name, factor in itertools.product(_SEARCHED, (1 / _SEARCH_FACTOR, _SEARCH_FACTOR)):
            while True:
                candidate = best._replace(**{name: getattr(best, name) * factor})
                if not measure(best) - _MIN_GAIN > measure(candidate):
                    break
                best = candidate
    return best


def _bounded_step(
    gradient: Params, statistics: Params, settings: Settings, tokens: Array
) -> Params:
    """Returns η·g/(r + e) within both bounds, for the mean gradient over this many tokens."""
    limit = _MAX_RATIO / tokens

    def clipped(path: tuple[Any, ...], g: Array, r: Array) -> Array:
        rate = settings.rate * (settings.bias_factor if path[0].key == "output_bias" else 1)
        return rate * jnp.clip(g / (r + settings.floor), -limit, limit)

    step = jax.tree.map_with_path(clipped, gradient, statistics)
    gain = tokens * optax.tree.sum(jax.tree.map(jnp.multiply, gradient, step))
    return optax.tree.scale(_MAX_GAIN / jnp.maximum(gain, _MAX_GAIN), step)


def _gradient(
    model: LanguageModel, params: Params, state: State, window: Window
) -> tuple[Params, tuple[Array, Features]]:
    def mean_loss(params: Params) -> tuple[Array, tuple[Array, Features]]:
        total, features = plain_loss(model, params, state, window)
        return total / jnp.maximum(window["weights"].sum(), 1), (total, features)

    with float32_matmuls():
        return jax.grad(mean_loss, has_aux=True)(params)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _add_squares(
    model: LanguageModel, params: Params, squares: Params, state: State, window: Window
) -> tuple[Params, State]:
    gradient, (_, features) = _gradient(model, params, state, window)
    return jax.tree.map(lambda total, g: total + g**2, squares, gradient), features.state


@functools.partial(jax.jit, static_argnums=1, donate_argnums=2)
def _adapt(
    dynamic: DynamicModel,
    measure: Measure | None,
    carry: tuple[Params, State],
    typical: Array,
    batch: Window,
) -> tuple[tuple[Params, State], Array, Any]:
    model, statistics, settings = dynamic.model, dynamic.statistics, dynamic.settings

    def update(now: Array, start: Array, r: Array, descent: Array) -> Array:
        pull = jnp.minimum(settings.decay / typical * r, 1)
        return now + pull * (start - now) - descent

    def step(carry: Any, window: Window) -> tuple[Any, Any]:
        params, state = carry
        gradient, (total, features) = _gradient(model, params, state, window)
        with float32_matmuls():
            values = measure(params, features, window["targets"]) if measure else None
        descent = _bounded_step(gradient, statistics, settings, window["weights"].sum())
        params = jax.tree.map(update, params, dynamic.params, statistics, descent)
        return (params, features.state), (total, values)

    windows = jax.tree.map(lambda x: x.reshape(-1, 1, model.max_length or WINDOW_LENGTH), batch)
    carry, (totals, values) = jax.lax.scan(step, carry, windows)
    return carry, totals.sum(), jax.tree.map(lambda x: x.reshape(1, -1, *x.shape[3:]), values)
