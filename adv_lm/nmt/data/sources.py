"""Sentence pairs: how they are read from each kind of source, and how they are stored."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core.data import folders
from adv_core.data.columns import Columns, Positions, Row
from adv_core.data.records import format_of, read_records
from adv_core.data.sources import Loader, Source
from adv_core.data.text import read_lines, unpacked_name
from adv_core.data.tfds import read_splits
from adv_core.errors import UserError
from adv_lm.nmt.data.corpora import CORPORA, LANGUAGES, sample_pairs
from adv_lm.nmt.data.pairs import Pair, Pairs, aligned
from adv_lm.tokenizers.subwords import plain_spaces

Splits = Mapping[str, Iterable[Any]]  # each split's sources and targets
Languages = tuple[str, str]
Files = tuple[Path, ...]  # a source file and its target file, or a table, or a table's shards


def load_pairs(data: ConfigDict, data_dir: Path | None) -> Pairs:
    """The three splits, from the cache if they have been read before."""
    return Pairs.load(PairLoader(data).load(data_dir))


def has_plain_spaces(data: ConfigDict) -> bool:
    """Whether targets lose their typographic spaces, as the named corpora's did when scored."""
    return data.spaces == "plain" or (not data.path and data.name in CORPORA)


class PairLoader(Loader[Splits]):
    """Stores sentence pairs as `Pairs`."""

    kind = "pairs"
    keys = ("columns", "source", "target", "hold_out", "spaces")
    corpora = CORPORA

    def __init__(self, data: ConfigDict) -> None:
        super().__init__(data)
        self._languages = data.source, data.target
        is_built_in = not data.path and data.name in ("", *CORPORA)
        if is_built_in and set(self._languages) != set(LANGUAGES):
            raise UserError(
                f"{data.name or 'The sample'} has the languages de and en, not {data.source} and "
                f"{data.target}. Your own files go in data.path."
            )

    def from_path(self, path: Path) -> Source[Splits]:
        found = find_files(path, self._languages)
        return Source(
            name=str(path),
            files=[file for files in found.values() for file in files],
            read=lambda: read_files(found, self.data),
            settings={split: [file.name for file in files] for split, files in found.items()},
        )

    def sample(self) -> Source[Splits]:
        pairs = [pair if self._languages == LANGUAGES else pair[::-1] for pair in sample_pairs()]
        return Source("The sample", [], lambda: {"train": pairs}, settings=pairs)

    def read_tfds(self, builder: Any) -> Splits:
        return read_splits(builder, self._languages, "data.source and data.target")

    def examples(self, data_dir: Path | None, split: str) -> Iterator[dict[str, str]]:
        for source, target in Pairs.load(self.load(data_dir)).read(split):
            yield {"source": source, "target": target}

    def write(self, source: Source[Splits], folder: Path) -> None:
        splits = source.read()
        if has_plain_spaces(self.data):
            splits = {split: map(_with_plain_target, pairs) for split, pairs in splits.items()}
        Pairs.write(folder, splits, source.name, self.data.hold_out)


def _with_plain_target(pair: Pair) -> Pair:
    source, target = pair
    return source, plain_spaces(target)


def find_files(path: Path, languages: Languages) -> dict[str, Files]:
    """For each split that is there, its source and target files, or its table."""
    if not path.is_dir():
        return {"train": _with_sibling(path, languages)}
    files = folders.listing(path)
    roots = folders.named_splits(path, files)
    if not any("train" in splits for splits in roots.values()):
        named = {file for splits in roots.values() for own in splits.values() for file in own}
        unnamed = [file for file in files if file not in named]
        roots.setdefault(path, {})["train"] = _training_files(path, unnamed, languages)
    _, splits = folders.training_root(path, roots)
    found = {split: _pair_or_table(own, languages) for split, own in splits.items()}
    used = {file for own in found.values() for file in own}
    unused = [file for file in files if file not in used and _may_hold_pairs(file, languages)]
    folders.note_left_out(unused, path, "as not the train, valid or test files")
    return found


def _training_files(folder: Path, unnamed: list[Path], languages: Languages) -> list[Path]:
    """Of the files that are named for no split, the folder's own, or else its subfolders'."""
    for files in ([file for file in unnamed if file.parent == folder], unnamed):
        if any(_may_hold_pairs(file, languages) for file in files):
            return files
    raise UserError(
        f"{folder} has no training files. Name them train.{languages[0]} and "
        f"train.{languages[1]}, and any others valid.* and test.*. data.source and "
        "data.target name the two endings."
    )


def _may_hold_pairs(file: Path, languages: Languages) -> bool:
    return bool(_ending(file, languages) or format_of(file))


