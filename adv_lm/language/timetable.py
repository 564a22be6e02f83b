"""How long a language model trains, and when it validates."""

import math
from typing import Protocol

from ml_collections import ConfigDict

from adv_core.progress import Progress, next_multiple

# A small model gains from 20 passes over a short text, but little past so many tokens.
_MOST_EPOCHS, _ENOUGH_TOKENS = 20, 20_000_000
_LEAST_WARM_UPS = 4
_VALIDATIONS, _MOST_STEPS_BETWEEN = 20, 10_000


class Epochs(Protocol):
    """Where the epochs of some training batches lie."""

    def first_step(self, epoch: int) -> int:
        """The number of steps before an epoch."""

    def epoch_at(self, step: int) -> int:
        """The epoch that a step falls in, both counted from 0."""


def suitable_length(config: ConfigDict, epochs: Epochs) -> dict[str, int]:
    """The `steps` and `validate_every` that suit a text: at least one pass, and at most 20.

    A text too short for that to outlast the warm-up gets more.
    """
    tokens = epochs.first_step(1) * config.batch_size * config.window.length
    passes = min(_MOST_EPOCHS, math.ceil(_ENOUGH_TOKENS / tokens))
    least = max(config.min_steps, _LEAST_WARM_UPS * config.optimizer.warmup_steps)
    steps = config.steps or max(epochs.first_step(passes), least)
    validate_every = min(math.ceil(steps / _VALIDATIONS), _MOST_STEPS_BETWEEN)
    return {"steps": steps, "validate_every": validate_every}


class Timetable:
    """A phase's length and its validations, whether a config gives them in epochs or in steps.

    Attributes:
      epochs: the most epochs in a phase, or None if the config gives `steps`.
    """

    def __init__(self, config: ConfigDict, batches: Epochs) -> None:
        self._batches, self._steps, self._every = batches, config.steps, config.validate_every
        self.epochs: int | None = None
        if self._steps is None:
            self.epochs = max(config.epochs, math.ceil(config.min_steps / batches.first_step(1)))

    def last_step(self, progress: Progress) -> int:
        """The step count at which a phase ends, unless it stops early."""
        start = self._phase_start(progress)
        if self.epochs is None:
            return start + self._steps
        return self._batches.first_step(self._batches.epoch_at(start) + self.epochs)

    def next_check(self, step: int) -> int:
        """The first step count after this one at which to validate, a phase's end aside."""
        if self._every is None:
            return self._batches.first_step(self._batches.epoch_at(step) + 1)
        return next_multiple(self._every)(step)

    def steps_in(self, share: float) -> int:
        """The steps in this first share of the first phase. From one epoch on, whole epochs."""
        if self.epochs is None:
            return math.ceil(round(share * self._steps, 6))
        epochs = round(share * self.epochs, 6)
        if epochs < 1:
            return math.ceil(epochs * self._batches.first_step(1))
        return self._batches.first_step(int(epochs))

    def epochs_done(self, progress: Progress) -> int:
        """The epochs that have ended in this phase."""
        first = self._batches.epoch_at(self._phase_start(progress))
        return self._batches.epoch_at(progress.step) - first

    def _phase_start(self, progress: Progress) -> int:
        if progress.phase == 0 or progress.phase_start:
            return progress.phase_start
        # A checkpoint that does not say is of a run that validated once an epoch.
        epoch = self._batches.epoch_at(progress.step) - len(progress.checks)
        return self._batches.first_step(epoch)
