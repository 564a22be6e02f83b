"""Text as its UTF-8 bytes, for the lossless tokenizers."""

import codecs
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from adv_core.data.cache import cached
from adv_core.data.splits import copy_key
from adv_core.data.text import SPLITS
from adv_core.errors import UserError
from adv_lm.data.store import Store, writing
from adv_lm.language.data.text import Lines, Stream, Text, line_edges
from adv_lm.tokenizers.byte_pairs import BytePairs

# A piece ends after a word, where no token can cross, so the pieces have the whole text's tokens.
_PIECE = re.compile(r".{1,65536}(?<=\S)(?=[ \n])|.{1,65536}", re.DOTALL)
_BYTES_PER_PASS = 1 << 20
_MAX_BYTES_OF_A_WORD = 8  # to count the words of a script without spaces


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
        return not all(piece.isspace() for piece in self.pieces(split))

    def pieces(self, split: str) -> Iterator[str]:
        """Yields a split's text, in pieces that can be tokenised one by one."""
        return _pieces(self.splits[split].values)

    def cut(self, content: np.ndarray, positions: np.ndarray) -> np.ndarray:
        for _ in range(3):
            positions = positions - (content[positions] >> 6 == 0b10)
        return positions

    def lines(self, content: np.ndarray, max_length: int) -> Lines:
        edges = line_edges(self.is_line_end(content), max_length)
        edges = np.union1d(self.cut(content, edges[:-1]), edges[-1:])
        view, keys, words = content.data, [], []
        for start, end in itertools.pairwise(edges.tolist()):
            text = str(view[start:end], "utf-8").strip()
            keys.append(copy_key(text))
            words.append(
                max(len(text.split()), math.ceil(len(text.encode()) / _MAX_BYTES_OF_A_WORD))
            )
        return Lines(np.diff(edges), np.array(keys, np.int64), np.array(words, np.int64))

    def stream(self, split: str, tokenizer: BytePairs) -> Stream:
        """Returns a split in a tokenizer's ids. A corpus is tokenised once, into the cache."""

        def write(folder: Path) -> None:
            with writing(folder, np.min_scalar_type(len(tokenizer) - 1)) as writer:
                for ids, is_last in self._encode(split, tokenizer):
                    writer.write(ids)
                    if is_last:
                        writer.end()

        if split in SPLITS:
            settings = self.fingerprint, split, tokenizer.definition, tokenizer.eos_id
            ids = Store.open(cached("encoded", [], settings, write)).values
        else:
            pieces = (ids for ids, _ in self._encode(split, tokenizer))
            ids = np.fromiter(itertools.chain.from_iterable(pieces), np.int32)
        lookup = np.arange(len(tokenizer), dtype=np.int32)
        return Stream(ids, lookup, start_id=tokenizer.start_id, sizes=tokenizer.sizes)

    def _encode(self, split: str, tokenizer: BytePairs) -> Iterator[tuple[list[int], bool]]:
        """Yields each piece's ids, and whether it is the last of its record or its long text."""
        for batch in _batches(self._marked_pieces(split)):
            pieces, are_last = zip(*batch, strict=True)
            for ids, is_last in zip(tokenizer.encode_open(pieces), are_last, strict=True):
                if is_last and self.has_records:
                    ids.append(tokenizer.eos_id)
                yield ids, is_last

    def _marked_pieces(self, split: str) -> Iterator[tuple[str, bool]]:
        store = self.splits[split]
        # A record's end token takes the place of its last line's end.
        texts = (record[:-1] for record in store) if self.has_records else [store.values]
        for content in texts:
            for piece in _pieces(content):
                yield piece, False
            yield "", True


def _pieces(content: np.ndarray) -> Iterator[str]:
    starts = range(0, len(content), _BYTES_PER_PASS)
    blocks = (content[start : start + _BYTES_PER_PASS].tobytes() for start in starts)
    rest = ""
    for block in codecs.iterdecode(blocks, "utf-8"):
        *whole, rest = _PIECE.findall(rest + block)
        yield from whole
    if rest:
        yield rest


def _batches(pieces: Iterator[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    """Yields lists that are large enough to keep the tokenizer's threads busy."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0])
        if size >= _BYTES_PER_PASS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
