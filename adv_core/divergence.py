"""Telling a run that has diverged from one that is only having a bad step."""

import math
from collections.abc import Callable

from adv_core.errors import DivergenceError
from adv_core.progress import Progress

_MAX_SKIPPED_IN_A_ROW = 10
# A high learning rate may recover from a rough start, so the limit in mid-training is generous.
_MAX_BAD_IN_A_ROW = 500
_MAX_BAD_AT_THE_END = 5
_SMOOTHING = 0.2


def diverged(evidence: str, progress: Progress | None = None) -> DivergenceError:
    """The error for a run that has diverged."""
    message = f"Training diverged: {evidence}. Start a new run with a lower learning rate."
    if progress and progress.best_step is not None:
        message += f" The other commands still open this one, at step {progress.best_step}."
    return DivergenceError(message)


def add_step(progress: Progress, loss: float | None, loss_limit: Callable[[float], float]) -> None:
    """Records a step's training loss, or None for a step that was skipped."""
    if loss is None:
        progress.skipped_steps += 1
        progress.skipped_in_a_row += 1
        progress.bad_in_a_row += 1
        return
    if progress.first_loss is None:
        progress.first_loss = progress.recent_loss = loss
    progress.skipped_in_a_row = 0
    progress.recent_loss += _SMOOTHING * (loss - progress.recent_loss)
    progress.bad_in_a_row = (
        progress.bad_in_a_row + 1 if loss > loss_limit(progress.first_loss) else 0
    )


def validation_limit(
    progress: Progress, loss_limit: Callable[[float], float], is_cut_short: bool = False
) -> float:
    """The validation score past which the weights have diverged.

    There is one only while the training loss is near its limit, since a model that fits its
    training data can have any loss on unfamiliar text. A run that `max_steps` cuts short may be in
    the rough start of a sound recipe, and is allowed more.
    """
    limit = math.inf if progress.first_loss is None else loss_limit(progress.first_loss)
    nearness, leniency = (0.85, 1.5) if is_cut_short else (0.7, 1.0)
    return leniency * limit if progress.recent_loss > nearness * limit else math.inf


def check_step(progress: Progress) -> None:
    """Raises if training has gone wrong for too long to recover."""
    if progress.skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
        raise diverged(f"{progress.skipped_in_a_row} steps in a row were not finite", progress)
    if progress.bad_in_a_row >= _MAX_BAD_IN_A_ROW:
        check_end(progress)


def check_end(progress: Progress) -> None:
    """Raises if a phase ends in a diverged state."""
    if progress.skipped_in_a_row >= progress.step > 0:
        raise diverged("no step was finite")
    if is_diverging(progress):
        raise diverged(
            f"for {progress.bad_in_a_row} steps in a row, the loss was not finite or was far above "
            "an untrained model's",
            progress,
        )


def is_diverging(progress: Progress) -> bool:
    """Whether the last few steps were all bad, or in a very short run, all but the first."""
    return progress.bad_in_a_row >= min(_MAX_BAD_AT_THE_END, max(progress.step - 1, 2))
