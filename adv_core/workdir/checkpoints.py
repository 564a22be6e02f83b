"""Checkpoints: a train state and its progress, saved together atomically. All use of Orbax.

A checkpoint opens on any devices, whichever wrote it. If all hosts reach the folder, each writes
and reads its own slices of a sharded state. Otherwise arrays pass whole through the leader.
Frozen weights lie apart, in one file under its own checksum, which each checkpoint names.
"""

import asyncio
import contextlib
import dataclasses
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
from flax import traverse_util

from adv_core.devices import backend, hosts, memory
from adv_core.devices.sharding import Layout, is_sharded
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
_COPIES_ON_A_HOST = 2  # one, and room for the arrays that are on their way


class Checkpoints:
    """A folder of checkpoints by step. It keeps the two newest, and the best that each names.

    If the folder is a bucket's copy, arrays are downloaded only when they are read.
    `shared` is where this host may find the leader's folder.
    """

    def __init__(self, folder: Path, bucket: Bucket | None, shared: Path) -> None:
        self._folder, self._bucket, self._shared = folder.absolute(), bucket, shared.absolute()
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        """The steps of the checkpoints, oldest first. One gets its name only once it is whole."""
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdigit())

    def newest(self, *, repair: bool = False) -> Progress | None:
        """The progress of the newest sound checkpoint, with a warning for each damaged one.

        `repair` sets those aside, and removes what a killed process left half written.
        """
        return hosts.on_leader(lambda: self._newest(repair))

    def check_reach(self, state_bytes: int) -> None:
        """Refuses a sharded state that neither the folder nor the hosts' memory lets them save."""
        if self._reach_all_hosts():
            return
        problem = "The workdir is not a folder that all hosts can write to, so"
        if not hosts.on_all(_COPIES_ON_A_HOST * state_bytes <= memory.host_bytes()):
            raise UserError(
                f"{problem} each would hold all {state_bytes / 1e9:.3g} GB of a checkpoint, "
                "which is over half of its memory. Give a --workdir on a shared file system."
            )
        say(f"{problem} checkpoints pass through their memory, and the first host writes them.")

    def save(self, state: TrainState, progress: Progress) -> None:
        """Copies the state off the devices, and writes it while training goes on.

        A large state on a CPU is written at once instead, since a copy would compete with the step.
        So are the slices of a sharded one. The leader seals a checkpoint only once every host has
        written its own, and until then it is a draft that the next start removes.
        """
        self.wait()
        parts = _split(state)
        lacks_frozen = state.frozen and not hosts.on_leader(self.steps)
        frozen = hosts.fetch(state.frozen) if lacks_frozen else None
        if is_sharded(parts) and self._reach_all_hosts():
            with self._explained(progress.step):
                for name, part in parts.items():
                    _orbax(on_all_hosts=True).save(_draft(self._shared, progress.step) / name, part)
            parts = {}
        parts = hosts.fetch(parts)
        if not hosts.is_leader():
            return
        is_large = sum(x.nbytes for x in jax.tree.leaves(parts)) > _MAX_COPIED_BYTES
        if frozen or (backend.is_cpu() and is_large):
            self._write(parts, dataclasses.asdict(progress), frozen)
            return
        if backend.is_cpu():  # they are views there, which a step would reuse
            parts = jax.tree.map(np.array, parts)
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

    def restore(self, step: int, like: TrainState, shard_state: bool = False) -> TrainState:
        """The state saved at `step`, with the structure of the abstract `like`.

        Its arrays are on the host, but for those that could be read straight into their slices.
        """
        shapes = jax.eval_shape(_split, like)
        parts = {name: self._read(step, name, x, shard_state) for name, x in shapes.items()}
        rest = parts["rest"] | {"key": jax.random.wrap_key_data(parts["rest"]["key"])}
        rest["frozen"] = hosts.arrays_on_leader(lambda: self._frozen(step))
        return TrainState(params=parts["params"], averaged=parts.get("averaged"), **rest)

    def weights(self, step: int, shard_state: bool | None = False) -> Params:
        """`TrainState.weights` at `step`: on one device, or sharded as that config key asks."""
        part, shapes = hosts.on_leader(lambda: self._find_weights(step))
        frozen = hosts.arrays_on_leader(lambda: self._frozen(step))
        size = memory.state_bytes(_count(shapes)) + memory.state_bytes(_count(frozen), True)
        shard_state = memory.should_shard(shard_state, size)
        weights = frozen | self._read(step, part, shapes, shard_state)
        return Layout(shard_state=True).place(weights) if shard_state else jax.device_put(weights)

    def share_frozen(self, runs: Iterable["Checkpoints"]) -> None:
        """Makes its frozen weights a hard link to the first equal file among these local runs'."""
        for own in self._folder.glob(f"{_FROZEN}/*/*.safetensors"):
            twins = (run._folder / own.relative_to(self._folder) for run in runs)
            twin = next(filter(Path.is_file, twins), own)
            if not twin.samefile(own) and file_sha256(twin) == own.parent.name:
                # A file system without links keeps both copies.
                with contextlib.suppress(OSError), replacing(own) as draft:
                    draft.hardlink_to(twin)

    def _reach_all_hosts(self) -> bool:
        """Whether every host can write to a file that the leader makes beside the folder."""
        if not hosts.are_several():
            return True
        name = hosts.on_leader(lambda: f".{uuid.uuid4().hex}")
        if hosts.is_leader():
            with contextlib.suppress(OSError):  # a finished run may be read-only
                (self._folder.parent / name).touch()
        hosts.wait_for_all()
        is_seen = hosts.on_all(os.access(self._shared.parent / name, os.W_OK))
        with contextlib.suppress(OSError):
            (self._folder.parent / name).unlink()
        return is_seen

    def _read(self, step: int, part: str, shapes: Any, shard_state: bool) -> Any:
        like = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)
        if shard_state and self._reach_all_hosts():
            shardings = Layout(shard_state=True).shardings(like)
            wanted = jax.tree.map(lambda x: ocp.ArrayRestoreArgs(sharding=x), shardings)
            path = self._shared / str(step) / part
            return _orbax(on_all_hosts=True).restore(path, item=like, restore_args=wanted)
        wanted = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), like)
        path = self._path(step) / part
        return hosts.arrays_on_leader(
            lambda: _orbax().restore(path, item=like, restore_args=wanted)
        )

    def _find_weights(self, step: int) -> tuple[str, Params]:
        """The part of a checkpoint that holds the weights to evaluate, and their shapes."""
        is_averaged = any(name.startswith("averaged/") for name in self._checksums(step))
        part = "averaged" if is_averaged else "params"
        if self._bucket:
            self._bucket.fetch(self._path(step) / part)
        if not self._is_sound(step):
            raise UserError(
                f"The checkpoint {self._path(step)} is damaged or missing. Restore it from a copy, "
                "or remove any results.json of the run and train again, to go on from another."
            )
        stored = _orbax().metadata(self._path(step) / part).item_metadata.tree
        return part, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), stored)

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
        draft = _draft(self._folder, step)
        with self._explained(step):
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
        newest = self.steps()[-_NEWEST_KEPT:]
        kept = {*newest, *(self._progress(one).best_step for one in newest)}
        self._remove(set(self.steps()) - kept)
        if self._bucket:
            self._bucket.upload()

    @contextlib.contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except _FAILED_WRITES as error:
            self._remove(set())
            raise UserError(
                f"Cannot save step {step} in {self._shared}. Is the disk full? The earlier "
                f"checkpoints are whole, and the same command resumes from them. ({error!s:.200})"
            ) from error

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


def _count(weights: Params) -> int:
    return sum(x.size for x in jax.tree.leaves(weights))


def _draft(folder: Path, step: int) -> Path:
    return folder / f"{step}.writing-tmp"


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


def _orbax(on_all_hosts: bool = False) -> ocp.Checkpointer:
    """A checkpointer, by default one that waits for no other host. Orbax's v1 API always does."""
    processes = None if on_all_hosts else {0}
    options = ocp.options.MultiprocessingOptions(primary_host=0, active_processes=processes)
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _ArrayWriter()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True, multiprocessing_options=options, type_handler_registry=handlers
    )
    return ocp.Checkpointer(handler, multiprocessing_options=options)
