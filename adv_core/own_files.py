"""Which files advtext may write over: its own, and an `--output` whose writing destroys nothing."""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from adv_core.display import printing
from adv_core.errors import UserError
from adv_core.migrations import FILES_WITHOUT_A_LEDGER
from adv_core.storage import file_sha256, is_writable, replacing

PathLike = str | os.PathLike[str]

STDIN, _STDOUT = 0, 1  # file descriptors
MANIFEST = "config.json"
RESULTS = "results.json"
COMPARISON = "comparison.json"
REPORT = "report.html"
EVALUATION = "evaluation"  # the subfolder for what a task derives from the selected weights
CHECKSUMS = "checksums.json"  # of a checkpoint's files
_LEDGER = "written.sha256"

# Every run writes these. Its ledger lists the task's own files.
FIXED_NAMES = (
    MANIFEST,
    "checkpoints",
    "metrics.jsonl",
    RESULTS,
    "vocabulary.txt",
    EVALUATION,
    _LEDGER,
)


def is_comparison_folder(folder: Path) -> bool:
    """Whether `compare` has stored its results in a folder."""
    return {"seeds", "arms"} <= _json_keys(folder / COMPARISON)


def own_names(folder: Path) -> set[str]:
    """The files and subfolders that belong to the run or comparison in a folder, if it has one."""
    if {"format_version", "data_fingerprint"} <= _json_keys(folder / MANIFEST):
        return {*FIXED_NAMES, ".lock", "tensorboard", *Ledger(folder).names()}
    return {COMPARISON} if is_comparison_folder(folder) else set()


class Ledger:
    """A list of checksums and file names, as `sha256sum` prints them.

    A line is appended before its file is written, and none is removed. So a kill loses nothing,
    and several commands may add files at once. Names are relative to the run folder.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / _LEDGER

    def names(self) -> set[str]:
        """Every file that the run has written, whether or not it is still there."""
        return {name for _, name in self._entries()}

    def owns(self, name: str) -> bool:
        """Whether the file is there, and is as the run wrote it."""
        path = self._folder / name
        return path.is_file() and (file_sha256(path), name) in self._entries()

    def is_free(self, name: str) -> bool:
        """Whether writing the file would destroy nothing of the user's."""
        path = self._folder / name
        return not path.is_symlink() and (not path.exists() or self.owns(name))

    def write(self, name: str, content: bytes) -> None:
        """Writes a file whose name `is_free`."""
        self.create()
        with self._path.open("ab") as file:
            file.write(_line(hashlib.sha256(content).hexdigest(), name))
        with replacing(self._folder / name) as draft:
            draft.write_bytes(content)

    def remove(self, name: str) -> None:
        """Removes a file, if it is the run's own."""
        if self.is_free(name):
            (self._folder / name).unlink(missing_ok=True)

    def create(self, *, is_new_run: bool = False) -> None:
        """Writes the ledger, if there is none yet."""
        if not self._path.exists():
            lines = [] if is_new_run else [_line(*entry) for entry in self._entries()]
            with replacing(self._path) as draft:
                draft.write_bytes(b"".join(lines))

    def _entries(self) -> list[tuple[str, str]]:
        if self._path.exists():
            lines = self._path.read_text(encoding="utf-8", errors="replace").splitlines()
            entries = [(sha, name) for sha, _, name in (line.partition("  ") for line in lines)]
            return [(sha, name) for sha, name in entries if _is_inside(name)]
        patterns = FILES_WITHOUT_A_LEDGER if (self._folder / MANIFEST).exists() else ()
        files = [x for pattern in patterns for x in self._folder.glob(pattern) if x.is_file()]
        return [(file_sha256(x), x.relative_to(self._folder).as_posix()) for x in sorted(files)]


def _is_inside(name: str) -> bool:
    """Whether a name stays inside its folder. A run, and so its ledger, may come from anyone."""
    return bool(name) and not Path(name).is_absolute() and ".." not in Path(name).parts


def _line(sha: str, name: str) -> bytes:
    return f"{sha}  {name}\n".encode()


def _json_keys(path: Path) -> set[str]:
    """The keys of a file's JSON object; none if it holds anything else, or is not there."""
    try:
        return set(json.loads(path.read_bytes()).keys()) if path.is_file() else set()
    except (OSError, ValueError, AttributeError):
        return set()


def is_standard_output(output: PathLike) -> bool:
    """Whether this is `-`, or another name for the same stream, such as /dev/stdout."""
    return os.fspath(output) == "-" or is_among(Path(output).expanduser(), [_STDOUT])


def is_stream(output: PathLike) -> bool:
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


def check_output(output: PathLike, inputs: Iterable[Path | int], workdir: Path) -> None:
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
def writing(output: PathLike) -> Iterator[IO[bytes]]:
    """Yields a file to fill. The output gets its content only once the block has ended well."""
    path = Path(output).expanduser()
    target = Path(os.path.realpath(path))
    # A rename would cut a hard link, and needs the right to change the folder.
    can_rename = not target.exists() or (target.stat().st_nlink == 1 and is_writable(target.parent))
    if is_stream(output) or not can_rename:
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
            shutil.copymode(target, draft)


def _is_advtexts(target: Path) -> bool:
    """By name, in any letter case, so that it also holds for what a run has yet to write."""
    return any(
        target.relative_to(folder).parts[0].casefold() in map(str.casefold, own_names(folder))
        for folder in target.parents
    )


def _files_of_run(folder: Path) -> Iterator[Path]:
    for name in own_names(folder):
        yield from (folder / name, *(folder / name).rglob("*"))
