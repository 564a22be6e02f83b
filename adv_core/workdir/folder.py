"""The run folder's files. docs/reference.md describes the format."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from adv_core.devices import hosts
from adv_core.errors import UserError
from adv_core.own_files import EVALUATION, FIXED_NAMES, MANIFEST, RESULTS, Ledger
from adv_core.storage import is_writable, read_json, write_json
from adv_core.workdir.checkpoints import CHECKSUMS, Checkpoints
from adv_core.workdir.manifest import Manifest, read_manifest, write_manifest
from adv_core.workdir.mirror import Bucket, Scratch, copy_from_leader, is_in_bucket

_BULKY = re.compile(r"tensorboard/|checkpoints/[^/]+/[^/]+/")  # left in a bucket until needed


class RunFolder:
    """A folder that holds, or will hold, one run. Making this object writes nothing to it.

    Attributes:
      name: what the user calls it.
      path: the folder itself or, for a bucket and on all hosts but the first, a local copy.
      checkpoints: its checkpoints.
      ledger: the task's files in it.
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
        self.ledger, self._bucket = Ledger(self.path), None
        if is_in_bucket(given) and hosts.is_leader():
            self._bucket = Bucket(given, self.path, (CHECKSUMS, RESULTS), _BULKY.match)
        self.checkpoints = Checkpoints(self.path / "checkpoints", self._bucket)
        if self._bucket:
            self.checkpoints.remove_unsealed()
        self._copy_to_other_hosts()

    def manifest(self) -> Manifest | None:
        """The run's config and inputs, or None if no run has started here."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The workdir {self.path} is a file. Name a folder.")
        return read_manifest(self.path, self.name)

    def results(self) -> dict[str, Any] | None:
        """The results, or None while there is training or evaluation left to do."""
        return read_json(self.path / RESULTS)

    def selected_step(self) -> int:
        """The step of the run's weights: those of its results, else its best, else its newest."""
        results = self.results()
        if results:
            return results["selected_step"]
        progress = self.checkpoints.newest()
        if not progress:
            raise UserError(f"The run in {self.name} has no checkpoint yet. Train it first.")
        return progress.best_or_last_step

    def check_unused(self, names: Iterable[str]) -> None:
        """Refuses to start a run where it would write over one of the user's files."""
        for name in (*FIXED_NAMES, *names):
            if os.path.lexists(self.path / name):
                raise UserError(
                    f"{self.name} holds {name}, which a run would write over, and it is not an "
                    "advtext run. Choose another --workdir."
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder and holds it, by a lock that the system frees when the process dies.

        If no run has started by the end of the block, it leaves nothing behind.
        """
        lock_file = self.path / ".lock"
        new = [path for path in (lock_file, *lock_file.parents) if not path.exists()]
        if not is_writable(self.path):
            raise UserError(f"{self.name} is read-only. Copy it, or choose another --workdir.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(lock_file).acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or choose another --workdir."
            ) from None
        with lock:
            try:
                self._copy_to_other_hosts()
                yield
            finally:
                if new and not (self.path / MANIFEST).exists():
                    lock_file.unlink(missing_ok=True)
                    with contextlib.suppress(OSError):  # another run may have moved in beside it
                        for folder in new[1:]:
                            folder.rmdir()

    def begin(self, config: ConfigDict, inputs: Manifest, vocabulary: Mapping[str, bytes]) -> None:
        """Marks the run as having work to do, and writes its manifest and any vocabulary files."""
        is_new_run = self.manifest() is None
        if is_new_run:
            self.check_unused(vocabulary)
        taken = [name for name in vocabulary if not self.ledger.is_free(name)]
        if taken:
            raise UserError(f"{self.name} holds a {taken[0]} that the run did not write. Move it.")
        (self.path / RESULTS).unlink(missing_ok=True)
        write_manifest(self.path, config, inputs)
        self.ledger.create(is_new_run=is_new_run)
        for name, content in vocabulary.items():
            self.ledger.write(name, content)
        self.upload()

    def write_results(self, results: dict[str, Any]) -> None:
        """Writes `results.json`."""
        write_json(self.path / RESULTS, results)

    def discard_derived(self, names: Iterable[str]) -> None:
        """Removes the run's own files in `evaluation/`, and those of these names."""
        in_evaluation = (name for name in self.ledger.names() if name.startswith(f"{EVALUATION}/"))
        for name in (*in_evaluation, *names):
            self.ledger.remove(name)

    def upload(self, *, prune: bool = True) -> None:
        """Brings the run's bucket up to date, if it has one. Only training may `prune` it."""
        if self._bucket:
            self._bucket.upload(prune=prune)

    def _copy_to_other_hosts(self) -> None:
        if hosts.are_several():
            copy_from_leader(self.path, ("[!.]*", f"{EVALUATION}/*") if self.manifest() else ())
