"""A run folder's `vocabulary.txt`: one word a line, in the order of their ids."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np

from adv_core.errors import UserError
from adv_core.storage import replacing

_FILE = "vocabulary.txt"


def save_words(folder: Path, words: Iterable[str], name: str = _FILE) -> None:
    """Writes words that hold no white space."""
    with replacing(folder / name) as draft:
        draft.write_text("".join(f"{word}\n" for word in words), encoding="utf-8")


def load_words(folder: Path, name: str = _FILE) -> list[str]:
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


def write_vectors(file: IO[bytes], words: Iterable[str], vectors: np.ndarray) -> None:
    """Writes word2vec's text format, in which a word can hold no space. Nine digits lose no bit."""
    file.write(f"{len(vectors)} {vectors.shape[1]}\n".encode())
    for word, vector in zip(words, vectors.tolist(), strict=True):
        fields = [re.sub(r"\s", "_", word), *(f"{x:.9g}" for x in vector)]
        file.write(f"{' '.join(fields)}\n".encode())
