"""Reading a language model's text from the user's file or folder."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ml_collections import ConfigDict

from adv_core.data import folders
from adv_core.data.columns import Columns, alternatives
from adv_core.data.records import format_of, read_records
from adv_lm.tokenizers.base import END_OF_TEXT

_MARKER = re.compile(rf" ?({re.escape(END_OF_TEXT)}) ?")
_OUTER_MARKERS = re.compile(rf"\A{_MARKER.pattern}\n?|{_MARKER.pattern}\s*\Z")
_ADVICE = (
    "Choose with data.text_column: by name or, if there is no header, by number. "
    "data.format=lines reads every line as text."
)


def find_files(path: Path, layout: str) -> folders.Splits:
    """Returns each split's files in order, for the splits that are there."""
    if not path.is_dir():
        return {"train": [path]}
    root, found = folders.find_splits(path, layout)
    return {split or "train": folders.texts_or_tables(own, root) for split, own in found.items()}


def read_texts(files: Iterable[Path], data: ConfigDict) -> Iterator[Iterable[str]]:
    """Yields the lines of each text: a table's row, a plain file, or what lies between markers.

    A text's lines are read as they are asked for, and before the next text is.
    """
    for file in files:
        rows = _rows(file, data)
        is_table = (data.format.lower() or format_of(file)) not in ("", "lines")
        if is_table or _columns(data).numbered():
            yield from (row_lines(row, data) for row in rows)
        elif data.unit == "line":
            yield rows
        else:
            yield from _between_markers(rows)


def row_lines(row: str, data: ConfigDict) -> list[str]:
    """Returns the lines of a table's row, less an end marker that its writer put around it."""
    if data.unit == "record":
        row = _OUTER_MARKERS.sub("", row)
    return row.removesuffix("\n").split("\n")


def read_input(path: Path, data: ConfigDict) -> Iterator[str]:
    """Yields one text for each line or row of a command's `--input`, as it arrives."""
    for file in _input_files(path):
        for row in _rows(file, data):
            yield row.removesuffix("\n")


def read_whole_texts(path: Path, data: ConfigDict) -> Iterator[str]:
    """Yields each text of a command's `--input`, as training would have read it."""
    return map("\n".join, read_texts(_input_files(path), data))


def _input_files(path: Path) -> list[Path]:
    return find_files(path, layout="flat")["train"]


def _columns(data: ConfigDict) -> Columns:
    label = [""] if data.strip_labels else []  # a nameless column, which takes fastText's labels
    return Columns(alternatives(data.text_column), label, advice=_ADVICE)


def _rows(path: Path, data: ConfigDict) -> Iterator[str]:
    """Yields a table's texts, or a plain file's lines."""
    columns = _columns(data)
    for values, _ in read_records(path, columns, data):
        texts = values[: len(values) - len(columns.optional)]
        yield "\n".join(texts).replace("\r\n", "\n")


def _between_markers(lines: Iterable[str]) -> Iterator[Iterable[str]]:
    for is_marker, text in itertools.groupby(_split_markers(lines), END_OF_TEXT.__eq__):
        if not is_marker:
            yield text


def _split_markers(lines: Iterable[str]) -> Iterator[str]:
    """Yields the lines with each marker on one of its own, and no blank line beside a marker.

    >>> list(_split_markers(["a", "", "b", "", "<|endoftext|> c"]))
    ['a', '', 'b', '<|endoftext|>', 'c']
    """
    blanks: list[str] = []
    previous = ""
    for line in lines:
        for part in _MARKER.split(line) if END_OF_TEXT in line else [line]:
            if not part or part.isspace():
                blanks.append(part)
                continue
            if END_OF_TEXT not in (previous, part):
                yield from blanks
            yield part
            blanks, previous = [], part
    if previous != END_OF_TEXT:
        yield from blanks
