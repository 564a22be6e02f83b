"""The cache: what advtext can make again, kept private to its user.

An entry is a folder. It is built as a draft, sealed with checksums and published by one rename.
After that it is never changed, moved or removed, since on NFS that would kill any process on
another node that has mapped one of its files. So there are no locks, which may bind only one node.

Large files are read for their checksums once. From then on their size, inode and times stand for
their content.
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
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import platformdirs

from adv_core.display import say
from adv_core.errors import UserError
from adv_core.storage import digest, read_json, write_json

_VERSION = 7  # raise it when the same inputs would give another entry
_SEAL, _NOTES, _DRAFT_PREFIX = ".checksums.json", ".notes.json", ".draft-"
_DRAFT_LIFETIME = 2 * 24 * 3600  # seconds; an older draft was left by a killed process
_MIN_REMEMBERED_BYTES = 32 << 20  # less is read in a moment

_temporary_roots = contextvars.ContextVar[Mapping[str, Path]]("temporary_roots")
_shard_folder = contextvars.ContextVar[Path]("shard_folder")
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
      build: fills an empty folder. If it is interrupted, only its `shard_folder` is left.
    """

    def current_key() -> str:
        return digest([], _remembered("digest", inputs, lambda: digest(inputs)), _VERSION, settings)

    times, key = _modification_times(inputs), current_key()

    def build_from_unchanged(draft: Path) -> None:
        build(draft)
        # The times show a file that was written again as it was, and was perhaps read in part.
        if current_key() != key or _modification_times(inputs) != times:
            name = os.path.commonpath([path.absolute() for path in inputs])
            raise UserError(f"{name} changed while it was read. Try again, or give a copy.")

    folder = _usable_copy(cache_folder(kind), key)
    if not folder.exists():
        shards = folder.with_name(_DRAFT_PREFIX + digest([], key, _signatures(inputs)))
        with _keeping_shards(shards, folder), draft_folder(kind) as draft:
            _publish(draft, folder, build_from_unchanged)
    repeat_notes(folder)
    return folder


def shard_folder() -> Path | None:
    """Where the entry that is being built keeps finished work, for an attempt that follows it."""
    return _shard_folder.get(None)


def sealed(parent: Path, name: str, build: Callable[[Path], object]) -> Path:
    """An undamaged entry in any folder, which is built if there is none."""
    folder = _usable_copy(parent, name)
    if not folder.exists():
        _publish(Path(tempfile.mkdtemp(dir=parent)), folder, build)
    return folder


def repeat_notes(folder: Path) -> None:
    """Gives the notes that were given while an entry was built."""
    for message in json.loads((folder / _NOTES).read_bytes()):
        note(message)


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


@contextlib.contextmanager
def _keeping_shards(shards: Path, entry: Path) -> Iterator[None]:
    """Sets `shard_folder`, and removes it once the entry is there or its inputs are refused."""
    token = _shard_folder.set(shards)
    try:
        yield
    except (UserError, OSError) as error:
        if isinstance(error, UserError):
            shutil.rmtree(shards, ignore_errors=True)
        if not entry.exists():  # else another process has finished it, and removed the shards
            raise
    finally:
        _shard_folder.reset(token)
    shutil.rmtree(shards, ignore_errors=True)


def _modification_times(paths: Sequence[Path]) -> list[int]:
    return [path.stat().st_mtime_ns for path in paths]


def _signatures(paths: Sequence[Path]) -> list[tuple[int, int, int, int]]:
    """What any edit changes. A program can set a file's modification time, but not its ctime."""
    return [(x.st_size, x.st_ino, x.st_mtime_ns, x.st_ctime_ns) for x in map(Path.stat, paths)]


def _remembered(name: str, files: Sequence[Path], measure: Callable[[], Any]) -> Any:
    """Returns `measure()`, a function of the files' content, without reading large ones again."""
    before = _signatures(files)
    total = sum(size for size, *_ in before)
    if total < _MIN_REMEMBERED_BYTES or any(map(Path.is_dir, files)):
        return measure()
    memo = cache_folder("checksums") / digest([], name, [file.name for file in files], before)
    with contextlib.suppress(UserError, KeyError):  # it is damaged, or not there
        return (read_json(memo) or {})[name]
    if total > 1e9:
        say(f"Taking the checksum of {total / 1e9:,.1f} GB, which later starts need not do.")
    # An edit within a tick of the last one leaves the times as they are, so the tick must pass.
    has_whole_seconds = all(ctime % 10**9 == 0 for *_, ctime in before)
    time.sleep(2 if has_whole_seconds else 0.02)
    value = measure()
    if _signatures(files) == before:
        with contextlib.suppress(UserError, OSError):  # a cache that is read-only still serves
            write_json(private_folder("checksums") / memo.name, {name: value})
    return value


def _usable_copy(parent: Path, name: str) -> Path:
    """A damaged entry stays where it is, and its replacement takes the next number."""
    copies = (parent / f"{name}.{number}" for number in itertools.count())
    return next(copy for copy in copies if not copy.exists() or _is_intact(copy))


def _publish(draft: Path, folder: Path, build: Callable[[Path], object]) -> None:
    """Builds a draft, seals it and renames it, unless another process was there first."""
    first_note = len(_notes)
    build(draft)
    (draft / _NOTES).write_text(json.dumps(_notes[first_note:]), encoding="utf-8")
    files = [path for path in draft.rglob("*") if path.is_file()]
    names = [path.relative_to(draft).as_posix() for path in files]
    (draft / _SEAL).write_text(json.dumps(_checksums(draft, names)), encoding="utf-8")
    try:
        draft.rename(folder)  # fails on a folder that is not empty
    except OSError:
        if not folder.exists():
            raise


def _is_intact(folder: Path) -> bool:
    try:
        checksums = json.loads((folder / _SEAL).read_bytes())
        return _checksums(folder, checksums.keys()) == checksums
    except (OSError, ValueError, AttributeError):
        return False


def _checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    files = [folder / name for name in names]
    return _remembered("crc", files, lambda: {name: _checksum(folder / name) for name in names})


def _checksum(path: Path) -> str:
    """Size and CRC-32."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
        return f"{file.tell()}:{crc:08x}"
