"""The run folder's files. docs/reference.md describes the format."""

import contextlib
import importlib.metadata
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from ml_collections import ConfigDict

from adv_core.devices import hosts
from adv_core.errors import UserError
from adv_core.migrations import FORMAT_VERSION, kept_keys, migrate_manifest
from adv_core.own_files import EVALUATION, FIXED_NAMES, MANIFEST, RESULTS, Ledger
from adv_core.storage import is_writable, load_words, read_json, write_json
from adv_core.workdir.checkpoints import Checkpoints
from adv_core.workdir.mirror import Bucket, Scratch, copy_from_leader, is_in_bucket

_LIBRARIES = ("advtext", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class Manifest(NamedTuple):
    """What `config.json` says of a run.

    Attributes:
      settings: the config, by dotted key.
      data_fingerprint: a hash of the examples.
      data_summary: their sizes, in words.
      dependencies: for each other config key that names an input, such as `init_from`, a hash of
        what the run read there. It is None where the run is too old to have recorded one.
      inherited: the keys that the run took from its parent or its pretrained model. Its stored
        values for them hold, whatever a config says.
      kept: the keys that name an older release's rules, which hold in the same way.
      first_version: the format version in which the run began.
      chosen: the keys that the task chose. Their stored values hold where a config has None.
    """

    settings: dict[str, Any]
    data_fingerprint: str
    data_summary: str
    dependencies: dict[str, str | None]
    inherited: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    first_version: int = FORMAT_VERSION
    chosen: tuple[str, ...] = ()

    @property
    def kept_settings(self) -> dict[str, Any]:
        """The values that the run keeps, whatever the config that resumes it."""
        return {key: self.settings[key] for key in (*self.inherited, *self.kept)}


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
            self._bucket = Bucket(given, self.path)
        shared = self.path if is_in_bucket(given) else Path(given).expanduser()
        self.checkpoints = Checkpoints(
            self.path / "checkpoints", self._bucket, shared / "checkpoints"
        )
        if self._bucket:
            self.checkpoints.remove_unsealed()
        self._copy_to_other_hosts()

    def manifest(self) -> Manifest | None:
        """The run's config and inputs, in today's format, or None if no run has started here."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The workdir {self.path} is a file. Name a folder.")
        saved = read_json(self.path / MANIFEST)
        if saved is None:
            return None
        if not {"format_version", "data_fingerprint", "task"} <= set(saved):
            raise UserError(f"{self.name}/{MANIFEST} is not advtext's. Choose another --workdir.")
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{self.name} has format version {saved['format_version']}, and this advtext reads "
                f"up to version {FORMAT_VERSION}. Upgrade advtext."
            )

        def read_words() -> list[str] | None:
            return load_words(self.path) if (self.path / "vocabulary.txt").exists() else None

        about, settings = migrate_manifest(saved, read_words)
        return Manifest(
            settings,
            about["data_fingerprint"],
            about["data_summary"],
            about["dependencies"],
            tuple(about["inherited"]),
            kept_keys(about["first_format_version"], settings["task"]),
            about["first_format_version"],
            tuple(about.get("chosen", ())),
        )

    def write_manifest(self, config: ConfigDict, manifest: Manifest) -> None:
        """Writes `config`, and all of `manifest` but its settings."""
        about = {
            "format_version": FORMAT_VERSION,
            "first_format_version": manifest.first_version,
            "versions": {name: importlib.metadata.version(name) for name in _LIBRARIES},
            "data_fingerprint": manifest.data_fingerprint,
            "data_summary": manifest.data_summary,
            "dependencies": manifest.dependencies,
            "inherited": manifest.inherited,
            "chosen": manifest.chosen,
        }
        write_json(self.path / MANIFEST, about | config.to_dict())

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
        self.write_manifest(config, inputs)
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
