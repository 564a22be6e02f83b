"""The cache: what advtext can make again, kept private to its user.

An entry is a folder. It is built as a draft, sealed with checksums and published by one rename.
After that it is never changed, moved or removed, since on NFS that would kill any process on
another node that has mapped one of its files. So there are no locks, which may bind only one node.
"""

import contextlib
import contextvars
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

from adv_core.errors import UserError
from adv_core.storage import digest

_VERSION = 5  # raise it when the same inputs would give another entry
_SEAL, _DRAFT_PREFIX = ".checksums.json", ".draft-"
_DRAFT_LIFETIME = 2 * 24 * 3600  # seconds; an older draft was left by a killed process

_temporary_roots = contextvars.ContextVar[Mapping[str, Path]]("temporary_roots")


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
    times, key = _modification_times(inputs), digest(inputs, _VERSION, settings)
    # A damaged entry stays where it is, and its replacement takes the next number.
    copies = (cache_folder(kind) / f"{key}.{number}" for number in itertools.count())
    while True:
        folder = next(copies)
        if not folder.exists():
            with draft_folder(kind) as draft:
                build(draft)
                _check_unchanged(inputs, times, digest(inputs, _VERSION, settings) == key)
                if _publish(draft, folder):
                    return folder
        if _is_intact(folder):
            return folder


def _modification_times(paths: Sequence[Path]) -> list[int]:
    return [path.stat().st_mtime_ns for path in paths]


def _check_unchanged(inputs: Sequence[Path], times: list[int], same_content: bool) -> None:
    """The times show a file that was written again as it was, and may have been read in part."""
    now = _modification_times(inputs)
    changed = [path for path, old, new in zip(inputs, times, now, strict=True) if old != new]
    if changed or not same_content:
        name = changed[0] if changed else os.path.commonpath([path.absolute() for path in inputs])
        raise UserError(
            f"{name} changed while it was being read. Try again once it is written, or give a copy."
        )


@contextlib.contextmanager
def draft_folder(kind: str) -> Iterator[Path]:
    """Yields an empty folder beside the entries. It is removed, with any made only to hold it."""
    parent = cache_folder(kind)
    new_folders = [path for path in (parent, *parent.parents) if not path.exists()]
    draft = _make_draft(kind)
    try:
        _remove_abandoned_drafts(parent)
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with contextlib.suppress(OSError):  # not empty
            for path in new_folders:
                path.rmdir()


def _make_draft(kind: str, retries: int = 20) -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix=_DRAFT_PREFIX, dir=private_folder(kind)))
    except (FileNotFoundError, UserError):
        # Another process's failed build may remove the new, empty folders at any moment.
        if not retries:
            raise
    return _make_draft(kind, retries - 1)


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(f"{_DRAFT_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _DRAFT_LIFETIME:
                shutil.rmtree(draft)


def _publish(draft: Path, folder: Path) -> bool:
    """Seals a draft and renames it. Returns False if another process was there first."""
    files = [path for path in draft.rglob("*") if path.is_file()]
    checksums = {path.relative_to(draft).as_posix(): _checksum(path) for path in files}
    (draft / _SEAL).write_text(json.dumps(checksums), encoding="utf-8")
    try:
        draft.rename(folder)  # fails on a folder that is not empty
    except OSError:
        if not folder.exists():
            raise
        return False
    return True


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
