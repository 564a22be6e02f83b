"""Documents: how they are read from each kind of source, and how they are stored."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from ml_collections import ConfigDict

from adv_core.data.corpora import locate
from adv_core.data.sources import Loader, Source
from adv_core.data.text import read_lines
from adv_core.data.tfds import read_splits
from adv_core.errors import UserError
from adv_docgan.data import corpora
from adv_docgan.data.collection import Collection, Document
from adv_docgan.data.files import find_files, read_files
from adv_docgan.data.words import fold, lower

Documents = Iterable[Document]

CACHE_KIND = "documents"

_MIN_DOCUMENTS = 10


def load_collection(data: ConfigDict, data_dir: Path | None) -> Collection:
    """All documents of the config's source, counted once and then kept in the cache."""
    return Collection.load(DocumentLoader(data).load(data_dir))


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
    keys = ("text_column", "label_column", "keep_headers", "word_rule", "fold_unicode")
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
        fields = [data.text_column]
        if is_news:
            fields = list(corpora.NEWS20.fields)
        elif data.label_column in builder.info.features:
            fields.append(data.label_column)
        for split, rows in read_splits(builder, fields, "data.text_column").items():
            for number, row in enumerate(rows):
                text, label, source, _ = Document(*row)
                if is_news and not data.keep_headers:
                    text = corpora.without_header(text)
                yield Document(text, label, source or f"{split}:{number}", split)

    def examples(self, data_dir: Path | None, split: str) -> Iterator[dict[str, str]]:
        collection = Collection.load(self.load(data_dir))
        rows = set(collection.split_rows(self.data)[split].tolist())
        # The cache holds only counts, so the texts are read again.
        for row, document in enumerate(self.find(data_dir).read()):
            if row in rows:
                label = {"label": document.label} if document.label else {}
                yield {"text": document.text, **label}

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
        collection.save(folder)
