"""A language model's text: how it is read from each kind of source, and how it is stored."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core.data import folders
from adv_core.data.cache import draft_folder, note
from adv_core.data.records import has_columns
from adv_core.data.sources import Loader, Source
from adv_core.data.tfds import read_splits
from adv_core.errors import UserError
from adv_lm.language.data import chats, held_out
from adv_lm.language.data.chat_corpus import ChatCorpus
from adv_lm.language.data.chats import chat_columns, read_chats
from adv_lm.language.data.corpora import CORPORA, sample_lines
from adv_lm.language.data.reading import (
    in_shards,
    is_table,
    read_rows,
    read_texts,
    row_texts,
    text_columns,
)
from adv_lm.language.data.text import TEXT_CLASSES, Stream, Text, Texts, TextTokenizer
from adv_lm.tokenizers.chat_template import Chat

Splits = Mapping[str, Any]  # as `Text.write` takes them
Check = Callable[[Text], None]


def load_text(
    data: ConfigDict, data_dir: Path | None, check: Check = lambda _: None
) -> Text | ChatCorpus:
    """Returns the three splits, mapped from the cache. Text that `check` refuses is not cached."""
    folder = TextLoader(data, check).load(data_dir)
    corpus = ChatCorpus.open(folder)
    if corpus:
        return corpus
    text = TEXT_CLASSES[data.tokenizer].open(folder)
    check(text)
    return text


def input_stream(texts: Sequence[str], data: ConfigDict, tokenizer: TextTokenizer) -> Stream:
    """Returns texts as one stream, in which each ends as the tokenizer's training texts did."""
    if tokenizer.are_lines:
        texts = [line for text in texts for line in text.split("\n") if line.strip()]
    if all(not text or text.isspace() for text in texts):
        raise UserError("The input has no words.")
    return _stream((text.split("\n") for text in texts), data, tokenizer)


def encoded_stream(text: str, data: ConfigDict, tokenizer: TextTokenizer) -> Stream:
    """Returns `tokenizer.encode` of one text, which is encoded in pieces and kept on disk."""
    reads_breaks = tokenizer.is_lossless or tokenizer.has_records
    return _stream([text.split("\n") if reads_breaks else [text]], data, tokenizer)


def _stream(texts: Texts, data: ConfigDict, tokenizer: TextTokenizer) -> Stream:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        text = TEXT_CLASSES[data.tokenizer].write(Path(scratch), {"input": texts})
        if tokenizer.has_records:
            text = text.as_records(Path(scratch) / "records")
        return text.stream("input", tokenizer)


class TextLoader(Loader[Splits]):
    """Stores a text as word ids or, for a lossless tokenizer, as bytes; or else chats."""

    kind = "tokens"
    keys = (
        "text_column",
        "prompt_column",
        "response_column",
        "hold_out",
        "tokenizer",
        "unit",
        "strip_labels",
    )
    corpora = CORPORA

    def __init__(self, data: ConfigDict, check: Check = lambda _: None) -> None:
        super().__init__(data)
        self._check, self._text_class = check, TEXT_CLASSES[data.tokenizer]

    def from_path(self, path: Path) -> Source[Splits]:
        return Source.of_splits(path, find_files(path, self.data.layout), in_shards, self.data)

    def sample(self) -> Source[Splits]:
        lines = sample_lines(is_tokenised=self.data.tokenizer == "words")
        return Source("The sample text", [], lambda: {"train": [lines]}, settings=lines)

    def read_tfds(self, builder: Any) -> Splits:
        is_named = self.name in CORPORA  # then a split is one text, with a row for each line
        column = "text" if is_named else self.data.text_column
        splits: dict[str, Texts] = {}
        for split, rows in read_splits(builder, [column], "data.text_column").items():
            texts = (text for (text,) in rows)
            splits[split] = [texts] if is_named else row_texts(texts, self.data)
        return splits

    def examples(self, data_dir: Path | None, split: str) -> Iterator[dict[str, Any]]:
        corpus = load_text(self.data, data_dir)
        if isinstance(corpus, ChatCorpus):
            return ({"messages": chat} for chat in corpus.chats(split))
        return ({"text": text} for text in corpus.examples(split))

    def write(self, source: Source[Splits], folder: Path) -> None:
        data = self.data
        if not (data.path and _holds_chats(source.files[0], data)):
            self._write_text(source, folder)
        elif data.tokenizer == "words":
            raise UserError(f"{source.name} holds chats, which need data.tokenizer=subwords.")
        else:
            found = find_files(Path(data.path), data.layout)
            given = {split: chats.in_shards(files, data) for split, files in found.items()}
            ChatCorpus.write(folder, given, data.hold_out, source.name)

    def _write_text(self, source: Source[Splits], folder: Path) -> None:
        is_sample = not (self.data.path or self.name)  # its lines are distinct and shuffled
        rule = "tail" if is_sample else self.data.hold_out
        with draft_folder(self.kind) as scratch:
            given = self._text_class.write(scratch, source.read())
            _check_words(given, source.name, "")
            text = held_out.with_all_splits(given, folder, rule, self.data.unit)
        self._check(text)
        _check_words(text, source.name, " Remove its empty lines.")
        text.save_description(folder)


