"""The record of a run's progress that a checkpoint holds beside the train state."""

import dataclasses
import math


@dataclasses.dataclass
class Progress:
    """All that the loop decides by. Scores are validation results, and lower is better."""

    step: int = 0
    phase: int = 0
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
        if may_be_best and score < (math.inf if self.best_score is None else self.best_score):
            self.best_step, self.best_score = self.step, score

    def enter_phase(self, phase: int) -> None:
        """Forgets the last phase's history. Its best score stays the one to beat."""
        self.phase, self.checks, self.averaging_start = phase, [], None
