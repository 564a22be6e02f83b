"""What a task adds to comparisons and reports."""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from adv_core.analysis.measures import Condition
from adv_core.analysis.page import Section, Table
from adv_core.config import describe_task, find_task, flatten
from adv_core.errors import UserError
from adv_core.run import Run


class Choice(NamedTuple):
    """A score that a verdict can be on."""

    higher_is_better: bool
    settings: Mapping[str, Any] = MappingProxyType({})  # the keys that make a run measure it
    exists_for: Callable[[Any], bool] = lambda config: True


class Reporter:
    """Describes the runs of one task. A task may name a subclass as its `reporter_class`.

    Attributes:
      headline: validation `metrics`. A verdict is on the first that is one measure in every arm.
      higher_is_better: whether that holds for them.
      choices: the validation scores that a user may ask for instead, by name.
      phrases: plain words for parts of the metrics' keys, replaced in this order.
      training_loss: the logged metric to plot as the training loss.
      curves: a title for each logged validation metric to plot.
      adversary_test: says what a comparison tests once `Task.adversary_settings` has changed keys.
    """

    headline: tuple[str, ...] = ("valid_loss",)
    higher_is_better: bool = False
    choices: ClassVar[Mapping[str, Choice]] = {}
    phrases: ClassVar[Mapping[str, str]] = {}
    training_loss: ClassVar[str] = "loss"
    curves: ClassVar[Mapping[str, str]] = {"valid_loss": "Validation loss"}
    adversary_test: ClassVar[str] = "The adversary was tested on the settings that suit it."

    def metrics(self, run: Any) -> dict[str, float]:
        """The numbers that runs are compared by, under dotted keys."""
        return result_metrics(run)

    def conditions(self, run: Any) -> Iterator[Condition]:
        """What the run's metrics are measured on. Runs that differ there are not compared.

        By default, every metric depends on all that could change its meaning. A subclass may read
        the run's dataset to say exactly what each one depends on.
        """
        settings = {
            key: value
            for key, value in flatten(run.config).items()
            if key.startswith(("data.", "evaluation.", "max_eval_batches"))
            and key not in ("data.path", "data.name")  # the fingerprint stands for them
        }
        yield Condition.of("*", "the data", [run.folder.manifest().data_fingerprint])
        yield Condition.of("*", "the vocabulary", map(str, getattr(run, "vocabulary", ())))
        for key, value in settings.items():
            yield Condition.of("*", key, [value])

    def plain_name(self, key: str) -> str:
        """What a person calls a metric.

        >>> Reporter().plain_name("valid_bits_per_byte")
        'validation bits per byte'
        """
        for part, words in {**self.phrases, "valid_": "validation ", "_": " "}.items():
            key = key.replace(part, words)
        return key

    def in_plain_names(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """The same values, under their `plain_name`."""
        return {self.plain_name(key): value for key, value in metrics.items()}

    def published(self, run: Any) -> Table | None:
        """The papers' results on this run's corpus."""
        return None

    def sections(self, runs: Mapping[str, Any]) -> Iterator[Section]:
        """The task's own part of a report on some runs, which are given by their labels."""
        yield from ()


def find_reporter(task: str, metric: str | None = None) -> Reporter:
    """The reporter of the task of this name, with any `metric` as its only headline."""
    reporter: Reporter = (find_task(task).reporter_class or Reporter)()
    if metric is None:
        return reporter
    if metric not in reporter.choices:
        choices = ", ".join(reporter.choices) or "left out"
        raise UserError(f"For {describe_task(task)}, --metric must be {choices}; not {metric!r}.")
    reporter.headline = (f"valid_{metric}",)
    reporter.higher_is_better = reporter.choices[metric].higher_is_better
    return reporter


def result_metrics(run: Run) -> dict[str, float]:
    """The validation and test numbers among a run's results."""
    return {
        key: value
        for key, value in flatten(run.results).items()
        if key.startswith(("valid_", "test_")) and isinstance(value, float)
    }


def corpus_name(run: Run) -> str:
    """The named corpus that a run trained on; "" for the user's own data."""
    return "" if run.config.data.path else run.config.data.name
