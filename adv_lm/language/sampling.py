"""Sampling text from a language model, many tokens to a compiled call.

Shape key: N tokens of one call, V vocabulary.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adv_core.devices.backend import float32_matmuls
from adv_core.state import Params
from adv_lm.language.body import State
from adv_lm.language.data.windows import spans
from adv_lm.language.inference import next_token_log_probabilities
from adv_lm.language.model import LanguageModel

_TOKENS_PER_CALL = 32


@dataclasses.dataclass(frozen=True)
class Sampler:
    """How to draw a token. The bans apply first, then the temperature, `top_k` and `top_p`.

    Attributes:
      temperature: divides the log-probabilities; 0 takes the likeliest token.
      top_k: keep only so many of the likeliest tokens.
      top_p: keep only the fewest likeliest tokens whose probabilities add up to this.
      banned: ids that are never drawn.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    banned: tuple[int, ...] = ()

    def draw(self, log_p_V: Array, gumbel_V: Array) -> Array:
        """One token's id, from standard Gumbel noise."""
        log_p_V = jnp.where(np.isin(np.arange(len(log_p_V)), self.banned), -jnp.inf, log_p_V)
        if self.temperature and (self.top_k or self.top_p < 1):
            log_p_K, ids_K = jax.lax.top_k(log_p_V, min(self.top_k or len(log_p_V), len(log_p_V)))
            p_K = jax.nn.softmax(log_p_K / self.temperature)
            is_kept_K = (jnp.cumsum(p_K) - p_K < self.top_p) | (self.top_p == 1)
            log_p_K = jnp.where(is_kept_K.at[0].set(True), log_p_K, -jnp.inf)
            return ids_K[jnp.argmax(log_p_K + self.temperature * gumbel_V[ids_K])]
        return jnp.argmax(log_p_V + self.temperature * gumbel_V)


def sample(
    model: LanguageModel,
    params: Params,
    prompt: Sequence[int],
    length: int,
    sampler: Sampler,
    seed: int,
) -> Iterator[int]:
    """The ids of `length` more tokens. The prompt begins with the token that a text is read after.

    A body with a `max_length` sees what it sees in evaluation: whenever its window is full, it
    reads the later half again and goes on from there.
    """
    random, tokens, total = np.random.default_rng(seed), list(prompt), len(prompt) + length
    window = model.max_length or total
    for start, _ in spans(total - 1, window, model.overlap):
        end = min(start + window + 1, total)
        if len(tokens) >= end:
            continue
        state = _empty_cache(model)
        for first in range(start, len(tokens) - 1, _TOKENS_PER_CALL):
            known = np.array(
                tokens[first : min(first + _TOKENS_PER_CALL, len(tokens) - 1)], np.int32
            )
            state = _read(model, params, state, _padded(known), len(known))
        while count := min(_TOKENS_PER_CALL, end - len(tokens)):
            gumbel_NV = _padded(np.float32(random.gumbel(size=(count, model.vocab_size))))
            drawn_N, state = _draw(model, sampler, params, state, tokens[-1], gumbel_NV, count)
            tokens += np.asarray(drawn_N)[:count].tolist()
            yield from tokens[-count:]


def _padded(x: Any) -> np.ndarray:
    return np.pad(x, [(0, _TOKENS_PER_CALL - len(x))] + [(0, 0)] * (x.ndim - 1))


@functools.partial(jax.jit, static_argnums=0)
def _empty_cache(model: LanguageModel) -> State:
    return model.empty_cache(
        1, _TOKENS_PER_CALL * math.ceil((model.max_length or 0) / _TOKENS_PER_CALL)
    )


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _read(model: LanguageModel, params: Params, state: State, tokens_N: Array, count: int) -> State:
    with float32_matmuls():
        return model.read(params, tokens_N[None], state, count).state


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _draw(
    model: LanguageModel,
    sampler: Sampler,
    params: Params,
    state: State,
    last: int,
    gumbel_NV: Array,
    count: int,
) -> tuple[Array, State]:
    """Reads the `last` token and draws `count` more, the last of which the state has not read."""

    def step(index: Array, carry: tuple[Array, State]) -> tuple[Array, State]:
        tokens, state = carry
        features = model.read(params, tokens[index].reshape(1, 1), state)
        log_p_V = next_token_log_probabilities(params, features).ravel()
        return tokens.at[index + 1].set(sampler.draw(log_p_V, gumbel_NV[index])), features.state

    with float32_matmuls():
        tokens = jnp.full(1 + len(gumbel_NV), last, jnp.int32)
        tokens, state = jax.lax.fori_loop(0, count, step, (tokens, state))
    return tokens[1:], state
