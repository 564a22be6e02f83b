"""Sampling text from a language model, many tokens to a compiled call.

Shape key: B rows, T time, N tokens of one call, E endings of a prompt, V vocabulary.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adv_core.devices import hosts
from adv_core.devices.backend import float32_matmuls, is_cpu, power_of_two
from adv_core.devices.sharding import Layout
from adv_core.state import Params
from adv_lm.language.body import State
from adv_lm.language.data.text import TextTokenizer
from adv_lm.language.data.windows import spans
from adv_lm.language.evaluation import next_token_logits
from adv_lm.language.model import LanguageModel
from adv_lm.tokenizers.byte_pairs import Ending

_TOKENS_PER_CALL = 32
MAX_ROWS = 16
_MIN_ROOM = 64  # in a cache
_MAX_ROOM = 1 << 14  # in a batch's cache, unless one row needs more
_LIKE_LENGTH = 256  # tokens, by which a batch's prompts may differ
_TO_DRAW = -1  # in place of a token


@dataclasses.dataclass(frozen=True)
class Sampler:
    """How to draw a token. The bans apply first, then the temperature, `top_k` and `top_p`.

    Attributes:
      temperature: divides the log-probabilities; 0 takes the likeliest token.
      top_k: keep only so many of the likeliest tokens.
      top_p: keep only the fewest likeliest tokens whose probabilities add up to this.
      banned: ids that are never drawn.
      stops: ids that end a sample, and are no part of it.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    banned: tuple[int, ...] = ()
    stops: tuple[int, ...] = ()

    @functools.partial(jax.jit, static_argnums=0)
    def draw(self, log_p_V: Array, gumbel_V: Array) -> Array:
        """One token's id, from standard Gumbel noise. A constant may be added to log p."""
        log_p_V = jnp.where(np.isin(np.arange(len(log_p_V)), self.banned), -jnp.inf, log_p_V)
        if self.temperature and (self.top_k or self.top_p < 1):
            log_p_K, ids_K = jax.lax.top_k(log_p_V, min(self.top_k or len(log_p_V), len(log_p_V)))
            p_K = jax.nn.softmax(log_p_K / self.temperature)
            is_kept_K = (jnp.cumsum(p_K) - p_K < self.top_p) | (self.top_p == 1)
            log_p_K = jnp.where(is_kept_K.at[0].set(True), log_p_K, -jnp.inf)
            return ids_K[jnp.argmax(log_p_K + self.temperature * gumbel_V[ids_K])]
        noisy_V = log_p_V + self.temperature * gumbel_V
        return jax.lax.top_k(noisy_V, 1)[1][0] if is_cpu() else jnp.argmax(noisy_V)  # the faster


def continue_texts(
    model: LanguageModel,
    params: Params,
    tokenizer: TextTokenizer,
    prompts: Sequence[str],
    length: int,
    sampler: Sampler,
    randoms: Sequence[np.random.Generator],
) -> list[str]:
    """Returns each prompt with `length` more tokens, or those before one of the sampler's stops.

    Where a prompt may stop within a token, that one is drawn too, among all that could cover it.
    """
    params = model.body.for_many_calls(params)
    starts, lengths = tokenizer.encode_open(prompts), [length] * len(prompts)
    for row, (prompt, random) in enumerate(zip(prompts, randoms, strict=True)):
        endings = tokenizer.endings(prompt) if prompt and length else []
        if endings:
            ending, last = _draw_ending(model, params, tokenizer, endings, sampler, random)
            starts[row] = [*ending.before, last]
            if last not in ending.exact:
                lengths[row] -= 1
    contexts = [[tokenizer.start_id, *ids] for ids in starts]
    samples = sample(model, params, contexts, max(lengths, default=0), sampler, randoms)
    return [
        tokenizer.complete(prompt, start + new[:most], has_ended=len(new) < most)
        for prompt, start, new, most in zip(prompts, starts, samples, lengths, strict=True)
    ]


def sample(
    model: LanguageModel,
    params: Params,
    prompts: Sequence[Sequence[int]],
    length: int,
    sampler: Sampler,
    randoms: Sequence[np.random.Generator],
) -> list[list[int]]:
    """Returns up to `length` more ids for each prompt, drawn with that prompt's own generator.

    A prompt begins with the token that a text is read after. Those of like length share a batch.
    """
    params = model.body.for_many_calls(params)
    samples: dict[int, list[int]] = {}
    for batch, rows in _batches(list(map(len, prompts)), length, model.max_length):
        # A row that only fills the batch repeats the first prompt, and has nothing to draw.
        tokens_BT = np.zeros((rows, len(prompts[batch[-1]]) + length), np.int32)
        tokens_BT[:, : len(prompts[batch[0]])] = prompts[batch[0]]
        for row, index in enumerate(batch):
            tokens_BT[row, : len(prompts[index]) + length] = [*prompts[index], *[_TO_DRAW] * length]
        _fill_in(model, params, tokens_BT, sampler, [randoms[index] for index in batch])
        for row, index in enumerate(batch):
            drawn = tokens_BT[row, len(prompts[index]) :][:length].tolist()
            samples[index] = list(itertools.takewhile(lambda x: x not in sampler.stops, drawn))
    return [samples[index] for index in range(len(prompts))]


