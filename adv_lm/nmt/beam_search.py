"""Beam search over a queue of sentences, for any model that gives next-token logits.

A batch of sentences is searched at once. When some have ended, the next in the queue take their
rows, so no row waits for the batch's longest translation.

Shape key: Q sentences in the queue, B in the batch, G that join it at once, K beams, M = B·K,
T steps, L slots in a sentence's cache, V vocabulary, R results a sentence.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# [G] places in the queue -> their cache, a tree of arrays [G, ...]
Begin = Callable[[Array], Any]
# (cache, tokens [B, K], steps [B], slots [B, K], mask [B, K, L]) -> (logits [V, M], cache)
Advance = Callable[[Any, Array, Array, Array, Array], tuple[Array, Any]]

_BLOCK = 40  # words, in `likeliest`
_GROUPS = 8  # in a batch


class Hypotheses(NamedTuple):
    """Token sequences, best first. A score of −∞ marks an empty place."""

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


class _Rows(NamedTuple):
    sentence: Array  # [B] its place in the queue
    limit: Array  # [B]
    step: Array  # [B]
    alive: Hypotheses  # scored by log p
    mask: Array  # [B, K, L] the slots that hold each beam's tokens
    finished: Hypotheses
    has_overflowed: Array  # [B]

    @property
    def is_free(self) -> Array:
        return jnp.isneginf(self.alive.scores).all(axis=1)


@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """Finds the best sequences for each sentence, each with at least one token.

    Each step keeps the K likeliest continuations, and those that end leave the beam. So one beam
    is greedy search. A sequence is dropped once it could not overtake the results, which never
    changes them. Nor do they depend on the rest of the queue.

    The cache is never reordered. Beams share the slots of the tokens that they have in common, and
    a new token takes a slot that no beam needs any more.

    Attributes:
      rows: B.
      beams: K.
      results: R, at most K.
      steps: T.
      slots: L. Beams soon share a past, so a few K more than T mostly do. K·T always do.
      start_id: the token that the first is predicted from.
      eos_id: EOS, the token that ends a sequence.
      any_of: `jnp.any`, or its like over the devices that must take their steps together.
    """

    rows: int
    beams: int
    results: int
    steps: int
    slots: int
    start_id: int
    eos_id: int
    any_of: Callable[[Array], Array] = jnp.any

    def __call__(
        self,
        begin: Begin,
        advance: Advance,
        limits_Q: Array,
        is_writable_V: Array,
        penalty: LengthPenalty,
    ) -> tuple[Hypotheses, Array]:
        """Returns each sentence's results, and [Q] whether they are void for lack of slots.

        Args:
          begin: the model's state before the first step.
          advance: the model's step.
          limits_Q: each sentence's most tokens with EOS, at most T; 0 for padding at the end.
          is_writable_V: the tokens that may be chosen.
          penalty: what log p is divided by.
        """
        group, count = max(1, self.rows // _GROUPS), jnp.count_nonzero(limits_Q)
        begin = jax.jit(begin)  # so that it is traced once

        def is_waiting(first: Array) -> Array:
            return self.any_of(first < count)

        def admit(carry: Any) -> Any:
            """Puts a group into free rows, and searches until the next fits, or all have ended."""
            first, batch, found = carry
            sentences_G = first + jnp.arange(group)
            joining = self._start(sentences_G, limits_Q), begin(sentences_G)
            free_G = _first(batch[0].is_free, group)
            batch = jax.tree.map(lambda old, new: old.at[free_G].set(new), batch, joining)
            wanted = jnp.where(is_waiting(first + group), group, self.rows)
            rows, cache = lax.while_loop(
                lambda batch: self.any_of(batch[0].is_free.sum() < wanted),
                lambda batch: self._extend(batch[0], batch[1], advance, is_writable_V, penalty),
                batch,
            )
            own = rows.finished, rows.has_overflowed
            found = jax.tree.map(lambda x, y: x.at[rows.sentence].set(y, mode="drop"), found, own)
            return first + group, (rows, cache), found

        nobody = self._start(jnp.full(self.rows, len(limits_Q)), limits_Q)
        shapes = jax.eval_shape(begin, jnp.arange(group))
        cache = jax.tree.map(lambda x: jnp.zeros((self.rows, *x.shape[1:]), x.dtype), shapes)
        queue = self._start(jnp.arange(len(limits_Q)), limits_Q)
        start = jnp.int32(0), (nobody, cache), (queue.finished, queue.has_overflowed)
        *_, found = lax.while_loop(lambda carry: is_waiting(carry[0]), admit, start)
        return found

    def _start(self, sentences_B: Array, limits_Q: Array) -> _Rows:
        """Returns rows before their first step. One that is past the queue's end is free."""
        limit_B = jnp.take(limits_Q, sentences_B, fill_value=0)
        tokens_BKT = jnp.full((len(limit_B), self.beams, self.steps), self.eos_id, jnp.int32)
        never_BK = jnp.full(tokens_BKT.shape[:2], -jnp.inf, jnp.float32)
        is_root_BK = (limit_B > 0)[:, None] & (jnp.arange(self.beams) == 0)
        return _Rows(
            sentences_B,
            limit_B,
            step=jnp.zeros_like(limit_B),
            alive=Hypotheses(tokens_BKT, jnp.where(is_root_BK, 0.0, never_BK)),
            mask=jnp.zeros((*never_BK.shape, self.slots), bool),
            finished=Hypotheses(tokens_BKT[:, : self.results], never_BK[:, : self.results]),
            has_overflowed=jnp.zeros_like(limit_B, bool),
        )

    def _extend(
        self,
        rows: _Rows,
        cache: Any,
        advance: Advance,
        is_writable_V: Array,
        penalty: LengthPenalty,
    ) -> tuple[_Rows, Any]:
        """Returns the rows and their cache after one more step."""
        alive, step_B1, limit_B1 = rows.alive, rows.step[:, None], rows.limit[:, None]
        newest_BK1 = jnp.take_along_axis(alive.tokens, step_B1[..., None] - 1, 2, mode="clip")
        newest_BK = jnp.where(step_B1 == 0, self.start_id, newest_BK1[..., 0])
        is_unused_BL = ~rows.mask.any(axis=1)
        slots_BK = _first(is_unused_BL, self.beams)
        mask_BKL = rows.mask | (slots_BK[..., None] == jnp.arange(self.slots))
        logits_VM, cache = advance(cache, newest_BK, rows.step, slots_BK, mask_BKL)

        # EOS may not come first and must come last, so it is ranked apart from the other words.
        before_BK = alive.scores - jax.nn.logsumexp(logits_VM, axis=0).reshape(alive.scores.shape)
        going_BK = jnp.where(step_B1 + 1 < limit_B1, before_BK, -jnp.inf)
        going = likeliest(logits_VM, is_writable_V.at[self.eos_id].set(False), going_BK)
        eos_BK = before_BK + logits_VM[self.eos_id].reshape(before_BK.shape)
        own_BK = jnp.broadcast_to(jnp.arange(self.beams), eos_BK.shape)
        eos_BK = jnp.where(step_B1 > 0, eos_BK, -jnp.inf)
        ending = eos_BK, own_BK, jnp.full_like(own_BK, self.eos_id)
        log_p_BK, parents_BK, words_BK = _best_of_both(ending, going, self.beams, by=0)
        is_new_B1T = step_B1[..., None] == jnp.arange(self.steps)
        tokens_BKT = jnp.where(is_new_B1T, words_BK[..., None], _take(alive.tokens, parents_BK))

        ends_BK = words_BK == self.eos_id
        scores_BK = jnp.where(ends_BK, log_p_BK / penalty(step_B1 + 1), -jnp.inf)
        finished = _best_of_both(rows.finished, Hypotheses(tokens_BKT, scores_BK), self.results, 1)
        # log p only falls, and the penalty only grows.
        lives_BK = ~ends_BK & (log_p_BK / penalty(limit_B1) > finished.scores[:, -1:])
        rows = rows._replace(
            step=rows.step + 1,
            alive=Hypotheses(tokens_BKT, jnp.where(lives_BK, log_p_BK, -jnp.inf)),
            mask=_take(mask_BKL, parents_BK) & lives_BK[..., None],
            finished=finished,
            has_overflowed=rows.has_overflowed | (is_unused_BL.sum(axis=1) < self.beams),
        )
        return rows, cache


