"""Batches of chats, in which only the answers are scored.

A window holds `inputs`, `targets` and `weights` as those of a stream do, and also:
  segments: [B, T] which of its row's chats a token is in, from 1. The start that all chats have in
    common, such as a system prompt, is segment 0. A row has it once, and all its chats see it.
  scored: [B, A] positions that include every one of weight 1. Only these reach the output layer.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from adv_core.state import Batch
from adv_lm.data.rows import Examples, TrainingBatches, indices
from adv_lm.data.store import Store, blocks, release
from adv_lm.language.data.windows import Window, spans
from adv_lm.tokenizers.chat_template import EncodedChat

UNSCORED = -1  # in place of a target that is not the assistant's


def cut_windows(chat: EncodedChat, limit: int | None) -> Iterator[np.ndarray]:
    """Yields a chat up to its last answer, with each input followed by its target.

    One that is longer than `limit` goes through a sliding window, which scores each answer once.

    >>> chat = EncodedChat(np.arange(8), np.array([0, 0, 0, 0, 0, 0, 1, 0], bool))
    >>> [window.tolist() for window in cut_windows(chat, limit=4)]
    [[2, -1, 3, -1, 4, -1, 5, 6]]
    """
    targets = np.where(chat.is_answer, chat.ids, UNSCORED)
    pairs_T2 = np.stack([chat.ids[:-1], targets[1:]], axis=1)[: chat.length]
    limit = limit or chat.length
    for start, old in spans(chat.length, limit, limit // 2):
        window_T2 = pairs_T2[start : start + limit].copy()
        window_T2[:old, 1] = UNSCORED
        if (window_T2[:, 1] != UNSCORED).any():
            yield window_T2.ravel()


class ChatWindows(NamedTuple):
    """The windows of some chats."""

    inputs: Store
    targets: Store
    chat_lengths: np.ndarray  # of the chats, before any was cut
    answer_lengths: np.ndarray  # [N] how many tokens each window scores
    shared: int  # how many tokens all windows begin with, before any of them predicts an answer

    @classmethod
    def of(
        cls, windows: Store, chat_lengths: ArrayLike, survey: Mapping[str, Any] | None = None
    ) -> Self:
        """Takes apart what `cut_windows` gave. With their `survey_windows`, it reads no token."""
        survey = survey or survey_windows(windows)
        sides = _inputs_and_targets(windows)
        return cls(*sides, np.asarray(chat_lengths), survey["answers"], int(survey["shared"]))

    @property
    def answer_ids(self) -> np.ndarray:
        """The scored tokens, in order."""
        return self.targets.values[self.targets.values != UNSCORED]

    def answer_counts(self, vocab_size: int) -> np.ndarray:
        """[V] how often each token is scored."""
        scored = (block[block != UNSCORED] for block in blocks(self.targets.values))
        return sum((np.bincount(ids, minlength=vocab_size) for ids in scored), np.zeros(1, int))

    def head(self, tokens: int | None) -> Self:
        """The first windows, until they hold so many tokens; all of them for None."""
        count = None if tokens is None else np.searchsorted(self.inputs.ends, tokens) + 1
        ends = self.inputs.ends[:count]
        inputs, targets = (Store(x.values[: ends[-1]], ends) for x in (self.inputs, self.targets))
        answers = self.answer_lengths[:count]
        return self._replace(inputs=inputs, targets=targets, answer_lengths=answers)


class ChatBatches:
    """Each window once an epoch, as a function of the seed and the step.

    A row has `length` positions. Windows that need more go in batches of fewer rows, which are
    twice as long, or four times, and so on.

    Args:
      windows: of the chats.
      rows: in a batch of the shortest rows.
      length: of those rows.
      limit: the model's most positions, if it has a limit.
      is_packed: whether a row holds several windows. Otherwise it holds one.
      seed: of the packing and the order.

    Attributes:
      variable: whether batches differ in shape.
      longest: the most positions that a row has.
    """

    def __init__(
        self,
        windows: ChatWindows,
        rows: int,
        length: int,
        limit: int | None,
        is_packed: bool,
        seed: int,
    ) -> None:
        inputs, targets, _, answers_N, shared = windows
        length = min(length, limit or length)
        shared = shared if is_packed else 0
        self._opening = inputs[0][:shared]
        examples = Examples(
            inputs=inputs.without_first(shared), targets=targets.without_first(shared)
        )
        lengths_N, row_lengths = examples.lengths[:, 0], [length]
        while row_lengths[-1] - shared < lengths_N.max():
            row_lengths.append(2 * row_lengths[-1])
        self.longest = row_lengths[-1] = min(row_lengths[-1], limit or row_lengths[-1])

        self._buckets = []
        for shorter, row_length in itertools.pairwise([0, *row_lengths]):
            room = row_length - shared
            chosen = indices((shorter - shared < lengths_N) & (lengths_N <= room))
            if len(chosen):
                tokens = room * max(1, rows * length // row_length)
                batches = TrainingBatches(examples, chosen, room, tokens, seed, is_packed)
                self._buckets.append((batches, batches.packed.largest_sum(answers_N)))
        self.variable = len(self._buckets) > 1

        self._starts = np.cumsum([0, *(batches.steps_per_epoch for batches, _ in self._buckets)])
        self._steps = int(self._starts[-1])
        self._order = functools.lru_cache(maxsize=1)(
            lambda epoch: np.random.default_rng([seed, epoch, 2]).permutation(self._steps)
        )

    def first_step(self, epoch: int) -> int:
        """The number of steps before an epoch."""
        return epoch * self._steps

    def epoch_at(self, step: int) -> int:
        """The epoch that a step falls in, both counted from 0."""
        return step // self._steps

    def batch_at(self, step: int) -> Batch:
        """A step's window, each of whose rows starts from the model's initial state."""
        epoch, place = divmod(step, self._steps)
        drawn = self._order(epoch)[place]
        number = np.searchsorted(self._starts, drawn, side="right") - 1
        (batches, answers), index = self._buckets[number], int(drawn - self._starts[number])
        window = self._window(batches.batch_at(epoch * batches.steps_per_epoch + index), answers)
        return Batch(window, {"length": np.int32(window["inputs"].shape[1]), "reset": np.True_})

    def windows(self) -> Iterable[Window]:
        """One epoch's windows."""
        return (self.batch_at(step).rows for step in range(self._steps))

    def _window(self, batch: Batch, answers: int) -> Window:
        inputs, targets = batch.rows["inputs"], batch.rows["targets"]
        is_scored = targets.weights & (targets.tokens != UNSCORED)
        padding = inputs.segments.max(axis=1, keepdims=True) + 1  # a segment of its own
        window = {
            "inputs": inputs.tokens,
            "targets": np.where(is_scored, targets.tokens, 0),
            "weights": is_scored.astype(np.float32),
            "segments": np.where(inputs.weights, inputs.segments, padding),
        }
        shared = len(self._opening)
        window = {name: np.pad(x, [(0, 0), (shared, 0)]) for name, x in window.items()}
        window["inputs"][:, :shared] = self._opening
        scored_first = np.argsort(window["weights"] == 0, axis=1, kind="stable")
        return window | {"scored": scored_first[:, :answers].astype(np.int32)}


def survey_windows(windows: Store) -> dict[str, Any]:
    """Returns what batches need to know of all tokens: `answers` [N], and the `shared` length."""
    opening, answers = windows[0][::2], []
    for _, part in windows.parts():
        inputs, targets = _inputs_and_targets(part)
        starts, is_scored = inputs.starts, targets.values != UNSCORED
        answers.append(np.add.reduceat(is_scored, starts, dtype=np.int32))
        for position, token in enumerate(opening):  # it stops, since every window has an answer
            column = starts + position
            if (inputs.values[column] != token).any() or is_scored[column].any():
                opening = opening[:position]
                break
    return {"answers": np.concatenate(answers), "shared": len(opening)}


def _inputs_and_targets(windows: Store) -> tuple[Store, Store]:
    ends = windows.ends // 2
    release(windows.ends)
    return Store(windows.values[::2], ends), Store(windows.values[1::2], ends)
