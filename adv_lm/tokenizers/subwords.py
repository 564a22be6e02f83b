"""A tokenizer whose tokens are subwords, learned by SentencePiece."""

import contextlib
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import sentencepiece

from adv_core.errors import UserError
from adv_core.storage import damaged, replacing, save_words
from adv_lm.tokenizers.base import Tokenizer

WORD_START = "▁"

_FILE = "subwords.model"
_RESERVED = 3 + 256 + 1  # the special tokens, the bytes and WORD_START
# SentencePiece skips a sentence of over 4 × 1,048 bytes. A part ends at a space, if it has any.
_SHORT_PART = re.compile(r".{1,1048}(?= |$)|.{1,1048}")
# Ends a model whose text was lower-cased by `lower`; one without it learned from `str.lower`.
# It is field 200 of the protocol buffer, which SentencePiece leaves for extensions.
_PLAIN_I = b"\xc2\x0c\x07plain-i"
# White space that is no typographic space (Unicode's Zs), and the plain space.
_BREAKS = re.compile(r"[ \t-\r\x1c-\x1f\x85\u2028\u2029]+")


def plain_spaces(text: str) -> str:
    r"""Returns the words with one plain space between them.

    >>> plain_spaces(" a\u2028b\tc\xa0? ")
    'a b c ?'
    """
    return " ".join(text.split())


def tidy(text: str) -> str:
    r"""Returns `plain_spaces(text)`, but for no-break, thin and other typographic spaces.

    >>> tidy(" a\u2028b\tc\xa0? ")
    'a b c\xa0?'
    """
    if text.isprintable():  # it has only plain spaces, which is usual, and this way is quicker
        return plain_spaces(text)
    return _BREAKS.sub(" ", text).strip()


def lower(text: str) -> str:
    """Lower case. Python's own would turn the Turkish İ into an i with a second dot.

    >>> lower("İyi") == "iyi" != "İyi".lower()
    True
    """
    return text.lower().replace("i\u0307", "i")


class Subwords(Tokenizer):
    """Byte-pair encoding. A rare or unseen character is spelled in bytes, so nothing is lost.

    Attributes:
      model: SentencePiece's own file, as bytes.
      lowercase: whether texts lose their case.
    """

    def __init__(self, model: bytes, lowercase: bool) -> None:
        self.model, self.lowercase = model, lowercase
        self._lower = lower if model.endswith(_PLAIN_I) else str.lower
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.tokens = self._processor.id_to_piece(list(range(self._processor.vocab_size())))
        self.start_id, self.eos_id = self._processor.bos_id(), self._processor.eos_id()

    @classmethod
    def fit(cls, texts: Iterable[str], vocab_size: int, lowercase: bool = False) -> Self:
        """Learns at most `vocab_size` subwords; fewer if the texts have no more."""
        if vocab_size <= _RESERVED:
            raise UserError(
                f"data.subwords={vocab_size} cannot hold the 256 bytes and the special tokens. "
                f"Raise it above {_RESERVED}."
            )
        sentences = [lower(text) if lowercase else text for text in texts]
        try:
            model = _train(sentences, vocab_size)
        except RuntimeError:  # there are too many characters, or every sentence is too long
            sentences = [part for text in sentences for part in _SHORT_PART.findall(tidy(text))]
            try:
                model = _train(_without_rare_characters(sentences, vocab_size), vocab_size)
            except RuntimeError as error:
                raise UserError("No subwords could be learned from the training text.") from error
        return cls(model + _PLAIN_I if lowercase else model, lowercase)

    @classmethod
    def load(cls, folder: Path, lowercase: bool = False) -> Self:
        """Reads a run folder's subwords."""
        path = folder / _FILE
        if not path.exists():
            raise UserError(f"The run in {folder} has lost its {_FILE}.")
        with contextlib.suppress(RuntimeError):
            if path.stat().st_size:  # SentencePiece takes no bytes for no model yet
                return cls(path.read_bytes(), lowercase)
        raise damaged(path)

    def save(self, folder: Path) -> None:
        """Writes the model, and its subwords as a list to read."""
        save_words(folder, self)
        with replacing(folder / _FILE) as draft:
            draft.write_bytes(self.model)

    @functools.cached_property
    def is_writable(self) -> np.ndarray:
        """[V] False for what no translation may hold: <unk>, <s> and control characters."""
        controls = {f"<0x{byte:02X}>" for byte in range(0x20)}
        writable = np.array([piece not in controls for piece in self])
        writable[[self._processor.unk_id(), self.start_id]] = False
        return writable

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, closed by `eos_id`."""
        prepared = [tidy(self._lower(text) if self.lowercase else text) for text in texts]
        return self._processor.encode(prepared, add_eos=True)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, on one line."""
        return tidy(self._processor.decode(list(map(int, ids))))


def _train(sentences: Iterable[str], vocab_size: int) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        byte_fallback=True,
        character_coverage=0.9999,
        normalization_rule_name="identity",
        unk_id=0,
        eos_id=1,
        bos_id=2,
        minloglevel=2,
    )
    return model.getvalue()


def _without_rare_characters(sentences: Sequence[str], vocab_size: int) -> Iterable[str]:
    """If the characters do not all fit, keeps the commonest, in half of the vocabulary.

    The other half is left for merges. SentencePiece's `character_coverage` cannot go below 98%,
    so the rare characters become spaces in the text that it learns from.
    """
    counts = Counter(itertools.chain.from_iterable(sentences))
    del counts[" "], counts[WORD_START]
    room = vocab_size - _RESERVED
    if len(counts) <= room:
        return sentences
    rare = {ord(character): " " for character, _ in counts.most_common()[(room + 1) // 2 :]}
    return (sentence.translate(rare) for sentence in sentences)
