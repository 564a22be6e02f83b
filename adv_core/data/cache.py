"""The cache: what advtext can make again, kept private to its user.

An entry is a folder. It is built as a draft, sealed with checksums and published by one rename.
After that it is never changed, moved or removed, since on NFS that would kill any process on
another node that has mapped one of its files. So there are no locks, which may bind only one node.
"""

import contextlib
import contextvars
import functools
import itertools
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import platformdirs

from adv_core.display import say
from adv_core.errors import UserError
from adv_core.storage import digest

_VERSION = 6  # raise it when the same inputs would give another entry
_SEAL, _NOTES, _DRAFT_PREFIX = ".checksums.json", ".notes.json", ".draft-"
_DRAFT_LIFETIME = 2 * 24 * 3600  # seconds; an older draft was left by a killed process

_temporary_roots = contextvars.ContextVar[Mapping[str, Path]]("temporary_roots")
_notes: list[str] = []  # all that this process has given
_say_once = functools.cache(say)


def note(message: str) -> None:
    """Tells the user how a file was read. An entry keeps its notes, for whoever next uses it."""
    _notes.append(message)
    _say_once(message)


def cache_folder(kind: str = "") -> Path:
    """The cache's root, or its subfolder for one kind of entry. It is safe to delete when idle."""
    named = _temporary_roots.get({}).get(kind) or os.environ.get("ADVTEXT_CACHE")
    return Path(named or platformdirs.user_cache_dir("advtext")).expanduser().absolute() / kind


def private_folder(kind: str) -> Path:
    """Makes the cache's subfolder for `kind`, which only its user can open, and returns it."""
    folder = cache_folder(kind)
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        # Earlier versions left these open. A root that the user named may hold other things.
        for path in [folder] if os.environ.get("ADVTEXT_CACHE") else [folder.parent, folder]:
            if path.stat().st_mode & 0o077:
                path.chmod(0o700)
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise UserError(
            f"Cannot keep a private cache in {folder}: {error.strerror}. Set ADVTEXT_CACHE to a "
            "folder of your own."
        ) from None
    return folder


@contextlib.contextmanager
def temporary_cache(kind: str) -> Iterator[None]:
    """Within the block, this thread's entries of one kind go to a folder that is then deleted."""
    with tempfile.TemporaryDirectory() as root:
        token = _temporary_roots.set({**_temporary_roots.get({}), kind: Path(root)})
        try:
            yield
        finally:
            _temporary_roots.reset(token)


def cached(
    kind: str, inputs: Sequence[Path], settings: object, build: Callable[[Path], object]
) -> Path:
    """The folder of an undamaged entry, which is built if there is none.

    Args:
      kind: the cache's subfolder.
      inputs: the files that `build` reads. They count by content, not by name.
      settings: all else that the entry depends on. It counts by its `repr`.
      build: fills an empty folder. If it fails, nothing is left in the cache.
    """
    key, times = digest(inputs, _VERSION, settings), _modification_times(inputs)
    # A damaged entry stays where it is, and its replacement takes the next number.
    copies = (cache_folder(kind) / f"{key}.{number}" for number in itertools.count())
    folder = next(copy for copy in copies if not copy.exists() or _is_intact(copy))
    if not folder.exists():
        with draft_folder(kind) as draft:
            first_note = len(_notes)
            build(draft)
            # The times show a file that was written again as it was, and was perhaps read in part.
            if digest(inputs, _VERSION, settings) != key or _modification_times(inputs) != times:
                name = os.path.commonpath([path.absolute() for path in inputs])
                raise UserError(f"{name} changed while it was read. Try again, or give a copy.")
            _publish(draft, folder, _notes[first_note:])
    for message in json.loads((folder / _NOTES).read_bytes()):
        note(message)
    return folder


@contextlib.contextmanager
def draft_folder(kind: str) -> Iterator[Path]:
    """Yields an empty folder beside the entries, which is removed afterwards."""
    parent = private_folder(kind)
    for abandoned in parent.glob(f"{_DRAFT_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - abandoned.stat().st_mtime > _DRAFT_LIFETIME:
                shutil.rmtree(abandoned)
    draft = Path(tempfile.mkdtemp(prefix=_DRAFT_PREFIX, dir=parent))
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _modification_times(paths: Sequence[Path]) -> list[int]:
    return [path.stat().st_mtime_ns for path in paths]


def _publish(draft: Path, folder: Path, notes: list[str]) -> None:
    """Seals a draft and renames it, unless another process was there first."""
    (draft / _NOTES).write_text(json.dumps(notes), encoding="utf-8")
    files = [path for path in draft.rglob("*") if path.is_file()]
    checksums = {path.relative_to(draft).as_posix(): _checksum(path) for path in files}
    (draft / _SEAL).write_text(json.dumps(checksums), encoding="utf-8")
    try:
        draft.rename(folder)  # fails on a folder that is not empty
    except OSError:
        if not folder.exists():
            raise


def _is_intact(folder: Path) -> bool:
    try:
        checksums = json.loads((folder / _SEAL).read_bytes())
        return all(_checksum(folder / name) == value for name, value in checksums.items())
    except (OSError, ValueError, AttributeError):
        return False


def _checksum(path: Path) -> str:
    """Size and CRC-32, which is fast enough to verify gigabytes on every use."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
        return f"{file.tell()}:{crc:08x}"
