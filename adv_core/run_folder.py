"""The run folder's files. docs/reference.md describes the format."""

import contextlib
import importlib.metadata
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from ml_collections import ConfigDict

from adv_core import hosts
from adv_core.checkpoints import CHECKSUMS, Checkpoints
from adv_core.config import flatten
from adv_core.copies import Bucket, Scratch, copy_from_leader, is_in_bucket
from adv_core.display import say
from adv_core.errors import UserError
from adv_core.storage import replacing, write_json

FORMAT_VERSION = 1

_LIBRARIES = ("advtext", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_OWN_NAMES = ("checkpoints", "metrics.jsonl", "results.json", "vocabulary.txt", "evaluation")


class Record(NamedTuple):
    """What `config.json` says of a run."""

    settings: dict[str, Any]  # by dotted key
    data_fingerprint: str
    data_summary: str


class RunFolder:
    """A folder that holds, or will hold, one run. Making this object writes nothing to it.

    Attributes:
      name: what the user calls it.
      path: the folder itself or, for a bucket and on all hosts but the first, a local copy.
      evaluation: what a task derives from the final weights. It goes when training moves on.
    """

    def __init__(self, workdir: str | os.PathLike[str]) -> None:
        given = os.fspath(workdir)
        if is_in_bucket(given) and not given.startswith("gs://"):
            raise UserError(f"A run folder is a local path or gs://BUCKET/FOLDER, not {given}.")
        self._scratch = Scratch() if is_in_bucket(given) or not hosts.is_leader() else None
        self.path = self._scratch.path if self._scratch else Path(given).expanduser()
        self.name = given.rstrip("/") if self._scratch else str(self.path)
        if "\\" in self.path.absolute().as_posix():  # Orbax's store would take it for a separator
            raise UserError(f"A run folder's path cannot hold a backslash: {self.path.absolute()}.")
        self.evaluation, self._bucket = self.path / "evaluation", None
        if is_in_bucket(given) and hosts.is_leader():
            self._bucket = Bucket(given, self.path, seals=(CHECKSUMS, "results.json"))
        after_save = self._bucket.upload if self._bucket else None
        self.checkpoints = Checkpoints(self.path / "checkpoints", after_save)
        if self._bucket:
            self.checkpoints.remove_unsealed()
        if hosts.are_several():
            copy_from_leader(self.path, ("[!.]*", "evaluation/*") if self.record() else ())

    def upload(self) -> None:
        """Brings the run's bucket up to date, if it has one. It is for training alone."""
        if self._bucket:
            self._bucket.upload()

    @contextlib.contextmanager
    def adding(self, path: Path) -> Iterator[Path]:
        """`replacing`, for a file that a command adds. A bucket gets it too, and loses nothing."""
        with replacing(path) as draft:
            yield draft
        try:
            if self._bucket:
                self._bucket.upload(prune=False)
        except UserError as error:
            say(f"Warning: {path.name} is not kept. {error}")

    def record(self) -> Record | None:
        """The run's config and data, or None if no run has started here."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The workdir {self.path} is a file. Name a folder.")
        saved = self._read("config.json")
        if saved is None:
            if found := [name for name in _OWN_NAMES if (self.path / name).exists()]:
                raise UserError(
                    f"{self.name} holds {found[0]} but no config.json, so it is not an advtext "
                    "run. Choose another --workdir."
                )
            return None
        if not {"format_version", "data_fingerprint", "task"} <= set(saved):
            raise UserError(f"{self.name}/config.json is not advtext's. Choose another --workdir.")
        if (version := saved.pop("format_version")) > FORMAT_VERSION:
            raise UserError(
                f"{self.name} has format version {version}, and this advtext reads up to version "
                f"{FORMAT_VERSION}. Upgrade advtext."
            )
        saved.pop("versions", None)
        data = saved.pop("data_fingerprint"), saved.pop("data_summary", "")
        return Record(flatten(saved), *data)

    def write_record(self, config: ConfigDict, data_fingerprint: str, data_summary: str) -> None:
        """Writes `config.json`."""
        about = {
            "format_version": FORMAT_VERSION,
            "versions": {name: importlib.metadata.version(name) for name in _LIBRARIES},
            "data_fingerprint": data_fingerprint,
            "data_summary": data_summary,
        }
        write_json(self.path / "config.json", about | config.to_dict())

    def results(self) -> dict[str, Any] | None:
        """The results, or None while there is training or evaluation left to do."""
        return self._read("results.json")

    def write_results(self, results: dict[str, Any]) -> None:
        """Writes `results.json`."""
        write_json(self.path / "results.json", results)

    def discard_results(self) -> None:
        """Removes what more training would make wrong."""
        (self.path / "results.json").unlink(missing_ok=True)
        shutil.rmtree(self.evaluation, ignore_errors=True)

    def selected_step(self) -> int:
        """The step of the run's weights: those of its results, else its best, else its newest."""
        if results := self.results():
            return results["selected_step"]
        if not (progress := self.checkpoints.newest()):
            raise UserError(f"The run in {self.name} has no checkpoint yet. Train it first.")
        return progress.best_step or progress.step

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder and holds it, by a lock that the system frees when the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or choose another --workdir."
            ) from None
        with lock:
            yield

    def _read(self, name: str) -> dict[str, Any] | None:
        path = self.path / name
        if not path.exists():
            return None
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is not a JSON object: {error}") from None
