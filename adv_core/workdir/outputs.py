"""What a command may write: the files that `--output` names, and derived ones in the run folder."""

import contextlib
import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from adv_core.display import printing, say
from adv_core.errors import UserError
from adv_core.own_files import own_names
from adv_core.storage import is_writable, replacing
from adv_core.workdir.folder import RunFolder

Output = str | os.PathLike[str]

_STANDARD_OUTPUT = 1  # its file descriptor
_STANDARD_INPUT = 0  # its file descriptor


def is_standard_output(output: Output) -> bool:
    """Whether this is `-`, or another name for the same stream, such as /dev/stdout."""
    return os.fspath(output) == "-" or is_among(Path(output).expanduser(), [_STANDARD_OUTPUT])


def is_stream(output: Output) -> bool:
    """Whether this is standard output, a pipe or a device."""
    path = Path(output).expanduser()
    return is_standard_output(output) or (path.exists() and not (path.is_file() or path.is_dir()))


def is_among(path: Path, files: Iterable[Path | int]) -> bool:
    """Whether `path` is one of these files or file descriptors, under any name."""
    if not path.exists():
        return False
    own = path.stat()
    for file in files:
        with contextlib.suppress(OSError):
            if os.path.samestat(own, os.stat(file)):  # noqa: PTH116
                return True
    return False


def check_output(output: Output, inputs: Iterable[Path | int], workdir: Path) -> None:
    """Refuses an output that cannot be written, or whose writing would destroy something.

    Args:
      output: a path, or `-` for standard output.
      inputs: the files and file descriptors that the command or its run reads.
      workdir: the run's folder.
    """
    if os.fspath(output) == "-":
        return
    path = Path(output).expanduser()
    if path.parts[:1] == ("gs:",):
        raise UserError("Only a run folder can be in a bucket. Name a local file.")
    if path.is_dir():
        raise UserError(f"The output {path} is a folder. Name a file.")
    if path.exists() and not path.is_file():
        return
    target = Path(os.path.realpath(path))
    if is_among(target, inputs):
        raise UserError(f"The output {path} is also an input. Name another.")
    if _is_advtexts(target) or is_among(target, _files_of_run(workdir)):
        raise UserError(f"The output {path} is one of a run's own files. Name another.")
    blocking = [parent for parent in target.parents if parent.is_file()]
    if blocking:
        raise UserError(f"The output {path} cannot be made, since {blocking[0]} is a file.")
    if not is_writable(target):
        raise UserError(f"The output {path} is read-only. Name another.")


@contextlib.contextmanager
def writing(output: Output) -> Iterator[IO[bytes]]:
    """Yields a file to fill. The output gets its content only once the block has ended well."""
    path = Path(output).expanduser()
    target = Path(os.path.realpath(path))
    if is_stream(output) or not _can_be_replaced(target):
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            if is_standard_output(output):
                with printing():
                    shutil.copyfileobj(file, sys.stdout.buffer)
            else:
                with path.open("wb") as stream:
                    shutil.copyfileobj(file, stream)
        return
    with replacing(target) as draft:
        with draft.open("wb") as file:
            yield file
        if target.exists():
            draft.chmod(stat.S_IMODE(target.stat().st_mode))


def _can_be_replaced(target: Path) -> bool:
    """A rename would cut a hard link, and needs the right to change the folder."""
    return not target.exists() or (target.stat().st_nlink == 1 and is_writable(target.parent))


def _is_advtexts(target: Path) -> bool:
    """By name, in any letter case, so that it also holds for what a run has yet to write."""
    return any(
        target.relative_to(folder).parts[0].casefold() in map(str.casefold, own_names(folder))
        for folder in target.parents
    )


def _files_of_run(folder: Path) -> Iterator[Path]:
    for name in own_names(folder):
        yield from (folder / name, *(folder / name).rglob("*"))


class RunFiles:
    """Writes nothing over the user's files or the command's inputs.

    Args:
      folder: the run's.
      files_read: from `inputs`, all the files that the command or the run reads.

    Attributes:
      inputs: the paths that the current command reads; `-` is standard input.
    """

    def __init__(
        self, folder: RunFolder, files_read: Callable[[Sequence[Path]], Iterable[Path]]
    ) -> None:
        self._folder, self._files_read = folder, files_read
        self.inputs: list[str] = []

    def check_output(self, output: Output) -> None:
        """Refuses an output that cannot be written, or whose writing would destroy something."""
        check_output(output, self._input_files(), self._folder.path)

    def kept(self, name: str) -> bytes | None:
        """The content of a file that `keep` wrote, if it is still there and unchanged."""
        return (self._folder.path / name).read_bytes() if self._folder.ledger.owns(name) else None

    def keep(self, name: str, content: bytes) -> bool:
        """Stores in the run folder what can be derived again, or warns and returns False."""
        if self.kept(name) == content:
            return True
        folder, path = self._folder, self._folder.path / name
        try:
            if not folder.ledger.is_free(name):
                raise UserError("A file of that name is there, and the run did not write it.")
            if is_among(path, self._input_files()):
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

    def _input_files(self) -> Iterator[Path | int]:
        if "-" in self.inputs:
            yield _STANDARD_INPUT
        yield from self._files_read([Path(x).expanduser() for x in self.inputs if x != "-"])
