"""Batched beam search, for any model that gives next-token logits.

Shape key: B sentences, K beams, T steps, V vocabulary, R results a sentence.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# (cache, tokens [B, K], ancestors [B, K, T], step) -> (logits [B, K, V], cache)
Advance = Callable[[Any, Array, Array, Array], tuple[Array, Any]]

_BLOCK = 200  # values, in `top_k`


class Hypotheses(NamedTuple):
    """Token sequences, best first. A score of −∞ marks an empty slot."""

    tokens: Any  # [B, R, T], with EOS from a finished one's end on
    scores: Any  # [B, R]


class LengthPenalty(NamedTuple):
    """The length penalty, ((offset + length) / (offset + 1))^power with EOS, that divides log p.

    >>> LengthPenalty(0.0, 1.0)(7), round(LengthPenalty(5.0, 0.6)(7), 3)
    (7.0, 1.516)
    """

    offset: float
    power: float

    def __call__(self, length: Any) -> Any:
        return ((self.offset + length) / (self.offset + 1)) ** self.power


class _Search(NamedTuple):
    step: Array
    alive: Hypotheses  # scored by log p
    ancestors: Array
    finished: Hypotheses
    cache: Any


def beam_search(
    advance: Advance,
    cache: Any,
    limits_B: Array,
    is_writable_V: Array,
    penalty: LengthPenalty,
    *,
    beams: int,
    results: int,
    steps: int,
    start_id: int,
    eos_id: int,
    any_of: Callable[[Array], Array] = jnp.any,
) -> Hypotheses:
    """The best `results` sequences found for each sentence, each with at least one token.

    Each step keeps the `beams` likeliest continuations, and those that end leave the beam. So one
    beam is greedy search. It stops once no live sequence could overtake the results, which never
    changes them: a sentence's results do not depend on the rest of its batch.

    Args:
      advance: the model.
      cache: its state before the first step.
      limits_B: each sentence's most tokens with EOS, at most `steps`; 0 for padding.
      is_writable_V: the tokens that may be chosen.
      penalty: what log p is divided by.
      beams: K.
      results: R, at most K.
      steps: T.
      start_id: the token that the first is predicted from.
      eos_id: EOS, the token that ends a sequence.
      any_of: whether to go on, from whether each sentence's results may improve.
    """
    sentences, words = len(limits_B), len(is_writable_V)
    is_end_V = jnp.arange(words) == eos_id

    def may_improve(search: _Search) -> Array:
        # log p only falls, and the penalty only grows.
        hope_B = search.alive.scores.max(axis=1) / penalty(jnp.maximum(limits_B, 1))
        return any_of(hope_B > search.finished.scores[:, -1])

    def extend(search: _Search) -> _Search:
        step, alive, ancestors_BKT, finished, cache = search
        newest_BK = jnp.where(step == 0, start_id, alive.tokens[..., step - 1])
        ancestors_BKT = ancestors_BKT.at[..., step].set(jnp.arange(beams))
        logits_BKV, cache = advance(cache, newest_BK, ancestors_BKT, step)

        is_last_B1 = (step + 1 >= limits_B)[:, None]
        allowed_BV = jnp.where(is_last_B1, is_end_V, is_writable_V & ~(is_end_V & (step == 0)))
        before_BK = alive.scores - jax.nn.logsumexp(logits_BKV, axis=-1)
        log_p_BKV = jnp.where(allowed_BV[:, None], logits_BKV + before_BK[..., None], -jnp.inf)
        log_p_BK, chosen_BK = top_k(log_p_BKV.reshape(sentences, -1), beams)
        parents_BK, words_BK = jnp.divmod(chosen_BK, words)
        tokens_BKT = _take(alive.tokens, parents_BK).at[..., step].set(words_BK)

        ends_BK = words_BK == eos_id
        ended = Hypotheses(tokens_BKT, jnp.where(ends_BK, log_p_BK / penalty(step + 1), -jnp.inf))
        merged = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), finished, ended)
        scores_BR, best_BR = lax.top_k(merged.scores, results)
        return _Search(
            step + 1,
            Hypotheses(tokens_BKT, jnp.where(ends_BK, -jnp.inf, log_p_BK)),
            _take(ancestors_BKT, parents_BK),
            Hypotheses(_take(merged.tokens, best_BR), scores_BR),
            cache,
        )

    tokens_BKT = jnp.full((sentences, beams, steps), eos_id)
    is_root_BK = (limits_B > 0)[:, None] & (jnp.arange(beams) == 0)
    alive = Hypotheses(tokens_BKT, jnp.where(is_root_BK, 0.0, -jnp.inf))
    none = Hypotheses(tokens_BKT[:, :results], jnp.full((sentences, results), -jnp.inf))
    start = _Search(jnp.int32(0), alive, jnp.full_like(tokens_BKT, -1), none, cache)
    return lax.while_loop(may_improve, extend, start).finished


def top_k(x_BN: Array, k: int) -> tuple[Array, Array]:
    """A faster `lax.top_k` for long rows. It searches only the k blocks with the highest maxima.

    >>> [x.tolist() for x in top_k(jnp.array([[1.0, 5.0, 3.0]]), 2)]
    [[[5.0, 3.0]], [[1, 2]]]
    """
    rows, size = x_BN.shape
    padded = jnp.pad(x_BN, [(0, 0), (0, -size % _BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(rows, -1, _BLOCK)
    highest = jnp.sort(lax.top_k(blocks.max(axis=2), min(k, blocks.shape[1]))[1])
    values, positions = lax.top_k(_take(blocks, highest).reshape(rows, -1), k)
    starts = _BLOCK * jnp.take_along_axis(highest, positions // _BLOCK, axis=1)
    return values, starts + positions % _BLOCK


def _take(x_BKT: Array, beams_BK: Array) -> Array:
    return jnp.take_along_axis(x_BKT, beams_BK[..., None], axis=1)
