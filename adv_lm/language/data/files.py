"""Reading a language model's text from the user's file or folder."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from adv_core.data import folders
from adv_core.data.columns import Columns, alternatives
from adv_core.data.records import read_records

_ADVICE = (
    "Choose with data.text_column: by name or, if there is no header, by number. "
    "data.format=lines reads every line as text."
)


def find_files(path: Path) -> dict[str, list[Path]]:
    """For each split that is there, its files in order."""
    if not path.is_dir():
        return {"train": [path]}
    path = folders.corpus_root(path)
    found = (
        folders.split_files(path)
        or folders.split_folders(path)
        or {"train": folders.all_files(path)}
    )
    folders.require_train(list(found), path)
    folders.check_one_split(found["train"], path)
    return {split: folders.texts_or_tables(files, path) for split, files in found.items()}


def read_files(found: Mapping[str, Sequence[Path]], data: ConfigDict) -> dict[str, Iterator[str]]:
    """Each split's lines, from what `find_files` gave. A record may have several."""

    def lines(files: Sequence[Path]) -> Iterator[str]:
        for file in files:
            for text in _texts(file, data):
                yield from text.removesuffix("\n").split("\n")

    return {split: lines(files) for split, files in found.items()}


def read_input(path: Path, data: ConfigDict) -> Iterator[str]:
    """One text for each line or record of a command's `--input`, as it arrives."""
    files = folders.flat_files(path) if path.is_dir() else [path]
    for file in files:
        for text in _texts(file, data):
            yield text.removesuffix("\n")


def _texts(path: Path, data: ConfigDict) -> Iterator[str]:
    columns = Columns(alternatives(data.text_column), advice=_ADVICE)
    for values, _ in read_records(path, columns, data.encoding, data.format):
        yield "\n".join(values).replace("\r\n", "\n")
