"""Documents: how they are read from each kind of source, and how they are stored."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from adv_core.data import folders
from adv_core.data.columns import Columns, Positions, Row, alternatives
from adv_core.data.corpora import locate
from adv_core.data.records import format_of, read_records
from adv_core.data.sources import Loader, Source
from adv_core.data.text import join_lines, normalise, read_lines
from adv_core.data.tfds import read_splits
from adv_core.errors import UserError
from adv_docgan.data import corpora
from adv_docgan.data.collection import MAX_DOCUMENT_LENGTH, Collection, Document
from adv_docgan.data.words import fold, lower

Documents = Iterable[Document]

CACHE_KIND = "documents"

_MIN_DOCUMENTS = 10
# By width, where the classic benchmarks have the text (or a title and a body), and the label.
_LABEL_THEN_TEXT = {2: (1, 0), 3: (1, 2, 0)}
_IF_UNREAD = "If one holds the labels or ids, name it with data.label_column or data.id_column."
_IF_STRAY = "If it holds no documents, move it out. data.format=lines reads each file as one text."


def load_collection(data: ConfigDict, data_dir: Path | None) -> Collection:
    """All documents of the config's source, counted once and then kept in the cache."""
    return Collection.load(DocumentLoader(data).load(data_dir))


def corpus_documents(data: ConfigDict, data_dir: Path | None) -> Iterator[Document]:
    """Yields the documents of `load_collection`, read again, since the cache holds only counts."""
    yield from DocumentLoader(data).find(data_dir).read()


def given_words(data: ConfigDict, data_dir: Path | None) -> list[str]:
    """The vocabulary that `data.vocabulary` names: Glover's, or a file with one word a line."""
    if data.vocabulary == "glover":
        lines = read_lines(locate(corpora.GLOVERS_WORDS, data_dir)["words"])
    else:
        lines = read_lines(data.vocabulary, data.encoding)
    if data.fold_unicode:
        lines = map(fold, lines)
    words = [lower(line.strip(), data.word_rule) for line in lines if line.strip()]
    for word in words:
        if len(word.split()) > 1:
            raise UserError(f"{data.vocabulary} must have one word a line, not {word!r}.")
    return list(dict.fromkeys(words))


class DocumentLoader(Loader[Documents]):
    """Stores documents as sparse word counts."""

    kind = CACHE_KIND
    keys = (
        "text_column",
        "label_column",
        "id_column",
        "vector_column",
        "keep_headers",
        "word_rule",
        "fold_unicode",
    )
    corpora: ClassVar = {"news20": corpora.NEWS20}

    def from_path(self, path: Path) -> Source[Documents]:
        found = find_files(path, self.data.layout)
        return Source(
            name=str(path),
            files=[file.path for file in found],
            read=lambda: read_files(found, self.data),
            settings=[(file.name, file.split, file.label) for file in found],
        )

    def sample(self) -> Source[Documents]:
        return Source("The sample", corpora.sample_files(), corpora.sample_documents)

    def read_tfds(self, builder: Any) -> Documents:
        data, is_news = self.data, self.name == "news20"
        optional = {"label": data.label_column, "id": data.id_column}
        fields = {"text": data.text_column}
        fields |= {role: name for role, name in optional.items() if name in builder.info.features}
        if is_news:
            fields = {name: name for name in corpora.NEWS20.fields}
        for split, rows in read_splits(builder, [*fields.values()], "data.text_column").items():
            for number, row in enumerate(rows):
                values: dict[str, Any] = dict(zip(fields, row, strict=True))
                if is_news and not data.keep_headers:
                    values["text"] = corpora.without_header(values["text"])
                yield Document(**{"source": f"{split}:{number}", "split": split, **values})

    def examples(self, data_dir: Path | None, split: str) -> Iterator[dict[str, str]]:
        collection = Collection.load(self.load(data_dir))
        rows = set(collection.split_rows(self.data)[split].tolist())
        for row, document in enumerate(corpus_documents(self.data, data_dir)):
            if row in rows:
                label = {"label": document.label} if document.label else {}
                given_id = {"id": document.id} if self.data.id_column else {}
                yield {"text": document.text, **label, **given_id}

    def write(self, source: Source[Documents], folder: Path) -> None:
        data, name = self.data, source.name
        collection = Collection.from_documents(source.read(), data.word_rule, data.fold_unicode)
        if not collection.words:
            raise UserError(f"{name} has no words.")
        if len(collection) < _MIN_DOCUMENTS:
            raise UserError(
                f"{name} has {len(collection)} documents, and training needs {_MIN_DOCUMENTS}."
            )
        label_column = data.label_column
        if label_column not in ("", "label") and not any(collection.labels):
            raise UserError(f"{name} has no labels in data.label_column={label_column!r}.")
        if data.id_column and not any(collection.ids):
            raise UserError(f"{name} has no ids in data.id_column={data.id_column!r}.")
        if data.vector_column and collection.vectors is None:
            raise UserError(f"{name} has no vectors in data.vector_column={data.vector_column!r}.")
        collection.save(folder)