def _check_words(text: Text, name: str, cure: str) -> None:
    for split in text.splits:
        if not text.has_words(split):
            raise UserError(f"{name} has no words for its {split} split.{cure}")


def find_files(path: Path, layout: str) -> folders.Splits:
    """Returns each split's files in order, for the splits that are there."""
    if not folders.has_files(path):
        return {"train": [path]}
    root, found = folders.find_splits(path, layout)
    return {split or "train": folders.texts_or_tables(own, root) for split, own in found.items()}


def read_input(path: Path, data: ConfigDict) -> Iterator[str]:
    """Yields one text for each line or row of a command's `--input`, as it arrives."""
    for file in find_files(path, layout="flat")["train"]:
        for row in read_rows(file, data):
            yield row.removesuffix("\n")


def read_whole_texts(path: Path, data: ConfigDict) -> Iterator[str]:
    """Yields each text of a command's `--input`, as training would have read it."""
    return map("\n".join, read_texts(find_files(path, layout="flat")["train"], data))


def read_input_chats(
    path: Path, data: ConfigDict, expects_chats: bool, needs_answers: bool
) -> Iterator[Chat] | None:
    """Returns the chats of a command's `--input`, or None if it holds text.

    Args:
      path: a file, a folder or a pipe.
      data: the run's keys. An input that lacks the columns that they name may have the usual ones.
      expects_chats: whether a table that has both is read as chats, and not as text.
      needs_answers: whether each chat must have one.
    """
    files = find_files(path, layout="flat")["train"]
    if not (is_table(files[0], data) and (expects_chats or _holds_chats(files[0], data))):
        return None
    if not files[0].is_file():  # a pipe can be read only once
        return read_chats(files, data, needs_answers)
    usual = ConfigDict(data.to_dict() | {"prompt_column": "", "response_column": ""})
    for keys in (data, usual):
        if has_columns(files[0], chat_columns(keys, needs_answers), keys):
            return read_chats(files, keys, needs_answers)
    is_text = has_columns(files[0], text_columns(data), data)
    return None if is_text else read_chats(files, data, needs_answers)


def _holds_chats(file: Path, data: ConfigDict) -> bool:
    """Whether the keys name a chat's columns, or a table has those and no column `text`."""
    if data.prompt_column or data.response_column:
        return True
    if data.text_column != "text" or not (is_table(file, data) and file.is_file()):
        return False
    has_chats = has_columns(file, dataclasses.replace(chat_columns(data), hint=""), data)
    if has_chats and has_columns(file, text_columns(data), data):
        note(f"{file} is read as its column text. To score only answers, set data.prompt_column.")
        return False
    return has_chats
