"""Records from plain text: a line each, perhaps with fastText's labels."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from adv_core.data.columns import Columns, Record, Row
from adv_core.data.delimited import preview
from adv_core.data.notes import note
from adv_core.data.tables import TOP_LINES, are_names, has_usual_names, table_in
from adv_core.data.text import read_lines
from adv_core.errors import UserError

_PREFIX = "__label__"
_FIRST_LABELS = re.compile(r"\s*+(?:__label__\S++\s*+)++")
_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:|\[$')
_HEADER_LENGTH = 10_000  # characters
_IF_CSV = "If it is a CSV, give --config.data.format=csv."


def plain_lines(path: Path, columns: Columns, encoding: str) -> Iterator[Record]:
    """Every line, an empty one too, as the one required column.

    For a caller with an optional column, a `__label__x` at either end of a line is that column's
    value, and no part of the text.
    """
    return _line_records(read_lines(path, encoding), path, columns)


def _line_records(lines: Iterable[str], path: Path, columns: Columns) -> Iterator[Record]:
    for number, line in enumerate(lines, start=1):
        labels: list[str] = []
        if columns.optional and _PREFIX in line:
            line, labels = _without_labels(line)
            if len(labels) > 1 and any(columns.optional):
                note(f"{path} has lines with several labels. The first of each is used.")
        optional = [*labels[:1], *[""] * len(columns.optional)][: len(columns.optional)]
        yield Record((line, *optional), number)


def _without_labels(line: str) -> tuple[str, list[str]]:
    """A line's text and its labels.

    >>> _without_labels("__label__a __label__b so so"), _without_labels("so so __label__a")
    (('so so', ['a', 'b']), ('so so', ['a']))
    """
    if first := _FIRST_LABELS.match(line):
        return line[first.end() :], _LABEL.findall(first[0])
    if (label := _LABEL.search(line)) and _FIRST_LABELS.fullmatch(line, label.start()):
        return line[: label.start()].rstrip(), _LABEL.findall(line, label.start())
    return line, []


def presumed_lines(path: Path, columns: Columns, encoding: str) -> Iterator[Record]:
    """`plain_lines`, where nothing says that it is plain text: a table or JSON is refused.

    If the columns were chosen by number, lines with tabs are a table.
    """
    name = "Standard input" if str(path) == "-" else path
    lines = read_lines(path, encoding)
    if columns.numbered():
        top = []
        for line in itertools.islice(lines, TOP_LINES):
            top.append(line)
            if line.strip():
                break
        lines = itertools.chain(top, lines)
        if any("\t" in line for line in top):
            yield from table_in(lines, path, columns, "\t")
            return
        note(f"{name} starts with no tab, so it has no columns to choose by number. {_IF_CSV}")
    is_first, is_pipe = True, str(path) == "-" or not path.expanduser().is_file()
    for record in _line_records(lines, path, columns):
        if record.line <= TOP_LINES and (line := record.values[0][:_HEADER_LENGTH].strip()):
            if kind := _other_format(line, columns, is_first, is_pipe):
                raise UserError(
                    f"{name} looks like {kind.upper()} at line {record.line}, but has no name that "
                    f"says so. Give --config.data.format={kind}, or --config.data.format=lines to "
                    "read every line as text."
                )
            if is_first and is_pipe and any(_bare_names(line, mark) for mark in ",;|"):
                note(f"{name} starts with {line[:60]!r}, which is read as text. {_IF_CSV}")
            is_first = False
        yield record


def _other_format(line: str, columns: Columns, is_first: bool, is_pipe: bool) -> str:
    if is_first and _JSON.match(line):
        return "json"
    for separator in ",;|\t":
        row = preview([line], separator)[0]
        count = columns.count_named(row) if are_names(row) and not columns.numbered() else 0
        is_header = (count and (len(row) > 1 or is_pipe)) or has_usual_names(
            _bare_names(line, separator)
        )
        if count > 1 or (is_first and is_header):
            return "tsv" if separator == "\t" else "csv"
    return ""


def _bare_names(line: str, separator: str) -> Row:
    """A line's fields, if it could be a header: several names, with no space after a separator."""
    row = preview([line], separator)[0]
    return row if len(row) > 1 and are_names(row) and f"{separator} " not in line else []
