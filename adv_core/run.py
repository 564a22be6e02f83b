"""A trained run, and opening one from its folder."""

import contextlib
import functools
import io
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
from ml_collections import ConfigDict

from adv_core.config import SHARED_KEYS, find_task, resolve
from adv_core.data.folders import listing, takes_in, top_folder
from adv_core.data.sources import Loader
from adv_core.data.text import read_lines
from adv_core.devices import hosts, memory
from adv_core.display import say
from adv_core.errors import UserError
from adv_core.migrations import misreading_note
from adv_core.own_files import STDIN, PathLike, check_output, is_among, writing
from adv_core.state import Params
from adv_core.storage import damaged, is_writable
from adv_core.workdir.folder import RunFolder

_CURE_FOR_MEMORY = "The weights need more devices, or main memory: set JAX_PLATFORMS=cpu."


class Run:
    """A run folder, opened. Each task's subclass adds its commands as methods.

    Attributes:
      config: the resolved config.
      step: the step whose weights `params` holds.
      params: those weights, which may be sharded.
      results: what `results.json` held when the run was opened; empty if it had not ended.
      model: the Flax module.
      vocabulary: the tokens that the model knows, by id.
      folder: the run folder.
      inputs: the paths that the command reads, and so must not write; `-` is standard input.
      loader_class: finds the task's data.
      input_defaults: the keys that an input does not take from the run, with their values for it.
      takes_slices: whether its methods work on sharded weights. If not, one device has them all.
    """

    model: Any
    vocabulary: Any
    loader_class: ClassVar[type[Loader] | None] = None
    takes_slices: ClassVar[bool] = False
    input_defaults: ClassVar = {
        key: SHARED_KEYS[key].default for key in ("data.encoding", "data.format", "data.quoting")
    }

    def __init__(
        self, folder: RunFolder, config: ConfigDict, step: int, data_dir: Path | None
    ) -> None:
        self.folder, self.config, self.step, self._data_dir = folder, config, step, data_dir
        self.params = self.read_weights(folder, config, step)
        self.results: dict[str, Any] = folder.results() or {}
        self.inputs: list[str] = []

    @classmethod
    def read_weights(cls, folder: RunFolder, config: ConfigDict, step: int) -> Params:
        """A checkpoint's weights, laid out as this kind of run takes them."""
        with memory.explained(_CURE_FOR_MEMORY):
            return folder.checkpoints.weights(step, cls.takes_slices and config.shard_state)

    @property
    def workdir(self) -> Path:
        """The run folder's path or, for one in a bucket, its local copy's."""
        return self.folder.path

    @property
    def parameters(self) -> int:
        """The number of weights, trained or frozen."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.params))

    @functools.cached_property
    def dataset(self) -> Any:
        """The data that the run trained on. Unless training has set it, it is read again."""
        dataset, manifest = self._read_dataset(), self.folder.manifest()
        assert manifest is not None  # the run was opened from it
        if manifest.data_fingerprint != dataset.fingerprint:
            raise UserError(
                f"The data at {self.config.data.path or self.config.data.name or 'hand'} is not "
                f"what the run in {self.folder.name} trained on. Restore it, or give text as "
                f"--input.{misreading_note(manifest.first_version)}"
            )
        return dataset

    def has_dataset(self) -> bool:
        """Whether `dataset` is at hand and unchanged. It downloads nothing."""
        try:
            is_at_hand = "dataset" in vars(self) or self._corpus_files() is not None
            return is_at_hand and self.dataset is not None
        except UserError:
            return False

    def export(self, output: PathLike) -> dict[str, Any]:
        """Writes the word vectors in word2vec's text format, in which a word can hold no space."""
        vectors = hosts.fetch(self._word_vectors)
        self.check_output(output)
        with writing(output) as file:
            file.write(f"{len(vectors)} {vectors.shape[1]}\n".encode())
            for word, vector in zip(self.vocabulary, vectors.tolist(), strict=True):
                fields = [re.sub(r"\s", "_", word), *(f"{x:.9g}" for x in vector)]  # loses no bit
                file.write(f"{' '.join(fields)}\n".encode())
        path = Path(output).expanduser()
        return {"output": str(path), "words": len(vectors), "size": vectors.shape[1]}

    def read_input(self, path: str, data: ConfigDict) -> Iterable[Any]:
        """What a command's `--input` holds, read under these `data` keys: by default, its lines."""
        return read_lines(path, data.encoding)

    def read_inputs(
        self, command: str, paths: Mapping[str, str], data: ConfigDict
    ) -> dict[str, Iterable[Any]]:
        """All of a command's inputs, by the keywords that its method takes them under."""
        return {keyword: self.read_input(path, data) for keyword, path in paths.items()}

    def check_output(self, output: PathLike) -> None:
        """Refuses an output that would destroy something, or become part of the run's corpus."""
        check_output(output, self._files_read(), self.workdir)
        path = Path(output).expanduser().resolve()
        corpus = top_folder(Path(self.config.data.path)).resolve()
        is_inside = self.config.data.path and path.parent.is_dir() and corpus in path.parents
        if os.fspath(output) == "-" or not is_inside or path.exists():
            return
        before = self._corpus_files()
        path.touch()  # the readers' rules decide, so they are asked
        try:
            is_read = self._corpus_files() != before
        finally:
            path.unlink()
        if is_read:
            raise UserError(
                f"{output} would be read as part of the run's corpus. Name another folder."
            )

    @contextlib.contextmanager
    def writing_folder(self, output: PathLike) -> Iterator[Path]:
        """Yields a folder to fill, whose files then move to `output`. That must be new or empty."""
        path, corpus = Path(output).expanduser(), self.config.data.path
        is_taken = path.exists() and (not path.is_dir() or any(path.iterdir()))
        if is_taken or os.fspath(output) == "-":
            raise UserError(f"The output {output} must be a new or empty folder.")
        if corpus and takes_in(Path(corpus), path):
            raise UserError(f"{output} would be read as part of the run's corpus. Name another.")
        check_output(path / "file", self._files_read(), self.workdir)
        path.resolve().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path, prefix=".writing-") as scratch:
            yield Path(scratch)
            for file in sorted(Path(scratch).iterdir()):
                file.replace(path / file.name)

    def kept(self, name: str) -> bytes | None:
        """The content of a file that `keep` wrote, if it is still there and unchanged."""
        return (self.workdir / name).read_bytes() if self.folder.ledger.owns(name) else None

    def keep(self, name: str, content: bytes) -> bool:
        """Stores in the run folder what can be derived again, or warns and returns False."""
        if self.kept(name) == content:
            return True
        folder, path = self.folder, self.workdir / name
        try:
            if not folder.ledger.is_free(name):
                raise UserError("A file of that name is there, and the run did not write it.")
            if is_among(path, self._files_read()):
                raise UserError("It is an input.")
            if not all(map(is_writable, (folder.path, path.parent, path))):
                raise UserError("It is read-only.")
            folder.ledger.write(name, content)
            folder.upload(prune=False)
        except (UserError, OSError) as error:
            say(f"Warning: {name} is not kept in {folder.name}. {error}")
            return False
        return True

    def kept_arrays(self, name: str) -> dict[str, np.ndarray] | None:
        """`kept`, for an `.npz` file."""
        content = self.kept(name)
        return None if content is None else dict(np.load(io.BytesIO(content)))

    def keep_arrays(self, name: str, arrays: Mapping[str, Any]) -> bool:
        """`keep`, for an `.npz` file."""
        content = io.BytesIO()
        np.savez(content, **arrays)
        return self.keep(name, content.getvalue())

    def check_vocabulary(self) -> None:
        """Refuses a vocabulary that does not fit the weights."""
        if hasattr(self, "vocabulary") and len(self.vocabulary) != len(self._word_vectors):
            raise damaged(self.workdir)

    @property
    def _word_vectors(self) -> Any:
        raise UserError(f"A run of the task {self.config.task} has no word vectors.")

    def _read_dataset(self) -> Any:
        """The config's data, which has a `fingerprint`."""
        raise UserError(f"A run of the task {self.config.task} cannot read its data again.")

    def _corpus_files(self) -> Sequence[Path] | None:
        if self.loader_class is None:
            return [Path(self.config.data.path)]
        return self.loader_class(self.config.data).files(self._data_dir)

    def _files_read(self) -> Iterator[Path | int]:
        """The files of a command's inputs, and those that the run trained on."""
        for name in self.inputs:
            path = Path(name).expanduser()
            yield STDIN if name == "-" else path
            if path.is_dir():
                yield from listing(path)
        yield from self._corpus_files() or ()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at step {self.step} in {self.folder.name}>"


