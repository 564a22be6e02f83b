"""The one reader from a file to named columns. Its name chooses the format, and so the library."""

import dataclasses
import functools
import io
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from lxml import etree
from ml_collections import ConfigDict

from adv_core.data import tables, text
from adv_core.data.cache import note
from adv_core.data.columns import Columns, Record
from adv_core.errors import UserError, suggestion

_SEPARATORS = {"csv": ",;|\t", "tsv": tables.SEPARATORS}  # the likeliest first
_JSON_FORMATS = ("jsonl", "json")
_OTHER_ENDINGS = {"tab": "tsv", "ndjson": "jsonl", "pq": "parquet", "xlsm": "xlsx"}
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:|\[$')
_LABELS = re.compile(r"^\s*+(?:__label__\S++\s*+)++|(?<=\S)(?:\s++__label__\S++)++\s*+$")
_HUB_PAIR = "translation."  # a field whose languages are columns of their own
_MAX_HELD_BYTES = 2**30  # of what is unpacked whole
_MAX_SHEET_ROWS = 2**20  # Excel's own limit
_XML_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_NO_TEXT = (etree.Comment, etree.PI, "{*}bpt", "{*}ept", "{*}it", "{*}ph", "{*}ut")  # in TMX


def format_of(path: Path) -> str:
    """Returns the format that a file's name says; "" for plain text."""
    name = text.ending(path).removeprefix(".")
    return name if name in _FORMATS[1:] else _OTHER_ENDINGS.get(name, "")


def format_under(path: Path, data: ConfigDict) -> str:
    """Returns the format that a file is read in: `data.format`, or else `format_of`."""
    return data.format.lower() or format_of(path)


def read_records(
    path: Path, columns: Columns, data: ConfigDict, span: text.Span = text.WHOLE
) -> Iterator[Record]:
    """Yields the records of a file or of `-` (standard input), read under a config's `data` keys.

    A record has the required columns, and then the optional ones. A `span` is for a file that
    `has_a_record_a_line`.
    """
    name = format_under(path, data)
    if name and name not in _FORMATS:
        choices, hint = ", ".join(_FORMATS), suggestion(name, _FORMATS)
        raise UserError(f"data.format must be {choices} or empty, not {data.format!r}.{hint}")
    if span.start:  # what a file's top says of it has been checked, and told, with its first span
        columns = dataclasses.replace(columns, hint="")
    if name in _JSON_FORMATS:
        return _json_file(path, columns, data, span)
    if name in _CONTAINERS:
        return _CONTAINERS[name](path, columns, data)
    lines = text.read_lines(path, data.encoding, span)
    if _is_delimited(name, columns):
        # Plain text has several columns only where it has tabs: sentences are full of commas.
        return tables.text_table(lines, path, columns, data.quoting, _SEPARATORS.get(name, "\t"))
    if not (name or span.start):
        lines = _unless_a_table(lines, path, columns)
    return _plain_lines(lines, columns, span.first_line)


def has_a_record_a_line(path: Path, columns: Columns, data: ConfigDict) -> bool:
    """Returns whether a file can be read from any line on: plain text or JSON Lines, unpacked."""
    name = format_under(path, data)
    if text.is_compressed(path) or not re.fullmatch("utf.?8(.sig)?", data.encoding.lower()):
        return False
    if name in _JSON_FORMATS:
        first = next(filter(str.strip, text.read_lines(path)), "")
        return not first.lstrip().startswith("[")
    return is_plain_text(path, columns, data)


def is_plain_text(path: Path, columns: Columns, data: ConfigDict) -> bool:
    """Returns whether each of a file's lines is read whole, as a record's only column."""
    name = format_under(path, data)
    return name in ("", "lines") and not _is_delimited(name, columns)


def _is_delimited(name: str, columns: Columns) -> bool:
    is_numbered = bool(columns.numbered()) and not name
    return name in _SEPARATORS or len(columns.required[0]) > 1 or is_numbered


def has_columns(path: Path, columns: Columns, data: ConfigDict) -> bool:
    """Returns whether a file's first record can be read under these columns."""
    try:
        return next(read_records(path, columns, data), None) is not None
    except UserError:
        return False


def _plain_lines(lines: Iterable[str], columns: Columns, first: int) -> Iterator[Record]:
    """Every line is a record. The first optional column takes fastText's first `__label__x`."""
    absent = [""] * (len(columns.optional) - 1)
    for number, line in enumerate(lines, first):
        label = ""
        labels = columns.optional and "__label__" in line and _LABELS.search(line)
        if labels:
            line = line[: labels.start()] + line[labels.end() :]
            label = labels[0].split()[0].removeprefix("__label__")
        yield Record((line, label, *absent) if columns.optional else (line,), number)


def _unless_a_table(lines: Iterator[str], path: Path, columns: Columns) -> Iterator[str]:
    """Refuses JSON, or a header that names the wanted columns, under the name of plain text."""
    is_first = True
    for line in itertools.islice(lines, tables.TOP_LINES):
        kinds = ["json"] if is_first and _JSON.match(line) else []
        for separator in tables.SEPARATORS:
            (row,) = tables.preview([line], separator)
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


def _json_file(path: Path, columns: Columns, data: ConfigDict, span: text.Span) -> Iterator[Record]:
    """Yields the records of JSON Lines, or of one array. A bare string is a record's one column."""
    positions = functools.lru_cache(64)(lambda names: columns.positions(names, where))
    for unit, number, value in _json_values(path, data.encoding, span):
        where = f"{path}, {unit} {number},"
        if isinstance(value, str):
            value = {columns.required[0][0]: value}
        if not isinstance(value, dict):
            raise UserError(f"{where} is not a JSON object.")
        fields = dict(value)
        for key, nested in value.items():
            if isinstance(nested, dict):
                fields = {f"{key}.{x}".removeprefix(_HUB_PAIR): nested[x] for x in nested} | fields
        cells, wanted = list(fields.values()), positions(tuple(fields))
        yield _record([None if i is None else cells[i] for i in wanted], number, path, columns)
        if columns.hint:  # only the first record's columns get a note
            columns = dataclasses.replace(columns, hint="")


def _json_values(path: Path, encoding: str, span: text.Span) -> Iterator[tuple[str, int, Any]]:
    lines, is_first = text.read_lines(path, encoding, span), True
    try:
        for number, line in enumerate(lines, span.first_line):
            if is_first and line.lstrip().startswith("["):
                rest, cure = itertools.chain([line], lines), "Save it as JSON Lines."
                whole = text.join_lines(rest, text.MAX_LINE_LENGTH, path, cure)
                for index, value in enumerate(json.loads(whole, strict=False), start=1):
                    yield "record", index, value
            elif line.strip():
                is_first = False
                yield "line", number, json.loads(line, strict=False)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(
            f"{path}, from line {number}, is not JSON ({error}). Give one object a line, or one "
            "array of objects."
        ) from None


def _parquet(path: Path, columns: Columns, data: ConfigDict) -> Iterator[Record]:
    """Yields the rows of a Parquet file. Only the wanted columns are unpacked."""
    import pyarrow.parquet  # slow to import

    with text.open_bytes(path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(_seekable(stream, path), pre_buffer=False)
            paths = file.schema_arrow.empty_table().flatten().column_names
            names = [one.removeprefix(_HUB_PAIR) for one in paths]
            wanted = [None if i is None else paths[i] for i in columns.positions(names, path)]
            numbers = itertools.count(1)
            for batch in file.iter_batches(64, columns=list(filter(None, wanted))):
                for row in pyarrow.table(batch).flatten().to_pylist():
                    cells = map(row.get, wanted)
                    decoded = [x.decode(data.encoding) if type(x) is bytes else x for x in cells]
                    yield _record(decoded, next(numbers), path, columns)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise UserError(f"Cannot read {path} as Parquet: {error}") from None


def _workbook(path: Path, columns: Columns, data: ConfigDict) -> Iterator[Record]:
    """Yields the rows of the first visible sheet. A formula gives its saved value."""
    rows = _sheet_rows(path)
    while rows and not any(rows[-1]):
        rows.pop()
    ends = (number for row in rows[: tables.TOP_LINES] for number, x in enumerate(row, 1) if x)
    width = max(ends, default=0)  # a sheet's cells cannot slip, so one past that is only a remark
    rows = [(row + [""] * width)[:width] for row in rows]
    top = rows[: tables.TOP_LINES]
    layout = tables.find_header({"": top}, columns, path)
    layout = layout or tables.without_header(top, columns, path)
    return tables.take_columns(enumerate(rows, start=1), layout, path)


def _sheet_rows(path: Path) -> list[list[str]]:
    import openpyxl  # slow to import
    from openpyxl.utils.escape import unescape

    with text.open_bytes(path) as stream, warnings.catch_warnings(action="ignore"):  # on styles
        file = _seekable(stream, path)
        try:
            members = zipfile.ZipFile(file).infolist()
            size = sum(member.file_size for member in members)
            _check_size(size, path)
            text.check_expansion(sum(member.compress_size for member in members), size, path)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            sheet, *others = (one for one in book.worksheets if one.sheet_state == "visible")
            sheet.reset_dimensions()  # some programs write wrong ones
            rows = itertools.islice(sheet.iter_rows(values_only=True), _MAX_SHEET_ROWS)
            if others:
                note(f"Only the first sheet of {path}, {sheet.title!r}, is read.")
            unescaped = ([x if x is None else unescape(str(x)) for x in row] for row in rows)
            return [list(map(text.as_text, row)) for row in unescaped]
        except (zipfile.BadZipFile, SyntaxError, LookupError, ValueError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"Cannot read {path} as an Excel workbook: {cause}") from None


def _tmx(path: Path, columns: Columns, data: ConfigDict) -> Iterator[Record]:
    """Yields the translation units that have the wanted languages. XML names its own encoding."""
    lacking, kept = [], 0
    for line, segments in _translation_units(path):
        languages, texts = list(segments), list(segments.values())
        if columns.count_named(languages):
            yield _record(
                [texts[i or 0] for i in columns.positions(languages, path)], line, path, columns
            )
            kept += 1
        else:
            lacking.append(languages)
    if not kept:
        raise columns.missing_from(list(dict.fromkeys(itertools.chain(*lacking))), path)
    if lacking:
        note(f"Left out of {path}, for lack of a wanted language: {len(lacking):,} of its units.")


def _translation_units(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    with text.open_bytes(path) as stream:
        try:
            for _, unit in etree.iterparse(stream, tag="{*}tu", resolve_entities=False):
                for entity in unit.iter(etree.Entity):
                    raise UserError(f"{path} has the entity {entity.text}. Write its text instead.")
                etree.strip_elements(unit, *_NO_TEXT, with_tail=False)
                segments: dict[str, str] = {}
                for segment in unit.iterfind("{*}tuv/{*}seg"):
                    variant = segment.getparent()
                    language = variant.get(_XML_LANGUAGE) or variant.get("lang", "")
                    segments.setdefault(language, "".join(segment.itertext()))
                yield unit.sourceline, segments
                unit.clear()
        except etree.XMLSyntaxError as error:
            raise UserError(f"Cannot read {path} as TMX: {' '.join(error.msg.split())}.") from None


def _record(cells: list[Any], number: int, path: Path, columns: Columns) -> Record:
    refused = dict if columns.takes_lists else list | dict
    if any(isinstance(cell, refused) for cell in cells):
        raise UserError(f"{path}, record {number}, has a list or an object where a text should be.")
    return Record(tuple(x if isinstance(x, list) else text.as_text(x) for x in cells), number)


def _seekable(stream: IO[bytes], path: Path) -> IO[bytes]:
    """A format with its index at the end is held in memory, if it is compressed or piped."""
    if stream.seekable():
        return stream
    content = stream.read(_MAX_HELD_BYTES + 1)
    _check_size(len(content), path)
    return io.BytesIO(content)


def _check_size(size: int, path: Path) -> None:
    if size > _MAX_HELD_BYTES:
        raise UserError(f"{path} unpacks to over {_MAX_HELD_BYTES:,} bytes. Save it as CSV.")


_CONTAINERS = {"parquet": _parquet, "xlsx": _workbook, "tmx": _tmx}
_FORMATS = ("lines", *_SEPARATORS, *_JSON_FORMATS, *_CONTAINERS)