def _batches(sizes: list[int], length: int, window: int | None) -> Iterator[tuple[list[int], int]]:
    """Yields the indices of prompts of like size, shortest first, with their batch's rows.

    Every row pays for the longest, in time and in its cache. A body with no window has no cache.

    >>> list(_batches([9, 5000, 3, 5001, 7, 5002], length=20, window=8192))
    [([2, 4, 0], 4), ([1, 3], 2), ([5], 2)]
    """
    by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
    for _, group in itertools.groupby(by_size, lambda index: sizes[index] // _LIKE_LENGTH):
        alike = list(group)
        room = power_of_two(min(sizes[alike[-1]] + length, window or 1))
        rows = min(MAX_ROWS, power_of_two(len(alike)), max(1, _MAX_ROOM // room))
        for first in range(0, len(alike), rows):
            yield alike[first : first + rows], rows


def _fill_in(
    model: LanguageModel,
    params: Params,
    tokens_BT: np.ndarray,
    sampler: Sampler,
    randoms: Sequence[np.random.Generator],
) -> None:
    """Draws the open places of `tokens_BT`, until each row has stopped or has none left.

    A body with a `max_length` sees what it sees in evaluation: whenever its window is full, it
    reads the later half again and goes on from there.
    """
    is_done_B, total = np.zeros(len(tokens_BT), bool), tokens_BT.shape[1]
    window = model.max_length or total
    for start, _ in spans(total - 1, window, model.overlap):
        seen_BT = tokens_BT[:, start : start + window + 1]
        is_done_B |= _fill_window(model, params, seen_BT, is_done_B, sampler, randoms)


def _fill_window(
    model: LanguageModel,
    params: Params,
    tokens_BT: np.ndarray,
    is_done_B: np.ndarray,
    sampler: Sampler,
    randoms: Sequence[np.random.Generator],
) -> np.ndarray:
    """Draws one window's open places, in the rows that are not done. Returns which have stopped.

    Each row goes on from its own prompt's end, if the body can rewind. Otherwise all go on from
    the shortest's, and the others are given their tokens meanwhile.
    """
    is_open_BT = (tokens_BT == _TO_DRAW) & ~is_done_B[:, None]
    is_busy_B, has_stopped_B = is_open_BT.any(axis=1), np.zeros_like(is_done_B)
    if not is_busy_B.any():
        return has_stopped_B
    known_B = is_open_BT.argmax(axis=1)
    ends_B = np.where(is_busy_B, known_B + is_open_BT.sum(axis=1), 0)
    known_B = np.where(is_busy_B & model.body.can_rewind, known_B, known_B[is_busy_B].min())
    state = _state_after(model, params, tokens_BT[:, : known_B.max() - 1], tokens_BT.shape[1])
    if model.body.can_rewind:
        state = state._replace(length=np.int32(known_B - 1))

    rows_B, size = np.arange(len(tokens_BT)), model.vocab_size if sampler.temperature else 1
    last_B = tokens_BT[rows_B, known_B - 1]
    while is_busy_B.any():
        places_BN = known_B[:, None] + np.arange(_TOKENS_PER_CALL)
        is_due_BN = is_busy_B[:, None] & (places_BN < ends_B[:, None])
        due = np.nonzero(is_due_BN)[0], places_BN[is_due_BN]
        given_BN, count = np.zeros_like(places_BN, np.int32), is_due_BN.sum(axis=1).max()
        given_BN[is_due_BN] = tokens_BT[due]
        gumbel_BNV = _gumbel(randoms, given_BN == _TO_DRAW, size)
        *drawn, state = _draw(
            model, sampler, params, state, last_B, given_BN, gumbel_BNV, ~is_busy_B, count
        )
        drawn_BN, is_idle_B = hosts.fetch(drawn)
        tokens_BT[due], last_B = drawn_BN[is_due_BN], drawn_BN[:, -1]
        known_B += _TOKENS_PER_CALL
        has_stopped_B |= is_busy_B & is_idle_B
        is_busy_B = ~is_idle_B & (known_B < ends_B)
    return has_stopped_B


def _gumbel(
    randoms: Sequence[np.random.Generator], is_open_BN: np.ndarray, size: int
) -> np.ndarray:
    """[B, N, size] noise for the open places alone, so that no sample depends on its batch."""
    gumbel_BNV = np.zeros((*is_open_BN.shape, size), np.float32)
    for row, place in zip(*np.nonzero(is_open_BN), strict=True):
        # These are the values of `Generator.gumbel`, in half the time.
        gumbel_BNV[row, place] = -np.log(-np.log(1 - randoms[row].random(size)))
    return gumbel_BNV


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
    def after(ids: tuple[int, ...]) -> tuple[np.ndarray, State]:
        start = window_start(len(ids))
        if len(ids) > shared and start == window_start(len(ids) - 1):
            _, state = after(ids[:-1])
        else:
            known_1T = np.array([ids[start:-1]], np.int32)
            state = _state_after(model, params, known_1T, room=max(map(len, contexts)))
        logits_1V, state = _next(model, params, state, np.array(ids[-1:], np.int32))
        logits_V = hosts.fetch(logits_1V)[0]
        shifted_V = logits_V - logits_V.max()
        return shifted_V - np.log(np.exp(shifted_V).sum()), state

    for ids in contexts:
        own = [after(ids[:index])[0][ids[index]] for index in range(shared, len(ids))]
        yield sum(own) + after(ids)[0]


def _state_after(model: LanguageModel, params: Params, tokens_BT: np.ndarray, room: int) -> State:
    """The state after these tokens, with room for so many in all. A shared start is read once."""

    def read(state: State, tokens_BT: np.ndarray) -> State:
        for first in range(0, tokens_BT.shape[1], _TOKENS_PER_CALL):
            known_BN = tokens_BT[:, first : first + _TOKENS_PER_CALL]
            state = _read(
                model, Layout.of(params), params, state, _padded(known_BN), known_BN.shape[1]
            )
        return state

    unit = max(_MIN_ROOM, 1 << room.bit_length() >> 2)  # each size of cache is compiled apart
    size = min(room + -room % unit, model.max_length or 0)
    shared = int(np.cumprod((tokens_BT == tokens_BT[0]).all(axis=0)).sum())
    if not model.body.can_rewind:  # a call's padding is written to the cache too
        size += _TOKENS_PER_CALL
    state = read(_empty_cache(model, size), tokens_BT[:1, :shared])
    if len(tokens_BT) == 1:
        return state
    return read(_repeated(state, len(tokens_BT)), tokens_BT[:, shared:])


def _padded(tokens_BN: np.ndarray) -> np.ndarray:
    return np.pad(tokens_BN, [(0, 0), (0, _TOKENS_PER_CALL - tokens_BN.shape[1])])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _empty_cache(model: LanguageModel, size: int) -> State:
    return model.empty_cache(1, size)


@functools.partial(jax.jit, static_argnums=1)
def _repeated(state: State, rows: int) -> State:
    return jax.tree.map(lambda x: jnp.repeat(x, rows, axis=0), state)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _read(
    model: LanguageModel, layout: Layout, params: Params, state: State, tokens_BN: Array, count: int
) -> State:
    with float32_matmuls():
        return layout.apply(lambda *x: model.read(*x).state, params, tokens_BN, state, count)


@functools.partial(jax.jit, static_argnums=0)
def _next(model: LanguageModel, params: Params, state: State, last_B: Array) -> tuple[Array, State]:
    """Reads one token in each row. Returns [B, V] logits of the next, and the state."""
    with float32_matmuls():
        features = model.read(params, last_B[:, None], state)
        return next_token_logits(params, features)[:, 0], features.state


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _draw(
    model: LanguageModel,
    sampler: Sampler,
    params: Params,
    state: State,
    last_B: Array,
    given_BN: Array,
    gumbel_BNV: Array,
    is_done_B: Array,
    count: int,
) -> tuple[Array, Array, State]:
    """Reads the last tokens, and draws the open ones among `count` more, until all rows are done.

    Returns those tokens, which rows are done, and the state, which has not read the last of them.
    """

    def goes_on(carry: Any) -> Array:
        index, _, _, is_done_B, _ = carry
        return (index < count) & ~is_done_B.all()

    def step(carry: Any) -> Any:
        index, last_B, tokens_BN, is_done_B, state = carry
        logits_BV, state = _next(model, params, state, last_B)
        drawn_B = jax.vmap(sampler.draw)(logits_BV, gumbel_BNV[:, index])
        is_open_B = tokens_BN[:, index] == _TO_DRAW
        last_B = jnp.where(is_open_B, drawn_B, tokens_BN[:, index])
        is_done_B |= is_open_B & jnp.isin(drawn_B, np.array(sampler.stops, np.int32))
        return index + 1, last_B, tokens_BN.at[:, index].set(last_B), is_done_B, state

    start = jnp.int32(0), last_B, given_BN, is_done_B, state
    _, _, tokens_BN, is_done_B, state = jax.lax.while_loop(goes_on, step, start)
    return tokens_BN, is_done_B, state
