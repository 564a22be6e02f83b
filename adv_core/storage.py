"""Writing a file whole or not at all, and knowing files by their content."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from adv_core.errors import UserError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` once the block has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as scratch:
        draft = Path(scratch) / path.name
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def is_writable(path: Path) -> bool:
    """Whether a file or folder may be changed or, if it is not there, be made.

    The superuser could write anything, so the permission bits are read too.
    """
    nearest = next(one for one in (path, *path.absolute().parents) if one.exists())
    return os.access(nearest, os.W_OK) and bool(nearest.stat().st_mode & 0o222)


def read_json(path: Path) -> dict[str, Any] | None:
    """The JSON object in a file; None if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}") from None


def write_json(path: Path, value: Any) -> None:
    """Writes a JSON file atomically."""
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def save_words(folder: Path, words: Iterable[str], name: str = "vocabulary.txt") -> None:
    """Writes words that hold no white space, one a line."""
    with replacing(folder / name) as draft:
        draft.write_text("".join(f"{word}\n" for word in words), encoding="utf-8")


def load_words(folder: Path, name: str = "vocabulary.txt") -> list[str]:
    """Reads what `save_words` wrote."""
    if not (folder / name).exists():
        raise UserError(f"The run in {folder} has lost its {name}.")
    content = (folder / name).read_bytes()
    if not content.endswith(b"\n"):
        raise damaged(folder / name)
    try:
        return content.decode().split()
    except UnicodeError:
        raise damaged(folder / name) from None


def damaged(path: Path) -> UserError:
    """The error for a vocabulary's file that is not as its run wrote it."""
    return UserError(f"The vocabulary in {path} is cut short or damaged. Restore it from a copy.")


def file_sha256(path: Path) -> str:
    """A file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(paths: Iterable[Path], *settings: object) -> str:
    """A short hash of files or whole folders, in order, and of the settings they are read with."""
    sha = hashlib.sha256(repr(settings).encode())
    for path in paths:
        # A "**" alone would not enter a subfolder that is a link, as the readers do.
        inside = sorted([*path.glob("*"), *path.glob("*/**/*")])
        for file in filter(Path.is_file, [path, *inside]):
            sha.update(bytes.fromhex(file_sha256(file)))
            sha.update(os.fsencode(file.relative_to(path)))
    return sha.hexdigest()[:24]
