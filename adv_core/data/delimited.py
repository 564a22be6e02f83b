"""The rows of CSV and its kin, as spreadsheets and scripts save them."""

import csv
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from adv_core.data.cache import note
from adv_core.data.columns import Row
from adv_core.errors import UserError

SEPARATORS = "\t,;|"

_MAX_FIELD_LENGTH = 100_000_000  # characters
_QUOTING: dict[str, dict[str, Any]] = {  # by `data.quoting`
    "doubled": {"skipinitialspace": True},
    "backslash": {"escapechar": "\\"},
    "none": {"quoting": csv.QUOTE_NONE},
}
_NEEDS_QUOTING = re.compile(r'[",;\t\n]')
_NO_TEXT = re.compile(r"[-+.,\d\s]*")


def parse(lines: Iterable[str], separator: str, **dialect: Any) -> Any:
    """Returns the `csv` module's reader."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_LENGTH))
    # The module would end a row at a lone \r, which is white space here.
    ended = (line.replace("\r", " ") + "\n" for line in lines)
    return csv.reader(ended, delimiter=separator, **dialect)


def read_rows(
    lines: Iterable[str], separator: str, quoting: str, name: object, number: int
) -> Iterator[tuple[int, Row]]:
    """Yields each row with its line's number, counted from `number`. A blank line has no cells."""
    if quoting == "auto" and separator == "\t":
        yield from _tab_rows(iter(lines), name, number)
        return
    lines, written = itertools.tee(lines)
    reader = parse(lines, separator, strict=True, **_QUOTING.get(quoting, _QUOTING["doubled"]))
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
        yield from read_rows((one[:-1] for one in rest), "\t", quoting, name, number)


def _is_a_spreadsheets(lines: Iterator[str], has_bare_text: bool) -> bool:
    """Whether no bare cell holds a mark, and text is quoted always or else only where needed."""
    lines, written = itertools.tee(lines)
    has_needless_marks = False
    try:
        for cells in parse(lines, "\t", strict=True):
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
