"""Which files advtext wrote. It overwrites and removes no others, and reads none as data."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from adv_core.migrations import FILES_WITHOUT_A_LEDGER
from adv_core.storage import file_sha256, replacing

MANIFEST, RESULTS, COMPARISON, REPORT = (
    "config.json",
    "results.json",
    "comparison.json",
    "report.html",
)
EVALUATION = "evaluation"  # the subfolder for what a task derives from the selected weights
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


def is_run_folder(folder: Path) -> bool:
    """Whether a run has started in a folder."""
    return {"format_version", "data_fingerprint"} <= _json_keys(folder / MANIFEST)


def is_comparison_folder(folder: Path) -> bool:
    """Whether `compare` has stored its results in a folder."""
    return {"seeds", "arms"} <= _json_keys(folder / COMPARISON)


def own_names(folder: Path) -> set[str]:
    """The files and subfolders that belong to the run or comparison in a folder, if it has one."""
    if is_run_folder(folder):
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
        if not path.is_file():
            return False
        if not self._path.exists():
            return path in self._unlisted_files()
        return (file_sha256(path), name) in self._entries()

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
        if not self._path.exists():
            return [
                (file_sha256(path), path.relative_to(self._folder).as_posix())
                for path in self._unlisted_files()
            ]
        lines = self._path.read_text(encoding="utf-8", errors="replace").splitlines()
        entries = [(sha, name) for sha, _, name in (line.partition("  ") for line in lines)]
        # A run folder may come from anyone, so its ledger must not name a file outside it.
        return [(sha, name) for sha, name in entries if self._is_inside(name)]

    def _is_inside(self, name: str) -> bool:
        return bool(name) and not Path(name).is_absolute() and ".." not in Path(name).parts

    def _unlisted_files(self) -> Iterator[Path]:
        if (self._folder / MANIFEST).exists():
            for pattern in FILES_WITHOUT_A_LEDGER:
                yield from filter(Path.is_file, sorted(self._folder.glob(pattern)))


def _line(sha: str, name: str) -> bytes:
    return f"{sha}  {name}\n".encode()


def _json_keys(path: Path) -> set[str]:
    """The keys of a file's JSON object; none if it holds anything else, or is not there."""
    try:
        return set(json.loads(path.read_bytes()).keys()) if path.is_file() else set()
    except (OSError, ValueError, AttributeError):
        return set()
