"""A language model's text: how it is read from each kind of source, and how it is stored."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from ml_collections import ConfigDict

from adv_core.data.cache import draft_folder
from adv_core.data.sources import Loader, Source
from adv_core.data.text import SPLITS, normalise
from adv_core.errors import UserError
from adv_lm.language.data import held_out
from adv_lm.language.data.corpora import PUBLISHED, Published, sample_lines
from adv_lm.language.data.files import find_files, read_texts, row_lines
from adv_lm.language.data.raw_text import RawText
from adv_lm.language.data.text import Stream, Text, Texts
from adv_lm.language.data.word_text import WordText
from adv_lm.tokenizers.byte_pairs import BytePairs
from adv_lm.tokenizers.words import Words

Splits = Mapping[str, Texts]
Check = Callable[[Text], None]


def load_text(data: ConfigDict, data_dir: Path | None, check: Check = lambda _: None) -> Text:
    """Returns the three splits, mapped from the cache. Text that `check` refuses is not cached."""
    text = _text_class(data).open(TextLoader(data, check).load(data_dir))
    check(text)
    return text


def input_stream(texts: Sequence[str], data: ConfigDict, tokenizer: Words | BytePairs) -> Stream:
    """Returns texts as one stream, in which each ends as the tokenizer's training texts did."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        text = _text_class(data).write(Path(scratch), {"read": (one.split("\n") for one in texts)})
        if not text.has_words("read"):
            raise UserError("The input has no words.")
        text = dataclasses.replace(text, has_records=tokenizer.has_records)
        text = text.rewrite(Path(scratch), {"input": text.splits["read"]})
        return text.stream("input", tokenizer)


class TextLoader(Loader[Splits]):
    """Stores a text as word ids or, for a lossless tokenizer, as bytes."""

    kind = "tokens"
    keys = ("text_column", "hold_out", "tokenizer", "unit", "strip_labels")
    corpora: ClassVar = {name: published.corpus for name, published in PUBLISHED.items()}

    def __init__(self, data: ConfigDict, check: Check = lambda _: None) -> None:
        super().__init__(data)
        self._check = check

    def from_path(self, path: Path) -> Source[Splits]:
        found = find_files(path, self.data.layout)
        return Source(
            name=str(path),
            files=[file for files in found.values() for file in files],
            read=lambda: {split: read_texts(files, self.data) for split, files in found.items()},
            settings={split: [file.name for file in files] for split, files in found.items()},
            split_names={split: files[0] for split, files in found.items() if len(files) == 1},
        )

    def sample(self) -> Source[Splits]:
        lines = sample_lines(is_tokenised=self.data.tokenizer == "words")
        return Source("The sample text", [], lambda: {"train": [lines]}, settings=lines)

    def builder(self) -> Any:
        from adv_lm.language.data.builders import BUILDERS

        return BUILDERS[self.name]

    def read_tfds(self, builder: Any) -> Splits:
        from adv_core.data.tfds import read_splits

        if self.name in PUBLISHED:  # each split is one text, with a row for each line
            return {
                split: [(normalise(line) for (line,) in rows)]
                for split, rows in read_splits(builder, ["text"]).items()
            }
        return {
            split: (row_lines(normalise(row), self.data) for (row,) in rows)
            for split, rows in read_splits(builder, [self.data.text_column]).items()
        }

    def examples(self, data_dir: Path | None, split: str) -> Iterator[dict[str, str]]:
        for text in load_text(self.data, data_dir).examples(split):
            yield {"text": text}

    def write(self, source: Source[Splits], folder: Path) -> None:
        with draft_folder(self.kind) as scratch:
            text = self._with_held_out(self._read(source, scratch), folder)
        self._check(text)
        if blank := [split for split in SPLITS if not text.has_words(split)]:
            raise UserError(
                f"The {blank[0]} split drawn from {source.name} has only empty lines. Remove those."
            )
        text.save_description(folder, held_out.describe_overlap(text))

    def _read(self, source: Source[Splits], folder: Path) -> Text:
        text = _text_class(self.data).write(folder, source.read())
        for split in text.splits:
            if not text.has_words(split):
                raise UserError(f"{source.split_names.get(split, source.name)} has no words.")
        if self.name in PUBLISHED:
            with draft_folder(self.kind) as scratch:
                words = text if text.words else WordText.write(scratch, source.read())
                _check_counts(words, PUBLISHED[self.name], source.split_names)
        return text

    def _with_held_out(self, text: Text, folder: Path) -> Text:
        is_sample = not (self.data.path or self.name)  # its lines are distinct and shuffled
        rule = "tail" if is_sample else self.data.hold_out
        if self.data.unit == "record" and held_out.holds_records(text):
            records = held_out.split_records(text, rule)
            return dataclasses.replace(text, has_records=True).rewrite(folder, records)
        return text.rewrite(folder, held_out.split_long_text(text, rule, self.data.unit))


def _text_class(data: ConfigDict) -> type[Text]:
    return WordText if data.tokenizer == "words" else RawText


def _check_counts(text: Text, published: Published, names: Mapping[str, object]) -> None:
    cure = "Replace it with the published file, or give it as data.path."
    for split, tokens in zip(SPLITS, published.tokens, strict=True):
        if (found := len(text.splits[split].values)) != tokens:
            raise UserError(f"{names[split]} has {found:,} tokens, not {tokens:,}. {cure}")
    if len(text.words) != published.vocab_size:
        raise UserError(
            f"The corpus at {names['train']} has {len(text.words):,} different words, not "
            f"{published.vocab_size:,}. {cure}"
        )
