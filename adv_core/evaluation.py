"""The one evaluation loop: a loss's mean over batches, on all devices and in true float32."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adv_core.devices import hosts, threads
from adv_core.devices.backend import float32_matmuls
from adv_core.devices.sharding import Layout
from adv_core.devices.slices import as_taken_by
from adv_core.state import Aux, Batch, ModelState, Params

# An objective's loss, called with no key. It must be hashable, so that it is compiled only once.
Loss = Callable[[Params, ModelState, Batch, None], tuple[Array, Aux]]


class Score(NamedTuple):
    """A mean loss in nats, and the number of tokens that it is over."""

    loss: float
    tokens: int

    @classmethod
    def of(cls, sums: Iterable[tuple[ArrayLike, ArrayLike]]) -> "Score":
        """The score from each batch's total loss and token count, added up in float64."""
        total, tokens = map(math.fsum, zip(*jax.device_get(list(sums)), strict=True))
        return cls(total / tokens, int(tokens))

    @property
    def perplexity(self) -> float:
        """exp(loss); infinite for a loss too large for that."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.loss))


def mean_loss(loss: Loss, params: Params, state: ModelState, batches: Iterable[Batch]) -> Score:
    """Scores the batches in order, and carries the model's state from each to the next."""
    layout = Layout.of(params)
    params, state = layout.place(params), hosts.put(state, layout.replicated)

    def step(state: ModelState, batch: Batch) -> tuple[tuple[float, float], ModelState]:
        (total, count), state = _score_batch(loss, layout, params, state, layout.shard(batch))
        return (float(total), float(count)), state  # far smaller than two arrays

    return Score.of(threads.scan(step, state, batches))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _score_batch(
    loss: Loss, layout: Layout, params: Params, state: ModelState, batch: Batch
) -> tuple[tuple[Array, Array], ModelState]:
    def sums(params: Params, state: ModelState, batch: Batch, _: None) -> tuple[tuple, ModelState]:
        total, aux = loss(as_taken_by(loss, params), state, batch, None)
        return (total, aux.count), aux.model_state

    with float32_matmuls():
        return layout.sum_over_rows(sums)(params, state, batch, None)
