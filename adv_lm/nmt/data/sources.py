"""Sentence pairs: how they are read from each kind of source, and how they are stored."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core.data import folders, shards
from adv_core.data.columns import Columns, Positions, Row
from adv_core.data.records import format_of, read_records
from adv_core.data.sources import Loader, Source
from adv_core.data.text import ending, read_lines, unpacked_name
from adv_core.data.tfds import read_splits
from adv_core.errors import UserError
from adv_lm.nmt.data.corpora import CORPORA, LANGUAGES, sample_pairs
from adv_lm.nmt.data.pairs import Pair, Pairs, aligned
from adv_lm.tokenizers.subwords import plain_spaces, tidy

Splits = Mapping[str, Iterable[Any]]  # each split's sources and targets
Languages = tuple[str, str]
Files = tuple[Path, ...]  # source files, each before its target file; or else tables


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
        return Source.of_splits(path, find_files(path, self._languages), read_pairs, self.data)

    def sample(self) -> Source[Splits]:
        pairs = [pair if self._languages == LANGUAGES else pair[::-1] for pair in sample_pairs()]
        return Source("The sample", [], lambda: {"train": pairs}, settings=pairs)

    def read_tfds(self, builder: Any) -> Splits:
        return read_splits(builder, self._languages, "data.source and data.target")

    def examples(self, data_dir: Path | None, split: str) -> Iterator[dict[str, str]]:
        for source, target in Pairs.load(self.load(data_dir)).read(split):
            yield {"source": source, "target": target}

    def write(self, source: Source[Splits], folder: Path) -> None:
        tidy_target = plain_spaces if has_plain_spaces(self.data) else tidy
        Pairs.write(folder, source.read(), source.name, self.data.hold_out, tidy_target)


def find_files(path: Path, languages: Languages) -> dict[str, Files]:
    """For each split that is there, its source and target files, or its table."""
    if not folders.has_files(path):
        return {"train": _with_sibling(path, languages)}
    is_glob, files, path = folders.is_glob(path), folders.listing(path), folders.top_folder(path)
    if is_glob:
        files = sorted({own for file in files for own in _with_sibling(file, languages)})
    likely = [file for file in files if is_glob or _language(file, languages) or format_of(file)]
    roots = folders.named_splits(path, files)
    if not any("train" in splits for splits in roots.values()):
        # Then those that are named for no split train: the folder's own, or else its subfolders'.
        named = {file for splits in roots.values() for own in splits.values() for file in own}
        unnamed = [file for file in likely if file not in named]
        at_the_top = [file for file in unnamed if file.parent == path]
        roots.setdefault(path, {})["train"] = unnamed if is_glob else at_the_top or unnamed
    root, splits = folders.training_root(path, roots)
    found = {
        split: _pairs_or_tables(own, languages, root, split, is_glob)
        for split, own in splits.items()
    }
    used = {file for own in found.values() for file in own}
    unused = [file for file in likely if file not in used]
    folders.note_left_out(unused, path, "as not the train, valid or test files")
    return found


def _pairs_or_tables(
    files: list[Path], languages: Languages, folder: Path, split: str, is_glob: bool
) -> Files:
    """Which of a split's files to read: those of the two languages, or else tables.

    There may be several of each if they are shards, or if a glob has chosen them.
    """
    sides = [[file for file in files if _language(file, languages) == one] for one in languages]
    if not any(sides):
        texts = [file for file in files if ending(file) == ".txt"]
        tables = (
            [file for file in files if re.search(r"\.[ct]sv", file.name.lower())]
            or [file for file in files if format_of(file)]
            or (texts if texts == files and folders.are_shards(texts, split) else [])
        )
        sides = [files if is_glob else tables]
    for side in sides:
        if not side:
            raise UserError(
                f"{folder} has no {split} table, and not both {split}.{languages[0]} and "
                f"{split}.{languages[1]}. data.source and data.target name the two endings."
            )
        if not (is_glob or folders.are_shards(side, split)):
            listed = ", ".join(file.name for file in side[:12])
            raise UserError(
                f"{folder} has several files for one split: {listed}. Keep one there, or choose "
                "them with a glob."
            )
    if len(sides) == 1 or len(sides[0]) == len(sides[1]) == 1:
        return tuple(file for side in sides for file in side)
    return _side_by_side(sides, languages)


def _side_by_side(sides: list[list[Path]], languages: Languages) -> Files:
    """Each source file and then its target file, whose name differs only in the language."""
    either = "|".join(map(re.escape, languages))
    sources, targets = ({re.sub(f"(?i){either}", "", str(x)): x for x in side} for side in sides)
    for name in sorted(sources.keys() ^ targets.keys()):
        raise UserError(f"{(sources | targets)[name]} has no file in the other language beside it.")
    return tuple(file for name in sources for file in (sources[name], targets[name]))


def _language(file: Path, languages: Languages) -> str:
    """The language that a name such as `train.de`, `train_de.txt` or `train.de-en.en.gz` is in."""
    if format_of(file):
        return ""
    for pattern in (r"(^|[\W_]){}(\.txt)?$", r"^{}[\W_]"):
        for language in languages:
            if re.search(pattern.format(re.escape(language.lower())), unpacked_name(file)):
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


def read_pairs(files: Files, data: ConfigDict) -> shards.Sharded[Pair]:
    """The pairs in one split's files, read under a config's `data` keys."""
    languages, chosen = (data.source, data.target), _chosen(data.columns)
    if len(files) > 1 and all(_language(file, languages) for file in files):
        both = list(zip(files[::2], files[1::2], strict=True))
        return shards.Sharded(both, functools.partial(_read_aligned, data.encoding))
    if len(chosen) not in (0, 2):
        raise UserError(f"data.columns takes two columns, such as 2,1, not {data.columns!r}.")
    columns = Columns(
        required=[chosen] if chosen else [languages, ("source", "target"), ("src", "tgt")],
        keys="data.columns",
        advice="data.source and data.target name the languages. In plain text, a tab parts a pair.",
        headerless=lambda rows: None if chosen else _first_two(rows),
    )
    jobs = shards.file_shards(files, columns, data)
    return shards.Sharded(jobs, functools.partial(_read_tables, columns, data))


def _read_aligned(encoding: str, files: Files) -> Iterator[Pair]:
    source, target = files
    return aligned(read_lines(source, encoding), read_lines(target, encoding), source, target)


def _read_tables(columns: Columns, data: ConfigDict, spans: shards.Spans) -> Iterator[Pair]:
    for file, span in spans:
        for (source, target), _ in read_records(file, columns, data, span):
            yield source, target


def read_input(path: Path, data: ConfigDict) -> Iterator[str]:
    """One sentence for each line or record of a command's `--input`, as it arrives."""
    names = _chosen(data.columns)[:1] or (data.source, "source", "src", "text")
    columns = Columns(
        required=[(name,) for name in names],
        keys="data.columns",
        headerless=lambda rows: (0,) if _first_two(rows) else None,
    )
    for (text,), _ in read_records(path, columns, data):
        yield text.replace("\n", " ")


def read_input_pairs(path: Path, data: ConfigDict) -> Iterator[Pair]:
    """The pairs of a command's `--input`: a table, or one of two files named by language."""
    return iter(read_pairs(_with_sibling(path, (data.source, data.target)), data))


def _chosen(key: object) -> tuple[str, ...]:
    return tuple(map(str.strip, str(key).split(","))) if key else ()


def _first_two(rows: list[Row]) -> Positions | None:
    """The first two columns, unless there are more, and one of the two is of ids such as `s17`."""
    for column in list(zip(*rows, strict=False))[:2]:
        if len(rows[0]) > 2 and all(re.fullmatch(r"\S*\d\S*", cell.strip()) for cell in column):
            return None
    return (0, 1)
