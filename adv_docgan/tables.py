"""Reading documents from delimited tables, as spreadsheets and scripts save them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from adv_core.delimited import MOST_LINES_ABOVE_HEADER, SEPARATORS, read_rows, split_row
from adv_core.errors import UserError


class Columns(NamedTuple):
    """The names that the user gave. A file without them may still have `text` and `label`."""

    text: str
    label: str

    def find(self, names: Sequence[str], where: str) -> tuple[int, int | None]:
        """The places of the text and of any label among a file's column names."""
        text = _place(names, self.text, "text", where)
        label = _place(names, self.label, "label", where)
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
    top = list(itertools.islice(lines, MOST_LINES_ABOVE_HEADER + 1))
    if header := _find_header(top, columns):
        start, separator, names = header
    else:
        separator, names = _likeliest_row(top, first_separator=may_lack_header)
        start, names = 0, ([columns.label, columns.text] if may_lack_header else names)
    text, label = columns.find(names, name)
    below = itertools.chain(top[start:], lines)
    for number, cells in read_rows(below, separator, len(names), name, start):
        yield Row(cells[text], "" if label is None else cells[label].strip(), number)


def _find_header(top: list[str], columns: Columns) -> tuple[int, str, list[str]] | None:
    """The number of lines down to the header, its separator and its names."""
    wanted = {_folded(columns.text), "text"}
    candidates = [
        (number, separator, names)
        for number, line in enumerate(top, start=1)
        for separator in SEPARATORS
        if wanted & set(map(_folded, names := split_row(line, separator)))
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
        found = [
            s for s in SEPARATORS if sum(bool(cell.strip()) for cell in split_row(line, s)) > 1
        ]
        if found:
            separator = (
                min(found, key=line.index) if first_separator else max(found, key=line.count)
            )
            return separator, split_row(line, separator)
    return ",", [line for line in top if line.strip()][:1]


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
