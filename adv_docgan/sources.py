"""From a config's `data` keys to documents and words."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core.corpora import locate
from adv_core.errors import UserError
from adv_core.storage import cache_folder, digest
from adv_core.text_files import normalise, read_lines, users_path
from adv_docgan import news20
from adv_docgan.collection import Collection
from adv_docgan.files import Document, read_documents
from adv_docgan.sample import sample_documents, sample_files

_CACHE_VERSION = 1  # raise it when the same bytes would give other counts
_FEWEST_DOCUMENTS = 10


def load_collection(data: ConfigDict, data_dir: Path | None) -> Collection:
    """All documents of the config's source, counted once and then kept in the cache."""
    key, documents = _source(data, data_dir)
    folder = cache_folder() / "documents" / f"{_CACHE_VERSION}-{key}"
    if cached := Collection.load(folder):
        return cached
    collection, name = Collection.from_documents(documents()), data.path or data.name
    if not collection.words:
        raise UserError(f"{name} has no words.")
    if len(collection) < _FEWEST_DOCUMENTS:
        raise UserError(
            f"{name} has {len(collection)} documents, and training needs {_FEWEST_DOCUMENTS}."
        )
    if data.label_column not in ("", "label") and not any(collection.labels):
        raise UserError(f"{name} has no labels in data.label_column={data.label_column!r}.")
    collection.save(folder)
    return collection


def given_words(data: ConfigDict, data_dir: Path | None) -> list[str]:
    """The vocabulary that `data.vocabulary` names: Glover's, or a file with one word a line."""
    if data.vocabulary == "glover":
        lines = read_lines(locate(news20.GLOVERS_WORDS, data_dir)["words"])
    else:
        lines = read_lines(data.vocabulary, data.encoding)
    words = list(dict.fromkeys(line.strip().lower() for line in lines if line.strip()))
    if several := [word for word in words if len(word.split()) > 1]:
        raise UserError(f"{data.vocabulary} must have one word a line, not {several[0]!r}.")
    return words


def _source(
    data: ConfigDict, data_dir: Path | None
) -> tuple[str, Callable[[], Iterable[Document]]]:
    """A hash of all that the counts depend on, and a function that reads the documents."""
    columns = data.text_column, data.label_column
    if data.path:
        path = users_path(data.path)
        return digest([path], path.name, data.encoding, columns), lambda: read_documents(path, data)
    if data.name.startswith("tfds:"):
        from adv_core.tfds_data import open_prepared, records_digest

        builder = open_prepared(data.name.removeprefix("tfds:"), data_dir)
        fields = columns if data.label_column in builder.info.features else columns[:1]
        return records_digest(builder, fields), lambda: _records(builder, fields)
    if data.name == "news20":
        key = digest(locate(news20.NEWS20, data_dir).values(), data.keep_headers)
        return key, lambda: _posts(data_dir, data.keep_headers)
    if data.name:
        raise UserError(
            f"data.name must be news20 or tfds:NAME, not {data.name!r}. Your own files go in "
            "data.path."
        )
    return digest(sample_files()), sample_documents


def _posts(data_dir: Path | None, keep_headers: bool) -> Iterator[Document]:
    from adv_docgan.builders import FIELDS, News20

    for post in _records(News20.prepared(data_dir), FIELDS):
        yield post if keep_headers else post._replace(text=news20.without_header(post.text))


def _records(builder: Any, fields: tuple[str, ...]) -> Iterator[Document]:
    """Records whose fields are a text and perhaps a label and a source."""
    from adv_core.tfds_data import read_splits

    for split, records in read_splits(builder, fields).items():
        for number, record in enumerate(records):
            document = Document(*map(normalise, record))
            yield document._replace(source=document.source or f"{split}:{number}", split=split)
