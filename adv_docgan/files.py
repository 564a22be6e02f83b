"""Reading documents from the user's file or folder."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from adv_core.errors import UserError
from adv_core.text_files import normalise, read_lines, split_files, splits_named_in
from adv_docgan.tables import Columns, Row, read_table

_TABLES, _JSON_LINES = (".csv", ".tsv", ".tab"), (".jsonl", ".ndjson", ".json")
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet", ".pdf", ".docx", ".zip")
_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}


class Document(NamedTuple):
    """A text, with its label ("" for none), where it came from, and its split if it has one."""

    text: str
    label: str = ""
    source: str = ""
    split: str = ""


def read_documents(path: Path, data: ConfigDict) -> Iterator[Document]:
    """Every document at `path`, in order, read under a config's `data` keys."""
    if not path.is_dir():
        yield from _read_file(path, data)
    elif (files := label_files(path)) and not _has_training_file(path):
        yield from _read_label_folders(path, files, data.encoding)
    else:
        for split, file in split_files(path).items():
            yield from _read_file(file, data, split)


def label_files(folder: Path) -> list[Path]:
    """The files in a folder's subfolders, each of which is a label. Hidden ones are left out."""
    return [
        path
        for path in sorted(folder.glob("*/**/*"))
        if path.is_file()
        and not any(
            part.startswith(".") or part.lower() in _SYSTEM_FILES
            for part in path.relative_to(folder).parts
        )
    ]


def _has_training_file(folder: Path) -> bool:
    return any(
        path.is_file() and "train" in splits_named_in(path.name) for path in folder.glob("[!.]*")
    )


def _read_label_folders(folder: Path, files: list[Path], encoding: str) -> Iterator[Document]:
    """Reads `LABEL/FILE`, or `SPLIT/LABEL/FILE` if every subfolder is named for a split."""
    paths = [file.relative_to(folder) for file in files]
    splits = {path.parts[0]: splits_named_in(path.parts[0]) for path in paths}
    by_split = ["train"] in splits.values() and all(len(named) == 1 for named in splits.values())
    for path in paths:
        folders = [splits[path.parts[0]][0], *path.parts[1:-1]] if by_split else ["", *path.parts]
        split, label, *_ = *folders, ""
        text = "\n".join(read_lines(folder / path, encoding))
        yield Document(text, normalise(label), path.as_posix(), split)


def _read_file(path: Path, data: ConfigDict, split: str = "") -> Iterator[Document]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _NOT_TEXT:
        raise UserError(f"{path} is not a text file. Save it as CSV or JSON Lines.")
    lines, columns = read_lines(path, data.encoding), Columns(data.text_column, data.label_column)
    rows: Iterable[Row]
    if suffix in _TABLES:
        rows = read_table(lines, str(path), columns, may_lack_header=bool(split))
    elif suffix in _JSON_LINES:
        rows = _read_json_lines(lines, str(path), columns)
    else:
        rows = (Row(line, "", number) for number, line in enumerate(lines, start=1))
    return (Document(row.text, row.label, f"{path.name}:{row.line}", split) for row in rows)


def _read_json_lines(lines: Iterable[str], name: str, columns: Columns) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        where = f"{name}, line {number},"
        try:
            record = json.loads(line, strict=False)
            names, values = list(record.keys()), list(record.values())
        except (ValueError, AttributeError):
            raise UserError(f"{where} is not a JSON object. Give one object a line.") from None
        text, label = columns.find(names, where)
        cells = [values[text], None if label is None else values[label]]
        if any(isinstance(cell, list | dict) for cell in cells):
            raise UserError(f"{where} has a list or an object where a text or a label should be.")
        texts = ["" if cell is None else _whole_characters(str(cell)) for cell in cells]
        yield Row(texts[0], texts[1].strip(), number)


def _whole_characters(text: str) -> str:
    """JSON's escapes can hide decomposed letters, and half of a surrogate pair, from the reader."""
    return normalise(text.encode(errors="replace").decode())