def likeliest(logits_VM: Array, is_allowed_V: Array, before_BK: Array) -> tuple[Array, ...]:
    """Returns [B, K] the highest sums of a beam's score and a logit, their beams and their words.

    It is a faster `lax.top_k`, which searches only the K blocks of words with the highest maxima.

    >>> logits_VM = jnp.array([[1.0, 5.0], [4.0, 3.0]])
    >>> [x.tolist() for x in likeliest(logits_VM, jnp.ones(2, bool), jnp.array([[0.0, -2.0]]))]
    [[[4.0, 3.0]], [[0, 1]], [[1, 0]]]
    """
    (rows, beams), padding = before_BK.shape, (0, -len(logits_VM) % _BLOCK)
    # Each is [blocks, words in a block, ...].
    logits = jnp.pad(logits_VM, [padding, (0, 0)]).reshape(-1, _BLOCK, rows * beams)
    bans = jnp.where(jnp.pad(is_allowed_V, padding), 0.0, -jnp.inf).reshape(-1, _BLOCK)
    maxima = (logits + bans[..., None]).max(axis=1).T.reshape(rows, beams, -1)
    _, highest_BK = lax.top_k((maxima + before_BK[..., None]).reshape(rows, -1), beams)
    parents_BK, blocks_BK = jnp.divmod(jnp.sort(highest_BK), len(logits))

    sums = logits[blocks_BK, :, beams * jnp.arange(rows)[:, None] + parents_BK] + bans[blocks_BK]
    sums += _take(before_BK, parents_BK)[..., None]
    sums_BK, places_BK = lax.top_k(sums.reshape(rows, -1), beams)
    chosen_BK, offsets_BK = jnp.divmod(places_BK, _BLOCK)
    words_BK = jnp.minimum(_BLOCK * _take(blocks_BK, chosen_BK) + offsets_BK, len(logits_VM) - 1)
    return sums_BK, _take(parents_BK, chosen_BK), words_BK


def _best_of_both(first: Any, second: Any, count: int, by: int) -> Any:
    """Merges two tuples of arrays [B, candidates, ...], whose scores are at index `by`."""
    both = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), first, second)
    _, best = lax.top_k(both[by], count)
    return jax.tree.map(lambda x: _take(x, best), both)


def _first(flags: Array, count: int) -> Array:
    """Returns the first places along the last axis that are true, and then those that are not."""
    return lax.top_k(flags.astype(jnp.float32), count)[1]  # a CPU sorts any other type in full


def _take(x: Array, places_BK: Array) -> Array:
    return x[jnp.arange(len(x))[:, None], places_BK]