def read_files(found: Mapping[str, Files], data: ConfigDict) -> dict[str, Iterator[Pair]]:
    """Each split's pairs, from what `find_files` gave, read under a config's `data` keys."""
    return {split: _read(files, data) for split, files in found.items()}


def read_input(path: Path, data: ConfigDict) -> Iterator[str]:
    """One sentence for each line or record of a command's `--input`, as it arrives."""
    chosen = _chosen(data.columns)
    names = chosen[:1] or (data.source, "source", "src", "text")
    columns = Columns(
        required=[(name,) for name in names],
        advice=(
            "Choose with data.columns: by name or, if there is no header, by number. "
            "data.format=lines reads every line as text."
        ),
        headerless=lambda rows: (0,) if _first_two(rows) else None,
    )
    for (text,), _ in read_records(path, columns, data):
        yield text.replace("\n", " ")


def read_input_pairs(path: Path, data: ConfigDict) -> Iterator[Pair]:
    """The pairs of a command's `--input`: a table, or one of two files named by language."""
    return _read(_with_sibling(path, (data.source, data.target)), data)


def _read(files: Files, data: ConfigDict) -> Iterator[Pair]:
    languages = data.source, data.target
    if len(files) == 2 and all(_ending(file, languages) for file in files):
        sources, targets = (read_lines(file, data.encoding) for file in files)
        return aligned(sources, targets, *files)
    columns = _columns(languages, data.columns)
    records = (record for file in files for record in read_records(file, columns, data))
    return ((source, target) for (source, target), _ in records)


def _ending(file: Path, languages: Languages) -> str:
    """The language that a name such as `train.de`, `train_de.txt` or `train.de-en.en.gz` is in."""
    if format_of(file):
        return ""
    name = unpacked_name(file)
    for pattern in (r"(^|[\W_]){}(\.txt)?$", r"^{}[\W_]"):
        for language in map(str.lower, languages):
            if re.search(pattern.format(re.escape(language)), name):
                return language
    return ""


def _with_sibling(file: Path, languages: Languages) -> Files:
    """Both files, given one such as `Name.de-en.de` that has the other beside it."""
    match = re.fullmatch(r"(.+\.)([\w-]+?)(\.gz|\.bz2|\.xz|\.zst)?", file.name)
    if match:
        both = tuple(file.with_name(f"{match[1]}{one}{match[3] or ''}") for one in languages)
        if file in both and all(map(Path.is_file, both)):
            return both
    return (file,)


def _pair_or_table(files: list[Path], languages: Languages) -> Files:
    """Which of a split's files to read."""
    if any(_ending(file, languages) for file in files):
        sides = [[f for f in files if _ending(f, languages) == one.lower()] for one in languages]
        return tuple(_the_file(side, files, languages) for side in sides)
    tables = (
        [file for file in files if re.search(r"\.[ct]sv", file.name.lower())]
        or [file for file in files if format_of(file)]
        or [file for file in files if unpacked_name(file).endswith(".txt") and len(files) == 1]
    )
    return tuple(tables) if folders.are_shards(tables) else (_the_file(tables, files, languages),)


def _the_file(matches: list[Path], files: list[Path], languages: Languages) -> Path:
    if len(matches) == 1:
        return matches[0]
    folder, listed = files[0].parent, ", ".join(file.name for file in matches or files)
    if matches:
        raise UserError(f"{folder} has several files for one split: {listed}. Keep one there.")
    raise UserError(
        f"{folder} has {listed}, but not a file ending in .{languages[0]} and one in "
        f".{languages[1]}. data.source and data.target name the two endings."
    )


def _chosen(key: object) -> tuple[str, ...]:
    return tuple(map(str.strip, str(key).split(","))) if key else ()


def _columns(languages: Languages, key: str) -> Columns:
    chosen = _chosen(key)
    if len(chosen) not in (0, 2):
        raise UserError(f"data.columns takes a source and a target, such as 2,1, not {key!r}.")
    return Columns(
        required=[chosen] if chosen else [languages, ("source", "target"), ("src", "tgt")],
        advice=(
            "Give a source, a tab and its translation on each line. Or name the languages with "
            "data.source and data.target, or the two columns with data.columns: by name or, if "
            "there is no header, by number, such as 2,1."
        ),
        headerless=lambda rows: None if chosen else _first_two(rows),
    )


def _first_two(rows: list[Row]) -> Positions | None:
    """The first two columns, unless there are more, and one of the two is of ids such as `s17`."""
    for column in list(zip(*rows, strict=False))[:2]:
        if len(rows[0]) > 2 and all(re.fullmatch(r"\S*\d\S*", cell.strip()) for cell in column):
            return None
    return (0, 1)
