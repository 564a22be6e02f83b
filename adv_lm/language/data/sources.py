"""A language model's text: how it is read from each kind of source, and how it is stored."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from ml_collections import ConfigDict

from adv_core.data.sources import Loader, Source
from adv_core.data.text import SPLITS, normalise
from adv_core.errors import UserError
from adv_lm.language.data.builtin import sample_lines
from adv_lm.language.data.corpora import PUBLISHED, Published
from adv_lm.language.data.files import find_files, read_files
from adv_lm.language.data.held_out import describe_overlap, with_held_out
from adv_lm.language.data.raw_text import RawText
from adv_lm.language.data.text import Text

Lines = Mapping[str, Iterable[str]]  # by split
Check = Callable[[Text | RawText], None]


def text_class(data: ConfigDict) -> type[Text] | type[RawText]:
    """How a text is held for this `data.tokenizer`."""
    return Text if data.tokenizer == "words" else RawText


def load_text(data: ConfigDict, data_dir: Path | None, check: Check = lambda _: None) -> Any:
    """The three splits, memory-mapped from the cache. Text that `check` refuses is not cached."""
    text = text_class(data).load(TextLoader(data, check).load(data_dir))
    check(text)
    return text


class TextLoader(Loader[Lines]):
    """Stores a text as word ids or, for a lossless tokenizer, as bytes."""

    kind = "tokens"
    keys = ("encoding", "format", "text_column", "hold_out", "tokenizer")
    corpora: ClassVar = {name: published.corpus for name, published in PUBLISHED.items()}

    def __init__(self, data: ConfigDict, check: Check = lambda _: None) -> None:
        super().__init__(data)
        self._check = check

    def from_path(self, path: Path) -> Source[Lines]:
        found = find_files(path)
        return Source(
            name=str(path),
            files=[file for files in found.values() for file in files],
            read=lambda: read_files(found, self.data),
            settings={split: [file.name for file in files] for split, files in found.items()},
            split_names={split: files[0] for split, files in found.items() if len(files) == 1},
        )

    def sample(self) -> Source[Lines]:
        lines = sample_lines(is_tokenised=self.data.tokenizer == "words")
        return Source("The sample text", [], lambda: {"train": lines}, settings=lines)

    def builder(self) -> Any:
        from adv_lm.language.data.builders import BUILDERS

        return BUILDERS[self.name]

    def read_tfds(self, builder: Any) -> Lines:
        from adv_core.data.tfds import read_splits

        def lines(records: Iterable[tuple[str, ...]]) -> Iterator[str]:
            for (text,) in records:
                yield from normalise(text).removesuffix("\n").split("\n")

        field = "text" if self.name in PUBLISHED else self.data.text_column
        return {split: lines(records) for split, records in read_splits(builder, [field]).items()}

    def write(self, source: Source[Lines], folder: Path) -> None:
        text = text_class(self.data).from_lines(source.read())
        for split in text.splits:
            if not text.has_words(split):
                raise UserError(f"{source.split_names.get(split, source.name)} has no words.")
        if self.name in PUBLISHED:
            words = text if isinstance(text, Text) else Text.from_lines(source.read())
            _check_counts(words, PUBLISHED[self.name], source.split_names)
        is_sample = not (self.data.path or self.name)  # its lines are distinct and shuffled
        text = with_held_out(text, "tail" if is_sample else self.data.hold_out)
        self._check(text)
        if blank := [split for split in SPLITS if not text.has_words(split)]:
            raise UserError(
                f"The {blank[0]} split drawn from {source.name} has only empty lines. Remove those."
            )
        dataclasses.replace(text, notes=describe_overlap(text)).save(folder)


def _check_counts(text: Text, published: Published, names: Mapping[str, object]) -> None:
    cure = "Replace it with the published file, or give it as data.path."
    for split, tokens in zip(SPLITS, published.tokens, strict=True):
        if (found := len(text.splits[split])) != tokens:
            raise UserError(f"{names[split]} has {found:,} tokens, not {tokens:,}. {cure}")
    if len(text.words) != published.vocab_size:
        raise UserError(
            f"The corpus at {names['train']} has {len(text.words):,} different words, not "
            f"{published.vocab_size:,}. {cure}"
        )
