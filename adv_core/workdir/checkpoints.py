"""Checkpoints: a train state and its progress, saved together atomically. All use of Orbax.

Arrays are stored whole, as NumPy's, so a checkpoint knows nothing of the devices that wrote it.
On several hosts only the leader has the files, and it hands the others what it reads.
Frozen weights lie apart, in one file under its own checksum, which each checkpoint names.
"""

import asyncio
import contextlib
import dataclasses
import json
import shutil
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
from flax import traverse_util

from adv_core.devices import backend, hosts
from adv_core.display import say
from adv_core.errors import UserError
from adv_core.own_files import CHECKSUMS
from adv_core.progress import Progress
from adv_core.state import Params, TrainState
from adv_core.storage import file_sha256, read_json, replacing, write_json
from adv_core.workdir.mirror import Bucket

_FROZEN, _FROZEN_NAME = "frozen", "frozen.json"
_FAILED_WRITES = OSError, ValueError, safetensors.SafetensorError  # Orbax raises the first two
_NEWEST_KEPT = 2
_MAX_COPIED_BYTES = 1 << 29


class Checkpoints:
    """A folder of checkpoints by step. It keeps the two newest, and the best that each names.

    If the folder is a bucket's copy, arrays are downloaded only when they are read.
    """

    def __init__(self, folder: Path, bucket: Bucket | None) -> None:
        self._folder, self._bucket = folder.absolute(), bucket
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        """The steps of the checkpoints, oldest first. One gets its name only once it is whole."""
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdigit())

    def newest(self, *, repair: bool = False) -> Progress | None:
        """The progress of the newest sound checkpoint, with a warning for each damaged one.

        `repair` sets those aside, and removes what a killed process left half written.
        """
        return hosts.on_leader(lambda: self._newest(repair))

    def save(self, state: TrainState, progress: Progress) -> None:
        """Copies the state off the devices, and writes it while training goes on.

        A large state on a CPU is written at once instead, since a copy would compete with the step.
        """
        self.wait()
        parts = hosts.fetch(_split(state))
        lacks_frozen = state.frozen and not hosts.on_leader(self.steps)
        frozen = hosts.fetch(state.frozen) if lacks_frozen else None
        if not hosts.is_leader():
            return
        is_large = sum(x.nbytes for x in jax.tree.leaves(parts)) > _MAX_COPIED_BYTES
        if frozen or (backend.is_cpu() and is_large):
            self._write(parts, dataclasses.asdict(progress), frozen)
            return
        parts = jax.tree.map(np.array, parts)  # on a CPU they are views, which a step would reuse
        writer = ThreadPoolExecutor(1, "checkpoint")
        self._saving = writer.submit(self._write, parts, dataclasses.asdict(progress))
        writer.shutdown(wait=False)

    def wait(self) -> None:
        """Lets the save in flight finish."""
        if self._saving is not None:
            saving, self._saving = self._saving, None
            saving.result()

    def remove_unsealed(self) -> None:
        """Removes the checkpoints whose copying was cut short."""
        self._remove({step for step in self.steps() if not (self._path(step) / CHECKSUMS).exists()})

    def restore(self, step: int, like: TrainState) -> TrainState:
        """The state saved at `step`, on the host, with the structure of the abstract `like`."""
        shapes = jax.eval_shape(_split, like)
        arrays = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)
        read, path = _orbax().restore, self._path(step)
        parts = hosts.on_leader(lambda: {k: read(path / k, item=x) for k, x in arrays.items()})
        rest = parts["rest"] | {"key": jax.random.wrap_key_data(parts["rest"]["key"])}
        rest["frozen"] = hosts.on_leader(lambda: self._frozen(step))
        return TrainState(params=parts["params"], averaged=parts.get("averaged"), **rest)

    def weights(self, step: int) -> Params:
        """`TrainState.weights` at `step`, on one device."""
        return jax.device_put(hosts.on_leader(lambda: self._weights(step)))

    def share_frozen(self, runs: Iterable["Checkpoints"]) -> None:
        """Makes its frozen weights a hard link to the first equal file among these local runs'."""
        for own in self._folder.glob(f"{_FROZEN}/*/*.safetensors"):
            twins = (run._folder / own.relative_to(self._folder) for run in runs)
            twin = next(filter(Path.is_file, twins), own)
            if not twin.samefile(own) and file_sha256(twin) == own.parent.name:
                # A file system without links keeps both copies.
                with contextlib.suppress(OSError), replacing(own) as draft:
                    draft.hardlink_to(twin)

    def _weights(self, step: int) -> Params:
        is_averaged = any(name.startswith("averaged/") for name in self._checksums(step))
        part = "averaged" if is_averaged else "params"
        if self._bucket:
            self._bucket.fetch(self._path(step) / part)
        if not self._is_sound(step):
            raise UserError(
                f"The checkpoint {self._path(step)} is damaged or missing. Restore it from a copy, "
                "or remove any results.json of the run and train again, to go on from another."
            )
        return self._frozen(step) | _orbax().restore(self._path(step) / part)

    def _frozen(self, step: int) -> Params:
        named = read_json(self._path(step) / _FROZEN_NAME)
        if not named:
            return {}
        path = self._frozen_path(named["sha256"])
        if self._bucket:
            self._bucket.fetch(path.parent)
        if not path.is_file() or file_sha256(path) != named["sha256"]:
            raise UserError(f"The frozen weights {path} are damaged or missing. Restore them.")
        return traverse_util.unflatten_dict(safetensors.numpy.load_file(path), sep="/")

    def _newest(self, repair: bool) -> Progress | None:
        if repair and self._bucket:
            self._fetch_for_resuming(self._bucket)
        damaged = [step for step in self.steps() if not self._is_sound(step)]
        sound = [step for step in self.steps() if step not in damaged]
        if damaged and not sound:
            raise UserError(
                f"Every checkpoint in {self._folder} is damaged. Restore them from a copy, or "
                "remove that folder to train from the start."
            )
        for step in damaged:
            say(f"Warning: the checkpoint of step {step} is damaged, and is passed over.")
        if repair:
            for step in damaged:
                if self._bucket:
                    self._bucket.fetch(self._path(step))
                aside = self._folder / f"{step}.damaged"
                shutil.rmtree(aside, ignore_errors=True)
                self._path(step).rename(aside)
            self._remove(set())
        if not sound:
            return None
        progress = self._progress(sound[-1])
        if progress.best_step is not None and progress.best_step not in sound:
            say(f"Warning: the best weights so far are lost; step {progress.step}'s stand in.")
            progress.best_step, progress.best_score = progress.step, None
        return progress

    def _fetch_for_resuming(self, bucket: Bucket) -> None:
        """Downloads checkpoints, newest first, until one is sound, and then its best."""
        for step in reversed(self.steps()):
            bucket.fetch(self._path(step))
            if self._is_sound(step):
                bucket.fetch(self._path(self._progress(step).best_or_last_step))
                return

    def _write(
        self, parts: dict[str, Any], progress: dict[str, Any], frozen: Params | None = None
    ) -> None:
        step = progress["step"]
        draft = self._folder / f"{step}.writing-tmp"
        try:
            for name, part in parts.items():
                _orbax().save(draft / name, part)
            for mark in draft.glob("*/commit_success.txt"):
                mark.write_bytes(b"")  # it would tell whoever gets the run where it was trained
            write_json(draft / "progress.json", progress)
            if frozen:
                self._write_frozen(frozen, draft)
            elif self.steps() and (self._path(self.steps()[-1]) / _FROZEN_NAME).exists():
                shutil.copy(self._path(self.steps()[-1]) / _FROZEN_NAME, draft)
            files = sorted(path for path in draft.rglob("*") if path.is_file())
            checksums = {file.relative_to(draft).as_posix(): file_sha256(file) for file in files}
            write_json(draft / CHECKSUMS, checksums)
            draft.rename(self._path(step))
        except _FAILED_WRITES as error:
            self._remove(set())
            raise UserError(
                f"Cannot save step {step} in {self._folder}. Is the disk full? The earlier "
                f"checkpoints are whole, and the same command resumes from them. ({error!s:.200})"
            ) from error
        newest = self.steps()[-_NEWEST_KEPT:]
        kept = {*newest, *(self._progress(one).best_step for one in newest)}
        self._remove(set(self.steps()) - kept)
        if self._bucket:
            self._bucket.upload()

    def _write_frozen(self, frozen: Params, draft: Path) -> None:
        """Stores the frozen weights, and names them in a checkpoint's draft."""
        flat, file = traverse_util.flatten_dict(frozen, sep="/"), draft / _FROZEN
        safetensors.numpy.save_file(jax.tree.map(np.ascontiguousarray, flat), file)
        sha256 = file_sha256(file)
        write_json(draft / _FROZEN_NAME, {"sha256": sha256})
        shutil.copymode(draft / _FROZEN_NAME, file)  # the library makes it private
        with replacing(self._frozen_path(sha256)) as final:
            file.rename(final)

    def _remove(self, steps: set[Any]) -> None:
        for step in steps:
            if self._bucket:
                self._bucket.forget(self._path(step))
            self._path(step).rename(self._folder / f"{step}.removed-tmp")
        for path in [*self._folder.glob("*.writing-tmp"), *self._folder.glob("*.removed-tmp")]:
            shutil.rmtree(path, ignore_errors=True)

    def _progress(self, step: int) -> Progress:
        return Progress(**json.loads((self._path(step) / "progress.json").read_bytes()))

    def _is_sound(self, step: int) -> bool:
        """Whether a checkpoint's files have their checksums, but for any still in a bucket.

        Orbax has no checksum on arrays: it would load a flipped bit without a word.
        """
        wanted = {self._path(step) / name: sha for name, sha in self._checksums(step).items()}
        at_hand = [path for path in wanted if not (self._bucket and self._bucket.holds_back(path))]
        try:
            return bool(wanted) and all(file_sha256(path) == wanted[path] for path in at_hand)
        except FileNotFoundError:  # any other error may pass, and is no damage
            return False

    def _checksums(self, step: int) -> dict[str, str]:
        try:
            return dict(json.loads((self._path(step) / CHECKSUMS).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def _path(self, step: int) -> Path:
        return self._folder / str(step)

    def _frozen_path(self, sha256: str) -> Path:
        return self._folder / _FROZEN / sha256 / "weights.safetensors"


def _split(state: TrainState) -> dict[str, Any]:
    """Weights are stored apart, so that they load with no optimiser at hand."""
    rest = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    rest["key"] = jax.random.key_data(state.key)
    del rest["frozen"]
    parts = {"params": rest.pop("params"), "averaged": rest.pop("averaged"), "rest": rest}
    return {name: part for name, part in parts.items() if part is not None}


class _ArrayWriter(ocp.type_handlers.NumpyHandler):
    """Reports a failed write only once the others have ended.

    Orbax's own closes its event loop at the first failure, with the other writes still running.
    """

    async def _background_serialize(self, values: Any, infos: Any, args: Any = None) -> None:
        write, arrays = super()._background_serialize, zip(values, infos, args, strict=True)
        writes = [write([value], [info], [arg]) for value, info, arg in arrays]
        for error in await asyncio.gather(*writes, return_exceptions=True):
            if error is not None:
                raise error


def _orbax() -> ocp.Checkpointer:
    """A checkpointer that waits for no other host. Orbax's v1 API always does."""
    options = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _ArrayWriter()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # unused, but Orbax warns without it
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True, multiprocessing_options=options, type_handler_registry=handlers
    )
    return ocp.Checkpointer(handler, multiprocessing_options=options)
