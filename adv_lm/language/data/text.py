"""A corpus in the token store, and the streams of token ids that a model reads from it."""

import abc
import array
import codecs
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from ml_collections import ConfigDict

from adv_core.data import shards
from adv_core.data.cache import cached
from adv_core.data.splits import copy_key
from adv_core.data.text import SPLITS, chunks
from adv_core.errors import UserError
from adv_core.storage import digest, write_json
from adv_lm.data.store import BLOCK, Store, Writer, blocks, ends_in, release, write_in_shards
from adv_lm.tokenizers.base import END_OF_TEXT
from adv_lm.tokenizers.byte_pairs import BytePairs
from adv_lm.tokenizers.words import EOS, Words, join_words

Texts = Iterable[Iterable[str]]  # each one as its lines
EndedLines = Iterable[str | None]  # the lines of texts, with None where a text ends
TextTokenizer = Words | BytePairs

_ABOUT, _COUNTS, _WORDS = "about.json", "counts.npy", "words.json"
_PIECES_PER_LINE, _MIN_PIECE_LENGTH = 50, 20  # for a line that is too long
# A piece ends after a word, where no token can cross, so the pieces have the whole text's tokens.
# A space is safest, since Llama 3 and Qwen join a line's end to the punctuation before it.
_PIECE = re.compile(
    r".{1,65536}\Z|.{1,65536}(?<=\S)(?= )|.{1,65536}(?<=\S)(?=\n)|.{1,65536}", re.DOTALL
)
_PIECES_PER_PASS = 32
_MAX_BYTES_OF_A_WORD = 8  # to count the words of a script without spaces
_SUBWORDS_PER_ROOT_BYTE, _MAX_SUBWORDS = 1.5, 32_768
_MAX_BYTES_TO_LEARN_FROM, _BYTES_PER_SAMPLE = 20_000_000, 1 << 16
_RANKED_TOKENS = 10_000_000  # enough to tell common tokens from rare ones


@dataclasses.dataclass(frozen=True)
class Stream:
    """One split's tokens under a vocabulary. Index it with an array of positions.

    Attributes:
      raw: ids into the text's own word list, perhaps memory-mapped.
      lookup: the vocabulary's id for each of those.
      unknown: how many tokens were words outside the vocabulary. A literal `<unk>` is inside it.
      start_id: the token that the first is predicted from.
      sizes: [V] each token's length in bytes, under a lossless tokenizer.
      ends: [N] where each record ends, if the text is of records.
      key: what tells `raw` from all others in the cache, if it is a corpus's.
    """

    raw: np.ndarray
    lookup: np.ndarray
    unknown: int = 0
    start_id: int = 0
    sizes: np.ndarray | None = None
    ends: np.ndarray | None = None
    key: object = None

    def __len__(self) -> int:
        return len(self.raw)

    def __getitem__(self, positions: np.ndarray | slice) -> np.ndarray:
        return self.lookup[self.raw[positions]]

    def head(self, tokens: int | None) -> "Stream":
        """The first tokens; all of them for None."""
        raw, ends = self.raw[:tokens], self.ends
        if ends is not None:
            ends = ends[: np.searchsorted(ends, len(raw), side="right")]
        return dataclasses.replace(self, raw=raw, ends=ends)

    def counts(self, vocab_size: int) -> np.ndarray:
        """[V] how often each id occurs. A corpus is counted once, into the cache."""

        def count() -> np.ndarray:
            size = len(self.lookup)
            each = (np.bincount(block, minlength=size) for block in blocks(self.raw))
            return sum(each, np.zeros(size, np.int64))

        if self.key and len(self) > BLOCK:
            settings = self.key, len(self)
            folder = cached("counts", [], settings, lambda new: np.save(new / _COUNTS, count()))
            raw_counts = np.load(folder / _COUNTS)
        else:
            raw_counts = count()
        return np.bincount(self.lookup, raw_counts, vocab_size).astype(np.int64)


class Lines(NamedTuple):
    """What holding out needs to know of each line of a text."""

    lengths: np.ndarray  # [N] in the text's unit, with the line's end
    keys: np.ndarray  # [N] equal for lines of the same words, in any case
    words: np.ndarray  # [N] how many


