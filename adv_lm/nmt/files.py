"""The user's parallel text: a folder of files by split and language, or a table."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from adv_core.delimited import MOST_LINES_ABOVE_HEADER, SEPARATORS, read_rows, split_row
from adv_core.errors import UserError
from adv_core.text_files import SPLITS, read_lines, splits_named_in
from adv_lm.nmt.pairs import Pair

Languages = tuple[str, str]

_QUOTED = re.compile(r'"(.*)"')
_ROWS_THAT_SHOW_QUOTING = 20
_TABLES = (".tsv", ".csv")


class _Header(NamedTuple):
    line: int  # 0 if the table has none
    separator: str
    columns: tuple[int, int]  # of the source and the target
    width: int


def find_files(path: Path, languages: Languages) -> dict[str, tuple[Path, ...]]:
    """For each split that is there, its source and target files, or its one table."""
    if not path.is_dir():
        return {"train": (path,)}
    files = [file for file in sorted(path.iterdir()) if file.is_file() and file.name[0] != "."]
    if twice := [file for file in files if len(splits_named_in(file.name)) > 1]:
        raise UserError(f"{twice[0]} is named for two splits. Rename it.")
    found: dict[str, tuple[Path, ...]] = {}
    for split in SPLITS:
        own = [file for file in files if split in splits_named_in(file.name)]
        if any(_ending(file, languages) for file in own):
            found[split] = tuple(_the_file(own, kind.lower(), languages) for kind in languages)
        elif own:
            found[split] = (_the_file(own, "table", languages),)
    if "train" not in found:
        raise UserError(
            f"{path} has no training files. Name them train.{languages[0]} and "
            f"train.{languages[1]}, and any others valid.* and test.*."
        )
    return found


def read_pairs(files: tuple[Path, ...], languages: Languages, encoding: str) -> Iterator[Pair]:
    """The pairs in what `find_files` gave for a split."""
    if len(files) == 1:
        return _table(files[0], languages, encoding)
    source, target = files
    return aligned(read_lines(source, encoding), read_lines(target, encoding), source, target)


def aligned(
    sources: Iterable[str], targets: Iterable[str], source_name: object, target_name: object
) -> Iterator[Pair]:
    """Line i of one with line i of the other. Blank lines after the last pair do not count."""
    counts, blanks, is_unequal = [0, 0], 0, False
    for pair in itertools.zip_longest(sources, targets):
        counts = [count + (line is not None) for count, line in zip(counts, pair, strict=True)]
        if not any(line and line.strip() for line in pair):
            blanks += 1
        elif None in pair:
            is_unequal = True
        else:
            yield from [*[("", "")] * blanks, pair]
            blanks = 0
    if is_unequal:
        raise UserError(
            f"{source_name} has {counts[0]:,} lines, but {target_name} has {counts[1]:,}. "
            "Each line needs its translation on the same line of the other."
        )


def _ending(file: Path, languages: Languages) -> str:
    """The language that a name such as `train.de`, `train_de.txt` or `train.de-en.en.gz` is in."""
    name = file.name.lower().removesuffix(".gz")
    if name.endswith(_TABLES):
        return ""
    last = (re.search(rf"(^|[\W_]){re.escape(x.lower())}(\.txt)?$", name) and x for x in languages)
    first = (re.match(rf"{re.escape(x.lower())}[\W_]", name) and x for x in languages)
    return next(filter(None, itertools.chain(last, first)), "").lower()


def _the_file(files: list[Path], kind: str, languages: Languages) -> Path:
    matches = [
        file
        for file in files
        if _ending(file, languages) == kind
        or (kind == "table" and any(suffix in file.name.lower() for suffix in _TABLES))
    ]
    if len(matches) == 1:
        return matches[0]
    folder, listed = files[0].parent, ", ".join(file.name for file in matches or files)
    if matches:
        raise UserError(f"{folder} has several files for one split: {listed}. Keep one there.")
    raise UserError(
        f"{folder} has {listed}, but not a file ending in .{languages[0]} and one in "
        f".{languages[1]}. data.source and data.target name the two endings."
    )


def _table(path: Path, languages: Languages, encoding: str) -> Iterator[Pair]:
    """Sentences are full of commas, so only a header can name a separator other than the tab."""
    lines = read_lines(path, encoding)
    top = list(itertools.islice(lines, MOST_LINES_ABOVE_HEADER + 1))
    header = _header(top, languages)
    below = itertools.chain(top[header.line :], lines)
    if header.separator == "\t":
        yield from _tabbed(below, header, path, languages)
        return
    for _, cells in read_rows(below, header.separator, header.width, str(path), header.line):
        yield cells[header.columns[0]], cells[header.columns[1]]


def _tabbed(
    lines: Iterable[str], header: _Header, path: Path, languages: Languages
) -> Iterator[Pair]:
    """Tabs alone divide a row, and a quotation mark swallows nothing."""
    rows = ([cell.strip() for cell in line.split("\t")] for line in lines)
    top, columns = list(itertools.islice(rows, _ROWS_THAT_SHOW_QUOTING)), header.columns
    # R and some spreadsheets put every text in quotation marks, which are then no part of it.
    texts = (cell for cells in top for i, cell in enumerate(cells) if i in columns)
    is_quoted = all(map(_QUOTED.fullmatch, filter(None, texts)))
    for number, cells in enumerate(itertools.chain(top, rows), start=header.line + 1):
        if not any(cells):
            continue
        if len(cells) <= max(columns) or any(cells[header.width :]):
            raise UserError(
                f"Line {number} of {path} has {len(cells)} column{'s' * (len(cells) > 1)}, not "
                f"{header.width}. Give a source, a tab and its translation on each line, or a "
                f"header that names the columns {languages[0]} and {languages[1]}."
            )
        source, target = (_unquoted(cells[i]) if is_quoted else cells[i] for i in columns)
        yield source, target


def _unquoted(cell: str) -> str:
    match = _QUOTED.fullmatch(cell)
    return re.sub(r'["\\]"', '"', match[1]) if match else cell


def _header(top: list[str], languages: Languages) -> _Header:
    known = [[name.lower() for name in languages], ["source", "target"], ["src", "tgt"]]
    for number, line in enumerate(top, start=1):
        for separator in "\t" if "\t" in line else SEPARATORS:
            names = [cell.strip().lower() for cell in split_row(line, separator)]
            for source, target in known:
                if source in names and target in names:
                    columns = names.index(source), names.index(target)
                    return _Header(number, separator, columns, len(names))
    return _Header(0, "\t", (0, 1), 2)
