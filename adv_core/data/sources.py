"""From a config's `data` keys to a corpus in the cache, for every task."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from ml_collections import ConfigDict

from adv_core.data.cache import cached
from adv_core.data.corpora import Corpus, locate
from adv_core.data.text import SPLITS
from adv_core.errors import UserError, suggestion

if TYPE_CHECKING:  # TFDS is slow to import
    from adv_core.data.tfds import CorpusBuilder

Examples = TypeVar("Examples")  # a task's lines, pairs or documents, with their splits


@dataclasses.dataclass(frozen=True)
class Source(Generic[Examples]):
    """Data that has been found, but not yet read.

    Attributes:
      name: what to call it in a message.
      files: all the files that are read.
      read: reads the examples.
      settings: what else the examples depend on, beside the files' bytes and the loader's `keys`.
      split_names: what to call a split in a message, where there is a better name than `name`.
    """

    name: str
    files: Sequence[Path]
    read: Callable[[], Examples]
    settings: object = None
    split_names: Mapping[str, object] = dataclasses.field(default_factory=dict)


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
        """The user's file or folder."""

    @abc.abstractmethod
    def sample(self) -> Source[Examples]:
        """The built-in sample."""

    @abc.abstractmethod
    def builder(self) -> "type[CorpusBuilder]":
        """The TFDS builder of the named corpus."""

    @abc.abstractmethod
    def read_tfds(self, builder: Any) -> Examples:
        """The examples of a prepared TFDS dataset: a named corpus, or `tfds:NAME`."""

    @abc.abstractmethod
    def write(self, source: Source[Examples], folder: Path) -> None:
        """Reads the source, refuses it if it is unusable, and stores it in an empty folder."""

    def examples(self, data_dir: Path | None, split: str) -> Iterator[dict[str, str]]:
        """Yields a split's examples as they were read, for `advtext data`."""
        raise UserError("This task cannot show its examples.")

    def load(self, data_dir: Path | None) -> Path:
        """The cache's folder with what `write` stored. Unchanged data is written only once."""
        source = self._find(data_dir, may_download=True)
        values = [self.data[key] for key in ("encoding", "format", "quoting", *self.keys)]
        settings = self.name, values, source.settings
        return cached(self.kind, source.files, settings, lambda draft: self.write(source, draft))

    def files(self, data_dir: Path | None) -> Sequence[Path] | None:
        """The files that `load` reads, or None if they are not at hand. It downloads nothing."""
        try:
            return self._find(data_dir, may_download=False).files
        except UserError:
            return None

    def _find(self, data_dir: Path | None, may_download: bool) -> Source[Examples]:
        if self.data.path:
            return self.from_path(_checked_path(self.data.path))
        if self.name.startswith("tfds:"):
            return self._tfds(self.name.removeprefix("tfds:"), data_dir)
        if self.name:
            return self._named(data_dir, may_download)
        return self.sample()

    def _named(self, data_dir: Path | None, may_download: bool) -> Source[Examples]:
        if self.name not in self.corpora:
            raise UserError(
                f"data.name must be {', '.join(self.corpora)} or tfds:NAME, not {self.name!r}."
                f"{suggestion(self.name, self.corpora)} Your own files go in data.path."
            )
        parts = locate(self.corpora[self.name], data_dir, may_download)
        files = list(parts.values())
        return Source(
            name=f"The copy of {self.name} in {files[0].parent}",
            files=files,
            read=lambda: self.read_tfds(self.builder().prepared(data_dir)),
            split_names=parts,
        )

    def _tfds(self, name: str, data_dir: Path | None) -> Source[Examples]:
        from adv_core.data.tfds import open_prepared, record_files

        builder = open_prepared(name, data_dir)
        return Source(
            name=f"The TFDS dataset {name}",
            files=record_files(builder),
            read=lambda: self.read_tfds(builder),
            split_names={split: f"The {split} split of {name}" for split in SPLITS},
        )


def _checked_path(name: str) -> Path:
    """`data.path` is read once for its hash and once for its text, so it cannot be a pipe."""
    path = Path(name)
    if not path.exists():
        raise UserError(f"data.path: there is no file or folder {path}.")
    if not (path.is_dir() or path.is_file()):
        raise UserError(f"data.path: {path} can be read only once. Save it as a file.")
    return path
