"""Where advtext keeps what it can make again, and how it writes a file whole or not at all."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import platformdirs

from adv_core.errors import UserError


def cache_folder() -> Path:
    """Holds downloads, prepared corpora and compiled programs. It is safe to delete when idle."""
    folder = os.environ.get("ADVTEXT_CACHE") or platformdirs.user_cache_dir("advtext")
    return Path(folder).expanduser().absolute()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` once the block has ended well."""
    if path.parts[:1] == ("gs:",):
        raise UserError("Only a run folder can be in a bucket. Name a local file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as scratch:
        draft = Path(scratch) / path.name
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def write_json(path: Path, value: Any) -> None:
    """Writes a JSON file atomically."""
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def digest(paths: Iterable[Path], *settings: object) -> str:
    """A short hash of files or whole folders, in order, and of the settings they are read with."""
    sha = hashlib.sha256(repr(settings).encode())
    for path in paths:
        # A "**" alone would not enter a subfolder that is a link, as the readers do.
        inside = sorted([*path.glob("*"), *path.glob("*/**/*")])
        for file in filter(Path.is_file, [path, *inside]):
            with file.open("rb") as content:
                sha.update(hashlib.file_digest(content, "sha256").digest())
            sha.update(os.fsencode(file.relative_to(path)))
    return sha.hexdigest()[:24]
