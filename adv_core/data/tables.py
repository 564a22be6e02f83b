"""Tables of rows, from delimited text or a sheet: finding the header, and taking the columns."""

import csv
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from adv_core.data.cache import note
from adv_core.data.columns import Columns, Positions, Record, Row, listed, matches
from adv_core.errors import UserError

SEPARATORS = "\t,;|"
TOP_LINES = 21  # a header may have 20 above it

_PREVIEW_LENGTH = 1_000_000  # characters of each of the top lines
_MAX_FIELD_LENGTH = 100_000_000  # characters
_QUOTING: dict[str, dict[str, Any]] = {  # by `data.quoting`
    "doubled": {"skipinitialspace": True},
    "backslash": {"escapechar": "\\"},
    "none": {"quoting": csv.QUOTE_NONE},
}
_NEEDS_QUOTING = re.compile(r'[",;\t\n]')
_NO_TEXT = re.compile(r"[-+.,\d\s]*")


class Layout(NamedTuple):
    """Where a table's columns are."""

    line: int  # the header's; 0 if there is none
    names: Row  # the header's cells, or "" for each column of a table without one
    positions: Positions
    separator: str = ""  # none for a sheet


def text_table(
    lines: Iterator[str], path: Path, columns: Columns, quoting: str, separators: str
) -> Iterator[Record]:
    """Yields the rows of a CSV or TSV file. Without a header, it may have one of `separators`."""
    top = list(itertools.islice(lines, 1))
    wanted = len(columns.required[0]) + sum(map(bool, columns.optional))
    if all(columns.count_named(row) < wanted for s in SEPARATORS for row in preview(top, s)):
        top += itertools.islice(lines, TOP_LINES - 1)  # else a pipe's rows need not wait
    # In a table of one column any separator fits, so the name's own is tried first.
    readings = {s: [preview([line], s)[0] for line in top] for s in separators + SEPARATORS}
    layout = find_header(readings, columns, path)
    if layout is None:
        separator, rows = _separator(top, separators, columns, path)
        layout = without_header(rows, columns, path)._replace(separator=separator)
    start = max(layout.line, 1)
    rest = itertools.chain(top[start - 1 :], lines)
    yield from take_columns(_read_rows(rest, layout.separator, quoting, path, start), layout, path)


def preview(lines: Iterable[str], separator: str) -> list[Row]:
    """Returns the rows in a table's first lines. It refuses nothing."""
    starts = (line[:_PREVIEW_LENGTH] for line in lines)
    return list(_parse(starts, separator, skipinitialspace=True))


def find_header(readings: Mapping[str, list[Row]], columns: Columns, path: Path) -> Layout | None:
    """Returns the first of the top rows that names the most columns, given them by separator."""
    layout, most = None, 0
    for separator, rows in readings.items():
        for index, row in enumerate(rows):
            count = columns.count_named(row)
            if columns.numbered() and not "".join(row).isdigit():  # but pandas numbers its columns
                continue
            if separator and any("\t" in cell.strip() for cell in row):  # then tabs divide it
                continue
            if count > most and (count > 1 or not _is_inside_a_table(rows, index, columns)):
                layout, most = Layout(index + 1, row, [], separator), count
    if layout is None:
        return None
    return layout._replace(positions=columns.positions(layout.names, path))


def _is_inside_a_table(rows: list[Row], index: int, columns: Columns) -> bool:
    """Whether a row with one wanted name, such as `text`, is a row under another header."""
    row = rows[index]
    alike = [one for one in rows[:index] if len(one) == len(row) and _filled(one) >= _filled(row)]
    if len(alike) < (2 if len(row) == 1 else 1):  # a title looks like a row of one column
        return False
    recurs = any(columns.count_named(one) for one in rows if one != row)
    return recurs or _filled(rows[index - 1]) > 0


def _separator(
    top: list[str], separators: str, columns: Columns, path: Path
) -> tuple[str, list[Row]]:
    """The separator of a table with no header, and its first rows. Only one may fit them all."""
    filled = [line for line in top if line.strip()]
    if "\t" in separators and all("\t" in line for line in filled):
        return "\t", [line.split("\t", 1000) for line in filled]
    fitting = {}
    for separator in separators.strip("\t"):
        rows = [row for row in _parse(filled, separator) if _filled(row)]
        # Programs write no space after a separator, so one that has it may be a sentence's own.
        is_prose = any(cell.startswith(" ") for row in rows for cell in row[1:])
        widths = set(map(len, rows[:-1] or rows))  # the last may be cut short in a quoted cell
        if len(widths) == 1 and widths != {1} and not is_prose:
            fitting[separator] = rows
    if len(fitting) == 1:
        return fitting.popitem()
    rows = preview(top, separators[0])
    if separators[0] == "\t" or columns.numbered() or max(map(len, rows)) == 1:
        return separators[0], rows
    raise columns.missing_from(max(rows[:3], key=_filled), path)


