"""Text as its UTF-8 bytes, for the lossless tokenizers."""

import codecs
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from adv_core.data.cache import cached
from adv_core.data.splits import copy_key
from adv_core.data.text import SPLITS
from adv_core.errors import UserError
from adv_lm.language.data.text import Lines, Stream, line_edges
from adv_lm.tokenizers.byte_pairs import BytePairs

# A piece ends after a word, where no token can cross, so the pieces have the whole text's tokens.
_PIECE = re.compile(r".{1,65536}(?<=\S)(?=[ \n])|.{1,65536}", re.DOTALL)
_BYTES_PER_PASS = 1 << 20
_PIECES_PER_PASS = 16
_MAX_BYTES_OF_A_WORD = 8  # to count the words of a script without spaces


@dataclasses.dataclass(frozen=True)
class RawText:
    """A corpus before a tokenizer is chosen: each split's bytes, with a \\n after every line."""

    splits: dict[str, np.ndarray]
    notes: Sequence[str] = ()  # for the user, on the splits' overlap

    unit = "bytes"

    @classmethod
    def from_lines(cls, lines: Mapping[str, Iterable[str]]) -> Self:
        """Reads each split's lines once."""
        splits = {}
        for split, split_lines in lines.items():
            content = bytearray()
            try:
                for line in split_lines:
                    content += f"{line}\n".encode()
            except UnicodeEncodeError as error:
                raise UserError(f"The {split} text is not valid Unicode: {error.reason}.") from None
            splits[split] = np.frombuffer(content, np.uint8)
        return cls(splits)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Memory-maps the text that `save` wrote."""
        splits = {split: np.load(folder / f"{split}.npy", mmap_mode="r") for split in SPLITS}
        return cls(splits, json.loads((folder / "overlap.json").read_bytes()))

    def save(self, folder: Path) -> None:
        """Writes the bytes and the notes."""
        for split, content in self.splits.items():
            np.save(folder / f"{split}.npy", content)
        (folder / "overlap.json").write_text(json.dumps(self.notes), encoding="utf-8")

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the splits."""
        sha = hashlib.sha256(json.dumps([len(self.splits[split]) for split in SPLITS]).encode())
        for split in SPLITS:
            sha.update(self.splits[split].data)
        return sha.hexdigest()[:24]

    def has_words(self, split: str) -> bool:
        """Whether a split is more than white space."""
        return not all(piece.isspace() for piece in self.pieces(split))

    def pieces(self, split: str) -> Iterator[str]:
        """A split's text, in pieces that can be tokenised one by one."""
        content, rest = self.splits[split], ""
        starts = range(0, len(content), _BYTES_PER_PASS)
        blocks = (content[start : start + _BYTES_PER_PASS].tobytes() for start in starts)
        for block in codecs.iterdecode(blocks, "utf-8"):
            *whole, rest = _PIECE.findall(rest + block)
            yield from whole
        yield from filter(None, [rest])

    def cut(self, content: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Each position, moved back to where its character starts."""
        for _ in range(3):
            positions = positions - (content[positions] >> 6 == 0b10)
        return positions

    def lines(self, content: np.ndarray, max_length: int) -> Lines:
        """Some of this text's bytes as lines. One of over `max_length` is cut into pieces."""
        edges = line_edges(content == ord("\n"), max_length)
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
        """A split in a tokenizer's ids. A corpus is tokenised once, into the cache."""
        if split in SPLITS:
            folder = cached(
                "encoded",
                [],
                (self.fingerprint, split, tokenizer.definition),
                lambda draft: np.save(draft / "ids.npy", self._encode(split, tokenizer)),
            )
            ids = np.load(folder / "ids.npy", mmap_mode="r")
        else:
            ids = self._encode(split, tokenizer)
        lookup = np.arange(len(tokenizer), dtype=np.int32)
        return Stream(ids, lookup, start_id=tokenizer.start_id, sizes=tokenizer.sizes)

    def _encode(self, split: str, tokenizer: BytePairs) -> np.ndarray:
        pieces, dtype = self.pieces(split), np.min_scalar_type(len(tokenizer) - 1)
        parts = [np.zeros(0, dtype)]
        while batch := list(itertools.islice(pieces, _PIECES_PER_PASS)):
            parts += [np.array(ids, dtype) for ids in tokenizer.encode_open(batch)]
        return np.concatenate(parts)
