"""A run folder's `vocabulary.txt`: one word a line, in the order of their ids."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from adv_core.errors import UserError
from adv_core.storage import replacing

_FILE = "vocabulary.txt"


def save_words(folder: Path, words: Iterable[str]) -> None:
    """Writes words that hold no white space."""
    with replacing(folder / _FILE) as draft:
        draft.write_text("".join(f"{word}\n" for word in words), encoding="utf-8")


def load_words(folder: Path) -> list[str]:
    """Reads what `save_words` wrote."""
    if not (folder / _FILE).exists():
        raise UserError(f"The run in {folder} has lost its {_FILE}.")
    return (folder / _FILE).read_text(encoding="utf-8").split()


def save_vectors(path: Path, words: Iterable[str], vectors: np.ndarray) -> None:
    """Writes word2vec's text format, in which a word can hold no space. Nine digits lose no bit."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        print(*vectors.shape, file=file)
        for word, vector in zip(words, vectors.tolist(), strict=True):
            print(re.sub(r"\s", "_", word), *(f"{x:.9g}" for x in vector), file=file)
