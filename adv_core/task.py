"""What a model package gives the shared machinery."""

import abc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from jax import Array
from ml_collections import ConfigDict

from adv_core.config import SHARED_KEYS, Keys
from adv_core.errors import UserError
from adv_core.loop import Check, Phase
from adv_core.migrations import Step
from adv_core.run import Run
from adv_core.state import ModelState, Params


class Task(abc.ABC):
    """One kind of model with its data. Provisional.

    A config's `task` key names a subclass through the `advtext.tasks` entry points.

    Attributes:
      keys: declares the config's keys. One that it lacks is fixed for a run, and not inherited.
      run_class: opens this task's run folders.
      reporter_class: a subclass of `analysis.reporter.Reporter`, for `compare` and `report`.
      result_files: the files that `results` writes at the top of the run folder.
      adversary_strengths: the keys that each give an adversary's strength, of which 0 is off.
      migrations: by format version, the step that brings a stored run's config to that format.
      dataset: what was read. The run gets it as it is, whatever becomes of its files.
      data_fingerprint: the same for the same examples, however they were stored.
      dependencies: a hash of each other input that is at hand, by the config key that names it.
      starting_weights: reads the weights that a new run starts from, if they are not random.
      summary: a line about the data, for the user.
      chosen: the keys that `choose` has set.
    """

    keys: ClassVar[Keys] = SHARED_KEYS
    run_class: ClassVar[type[Run]]
    reporter_class: ClassVar[type | None] = None
    result_files: ClassVar[tuple[str, ...]] = ()
    adversary_strengths: ClassVar[tuple[str, ...]] = ()
    migrations: ClassVar[Mapping[int, Step]] = {}
    dataset: Any = None
    data_fingerprint: str
    dependencies: Mapping[str, str] = {}
    starting_weights: Callable[[], Params] | None = None
    summary: str
    chosen: tuple[str, ...] = ()

    @abc.abstractmethod
    def __init__(
        self, config: ConfigDict, data_dir: Path | None, vocabulary_from: Path | None
    ) -> None:
        """Reads and checks the data, under the vocabulary of a run folder if one is given."""

    @staticmethod
    @abc.abstractmethod
    def default_config() -> ConfigDict:
        """Every key, locked. A stored run gets the default of a key that no migration sets."""

    @staticmethod
    @abc.abstractmethod
    def check_config(config: ConfigDict) -> None:
        """Raises `UserError` for a value that cannot work."""

    @staticmethod
    def check_devices(config: ConfigDict) -> None:
        """Raises `UserError` for a value that this machine's devices cannot train with."""
        return

    @staticmethod
    def starting_settings(config: ConfigDict) -> dict[str, Any]:
        """The keys that a new run fixes, such as the sizes of its `starting_weights`."""
        return {}

    @staticmethod
    def adversary_switch(config: ConfigDict) -> str:
        """KEY=OFF,ON: what `compare` varies by default."""
        raise UserError(f"The task {config.task} has no adversary. Name a key with --vary.")

    @staticmethod
    def adversary_settings(config: ConfigDict) -> dict[str, Any]:
        """The keys that both arms of `adversary_switch` get, so that nothing else differs."""
        return {}

    def choose(self, config: ConfigDict, values: Mapping[str, Any]) -> str:
        """Gives these values to those of their keys that are None in `config`, which it changes.

        For `__init__`, and keys that are `Key.chosen`. The run stores the values and resumes with
        them, so the rule behind them may change.

        Returns:
          What was set, such as "steps=500, model.width=64", or "" if the config had it all.
        """
        unset = {key: value for key, value in values.items() if config[key] is None}
        config.update_from_flattened_dict(unset)
        self.chosen += tuple(unset)
        return ", ".join(f"{key}={value}" for key, value in unset.items())

    @abc.abstractmethod
    def save_vocabulary(self, folder: Path) -> None:
        """Writes what a loaded run needs in place of the corpus."""

    @abc.abstractmethod
    def initial(self, key: Array) -> tuple[Params, ModelState]:
        """Untrained parameters, and the model's state before the first step."""

    def adapt_weights(self, params: Params) -> Params:
        """Returns a parent's or a pretrained model's weights, as this run starts from them."""
        return params

    @abc.abstractmethod
    def recipe(self, fit: Callable[[Phase], None]) -> None:
        """Calls `fit` once for each phase of training."""

    @abc.abstractmethod
    def validate(self, params: Params) -> Check:
        """Scores weights on validation data."""

    @abc.abstractmethod
    def results(self, run: Any, finished: bool) -> dict[str, Any]:
        """The final metrics; only the plain ones when `max_steps` cut the recipe short."""