class DocumentFile(NamedTuple):
    """A file to read. A text file with a label, even "", is one document. Others hold many."""

    path: Path
    name: str  # its path inside the corpus
    split: str = ""
    label: str | None = None


def read_documents(path: Path, data: ConfigDict) -> Iterator[Document]:
    """Every document at `path`, in order, read under a config's `data` keys."""
    return read_files(find_files(path, data.layout), data)


def find_files(path: Path, layout: str) -> list[DocumentFile]:
    """Returns the files that hold the documents at `path`, in order."""
    if not path.is_dir():
        return [DocumentFile(path, path.name)]
    root, splits = folders.find_splits(path, layout)
    if "" in splits:
        return _without_splits(root, splits[""], layout)
    named = [(file, split) for split in splits for file in splits[split]]
    if all(file.parent == root for file, _ in named):
        return [DocumentFile(file, file.name, split) for file, split in named]
    return sorted(_labelled(file, root, split) for file, split in named)


def _without_splits(folder: Path, files: list[Path], layout: str) -> list[DocumentFile]:
    """The files as `LABEL/FILE`, if most of them lie in several subfolders."""
    nested = [_labelled(file, folder) for file in files if file.parent != folder]
    kinds = {file.path.suffix.lower() for file in nested}
    loose = [file for file in files if file.parent == folder and file.suffix.lower() in kinds]
    are_labels = len({file.label for file in nested}) > 1 and len(nested) > len(loose)
    if layout == "labels" or (layout == "auto" and are_labels):
        folders.note_left_out(loose, folder, "outside the labels' folders")
        return nested
    return [
        DocumentFile(file, file.relative_to(folder).as_posix(), label="")
        for file in folders.texts_or_tables(files, folder)
    ]


def _labelled(file: Path, folder: Path, split: str = "") -> DocumentFile:
    """A file as `LABEL/FILE` or, given its split, as `SPLIT/LABEL/FILE` or `SPLIT/FILE`."""
    name = file.relative_to(folder)
    labels = name.parent.parts[1:] if split else name.parent.parts
    return DocumentFile(file, name.as_posix(), split, normalise(labels[0]) if labels else "")


def read_files(files: Iterable[DocumentFile], data: ConfigDict) -> Iterator[Document]:
    """The documents in what `find_files` gave."""
    for file in files:
        if file.label is None or (data.format or format_of(file.path)) not in ("", "lines"):
            yield from _read_file(file, data)
        else:
            lines = read_lines(file.path, data.encoding)
            text = join_lines(lines, MAX_DOCUMENT_LENGTH, file.path, "Split it into several.")
            yield Document(text, file.label, file.name, file.split)


def _read_file(file: DocumentFile, data: ConfigDict) -> Iterator[Document]:
    """A file's records. Those without a label of their own take their folder's."""
    first_row: Row = []  # stays empty if the file has a header

    def label_then_text(rows: list[Row]) -> Positions | None:
        first_row.extend(rows[0])
        has_usual_order = file.split and not file.label and data.text_column == "text"
        positions = _LABEL_THEN_TEXT.get(len(first_row))
        return (*positions, None, None) if positions and has_usual_order else None

    columns = Columns(
        required=alternatives(data.text_column),
        optional=[str(data.label_column), str(data.id_column), str(data.vector_column)],
        keys="data.text_column and data.label_column",
        advice=_IF_STRAY if file.label else Columns.advice,
        hint="" if file.label else _IF_UNREAD,
        headerless=label_then_text,
        takes_lists=bool(data.vector_column),
    )
    counts = collections.Counter[str]()
    for (*cells, numbers), line in read_records(file.path, columns, data):
        source = f"{file.name}:{line}"
        if any(isinstance(cell, list) for cell in cells):
            raise UserError(f"{source} has a list where a text should be.")
        *texts, label, given_id = cells
        counts[label.strip()] += 1
        label = (label.strip() if data.label_column else "") or file.label or ""
        yield Document(
            "\n".join(texts), label, source, file.split, given_id, _vector(numbers, source)
        )
    # A label recurs, which a header's name, an id and a text do not.
    if first_row and file.split == "train" and counts[first_row[0].strip()] < 2:
        raise columns.missing_from(first_row, file.path)


def _vector(cell: str | list[Any], source: str) -> np.ndarray | None:
    """Returns a list of numbers, or a text of them between commas or spaces; None if it is empty.

    >>> _vector("[1, -2.5e0]", "a.csv:2").tolist(), _vector("", "a.csv:3")
    ([1.0, -2.5], None)
    """
    numbers = cell.strip("[](){} ").replace(",", " ").split() if isinstance(cell, str) else cell
    if not numbers:
        return None
    with contextlib.suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
        vector = np.array(numbers, np.float32)
        if vector.ndim == 1 and np.isfinite(vector).all():
            return vector
    raise UserError(
        f"data.vector_column needs a list of finite numbers, and {source} has {cell!r:.60}."
    )
