"""Which files of the user's folder are data, and which split each belongs to."""

import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from adv_core.data.cache import cache_folder, note
from adv_core.data.records import format_of
from adv_core.data.text import SPLITS, ending, unpacked_name
from adv_core.errors import UserError
from adv_core.own_files import REPORT, own_names

Splits = dict[str, list[Path]]  # each one's files, in order

_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validation", "val", "dev"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_WORD = re.compile(r"[^\W_]+")
_SHARD = re.compile(r"[-._]\d+[-_]of[-_]\d+(-\w+)?")
_SERIAL = re.compile(r"(?<![v\d])\d+")  # any number but a version's
_WILDCARD = re.compile(r"[*?[]")
_HIDDEN = re.compile(r"\..*|thumbs\.db|desktop\.ini|__macosx")
_NO_DATA = re.compile(  # at the top of a folder; the last two are what `embed` writes
    r"(readme|licen[cs]e|copying|citation)(\.\w+)?|dataset_(infos?|dict)\.json|~\$.*"
    r"|.*\.npy|.*\.ids\.txt"
)


def is_glob(path: Path) -> bool:
    """Returns whether a path is a pattern. A real file's name is none, whatever it holds."""
    return bool(_WILDCARD.search(str(path))) and not path.exists()


def has_files(path: Path) -> bool:
    """Returns whether a path stands for the files of a `listing`, as a folder or a glob does."""
    return path.is_dir() or is_glob(path)


def top_folder(path: Path) -> Path:
    """Returns the folder that a glob searches, or any other path as it is."""
    return next(filter(Path.exists, path.parents)) if is_glob(path) else path


def takes_in(corpus: Path, folder: Path) -> bool:
    """Returns whether a new folder would be part of a corpus that is a folder or a glob."""
    folder = folder.resolve()
    if is_glob(corpus):
        return any(path.match(str(corpus)) for path in [folder, *folder.parents])
    return corpus.resolve() in folder.parents


def listing(folder: Path) -> list[Path]:
    """Returns the user's files at any depth, in order: no hidden one, README or advtext's own.

    For a glob, those are the ones that it matches, and that lie in a folder that it matches.
    """
    top, cache, files = top_folder(folder), cache_folder().resolve(), set()
    own = own_names(top)
    own |= {REPORT} if own else set()
    found = _matches(folder, cache) if is_glob(folder) else list(folder.iterdir())
    found = [x for x in found if x.relative_to(top).parts[0] not in own]
    pending = [x for x in found if x.is_dir() or not _NO_DATA.fullmatch(x.name.lower())]
    while pending:
        path = pending.pop()
        if _HIDDEN.fullmatch(path.name.lower()):
            continue
        if path.is_file():
            files.add(path)
        elif not own_names(path) and path.resolve() != cache:  # only the top's links are followed
            pending += [item for item in path.glob("*") if item.is_file() or not item.is_symlink()]
    return sorted(files)


def _matches(pattern: Path, cache: Path) -> list[Path]:
    """What a glob matches, outside the cache and advtext's runs."""
    top = top_folder(pattern)
    names = glob.glob(str(pattern.relative_to(top)), root_dir=top, recursive=True)  # noqa: PTH207
    if not names:
        raise UserError(f"There is no file or folder that matches {pattern}.")
    between = {parent for name in names for parent in Path(name).parents[:-1]}
    ours = {one for one in between if own_names(top / one) or (top / one).resolve() == cache}
    return [top / name for name in names if ours.isdisjoint(Path(name).parents)]


def find_splits(path: Path, layout: str) -> tuple[Path, Splits]:
    """Returns the folder that holds the splits, and their files. Without any, the split is ""."""
    folder, files = top_folder(path), listing(path)
    roots = named_splits(folder, files)
    if layout == "auto":
        roots = _plain_splits(folder, files, roots)
    if layout != "splits" and not (layout == "auto" and roots):
        return folder, {"": files}
    root, splits = training_root(folder, roots)
    for split, own in splits.items():
        loose = [file for file in own if file.parent == root]
        if loose and not is_glob(path) and not are_shards(loose, split):
            names = " and ".join(file.name for file in loose[:2])
            raise UserError(f"{root} has more than one {split} file: {names}. Keep one there.")
    used = {file for own in splits.values() for file in own}
    note_left_out([file for file in files if file not in used], folder, "beside the splits")
    return root, splits