def load_run(
    workdir: PathLike, *, data_dir: PathLike | None = None, step: int | str | None = None
) -> Any:
    """The `Run` in a folder, finished or not. It needs no corpus and runs no code from there.

    Args:
      workdir: the run folder, or gs://BUCKET/FOLDER.
      data_dir: the folder of named corpora; by default `$ADVTEXT_DATA`.
      step: the kept checkpoint to take the weights from, or "last"; by default the selected one.
        The run's `results` are those of the selected one in any case.
    """
    return open_run(RunFolder(workdir), optional_path(data_dir), step)


def open_run(
    folder: RunFolder, data_dir: Path | None, step: int | str | None = None, **settings: Any
) -> Run:
    """`load_run`, for a folder that is already at hand. `settings` replace those of its config."""
    config = stored_config(folder)
    config.update(settings)
    run = find_task(config.task).run_class(folder, config, _choose_step(folder, step), data_dir)
    run.check_vocabulary()
    return run


def _choose_step(folder: RunFolder, step: int | str | None) -> int:
    kept = hosts.on_leader(folder.checkpoints.steps)
    if step is None or not kept:
        return folder.selected_step()  # which refuses a run with no checkpoint
    if step == "last":
        return kept[-1]
    if str(step) not in map(str, kept):
        raise UserError(
            f"The run in {folder.name} has not kept step {step}. "
            f"Choose {', '.join(map(str, kept))} or last."
        )
    return int(step)


def stored_config(folder: RunFolder) -> ConfigDict:
    """The config that a run has, whatever has become of the file that it came from."""
    manifest = folder.manifest()
    if manifest is None:
        raise UserError(f"There is no run in {folder.name}: it has no config.json.")
    return resolve(manifest.settings)


def optional_path(path: PathLike | None) -> Path | None:
    """A path as the user gave it, with any ~ expanded."""
    return None if path is None else Path(path).expanduser()
