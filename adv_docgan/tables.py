"""Reading documents from delimited tables, as spreadsheets and scripts save them."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from adv_core.errors import UserError

_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE_HEADER = 20
_LONGEST_FIELD = 100_000_000  # characters


class Columns(NamedTuple):
    """The names that the user gave. A file without them may still have `text` and `label`."""

    text: str
    label: str

    def find(self, names: Sequence[str], where: str) -> tuple[int, int | None]:
        """The places of the text and of any label among a file's column names."""
        text, label = (
            _place(names, self.text, "text", where),
            _place(names, self.label, "label", where),
        )
        if text is None:
            raise UserError(
                f"{where} has no column {self.text!r}. Its columns are {_listed(names)}. Choose "
                "with data.text_column and data.label_column."
            )
        return text, label if self.label else None


class Row(NamedTuple):
    """A row's document, and the line of the file that it starts on."""

    text: str
    label: str
    line: int


def read_table(
    lines: Iterable[str], name: str, columns: Columns, *, may_lack_header: bool = False
) -> Iterator[Row]:
    """The rows under the header, less empty ones. The separator is the one the header has.

    Args:
      lines: the file's lines.
      name: the file, for messages.
      columns: which columns to take.
      may_lack_header: if no header is found, read every row as a label and then a text.
    """
    lines = iter(lines)
    top = list(itertools.islice(lines, _MOST_LINES_ABOVE_HEADER + 1))
    if header := _find_header(top, columns):
        start, separator, names = header
    else:
        separator, names = _likeliest_row(top, first_separator=may_lack_header)
        start, names = 0, ([columns.label, columns.text] if may_lack_header else names)
    text, label = columns.find(names, name)
    for number, cells in _rows(itertools.chain(top[start:], lines), separator, name, start):
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{name}, line {number}, has {len(cells)} fields where {len(names)} are expected. "
                f"Put text that holds {separator!r} or a line break in double quotes."
            )
        yield Row(cells[text], "" if label is None else cells[label].strip(), number)


def _find_header(top: list[str], columns: Columns) -> tuple[int, str, list[str]] | None:
    """The number of lines down to the header, its separator and its names."""
    wanted = {_folded(columns.text), "text"}
    candidates = [
        (number, separator, names)
        for number, line in enumerate(top, start=1)
        for separator in _SEPARATORS
        if wanted & set(map(_folded, names := _split(line, separator)))
    ]
    if not candidates:
        return None
    # A title may read "Text" too, so a row that also names the label wins.
    with_label = [c for c in candidates if _folded(columns.label) in map(_folded, c[2])]
    number, separator, names = (with_label or candidates)[0]
    while not names[-1].strip():  # a spreadsheet's unused columns
        names.pop()
    return number, separator, names


def _likeliest_row(top: list[str], first_separator: bool) -> tuple[str, list[str]]:
    """In a file with no known header: the separator, and the first row that it splits."""
    for line in top:
        found = [s for s in _SEPARATORS if sum(bool(cell.strip()) for cell in _split(line, s)) > 1]
        if found:
            separator = (
                min(found, key=line.index) if first_separator else max(found, key=line.count)
            )
            return separator, _split(line, separator)
    return ",", [line for line in top if line.strip()][:1]


def _split(line: str, separator: str) -> list[str]:
    return next(_reader([line], separator, strict=False))


def _reader(lines: Iterable[str], separator: str, strict: bool) -> "csv._reader":  # type: ignore[name-defined]
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    # The csv module would end a row at a lone \r, which is white space here.
    lines = (line.replace("\r", " ") + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _rows(
    lines: Iterable[str], separator: str, name: str, above: int
) -> Iterator[tuple[int, list[str]]]:
    if separator == "\t":
        lines = _with_quotes_closed(lines)
    reader, number = _reader(lines, separator, strict=True), above + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield number, cells
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {number}: {error}. A quoted field must end in a quotation mark, and "
            'one inside it is written twice ("").'
        ) from None


def _with_quotes_closed(lines: Iterable[str]) -> Iterable[str]:
    """Spreadsheets quote a TSV's fields and scripts do not, so a quotation mark may be just text.

    If every line has as many tabs as the others, each is a row, and no mark may swallow the next.
    """
    lines = list(lines)
    if len({line.count("\t") for line in lines if line.strip()}) > 1:
        return lines
    return ("\t".join(map(_quoted, line.split("\t"))) for line in lines)


def _quoted(field: str) -> str:
    inner = field[1:-1]
    if field == f'"{inner}"' and '"' not in inner.replace('""', ""):
        return field
    return '"' + field.replace('"', '""') + '"'


def _place(names: Sequence[str], given: str, usual: str, where: str) -> int | None:
    for wanted in filter(None, (given, usual)):
        places = [place for place, name in enumerate(names) if _folded(name) == _folded(wanted)]
        if len(places) > 1:
            raise UserError(
                f"{where} has {len(places)} columns named {wanted!r}. Rename the others."
            )
        if places:
            return places[0]
    return None


def _folded(name: str) -> str:
    return name.strip().casefold()


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name.strip()[:30]) for name in names[:12]) or "none"
