"""Sampling text from a language model, many tokens to a compiled call.

Shape key: N tokens of one call, E endings of a prompt, V vocabulary.
"""

import dataclasses
import functools
import itertools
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
from adv_lm.language.data.text import TextTokenizer
from adv_lm.language.data.windows import spans
from adv_lm.language.evaluation import next_token_log_probabilities
from adv_lm.language.model import LanguageModel
from adv_lm.tokenizers.byte_pairs import Ending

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

    @functools.partial(jax.jit, static_argnums=0)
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


def continue_text(
    model: LanguageModel,
    params: Params,
    tokenizer: TextTokenizer,
    prompt: str,
    length: int,
    sampler: Sampler,
    random: np.random.Generator,
) -> str:
    """Returns a prompt with `length` more tokens, or with those up to the end token.

    Where the prompt may stop within a token, that one is drawn too, among all that could cover it.
    """
    (ids,) = tokenizer.encode_open([prompt])
    endings = tokenizer.endings(prompt) if prompt and length else []
    if endings:
        ending, last = _draw_ending(model, params, tokenizer, endings, sampler, random)
        ids = [*ending.before, last]
        if last not in ending.exact:
            length -= 1
    drawn = sample(model, params, [tokenizer.start_id, *ids], length, sampler, random)
    new_ids = list(itertools.takewhile(lambda token: token != tokenizer.end_id, drawn))
    return tokenizer.complete(prompt, ids + new_ids, has_ended=len(new_ids) < length)


def sample(
    model: LanguageModel,
    params: Params,
    prompt: Sequence[int],
    length: int,
    sampler: Sampler,
    seed: int | np.random.Generator,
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
        state = _state_after(model, params, tokens[start:-1])
        while len(tokens) < end:
            count = min(_TOKENS_PER_CALL, end - len(tokens))
            gumbel_NV = _padded(np.float32(random.gumbel(size=(count, model.vocab_size))))
            drawn_N, state = _draw(model, sampler, params, state, tokens[-1], gumbel_NV, count)
            tokens += np.asarray(drawn_N)[:count].tolist()
            yield from tokens[-count:]


def _draw_ending(
    model: LanguageModel,
    params: Params,
    tokenizer: TextTokenizer,
    endings: Sequence[Ending],
    sampler: Sampler,
    random: np.random.Generator,
) -> tuple[Ending, int]:
    """Returns an ending and its last token, drawn by the probability of all that they spell."""
    contexts = [(tokenizer.start_id, *ending.before) for ending in endings]
    log_p_EV = np.full((len(endings), model.vocab_size), -np.inf, np.float32)
    is_drawable_V = ~np.isin(np.arange(model.vocab_size), sampler.banned)
    if tokenizer.end_id is not None:  # it ends the text, and is not the rest of a "<"
        is_drawable_V[tokenizer.end_id] = False
    for row, log_p_V in enumerate(_joint_log_probabilities(model, params, contexts)):
        _, last, exact = endings[row]
        allowed = [one for one in last if is_drawable_V[one] or one in exact]
        log_p_EV[row, allowed] = log_p_V[allowed]
    gumbel = random.gumbel(size=log_p_EV.size).astype(np.float32)
    choice = dataclasses.replace(sampler, banned=()).draw(log_p_EV.ravel(), gumbel)
    row, token = divmod(int(choice), model.vocab_size)
    return endings[row], token


def _joint_log_probabilities(
    model: LanguageModel, params: Params, contexts: Sequence[tuple[int, ...]]
) -> Iterator[np.ndarray]:
    """Yields [V] log p of each context and a next token, given the start that all of them share."""
    columns = zip(*contexts, strict=False)
    shared = len(list(itertools.takewhile(lambda ids: len(set(ids)) == 1, columns)))

    def window_start(length: int) -> int:
        *_, (start, _) = spans(length, model.max_length or length, model.overlap)
        return start

    @functools.cache
    def after(ids: tuple[int, ...]) -> tuple[Array, State]:
        start = window_start(len(ids))
        if len(ids) > shared and start == window_start(len(ids) - 1):
            _, state = after(ids[:-1])
        else:
            state = _state_after(model, params, ids[start:-1])
        return _next(model, params, state, ids[-1])

    for ids in contexts:
        own = [np.asarray(after(ids[:index])[0])[ids[index]] for index in range(shared, len(ids))]
        yield sum(own) + np.asarray(after(ids)[0])


def _state_after(model: LanguageModel, params: Params, ids: Sequence[int]) -> State:
    state = _empty_cache(model)
    for first in range(0, len(ids), _TOKENS_PER_CALL):
        known = np.array(ids[first : first + _TOKENS_PER_CALL], np.int32)
        state = _read(model, params, state, _padded(known), len(known))
    return state


def _padded(x: Any) -> np.ndarray:
    return np.pad(x, [(0, _TOKENS_PER_CALL - len(x))] + [(0, 0)] * (x.ndim - 1))


@functools.partial(jax.jit, static_argnums=0)
def _empty_cache(model: LanguageModel) -> State:
    calls = math.ceil((model.max_length or 0) / _TOKENS_PER_CALL)
    return model.empty_cache(1, calls * _TOKENS_PER_CALL)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _read(model: LanguageModel, params: Params, state: State, tokens_N: Array, count: int) -> State:
    with float32_matmuls():
        return model.read(params, tokens_N[None], state, count).state


@functools.partial(jax.jit, static_argnums=0)
def _next(model: LanguageModel, params: Params, state: State, token: Array) -> tuple[Array, State]:
    """Reads one token. Returns [V] log p of the next, and the state."""
    with float32_matmuls():
        features = model.read(params, token.reshape(1, 1), state)
        return next_token_log_probabilities(params, features).ravel(), features.state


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
        log_p_V, state = _next(model, params, state, tokens[index])
        return tokens.at[index + 1].set(sampler.draw(log_p_V, gumbel_NV[index])), state

    tokens = jnp.full(1 + len(gumbel_NV), last, jnp.int32)
    tokens, state = jax.lax.fori_loop(0, count, step, (tokens, state))
    return tokens[1:], state