def without_header(top: list[Row], columns: Columns, path: Path) -> Layout:
    """Returns the layout of a table with no header: by the columns' numbers, or the task's rule."""
    rows = [row for row in top if _filled(row)]
    if not rows:
        return Layout(0, [], [0] * (len(columns.required[0]) + len(columns.optional)))
    first = next((row for row in rows if _filled(row) > 1), rows[0])
    positions = columns.numbered()
    if not positions and not any(matches(name, first) for name in columns.required[0]):
        positions = columns.headerless(rows)
    if not positions or any(index is not None and index >= len(first) for index in positions):
        raise columns.missing_from(first, path)
    cells = [first[index] for index in positions if index is not None]
    note(f"{path} is read without a header. Its first example is {listed(cells)}.")
    if _filled(first) > len(cells) and not columns.numbered():
        note(f"{path} has no header, so its third column is left out, and any later ones.")
    return Layout(0, [""] * len(first), positions)


def take_columns(rows: Iterable[tuple[int, Row]], layout: Layout, path: Path) -> Iterator[Record]:
    """Yields the wanted columns of numbered rows. Empty rows and the header are skipped."""
    names, width = layout.names, len(layout.names)
    needed = 1 + max(index for index in layout.positions if index is not None)
    if layout.separator != "\t":  # scripts omit a last tab, but among commas a line has broken
        needed = max([needed, *(index + 1 for index, name in enumerate(names) if name.strip())])
    for number, cells in rows:
        is_example = _filled(cells) or (cells and width == 1)  # there, a quoted empty cell is one
        if not is_example or number <= layout.line or (_filled(names) > 1 and cells == names):
            continue
        if len(cells) < needed or _filled(cells[width:]):
            raise UserError(
                f"{path}, line {number}, has {len(cells)} fields where {width} are expected. Put "
                "text that holds the separator or a line break in double quotes."
            )
        yield Record(tuple("" if i is None else cells[i] for i in layout.positions), number)


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _parse(lines: Iterable[str], separator: str, **dialect: Any) -> Any:
    """Returns the `csv` module's reader."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_LENGTH))
    # The module would end a row at a lone \r, which is white space here.
    ended = (line.replace("\r", " ") + "\n" for line in lines)
    return csv.reader(ended, delimiter=separator, **dialect)


def _read_rows(
    lines: Iterable[str], separator: str, quoting: str, name: object, number: int
) -> Iterator[tuple[int, Row]]:
    """Yields each row with its line's number, counted from `number`. A blank line has no cells."""
    if quoting == "auto" and separator == "\t":
        yield from _tab_rows(iter(lines), name, number)
        return
    lines, written = itertools.tee(lines)
    reader = _parse(lines, separator, strict=True, **_QUOTING.get(quoting, _QUOTING["doubled"]))
    start = number
    try:
        for cells in reader:
            raw = "".join(itertools.islice(written, number + reader.line_num - start))
            yield start, cells if raw.strip() else []
            start = number + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{name}, line {start}: {error}. A quoted field must end in a quotation mark, and one "
            'inside it is written twice (""). data.quoting=none reads all marks as text.'
        ) from None


def _tab_rows(lines: Iterator[str], name: object, start: int) -> Iterator[tuple[int, Row]]:
    """Spreadsheets quote a TSV's cells and scripts do not, so the whole file decides."""
    has_bare_text = False
    for number, line in enumerate(lines, start):
        if '"' in line:
            break
        has_bare_text = has_bare_text or not _NO_TEXT.fullmatch(line)
        yield number, line.replace("\r", " ").split("\t") if line.strip() else []
    else:
        return
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n") as rest:  # of a pipe too
        rest.writelines(f"{one}\n" for one in itertools.chain([line], lines))
        rest.seek(0)
        quoting = "none"
        if _is_a_spreadsheets((one[:-1] for one in rest), has_bare_text):
            quoting = "doubled"
            note(f"The quotation marks around {name}'s cells are removed. See data.quoting.")
        rest.seek(0)
        yield from _read_rows((one[:-1] for one in rest), "\t", quoting, name, number)


def _is_a_spreadsheets(lines: Iterator[str], has_bare_text: bool) -> bool:
    """Whether no bare cell holds a mark, and text is quoted always or else only where needed."""
    lines, written = itertools.tee(lines)
    has_needless_marks = False
    try:
        for cells in _parse(lines, "\t", strict=True):
            raw = "\n".join(itertools.islice(written, 1 + sum(c.count("\n") for c in cells)))
            position = 0
            for cell in cells:
                if raw.startswith('"', position):
                    position += cell.count('"') + 2
                    has_needless_marks |= cells != [""] and not _NEEDS_QUOTING.search(cell)
                elif '"' in cell:
                    return False
                else:
                    has_bare_text = has_bare_text or not _NO_TEXT.fullmatch(cell)
                position += len(cell) + 1
    except csv.Error:
        return False
    return not (has_bare_text and has_needless_marks)
