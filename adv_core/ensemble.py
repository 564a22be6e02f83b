"""Ensembles: several runs that answer as one model, whose probabilities are the mean of theirs."""

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from adv_core.config import describe_task
from adv_core.errors import UserError
from adv_core.own_files import PathLike
from adv_core.run import Run, load_run


class Member(Run):
    """A run that can be in an ensemble. Alone, it is an ensemble of one.

    Attributes:
      ensemble_commands: the methods that average over `members`.
      others: the rest of the ensemble, if this run is its first. They read its input, under its
        settings.
    """

    ensemble_commands: ClassVar[tuple[str, ...]]
    others: Sequence[Self] = ()

    @property
    def members(self) -> list[Self]:
        """The runs whose probabilities are averaged."""
        return [self, *self.others]

    def common_ground(self) -> dict[str, Any]:
        """What all members must agree on, by the name that a refusal gives it."""
        tokenizer = self.vocabulary
        return {"vocabulary": (list(tokenizer), tokenizer.start_id, tokenizer.eos_id)}

    def origin(self) -> dict[str, Any]:
        """The part of a result that says whose it is: a run's `step`, or an `ensemble`'s runs."""
        if not self.others:
            return {"step": self.step}
        return {"ensemble": [{"workdir": x.folder.name, "step": x.step} for x in self.members]}

    def check_same_splits(self) -> None:
        """Refuses to score a split that another member may have trained on."""
        for other in self.others:
            manifests = self.folder.manifest(), other.folder.manifest()
            if len({manifest.data_fingerprint for manifest in manifests if manifest}) > 1:
                raise UserError(
                    f"{other.folder.name} has other training or held-out text than "
                    f"{self.folder.name}. Give text that no member trained on as --input."
                )

    def check_output(self, output: PathLike) -> None:
        super().check_output(output)
        for other in self.others:
            other.check_output(output)


class Ensemble:
    """Several runs as one. It has only those of a run's methods that average over them."""

    def __init__(self, first: Member) -> None:
        self._names = [member.folder.name for member in first.members]
        for name in first.ensemble_commands:
            setattr(self, name, getattr(first, name))

    def __repr__(self) -> str:
        return f"<Ensemble of {', '.join(self._names)}>"


def load_ensemble(workdirs: Iterable[PathLike], *, data_dir: PathLike | None = None) -> Any:
    """The `Ensemble` of the runs in these folders, which must have one task and one vocabulary.

    Args:
      workdirs: the run folders. The first one's config says how to read, decode and score.
      data_dir: the folder of named corpora; by default `$ADVTEXT_DATA`.
    """
    folders = [workdirs] if isinstance(workdirs, str | os.PathLike) else list(workdirs)
    if not folders:
        raise UserError("An ensemble needs at least one run folder.")
    return Ensemble(join([load_run(folder, data_dir=data_dir) for folder in folders]))


def join(runs: Sequence[Any]) -> Member:
    """Returns the first run, which now answers for them all."""
    first, *others = runs
    task = describe_task(first.config.task)
    if not isinstance(first, Member):
        raise UserError(f"{first.folder.name} holds a run of {task}, which forms no ensemble.")
    for other in others:
        if other.config.task != first.config.task:
            raise UserError(
                f"{other.folder.name} holds a run of {describe_task(other.config.task)}, and "
                f"{first.folder.name} one of {task}. An ensemble has one task."
            )
        theirs = other.common_ground()
        for name, value in first.common_ground().items():
            if theirs[name] != value:
                raise UserError(
                    f"{other.folder.name} has another {name} than {first.folder.name}, so they "
                    "cannot form an ensemble."
                )
    first.others = others
    return first


def log_mean(log_ps: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the logarithm of the members' mean probability, in float64.

    >>> np.exp(log_mean([np.log([0.2, 1.0]), np.log([0.6, 0.5])])).round(6).tolist()
    [0.4, 0.75]
    """
    with np.errstate(invalid="ignore"):  # a member that has diverged gives NaN
        total = functools.reduce(np.logaddexp, (np.asarray(x, np.float64) for x in log_ps))
    return total - np.log(len(log_ps))