def named_splits(folder: Path, files: Sequence[Path]) -> dict[Path, Splits]:
    """Returns the files whose paths name a split, by the folder that has the first such name."""
    roots: dict[Path, Splits] = {}
    for file in files:
        for parent, _, split in _split_names(folder, file):
            roots.setdefault(parent, {}).setdefault(split, []).append(file)
            break
    return roots


def training_root(folder: Path, roots: dict[Path, Splits]) -> tuple[Path, Splits]:
    """Returns the one folder that has a training split, and its splits in their order."""
    found = [root for root in roots if "train" in roots[root]]
    if not found:
        raise UserError(f"{folder} has no train file. Give one beside the others, or one to split.")
    if len(found) > 1 and folder not in found:
        raise UserError(f"{found[0]} and {found[1]} each have splits. Give just one as data.path.")
    root = min(found)
    return root, {split: roots[root][split] for split in SPLITS if split in roots[root]}


def _plain_splits(folder: Path, files: list[Path], roots: dict[Path, Splits]) -> dict[Path, Splits]:
    """Returns the one of `roots` whose names plainly stand for splits, or none if none could.

    | what is named for a split | layout |
    | --- | --- |
    | all three splits or all of the data, and at least half of the text files | splits |
    | `train.txt` beside other text, or `a.train` and `a.test` among more like them | ambiguous |
    | anything else, such as `train/` beside `car/`, or `blood test.txt` among notes | flat |
    """
    alike: dict[tuple[Path, str], set[str]] = {}
    for file in files:
        for parent, other_words, split in _split_names(folder, file):
            alike.setdefault((parent, other_words), set()).add(split)
    likely = {parent for (parent, _), own in alike.items() if "train" in own and len(own) > 1}
    for root, splits in roots.items():
        named = {file for own in splits.values() for file in own}
        kinds = set(map(ending, named))
        others = [file for file in files if file not in named and ending(file) in kinds]
        if root in likely:  # tables beside two splits, or files beside their folders, are extras
            are_folders = all(file.parent != root for file in named)
            others = [f for f in others if f.parent != root or not (are_folders or format_of(f))]
        unnamed = others if root in likely else [file for file in files if file not in named]
        is_outnumbered = len(unnamed) > len(named) and not any(map(format_of, named))
        is_all_data = len(named) == len(files) or ("train" in splits and not others)
        if likely <= {root} and not is_outnumbered and (is_all_data or len(splits) == len(SPLITS)):
            return {root: splits}
        near = {folder, *(file.parent for file in others)}
        if any(f.parent in near and unpacked_name(f) == f"train{ending(f)}" for f in named):
            likely.add(root)
    if likely:
        raise UserError(
            f"{min(likely)} has names of splits among other data. Give a folder with just the "
            "splits, or set data.layout: splits reads only those, and flat (or labels) all files."
        )
    return {}


def _split_names(folder: Path, file: Path) -> Iterator[tuple[Path, str, str]]:
    """Yields the parent, the other words and the split of each split's name on a path."""
    for name in file.relative_to(folder).parts:
        words = _WORD.findall(_SHARD.sub("", unpacked_name(Path(name))))
        splits = {_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD}
        if len(splits) == 1:
            yield folder, " ".join(w for w in words if w not in _SPLIT_OF_WORD), splits.pop()
        folder /= name


def are_shards(files: Sequence[Path], split: str) -> bool:
    """Returns whether files are one, or its parts, such as `train-00000-of-00002.parquet`.

    Training files that are numbered in a row are parts too. `test2016` and `test2017` are not.
    """
    names = [file.name for file in files]
    if len({_SHARD.sub("", name) for name in names}) == 1:
        return True
    if split != "train" or len({_SERIAL.sub("0", name) for name in names}) != 1:
        return False
    numbers = zip(*(map(int, _SERIAL.findall(name)) for name in names), strict=True)
    return all(max(own) - min(own) < len(names) for own in numbers)


def texts_or_tables(files: Sequence[Path], folder: Path) -> list[Path]:
    """Returns the text files among these, or the tables if there are at least as many of those."""
    if not files:
        raise UserError(f"{folder} has no files to read.")
    tables = [file for file in files if format_of(file)]
    texts = [file for file in files if not format_of(file)]
    others, chosen = sorted([texts, tables], key=len)
    note_left_out(others, folder, "as files of another kind")
    return chosen


def note_left_out(files: Sequence[Path], folder: Path, why: str) -> None:
    """Tells the user of files that could be data, but are not read."""
    if files:
        listed = ", ".join(file.relative_to(folder).as_posix() for file in files[:3])
        more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
        note(f"Left out of {folder}, {why}: {listed}{more}.")
