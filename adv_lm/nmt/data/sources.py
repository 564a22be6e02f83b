"""Sentence pairs: how they are read from each kind of source, and how they are stored."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from ml_collections import ConfigDict

from adv_core.data.sources import Loader, Source
from adv_core.errors import UserError
from adv_lm.nmt.data.corpora import LANGUAGES, PUBLISHED, sample_pairs
from adv_lm.nmt.data.files import find_files, read_files
from adv_lm.nmt.data.pairs import Pair, Pairs
from adv_lm.tokenizers.subwords import plain_spaces

Splits = Mapping[str, Iterable[Any]]  # each split's sources and targets


def load_pairs(data: ConfigDict, data_dir: Path | None) -> Pairs:
    """The three splits, from the cache if they have been read before."""
    return Pairs.load(PairLoader(data).load(data_dir))


def has_plain_spaces(data: ConfigDict) -> bool:
    """Whether targets lose their typographic spaces, as the named corpora's did when scored."""
    return data.spaces == "plain" or (not data.path and data.name in PUBLISHED)


class PairLoader(Loader[Splits]):
    """Stores sentence pairs as `Pairs`."""

    kind = "pairs"
    keys = ("columns", "source", "target", "hold_out", "spaces")
    corpora: ClassVar = {name: published.corpus for name, published in PUBLISHED.items()}

    def __init__(self, data: ConfigDict) -> None:
        super().__init__(data)
        self._languages = data.source, data.target
        is_built_in = not data.path and data.name in ("", *PUBLISHED)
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

    def builder(self) -> Any:
        from adv_lm.nmt.data.builders import BUILDERS

        return BUILDERS[self.name]

    def read_tfds(self, builder: Any) -> Splits:
        from adv_core.data.tfds import read_splits

        return read_splits(builder, self._languages, "data.source and data.target")

    def examples(self, data_dir: Path | None, split: str) -> Iterator[dict[str, str]]:
        for source, target in Pairs.load(self.load(data_dir)).read(split):
            yield {"source": source, "target": target}

    def write(self, source: Source[Splits], folder: Path) -> None:
        splits = source.read()
        if has_plain_spaces(self.data):
            splits = {split: map(_with_plain_target, pairs) for split, pairs in splits.items()}
        counts = Pairs.write(folder, splits, source.name, self.data.hold_out).counts
        expected = PUBLISHED[self.name].counts if self.name in PUBLISHED else {}
        for split, count in expected.items():
            if counts[split] != count:
                raise UserError(
                    f"{source.name} has {counts[split]:,} {split} pairs, not {count:,}. Replace "
                    "it with the published files, or give it as data.path."
                )


def _with_plain_target(pair: Pair) -> Pair:
    source, target = pair
    return source, plain_spaces(target)
