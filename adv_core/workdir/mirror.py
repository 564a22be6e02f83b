"""Local copies of a run folder that lies elsewhere: on the first host, or in a bucket.

A run only ever works in a local folder, since a bucket can neither append, rename nor lock.
"""

import contextlib
import re
import shutil
import socket
import uuid
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import filelock
from etils import epath
from etils.epath import backend

from adv_core.data.cache import private_folder
from adv_core.devices import hosts
from adv_core.errors import UserError
from adv_core.own_files import CHECKSUMS, RESULTS

_WITNESS = ".whole"  # without it, the copy's missing files say nothing of what should go
_BULKY = re.compile(r"tensorboard/|checkpoints/[^/]+/[^/]+/")  # left in a bucket until needed


class Scratch:
    """A folder in the cache. It goes with this object or, after a kill, with this host's next.

    Hosts may share the cache on a filesystem whose locks bind only one of them. There a free lock
    says nothing of another host's process, so each host keeps to a subfolder of its own.
    """

    def __init__(self) -> None:
        root = private_folder("copies") / socket.gethostname()
        for left in root.glob("*.lock"):
            with contextlib.suppress(filelock.Timeout), filelock.FileLock(left, timeout=0):
                _remove(left)
        self.path = root / uuid.uuid4().hex
        self._lock = filelock.FileLock(self.path.with_suffix(".lock"))
        self._lock.acquire()
        self.path.mkdir()
        weakref.finalize(self, _remove, self.path.with_suffix(".lock"))


def copy_from_leader(folder: Path, patterns: Sequence[str]) -> None:
    """Gives each other host's `folder` just those files of the leader's that match a pattern."""

    def read() -> dict[Path, bytes]:
        found = (path for pattern in patterns for path in folder.glob(pattern))
        return {path.relative_to(folder): path.read_bytes() for path in found if path.is_file()}

    files = hosts.on_leader(read)
    if hosts.is_leader():
        return
    for stale in filter(Path.is_file, list(folder.rglob("[!.]*"))):
        stale.unlink()
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def is_in_bucket(name: str) -> bool:
    """Whether a folder's name is a URL."""
    return "://" in name


class Bucket:
    """A folder in an object store, and its local copy, which at first gets only the small files."""

    def __init__(self, url: str, copy: Path) -> None:
        self._folder, self._copy = epath.Path(url), copy
        (copy / _WITNESS).touch()
        with self._explained("read"):
            self._remote_only = set(_files_under(str(self._folder)))
        self._uploaded: dict[str, tuple[int, int]] = {}
        self._download([name for name in self._remote_only if not _BULKY.match(name)])

    def holds_back(self, file: Path) -> bool:
        """Whether a file of the copy is so far only in the bucket."""
        return self._name(file) in self._remote_only

    def fetch(self, folder: Path) -> None:
        """Downloads what a folder of the copy still lacks."""
        self._download(self._held_back(folder))

    def forget(self, folder: Path) -> None:
        """Counts a folder's files as removed from the copy, although they were never fetched."""
        for name in self._held_back(folder):
            self._remote_only.remove(name)
            self._uploaded[name] = (0, 0)

    def upload(self, *, prune: bool = True) -> None:
        """Uploads what has changed in the copy and, with `prune`, removes what has gone."""
        now = self._stamps()
        if not (self._copy / _WITNESS).exists():
            raise UserError(
                f"The working copy in {self._copy} was deleted. {self._folder} is left as it was, "
                "and the same command resumes from there."
            )
        gone = sorted(self._uploaded.keys() - now.keys()) if prune else []
        changed = [name for name in sorted(now) if now[name] != self._uploaded.get(name)]
        with self._explained("write"):
            for name in filter(_is_seal, gone):
                (self._folder / name).unlink(missing_ok=True)
            for name in sorted(changed, key=_is_seal):
                _copy_file(self._copy / name, self._folder / name)
            for name in gone:
                (self._folder / name).unlink(missing_ok=True)
        self._uploaded = now

    def _download(self, names: list[str]) -> None:
        with self._explained("read"):
            for name in names:
                _copy_file(self._folder / name, self._copy / name)
                self._uploaded[name] = _stamp(self._copy / name)
                self._remote_only.remove(name)

    def _held_back(self, folder: Path) -> list[str]:
        prefix = f"{self._name(folder)}/"
        return [name for name in self._remote_only if name.startswith(prefix)]

    def _name(self, path: Path) -> str:
        return path.absolute().relative_to(self._copy.absolute()).as_posix()

    def _stamps(self) -> dict[str, tuple[int, int]]:
        files = {self._name(f): f for f in self._copy.rglob("*")}
        return {name: _stamp(f) for name, f in files.items() if name[0] != "." and f.is_file()}

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the store's client has error classes of its own
            raise UserError(f"Cannot {verb} {self._folder}: {error}") from error


def _files_under(url: str) -> list[str]:
    """The relative names of a bucket folder's files, at any depth.

    An object whose name is no file's path is left out, such as the placeholder `folder/` that the
    Cloud console makes. `epath`'s `iterdir` would give that as a child, `folder/folder`.
    """
    store, prefix = backend.fsspec_backend.fs(url), url.partition("://")[2] + "/"
    objects = store.find(url)
    store.invalidate_cache()  # its listings never expire
    names = (name.removeprefix(prefix) for name in objects if name.startswith(prefix))
    return [name for name in names if {"", ".", ".."}.isdisjoint(name.split("/"))]


def _is_seal(name: str) -> bool:
    """Whether a file vouches for others, and so must arrive last and leave first."""
    return PurePosixPath(name).name in (CHECKSUMS, RESULTS)


def _stamp(file: Path) -> tuple[int, int]:
    stat = file.stat()
    return stat.st_size, stat.st_mtime_ns


def _copy_file(source: Path | epath.Path, target: Path | epath.Path) -> None:
    if isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as content, target.open("wb") as file:
        shutil.copyfileobj(content, file)


def _remove(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    lock.unlink(missing_ok=True)
