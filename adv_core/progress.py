"""A run's progress, and all that is decided from it: when to validate, to stop and to give up."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from adv_core.errors import DivergenceError

_MAX_SKIPPED_IN_A_ROW = 10
# A high learning rate may recover from a rough start, so the limit in mid-training is generous.
_MAX_BAD_IN_A_ROW = 500
_MAX_BAD_AT_THE_END = 5
_SMOOTHING = 0.2


@dataclasses.dataclass
class Progress:
    """All that the loop decides by. Scores are validation results, and lower is better."""

    step: int = 0
    phase: int = 0
    phase_start: int = 0  # the step count at which it began
    # This phase's validations, as steps and scores. Stored runs fix the field's name.
    checks: list[tuple[int, float]] = dataclasses.field(default_factory=list)
    best_step: int | None = None  # over all phases
    best_score: float | None = None
    averaging_start: int | None = None
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    first_loss: float | None = None  # what later training losses are held against
    recent_loss: float = 0.0  # a moving average over the last ten steps or so
    bad_in_a_row: int = 0  # steps that were skipped, or whose loss was past the phase's limit
    # The validation of the starting weights, if they were trained elsewhere.
    start_score: float | None = None
    start_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    # Where the metrics log stood, so that a resumed run writes the lines of an unbroken one.
    log_size: int = 0
    unlogged: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)

    @property
    def scores(self) -> list[float]:
        """This phase's validation scores, oldest first."""
        return [score for _, score in self.checks]

    @property
    def best_or_last_step(self) -> int:
        """The step of the best validation or, before any, the current one."""
        return self.step if self.best_step is None else self.best_step

    def add_start(self, score: float, metrics: dict[str, float]) -> None:
        """Records the starting weights' validation, which is the one to beat but ends no epoch."""
        self.start_score, self.start_metrics = score, metrics
        if score < math.inf:
            self.best_step, self.best_score = 0, score

    def add_validation(self, score: float, may_be_best: bool = True) -> None:
        """Records the current step's validation score."""
        self.checks.append((self.step, score))
        best = math.inf if self.best_score is None else self.best_score
        ties_with_start = self.best_step == 0 and score == best  # a precision may be at its top
        if may_be_best and (score < best or ties_with_start):
            self.best_step, self.best_score = self.step, score

    def enter_phase(self, phase: int) -> None:
        """Forgets the last phase's history. Its best score stays the one to beat."""
        self.phase, self.phase_start = phase, self.step
        self.checks, self.averaging_start = [], None

    def add_step(self, loss: float | None, loss_limit: Callable[[float], float]) -> None:
        """Records a step's training loss, or None for a step that was skipped."""
        if loss is None:
            self.skipped_steps += 1
            self.skipped_in_a_row += 1
            self.bad_in_a_row += 1
            return
        if self.first_loss is None:
            self.first_loss = self.recent_loss = loss
        self.skipped_in_a_row = 0
        self.recent_loss += _SMOOTHING * (loss - self.recent_loss)
        self.bad_in_a_row = self.bad_in_a_row + 1 if loss > loss_limit(self.first_loss) else 0

    def validation_limit(
        self, loss_limit: Callable[[float], float], is_cut_short: bool = False
    ) -> float:
        """The validation score past which the weights have diverged.

        There is one only while the training loss is near its limit, since a model that fits its
        training data can have any loss on unfamiliar text. A run that `max_steps` cuts short may be
        in the rough start of a sound recipe, and is allowed more.
        """
        limit = math.inf if self.first_loss is None else loss_limit(self.first_loss)
        nearness, leniency = (0.85, 1.5) if is_cut_short else (0.7, 1.0)
        return leniency * limit if self.recent_loss > nearness * limit else math.inf

    def check_step(self) -> None:
        """Raises if training has gone wrong for too long to recover."""
        if self.skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
            raise diverged(f"{self.skipped_in_a_row} steps in a row were not finite", self)
        if self.bad_in_a_row >= _MAX_BAD_IN_A_ROW:
            self.check_end()

    def check_end(self) -> None:
        """Raises if a phase ends in a diverged state."""
        if self.skipped_in_a_row >= self.step > 0:
            raise diverged("no step was finite")
        if self.is_diverging():
            fault = "the loss was not finite or was far above an untrained model's"
            raise diverged(f"for {self.bad_in_a_row} steps in a row, {fault}", self)

    def is_diverging(self) -> bool:
        """Whether the last few steps were all bad, or in a very short run, all but the first."""
        return self.bad_in_a_row >= min(_MAX_BAD_AT_THE_END, max(self.step - 1, 2))


def next_multiple(steps: int) -> Callable[[int], int]:
    """A function from a step to the next multiple of `steps`.

    >>> next_multiple(100)(0), next_multiple(100)(99), next_multiple(100)(100)
    (100, 100, 200)
    """
    return lambda step: steps * (step // steps + 1)


def is_out_of_patience(progress: Progress, patience: int | None, since: int = 0) -> bool:
    """Whether `patience` validations in a row, all after step `since`, have brought no new best."""
    since = max(since, progress.best_step or 0)
    return patience is not None and sum(step > since for step, _ in progress.checks) >= patience


def is_nonmonotone(scores: Sequence[float], interval: int) -> bool:
    """NT-ASGD's trigger: the newest score is worse than the best from over `interval` before it.

    >>> is_nonmonotone([3.0, 9.0, 4.0], interval=1), is_nonmonotone([9.0, 3.0, 4.0], interval=1)
    (True, False)
    """
    old = scores[: -interval - 1]
    return bool(old) and scores[-1] > min(old)


def diverged(evidence: str, progress: Progress | None = None) -> DivergenceError:
    """The error for a run that has diverged."""
    message = f"Training diverged: {evidence}. Start a new run with a lower learning rate."
    if progress and progress.best_step is not None:
        message += f" The other commands still open this one, at step {progress.best_step}."
    return DivergenceError(message)
