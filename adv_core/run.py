"""A trained run."""

from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from adv_core.errors import UserError
from adv_core.run_folder import RunFolder
from adv_core.state import Params
from adv_core.text_files import read_lines


class Run:
    """A run folder, opened. Each task's subclass adds its commands as methods.

    Attributes:
      config: the resolved config.
      step: the step whose weights `params` holds.
      params: those weights.
      results: what `results.json` held when the run was opened; empty if it had not ended.
      model: the Flax module.
      vocabulary: the words that the model knows.
    """

    model: Any
    vocabulary: Any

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

    def read_input(self, path: str, data: ConfigDict) -> list[Any]:
        """What a command's `--input` holds, read under these `data` keys: by default, its lines."""
        return list(read_lines(path, data.encoding))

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
