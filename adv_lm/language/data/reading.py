"""Reading a language model's texts from files. A worker for each core imports it, so no JAX."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core.data import shards
from adv_core.data.columns import Columns, alternatives
from adv_core.data.records import format_under, read_records
from adv_core.data.text import WHOLE, Span
from adv_lm.language.data import chats
from adv_lm.language.data.text import ended
from adv_lm.tokenizers.base import END_OF_TEXT

_MARKER = re.compile(rf" ?({re.escape(END_OF_TEXT)}) ?")


def read_texts(files: Iterable[Path], data: ConfigDict) -> Iterator[Iterable[str]]:
    """Yields the lines of each text: a table's row, a plain file, or what lies between markers.

    A text's lines are read as they are asked for, and before the next text is.
    """
    return _between(None, _ended_lines([(file, WHOLE) for file in files], data))


def in_shards(files: Sequence[Path], data: ConfigDict) -> shards.Sharded[str | None]:
    """Returns the files' texts in shards of `EndedLines`."""
    jobs = shards.file_shards(files, text_columns(data), data)
    return shards.Sharded(jobs, functools.partial(_ended_lines, data=data))


def _ended_lines(spans: shards.Spans, data: ConfigDict) -> Iterator[str | None]:
    """Yields lines, and None after each text. A plain file's text goes on in its next span."""
    for file, span in spans:
        rows = read_rows(file, data, span)
        if is_table(file, data) or text_columns(data).numbered():
            yield from ended(row_texts(rows, data))
        elif data.unit == "line":
            yield from rows
        else:
            yield from (None if line == END_OF_TEXT else line for line in _split_markers(rows))
        if span.lines is None:
            yield None


def row_texts(rows: Iterable[str], data: ConfigDict) -> Iterator[Iterable[str]]:
    """Yields the lines of each of a table's texts. A marker parts a row into several."""
    for row in rows:
        lines = row.removesuffix("\n").split("\n")
        if END_OF_TEXT in row and data.unit == "record":
            yield from _between(END_OF_TEXT, _split_markers(lines))
        else:
            yield lines


def is_table(file: Path, data: ConfigDict) -> bool:
    """Returns whether a file is read as rows with columns, and not as plain text."""
    return format_under(file, data) not in ("", "lines")


def text_columns(data: ConfigDict) -> Columns:
    """Returns the columns that hold a table's text."""
    label = [""] if data.strip_labels else []  # a nameless column, which takes fastText's labels
    return Columns(alternatives(data.text_column), label, keys=f"data.text_column, or {chats.KEYS}")


def read_rows(path: Path, data: ConfigDict, span: Span = WHOLE) -> Iterator[str]:
    """Yields a table's texts, or a plain file's lines."""
    columns = text_columns(data)
    for values, _ in read_records(path, columns, data, span):
        texts = values[: len(values) - len(columns.optional)]
        yield "\n".join(texts).replace("\r\n", "\n")


def _between(end: str | None, lines: Iterable[Any]) -> Iterator[Iterable[str]]:
    for is_end, text in itertools.groupby(lines, lambda line: line == end):
        if not is_end:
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
