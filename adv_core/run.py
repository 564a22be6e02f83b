"""A trained run."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
from ml_collections import ConfigDict

from adv_core.config import flatten
from adv_core.errors import UserError
from adv_core.page import Section, Table
from adv_core.run_folder import RunFolder
from adv_core.state import Params
from adv_core.text_files import read_lines
from adv_core.word_list import save_vectors


class Run:
    """A run folder, opened. Each task's subclass adds its commands as methods.

    Attributes:
      config: the resolved config.
      step: the step whose weights `params` holds.
      params: those weights.
      results: what `results.json` held when the run was opened; empty if it had not ended.
      model: the Flax module.
      vocabulary: the words that the model knows.
      headline: the `measurements` that a comparison sums up in words.
    """

    model: Any
    vocabulary: Any
    headline: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, folder: RunFolder, config: ConfigDict, step: int, data_dir: Path | None
    ) -> None:
        self.config, self.step = config, step
        self._folder, self._data_dir = folder, data_dir
        self.params: Params = folder.checkpoints.weights(step)
        self.results: dict[str, Any] = folder.results() or {}

    @property
    def workdir(self) -> Path:
        """The run folder or, for one in a bucket, its local copy."""
        return self._folder.path

    @property
    def parameters(self) -> int:
        """The number of trained values."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.params))

    def export(self, output: str | os.PathLike[str]) -> dict[str, Any]:
        """Writes the word vectors in word2vec's text format."""
        path, vectors = Path(output).expanduser(), np.asarray(self._word_vectors)
        save_vectors(path, [self.vocabulary[index] for index in range(len(vectors))], vectors)
        return {"output": str(path), "words": len(vectors), "size": vectors.shape[1]}

    def measurements(self) -> dict[str, float]:
        """The numbers that runs are compared by, under dotted keys."""
        return {
            key: value
            for key, value in flatten(self.results).items()
            if key.startswith(("valid_", "test_")) and isinstance(value, float)
        }

    def published(self) -> Table | None:
        """The papers' results on this run's corpus, for a report."""
        return None

    @classmethod
    def sections(cls, runs: Mapping[str, Any]) -> Iterator[Section]:
        """The task's own part of a report on some runs, by their labels."""
        yield from ()

    def read_input(self, path: str, data: ConfigDict) -> list[Any]:
        """What a command's `--input` holds, read under these `data` keys: by default, its lines."""
        return list(read_lines(path, data.encoding))

    @property
    def _word_vectors(self) -> Any:
        raise UserError(f"A run of the task {self.config.task} has no word vectors.")

    @property
    def _corpus_name(self) -> str:
        return "" if self.config.data.path else self.config.data.name

    def _check_data(self, fingerprint: str) -> None:
        record = self._folder.record()
        if record is None or record.data_fingerprint != fingerprint:
            raise UserError(
                f"The data at {self.config.data.path or self.config.data.name or 'hand'} is not "
                f"what the run in {self._folder.name} trained on. Restore it, or give text as "
                "--input."
            )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at step {self.step} in {self._folder.name}>"
