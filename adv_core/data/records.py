"""The one reader from a file to named columns. The file's name chooses the container."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ml_collections import ConfigDict

from adv_core.data import containers
from adv_core.data.columns import Columns, Record
from adv_core.data.delimited import SEPARATORS
from adv_core.data.tables import TOP_LINES, preview, text_table
from adv_core.data.text import ending, read_lines
from adv_core.errors import UserError, suggestion

_CONTAINERS = {
    "jsonl": containers.json_file,
    "json": containers.json_file,
    "parquet": containers.parquet,
    "xlsx": containers.workbook,
    "tmx": containers.tmx,
}
_SEPARATORS = {"csv": ",;|\t", "tsv": SEPARATORS}  # the likeliest first
_FORMATS = ("lines", *_SEPARATORS, *_CONTAINERS)
_OTHER_ENDINGS = {"tab": "tsv", "ndjson": "jsonl", "pq": "parquet", "xlsm": "xlsx"}
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:|\[$')
_LABELS = re.compile(r"^\s*+(?:__label__\S++\s*+)++|(?<=\S)(?:\s++__label__\S++)++\s*+$")


def format_of(path: Path) -> str:
    """Returns the format that a file's name says; "" for plain text."""
    name = ending(path).removeprefix(".")
    return name if name in _FORMATS[1:] else _OTHER_ENDINGS.get(name, "")


def read_records(path: Path, columns: Columns, data: ConfigDict) -> Iterator[Record]:
    """Yields the records of a file or of `-` (standard input), read under a config's `data` keys.

    A record has the required columns, and then the optional ones.
    """
    name = data.format.lower() or format_of(path)
    if name and name not in _FORMATS:
        choices, hint = ", ".join(_FORMATS), suggestion(name, _FORMATS)
        raise UserError(f"data.format must be {choices} or empty, not {data.format!r}.{hint}")
    if name in _CONTAINERS:
        return _CONTAINERS[name](path, columns, data)
    lines = read_lines(path, data.encoding)
    if name in _SEPARATORS or len(columns.required[0]) > 1 or (columns.numbered() and not name):
        # Plain text has several columns only where it has tabs: sentences are full of commas.
        return text_table(lines, path, columns, data.quoting, _SEPARATORS.get(name, "\t"))
    return _plain_lines(lines if name else _unless_a_table(lines, path, columns), columns)


def _plain_lines(lines: Iterable[str], columns: Columns) -> Iterator[Record]:
    """Every line is a record. Any optional column takes fastText's first `__label__x`."""
    for number, line in enumerate(lines, start=1):
        label = ""
        labels = columns.optional and "__label__" in line and _LABELS.search(line)
        if labels:
            line = line[: labels.start()] + line[labels.end() :]
            label = labels[0].split()[0].removeprefix("__label__")
        yield Record((line, label) if columns.optional else (line,), number)


def _unless_a_table(lines: Iterator[str], path: Path, columns: Columns) -> Iterator[str]:
    """Refuses JSON, or a header that names the wanted columns, under the name of plain text."""
    is_first = True
    for line in itertools.islice(lines, TOP_LINES):
        kinds = ["json"] if is_first and _JSON.match(line) else []
        for separator in SEPARATORS:
            (row,) = preview([line], separator)
            is_header = is_first and (len(row) > 1 or str(path) == "-") and ", " not in line
            if columns.count_named(row) > (0 if is_header else 1):
                kinds.append("tsv" if separator == "\t" else "csv")
        if kinds:
            raise UserError(
                f"{'Standard input' if str(path) == '-' else path} looks like {kinds[0].upper()}. "
                f"Give --config.data.format={kinds[0]}, or --config.data.format=lines for text."
            )
        is_first = is_first and not line.strip()
        yield line
    yield from lines