@dataclasses.dataclass(frozen=True)
class Text(abc.ABC):
    """A corpus before a tokenizer is chosen. A subclass says what the stores' values are.

    Attributes:
      splits: each split's records, or else the stretches of a long text, with their lines' ends.
      has_records: whether the sequences are records, each of which gets the end token.
      are_lines: whether every training record is one line, so that any other text is cut so too.
      words: what the values stand for, unless they are bytes.
      notes: for the user, on the splits' overlap.
      fingerprint: a hash of the splits, the same however their source stored them.
      unit: what to call the values.
      dtype: their type.
    """

    splits: dict[str, Store]
    has_records: bool = False
    are_lines: bool = False
    words: list[str] = dataclasses.field(default_factory=list)
    notes: Sequence[str] = ()
    fingerprint: str = ""

    unit: ClassVar[str]
    dtype: ClassVar[type]

    @classmethod
    def write(cls, folder: Path, splits: Mapping[str, Texts | shards.Sharded[str | None]]) -> Self:
        """Reads each split's texts, or its shards of `EndedLines`, into stores in a folder."""
        word_ids: dict[str, int] = {}
        for split, texts in splits.items():
            lines = texts if isinstance(texts, shards.Sharded) else shards.Sharded([texts], ended)
            write = functools.partial(cls._write_shard, lines.read)
            with Writer(folder / split, cls.dtype) as writer:
                for shard in shards.write_shards(f"Reading the {split} split", lines.jobs, write):
                    words = json.loads((shard / _WORDS).read_bytes())  # a shard numbers its own
                    ids = [word_ids.setdefault(word, len(word_ids)) for word in words]
                    writer.add_shard(shard, np.array(ids, cls.dtype) if ids else None)
        return cls({split: Store.open(folder / split) for split in splits}, words=list(word_ids))

    @classmethod
    def _write_shard(cls, read: Callable[[Any], EndedLines], job: object, folder: Path) -> None:
        word_ids: dict[str, int] = {}
        with Writer(folder, cls.dtype) as writer:
            for line in read(job):
                if line is None:
                    writer.end(keeps_empty=False)
                else:
                    writer.add(cls.spell(line, word_ids))
        (folder / _WORDS).write_text(json.dumps(list(word_ids)), encoding="utf-8")

    def rewrite(self, folder: Path, splits: Mapping[str, Iterable[np.ndarray]]) -> Self:
        """Returns a corpus of these sequences of this one's values, with its stores in a folder."""
        stores = {
            split: Store.write(folder / split, self.dtype, ([one] for one in sequences))
            for split, sequences in splits.items()
        }
        return dataclasses.replace(self, splits=stores)

    def as_records(self, folder: Path) -> Self:
        """Returns the corpus with its sequences as records. It may be stored in a new folder."""
        return dataclasses.replace(self, has_records=True)

    def save_description(self, folder: Path) -> None:
        """Writes all that `open` needs beside the stores."""
        about = vars(self) | {"fingerprint": self._hash()}
        del about["splits"]
        write_json(folder / _ABOUT, about)

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Returns the corpus in a folder, memory-mapped."""
        stores = {split: Store.open(folder / split) for split in SPLITS}
        return cls(stores, **json.loads((folder / _ABOUT).read_bytes()))

    def by_lines(self, folder: Path) -> Self:
        """Returns the corpus with each line as a sequence of its own, indexed in a new folder."""
        stores = {
            split: store.cut_after(self.is_line_end, folder / split)
            for split, store in self.splits.items()
        }
        return dataclasses.replace(self, splits=stores, are_lines=True)

    def copy_key(self, values: np.ndarray) -> int:
        """Returns the key of a record or a line and its copies, from at most its first block."""
        if len(values) > BLOCK:
            values = values[: self.cut(values, np.array(BLOCK))]
        return copy_key(self.decode(values))

    def examples(self, split: str) -> Iterator[str]:
        """Yields a split's records or, from a long text, its lines."""
        for sequence in self.splits[split]:
            edges = [0, len(sequence)] if self.has_records else self.line_edges(sequence)
            for start, end in itertools.pairwise(edges):
                yield self.decode(sequence[start:end]).removesuffix("\n")

    def line_edges(self, values: np.ndarray, max_length: int = sys.maxsize) -> np.ndarray:
        """[N + 1] where each line starts, and the last ends. A line that is too long is cut up."""
        edges = np.unique(np.concatenate([[0, len(values)], *ends_in(values, self.is_line_end)]))
        too_long = np.flatnonzero(np.diff(edges) > max_length)
        step = min(max_length, max(_MIN_PIECE_LENGTH, max_length // _PIECES_PER_LINE))
        cuts = [self.cut(values, np.arange(edges[n], edges[n + 1], step)) for n in too_long]
        return np.unique(np.concatenate([edges, *cuts]))

    def cut(self, values: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns each position, moved back to where the values may be cut."""
        return positions

    @staticmethod
    @abc.abstractmethod
    def spell(line: str, word_ids: dict[str, int]) -> bytes | Sequence[int]:
        """Returns the values of a line and its end. New words are added to `word_ids`."""

    @abc.abstractmethod
    def decode(self, values: np.ndarray) -> str:
        """Returns the text that values spell."""

    @abc.abstractmethod
    def is_line_end(self, values: np.ndarray) -> np.ndarray:
        """Returns whether each value ends a line."""

    @abc.abstractmethod
    def has_words(self, split: str) -> bool:
        """Returns whether a split is more than white space."""

    @abc.abstractmethod
    def lines(self, values: np.ndarray, edges: np.ndarray) -> Lines:
        """Returns the lines between `line_edges`."""

    @abc.abstractmethod
    def stream(self, split: str, tokenizer: Any) -> Stream:
        """Returns a split in a tokenizer's ids."""

    @abc.abstractmethod
    def fit_tokenizer(self, data: ConfigDict) -> TextTokenizer:
        """Returns a tokenizer learned from the training split, with room left for any end token."""

    @abc.abstractmethod
    def frequency_ranks(self, tokenizer: Any) -> np.ndarray:
        """Returns [V] each token's rank in the training text."""

    @abc.abstractmethod
    def describe_vocabulary(self, valid: Stream, size: int) -> str:
        """Returns a vocabulary's size, and how well it fits the validation text."""

    def _hash(self) -> str:
        stores = [self.splits[split] for split in SPLITS]
        sizes = [len(store.values) for store in stores]
        sha = hashlib.sha256(json.dumps([self.words, sizes] if self.words else sizes).encode())
        for store in stores:
            for numbers in [store.values, store.ends] if self.has_records else [store.values]:
                for block in blocks(numbers):
                    sha.update(block.data)
        return sha.hexdigest()[:24]


class WordText(Text):
    """A corpus whose values are ids into a list of all its words, before a vocabulary is chosen."""

    unit = "tokens"
    dtype = np.int32

    @staticmethod
    def spell(line: str, word_ids: dict[str, int]) -> Sequence[int]:
        ids = array.array("i")
        for chunk in chunks(line):
            ids.extend([word_ids.setdefault(word, len(word_ids)) for word in chunk.split()])
        ids.append(word_ids.setdefault(EOS, len(word_ids)))
        return ids

    def as_records(self, folder: Path) -> Self:
        """As `Text.as_records`, with the end token after each record's last `<eos>`."""
        words = list(dict.fromkeys([*self.words, END_OF_TEXT]))
        end = [words.index(END_OF_TEXT)]
        stores = {
            split: Store.write(folder / split, self.dtype, ([one, end] for one in store))
            for split, store in self.splits.items()
        }
        return dataclasses.replace(self, splits=stores, words=words, has_records=True)

    def decode(self, values: np.ndarray) -> str:
        text = join_words(self.words[index] for index in values.tolist())
        return text.removesuffix(END_OF_TEXT) if self.has_records else text

    def is_line_end(self, values: np.ndarray) -> np.ndarray:
        return values == self.words.index(EOS)

    def counts(self, split: str) -> dict[str, int]:
        """Returns how often each word occurs in a split, for those that do."""
        size = len(self.words)
        key = self.fingerprint and (self.fingerprint, split)
        counts = Stream(self.splits[split].values, np.arange(size), key=key).counts(size).tolist()
        return {word: count for word, count in zip(self.words, counts, strict=True) if count}

    def has_words(self, split: str) -> bool:
        return not all(self.is_line_end(one).all() for one in blocks(self.splits[split].values))

    def lines(self, values: np.ndarray, edges: np.ndarray) -> Lines:
        caseless: dict[str, int] = {}
        folded = np.array([caseless.setdefault(w.casefold(), len(caseless)) for w in self.words])
        keys = (hash(folded[values[a:b]].tobytes()) for a, b in itertools.pairwise(edges))
        return Lines(np.diff(edges), np.fromiter(keys, np.int64), np.diff(edges) - 1)

    def stream(self, split: str, tokenizer: Words) -> Stream:
        unknown = sum(n for word, n in self.counts(split).items() if word not in tokenizer)
        lookup, store = tokenizer.lookup(self.words), self.splits[split]
        ends = store.ends if self.has_records else None
        key = self.fingerprint and (self.fingerprint, split)
        return Stream(store.values, lookup, unknown, tokenizer.start_id, ends=ends, key=key)

    def fit_tokenizer(self, data: ConfigDict) -> Words:
        counts, limit = self.counts("train"), data.max_vocabulary
        if self.has_records:
            del counts[END_OF_TEXT]
            limit = limit and limit - 1
        words = Words.from_counts(counts, data.min_count, limit)
        if len(words) <= 2:
            raise UserError(
                f"No word of the training text occurs {data.min_count} times. Lower "
                "data.min_count, or give more text."
            )
        return words

    def frequency_ranks(self, tokenizer: Words) -> np.ndarray:
        return np.arange(len(tokenizer))

    def describe_vocabulary(self, valid: Stream, size: int) -> str:
        unknown = valid.unknown / len(valid)
        return f"{size:,} words; {unknown:.1%} of the validation tokens are unknown"


class RawText(Text):
    """A corpus whose values are its bytes."""

    unit = "bytes"
    dtype = np.uint8

    @staticmethod
    def spell(line: str, word_ids: dict[str, int]) -> bytes:
        try:
            return f"{line}\n".encode()
        except UnicodeEncodeError as error:
            raise UserError(f"The text is not valid Unicode: {error.reason}.") from None

    def decode(self, values: np.ndarray) -> str:
        return str(values.data, "utf-8")

    def is_line_end(self, values: np.ndarray) -> np.ndarray:
        return values == ord("\n")

    def has_words(self, split: str) -> bool:
        return not all(piece.isspace() for piece in _pieces(self.splits[split].values))

    def cut(self, content: np.ndarray, positions: np.ndarray) -> np.ndarray:
        for _ in range(3):
            positions = positions - (content[positions] >> 6 == 0b10)
        return positions

    def lines(self, content: np.ndarray, edges: np.ndarray) -> Lines:
        view, keys, words = content.data, [], []
        for start, end in itertools.pairwise(edges.tolist()):
            text = str(view[start:end], "utf-8").strip()
            keys.append(copy_key(text))
            unspaced_words = math.ceil(len(text.encode()) / _MAX_BYTES_OF_A_WORD)
            words.append(max(len(text.split()), unspaced_words))
        return Lines(np.diff(edges), np.array(keys, np.int64), np.array(words, np.int64))

    def stream(self, split: str, tokenizer: BytePairs) -> Stream:
        """Returns a split in a tokenizer's ids. A corpus is tokenised once, into the cache."""
        store, dtype = self.splits[split], np.min_scalar_type(len(tokenizer) - 1)

        def write_shard(job: slice, folder: Path) -> None:
            with Writer(folder, dtype) as writer:
                _encode(self._shard_pieces(store, job), tokenizer, writer)

        def write(folder: Path) -> Store:
            jobs = store.shards() if self.has_records else self._stretches(store.values)
            return write_in_shards(
                folder, dtype, f"Tokenising the {split} split", jobs, write_shard
            )

        key = None
        if split in SPLITS:
            key = digest([], self.fingerprint, split, tokenizer.definition, tokenizer.eos_id)
            ids = Store.open(cached("encoded", [], key, write))
        else:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                ids = write(Path(scratch))
        lookup, ends = np.arange(len(tokenizer), dtype=np.int32), None
        if self.has_records:
            ends = ids.ends
        return Stream(ids.values, lookup, 0, tokenizer.start_id, tokenizer.sizes, ends, key)

    def fit_tokenizer(self, data: ConfigDict) -> BytePairs:
        if data.tokenizer == "bytes":
            return BytePairs.fit([], 256)
        size = len(self.splits["train"].values)
        # Each subword needs examples to learn from, so a short text does better with few.
        suited = min(256 + round(_SUBWORDS_PER_ROOT_BYTE * math.sqrt(size)), _MAX_SUBWORDS)
        vocab_size = data.subwords or min(suited, data.max_vocabulary or suited)
        settings = vocab_size - int(self.has_records), data.min_count
        if size <= _MAX_BYTES_TO_LEARN_FROM:
            return BytePairs.fit(_pieces(self.splits["train"].values), *settings)

        def write(folder: Path) -> None:
            BytePairs.fit(self._sample(), *settings).save(folder)

        key = self.fingerprint or self._hash(), settings
        return BytePairs.load(cached("byte_pairs", [], key, write))

    def frequency_ranks(self, tokenizer: BytePairs) -> np.ndarray:
        counts_V = self.stream("train", tokenizer).head(_RANKED_TOKENS).counts(len(tokenizer))
        return np.argsort(np.argsort(-counts_V, kind="stable"))

    def describe_vocabulary(self, valid: Stream, size: int) -> str:
        per_token = len(self.splits["valid"].values) / len(valid)
        return f"a vocabulary of {size:,}; {per_token:.1f} bytes a token"

    def _sample(self) -> Iterator[str]:
        """Yields stretches at even distances in the training text."""
        content, count = self.splits["train"].values, _MAX_BYTES_TO_LEARN_FROM // _BYTES_PER_SAMPLE
        for start in np.linspace(0, len(content), count, endpoint=False, dtype=int):
            yield str(content[start : start + _BYTES_PER_SAMPLE].data, "utf-8", "ignore")
            release(content)

    def _stretches(self, content: np.ndarray) -> list[slice]:
        """Returns a long text in shards, each of which ends where a piece may."""
        edges = [0]
        while edges[-1] + shards.SHARD_SIZE < len(content):
            start = int(self.cut(content, np.array(edges[-1] + shards.SHARD_SIZE)))
            edges.append(start + len(next(_pieces(content[start:])).encode()))
            release(content)
        return [slice(start, end) for start, end in itertools.pairwise([*edges, len(content)])]

    def _shard_pieces(self, store: Store, shard: slice) -> Iterator[str]:
        """Yields a shard's pieces, and in place of a record's last line's end, "" for its end."""
        if not self.has_records:
            yield from _pieces(store.values[shard])
            return
        for _, part in store.parts(shard):
            for record in part:
                yield from _pieces(record[:-1])
                yield ""


TEXT_CLASSES: dict[str, type[Text]] = {"words": WordText, "subwords": RawText, "bytes": RawText}


def load_tokenizer(data: ConfigDict, folder: Path) -> TextTokenizer:
    """Returns the tokenizer of the run in a folder."""
    return Words.load(folder) if data.tokenizer == "words" else BytePairs.load(folder)


def ended(texts: Texts) -> Iterator[str | None]:
    """Yields texts as `EndedLines`."""
    for lines in texts:
        yield from lines
        yield None


def _encode(pieces: Iterator[str], tokenizer: BytePairs, writer: Writer) -> None:
    """Writes the pieces' ids. An empty piece ends a record."""
    end = np.array([tokenizer.eos_id])
    while batch := list(itertools.islice(pieces, _PIECES_PER_PASS)):
        encoded = iter(tokenizer.encode_corpus(list(filter(None, batch))))
        for piece in batch:
            writer.add(next(encoded) if piece else end)
            if not piece:
                writer.end()


def _pieces(content: np.ndarray) -> Iterator[str]:
    """Yields a text in pieces that can be tokenised one by one."""
    if len(content) <= 65536:  # most records are
        yield from filter(None, [str(content.data, "utf-8")])
        return
    rest = ""
    for block in codecs.iterdecode(map(np.ndarray.tobytes, blocks(content)), "utf-8"):
        *whole, rest = _PIECE.findall(rest + block)
        yield from whole
    if rest:
        yield rest
