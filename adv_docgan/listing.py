"""Documents as the commands show them: in JSON, or in a table for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from adv_core.errors import UserError
from adv_core.own_files import PathLike, is_stream, writing
from adv_docgan.data.collection import Collection

_FORMULA = re.compile(r"(?![-+]\d+\Z)\s*[-+=@]")  # its start; a signed number is none
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_MAX_SHEET_ROWS = 2**20  # Excel's own limit


class Listing(NamedTuple):
    """What is shown of each document. `ids` and `snippets` are empty if there are none."""

    sources: Sequence[str]
    ids: Sequence[str]
    labels: Sequence[str]
    snippets: Sequence[str]

    @classmethod
    def of(cls, collection: Collection) -> "Listing":
        """The listing of a collection that is at hand."""
        ids = collection.ids if any(collection.ids) else ()
        return cls(collection.sources, ids, collection.labels, collection.snippets)

    def columns(self) -> list[str]:
        """Returns the keys of an `entry`."""
        return ["source", "id", "label", "text"] if self.ids else ["source", "label", "text"]

    def name(self, row: int) -> dict[str, Any]:
        """Returns a document's source, and its id if there are ids."""
        given_id = {"id": self.ids[row] or None} if self.ids else {}
        return {"source": self.sources[row], **given_id}

    def entry(self, row: int) -> dict[str, Any]:
        """Returns its `name`, its label and the start of its text."""
        text = self.snippets[row] if self.snippets else None
        return {**self.name(row), "label": self.labels[row] or None, "text": text}


def check_table_name(output: PathLike) -> None:
    """Refuses a name that says neither of `write_table`'s formats. A stream gets CSV."""
    if Path(output).suffix.lower() not in (".csv", ".xlsx") and not is_stream(output):
        raise UserError(f"--output must end in .csv or .xlsx, not {Path(output).name}.")


def write_table(output: PathLike, header: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Writes the rows' values under `header`, so that a spreadsheet takes no text for a formula."""
    table = [header, *([row[column] for column in header] for row in rows)]
    write = _write_workbook if Path(output).suffix.lower() == ".xlsx" else _write_csv
    with writing(output) as file:
        write(table, file)


def _write_csv(table: Sequence[Sequence[Any]], file: IO[bytes]) -> None:
    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in table)
    file.write(text.getvalue().encode(errors="replace"))


def _write_workbook(table: Sequence[Sequence[Any]], file: IO[bytes]) -> None:
    import openpyxl  # slow to import

    if len(table) > _MAX_SHEET_ROWS:
        raise UserError(f"A sheet holds at most {_MAX_SHEET_ROWS:,} rows. Write a .csv file.")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("documents")

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = openpyxl.cell.WriteOnlyCell(sheet, _NOT_IN_XML.sub(" ", value))
        text.data_type = "s"  # openpyxl would take "=1+1" for a formula
        return text

    for row in table:
        sheet.append([cell(value) for value in row])
    book.save(file)
