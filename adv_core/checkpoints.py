"""Checkpoints: a train state and its progress, saved together atomically. All use of Orbax."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint.experimental.v1 as ocp

from adv_core.progress import Progress
from adv_core.state import Params, TrainState

_NEWEST_KEPT = 2


class Checkpoints:
    """A folder of checkpoints by step. It keeps the two newest, and the best that each names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._saving: ocp.AsyncResponse[None] | None = None

    def steps(self) -> list[int]:
        """The steps of complete checkpoints, oldest first. Orbax renames one once it is whole."""
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdigit())

    def save(self, state: TrainState, progress: Progress) -> None:
        """Copies the state off the devices, and writes it while training goes on."""
        self.wait()
        self._saving = ocp.save_checkpointables_async(
            self._path(progress.step), _split(state), custom_metadata=dataclasses.asdict(progress)
        )

    def wait(self) -> None:
        """Lets the save in flight finish, and then removes what it made needless."""
        if self._saving is not None:
            saving, self._saving = self._saving, None
            saving.result()
            self.tidy()

    def tidy(self) -> None:
        """Removes old checkpoints, and what a killed process left half written or half removed."""
        newest = self.steps()[-_NEWEST_KEPT:]
        kept = {*newest, *(self.progress(step).best_step for step in newest)}
        for step in set(self.steps()) - kept:
            self._path(step).rename(self._folder / f"{step}.removed-tmp")
        for path in self._folder.glob("*-tmp*"):
            shutil.rmtree(path)

    def progress(self, step: int) -> Progress:
        """The progress saved at `step`."""
        return Progress(**ocp.checkpointables_metadata(self._path(step)).custom_metadata)

    def restore(self, step: int, like: TrainState) -> TrainState:
        """The state saved at `step`, with the structure and shardings of the abstract `like`."""
        parts = ocp.load_checkpointables(self._path(step), _split(like))
        return TrainState(params=parts["params"], averaged=parts.get("averaged"), **parts["rest"])

    def weights(self, step: int) -> Params:
        """`TrainState.weights` at `step`, on one device, whatever devices saved them."""
        saved = ocp.checkpointables_metadata(self._path(step)).metadata
        name = "averaged" if "averaged" in saved else "params"
        device = jax.device_put(0, jax.local_devices()[0]).sharding
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device), saved[name]
        )
        return ocp.load_checkpointables(self._path(step), {name: like})[name]

    def _path(self, step: int) -> Path:
        return self._folder / str(step)


def _split(state: TrainState) -> dict[str, Any]:
    """Weights are stored apart, so that they load with no optimiser at hand."""
    rest = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    parts = {"params": rest.pop("params"), "averaged": rest.pop("averaged"), "rest": rest}
    return {name: part for name, part in parts.items() if part is not None}
