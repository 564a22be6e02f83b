"""Errors that the user can cure."""

import difflib
import traceback
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a command, a config or a file. Its message names the cause and the cure."""


class DivergenceError(UserError):
    """Training has diverged. Only a new run with other settings can cure that."""


def place_in(file: str, error: BaseException) -> str:
    """A user's file, with the last of its lines that an error passed through, if any."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == file]
    return f"{file}, line {lines[-1]}" if lines else file


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or nothing when none is close.

    >>> suggestion("sede", ["seed", "task"])
    ' Did you mean seed?'
    """
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""
