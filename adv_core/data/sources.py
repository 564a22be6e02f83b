"""From a config's `data` keys to a corpus in the cache, for every task."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from ml_collections import ConfigDict

from adv_core.data import folders, tfds
from adv_core.data.cache import cached
from adv_core.data.corpora import Corpus, locate
from adv_core.errors import UserError, suggestion

Examples = TypeVar("Examples")  # a task's lines, pairs or documents, with their splits


class Source(NamedTuple, Generic[Examples]):
    """Data that has been found, but not yet read."""

    name: str  # for messages
    files: Sequence[Path]  # all that are read
    read: Callable[[], Examples]
    settings: object = None  # what the examples depend on, beside those files' bytes and the keys

    @staticmethod
    def of_splits(
        path: Path, found: Mapping[str, Sequence[Path]], read: Callable[..., Any], data: ConfigDict
    ) -> "Source[Any]":
        """Returns the source in which each split is `read(its files, data)`."""
        files = [file for own in found.values() for file in own]
        names = {split: [file.name for file in own] for split, own in found.items()}
        return Source(str(path), files, lambda: {s: read(found[s], data) for s in found}, names)


class Loader(abc.ABC, Generic[Examples]):
    """Loads `data.path`, else `data.name`, else a built-in sample. Each task has a subclass.

    Attributes:
      kind: the cache's subfolder.
      keys: the task's own `data` keys that change what is stored.
      corpora: the corpora that `data.name` may name, beside `tfds:NAME`.
      name: `data.name`, or "" where `data.path` overrides it.
    """

    kind: ClassVar[str]
    keys: ClassVar[tuple[str, ...]]
    corpora: ClassVar[Mapping[str, Corpus]]

    def __init__(self, data: ConfigDict) -> None:
        self.data = data
        self.name: str = "" if data.path else data.name

    @abc.abstractmethod
    def from_path(self, path: Path) -> Source[Examples]:
        """The user's file, folder or glob."""

    @abc.abstractmethod
    def sample(self) -> Source[Examples]:
        """The built-in sample."""

    @abc.abstractmethod
    def read_tfds(self, builder: Any) -> Examples:
        """The examples of a prepared TFDS dataset: a named corpus, or `tfds:NAME`."""

    @abc.abstractmethod
    def write(self, source: Source[Examples], folder: Path) -> None:
        """Reads the source, refuses it if it is unusable, and stores it in an empty folder."""

    @abc.abstractmethod
    def examples(self, data_dir: Path | None, split: str) -> Iterator[dict[str, Any]]:
        """Yields a split's examples as they were read, for `advtext data`."""

    def load(self, data_dir: Path | None) -> Path:
        """The cache's folder with what `write` stored. Unchanged data is written only once."""
        source = self.find(data_dir)
        values = [self.data[key] for key in ("encoding", "format", "quoting", *self.keys)]
        settings = self.name, values, source.settings
        return cached(self.kind, source.files, settings, lambda draft: self.write(source, draft))

    def files(self, data_dir: Path | None) -> Sequence[Path] | None:
        """The files that `load` reads, or None if they are not at hand. It downloads nothing."""
        try:
            return self.find(data_dir, may_download=False).files
        except UserError:
            return None

    def find(self, data_dir: Path | None, may_download: bool = True) -> Source[Examples]:
        """The source that the keys name."""
        if self.data.path:
            path = Path(self.data.path)
            if not (path.exists() or folders.is_glob(path)):
                raise UserError(f"data.path: there is no file or folder {path}.")
            if not (folders.has_files(path) or path.is_file()):  # it is hashed, and then read
                raise UserError(f"data.path: {path} can be read only once. Save it as a file.")
            return self.from_path(path)
        if self.name.startswith("tfds:"):
            builder = tfds.open_prepared(self.name.removeprefix("tfds:"), data_dir)
            files = sorted(filter(Path.is_file, Path(builder.data_dir).iterdir()))
            return Source(self.name, files, lambda: self.read_tfds(builder))
        if self.name in self.corpora:
            corpus = self.corpora[self.name]
            files = list(locate(corpus, data_dir, may_download).values())
            return Source(self.name, files, lambda: self.read_tfds(tfds.prepare(corpus, data_dir)))
        if self.name:
            raise UserError(
                f"data.name must be {', '.join(self.corpora)} or tfds:NAME, not {self.name!r}."
                f"{suggestion(self.name, self.corpora)} Your own files go in data.path."
            )
        return self.sample()
