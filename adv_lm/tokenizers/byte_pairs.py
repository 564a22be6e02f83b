"""A lossless tokenizer: bytes, and any pairs of them that byte-pair encoding has merged.

One class wraps any `tokenizer.json` that spells text: that of `bytes`, of a language model's
`subwords`, or of a pretrained model, whether byte-level or in SentencePiece's style.
"""

import bisect
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from adv_core.errors import UserError
from adv_core.storage import damaged, read_json, replacing, save_words, write_json
from adv_lm.tokenizers.base import END_OF_TEXT, ENDS_FILE, Tokenizer

FILE = "tokenizer.json"

# No token crosses these parts. Unlike GPT-2's, they keep a letter with its marks, which most Indic
# scripts need, and a line's end on its own.
_PARTS = r" ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\n|[^\S\n]{1,32}(?!\S)|\s"
_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")  # all but a tab and a line's end
_SPACES = re.compile(" |▁".encode())
_WORD = re.compile(r"\s*+[^ ]*+(?:(?<=\s) \s*+[^ ]*+)*+")  # ends before a space, after no other
_WORD_END = re.compile(r"\S ")
_MAX_KNOWN_CHARACTERS = 2_000_000  # of the words whose ids are remembered
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _alphabet() -> dict[str, int]:
    """The byte that each of the library's letters stands for. A printable byte is its own."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    return dict(zip(letters, sorted(range(256), key=lambda b: chr(b) not in letters), strict=True))


_BYTE_OF_LETTER = _alphabet()


class Ending(NamedTuple):
    """A text as the tokens before its tail, and the choices for one token that covers the tail."""

    before: tuple[int, ...]
    last: list[int]  # the tokens that start with the tail
    exact: list[int]  # those of them that spell no more


class BytePairs(Tokenizer):
    r"""Byte-level byte-pair encoding, which spells any text exactly.

    >>> pairs = BytePairs.fit(["to be, or not to be"], vocab_size=258)
    >>> [pairs[token] for token in pairs.encode(["be é"])[0]]
    ['be', '▁', '<0xC3>', '<0xA9>', '<0x0A>']

    Attributes:
      definition: the content of `tokenizer.json`.
      spellings: each token's bytes, by id.
      added_ids: the tokens that no merge makes, such as the special ones.
      adds_space: whether it puts a space before a text, as SentencePiece does.
      start_id: what a text is read after, such as `<|endoftext|>`; by default a line's end.
      end_id: the token that ends a text, if there is one.
      has_records: whether its texts are records. `eos_id` is then `end_id`, and else a line's end.
    """

    is_lossless = True

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        start_id: int | None = None,
        end_id: int | None = None,
        has_records: bool = False,
        are_lines: bool = False,
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend, self.definition = backend, backend.to_str()
        added = {index: x.content for index, x in backend.get_added_tokens_decoder().items()}
        self.added_ids = frozenset(added)
        tokens = {index: token for token, index in backend.get_vocab().items()}
        spell = _spell_bytes if _is_byte_level(self.definition) else _spell_piece
        self.spellings = [
            added[index].encode() if index in added else spell(tokens[index])
            for index in range(len(tokens))
        ]
        self._spelling_sizes = np.array([len(spelling) for spelling in self.spellings])
        self.adds_space = self._bytes(backend.encode("a", add_special_tokens=False).ids) == b" a"
        texts = (spelling.decode(errors="surrogateescape") for spelling in self.spellings)
        self.tokens = ["".join(map(_visible, text)) for text in texts]
        line_end = self.spellings.index(b"\n")
        self.start_id = line_end if start_id is None else start_id
        self.end_id, self.has_records, self.are_lines = end_id, has_records, are_lines
        self.eos_id = end_id if has_records and end_id is not None else line_end
        self._known_words: dict[str, bytes] = {}
        self._known_characters = 0

    @classmethod
    def fit(cls, texts: Iterable[str], vocab_size: int, min_count: int = 1) -> Self:
        """The 256 bytes, and then merges of pairs that occur `min_count` times."""
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(_PARTS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=min_count,
            initial_alphabet=list(_BYTE_OF_LETTER),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Reads a run folder's tokenizer."""
        for name in (FILE, ENDS_FILE):
            if not (folder / name).exists():
                raise UserError(f"The run in {folder} has lost its {name}.")
        ends = read_json(folder / ENDS_FILE) or {}
        try:
            return cls(tokenizers.Tokenizer.from_file(str(folder / FILE)), **ends)
        except Exception:  # the library raises nothing narrower
            raise damaged(folder / FILE) from None

    def save(self, folder: Path) -> None:
        """Writes the definition, and the tokens as a list to read."""
        save_words(folder, self)
        ends = {"start_id": self.start_id, "end_id": self.end_id, "has_records": self.has_records}
        write_json(folder / ENDS_FILE, ends | {"are_lines": self.are_lines})
        with replacing(folder / FILE) as draft:
            draft.write_bytes(self.definition.encode())

    def for_corpus(self, has_records: bool, are_lines: bool = False) -> Self:
        """Returns the tokenizer for records or a long text. Records may add the end token, last."""
        if (has_records, are_lines) == (self.has_records, self.are_lines):
            return self
        backend, end_id = tokenizers.Tokenizer.from_str(self.definition), self.end_id
        if end_id is None:
            backend.add_special_tokens([END_OF_TEXT])
            end_id = backend.token_to_id(END_OF_TEXT)
        start_id: int | None = self.start_id
        if has_records and start_id not in backend.get_added_tokens_decoder():
            start_id = end_id  # for want of a start token, it follows the record before it
        return type(self)(backend, start_id, end_id, has_records, are_lines)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """[V] each token's length in bytes. A record's end counts as a line's end does."""
        sizes = self._spelling_sizes.copy()
        if self.has_records:  # an added space is no byte of the record, and so stands for its end
            sizes[self.eos_id] = 0 if self.adds_space else 1
        return sizes

    @property
    def banned(self) -> tuple[int, ...]:
        """Never sampled: special tokens but `end_id`, and those with a control character."""
        added = self._backend.get_added_tokens_decoder()
        special = {index for index, token in added.items() if token.special} - {self.end_id}
        texts = enumerate(spelling.decode(errors="ignore") for spelling in self.spellings)
        return tuple(i for i, text in texts if i in special or _CONTROLS.search(text))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, closed by `eos_id`, or by a token that ends with that line's end."""
        if not self.has_records:  # a pretrained model may know ".\n" only as one token
            return self.encode_open([f"{text}\n" for text in texts])
        return [[*ids, self.eos_id] for ids in self.encode_open(texts)]

    def encode_open(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, with nothing added."""
        return [encoding.ids for encoding in self._encode(self._backend.encode_batch_fast, texts)]

    def encode_corpus(self, texts: Sequence[str]) -> list[np.ndarray]:
        """`encode_open`, as arrays, and faster on much text: it encodes a word only once."""
        if not self._ends_with_each_word:
            return [np.array(ids, np.int32) for ids in self.encode_open(texts)]
        if self._known_characters > _MAX_KNOWN_CHARACTERS:
            self._known_words, self._known_characters = {}, 0
        known, words = self._known_words, [_WORD.findall(text) for text in texts]
        new = set(itertools.filterfalse(known.__contains__, itertools.chain.from_iterable(words)))
        if new:
            known.update(self._encode_words(sorted(new)))
            self._known_characters += sum(map(len, new))
        return [np.frombuffer(b"".join(map(known.__getitem__, own)), np.intc) for own in words]

    def encode_with_ends(self, texts: Sequence[str]) -> list[tuple[list[int], list[int]]]:
        """Each text's `encode_open`, and where in the text each of those tokens ends."""
        encodings = self._encode(self._backend.encode_batch, texts)
        return [(one.ids, [end for _, end in one.offsets]) for one in encodings]

    def endings(self, text: str) -> list[Ending]:
        """Returns the ways in which a longer text's tokens could cover the end of this one.

        The token that holds the text's last byte may go on past it: in mid-text, a space is the
        start of the next word's token. The text's own tokens are the first way.
        """
        (ids,) = self.encode_open([text])
        tails, whole = {tuple(ids[:-1]): self.spellings[ids[-1]]}, self._bytes(ids)
        for cut in range(max(0, len(text) - self.sizes.max()), len(text)):
            tail = text[cut:].encode()
            if self._starting_with(tail):
                (before,) = self.encode_open([text[:cut]])
                if self._bytes(before) + tail == whole:  # an added space may be missing
                    tails.setdefault(tuple(before), tail)
        return [self._ending(before, tail) for before, tail in tails.items()]

    def unknown_words(self, text: str) -> list[str]:
        """Returns none, since every word can be spelled."""
        return []

    def complete(self, prompt: str, ids: Sequence[int], has_ended: bool) -> str:
        """The text of a prompt's ids and more, less any control character that two tokens spell."""
        rest = self.decode(ids).removeprefix(self.decode(self.encode_open([prompt])[0]))
        return prompt + _CONTROLS.sub("", rest)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, less an added space and any bytes that make no whole character."""
        text = self._bytes(ids).decode(errors="ignore")
        return text.removeprefix(" ") if self.adds_space else text

    def _encode_words(self, words: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Yields each word with its ids. The library is far faster on them as one text."""
        inner: list[str] = []
        outer: list[str] = []
        for word in words:
            is_inner = word.startswith(" ") and not word[-1].isspace()
            (inner if is_inner else outer).append(word)
        encoded = self.encode_open(["".join(inner), *outer])
        ids = np.fromiter(itertools.chain.from_iterable(encoded), np.intc)
        word_ends = np.cumsum([len(word.encode()) for word in inner + outer])
        ends = np.searchsorted(np.cumsum(self._spelling_sizes[ids]), word_ends, side="right")
        content, edges = ids.tobytes(), [0, *(ends * ids.itemsize).tolist()]
        for word, (start, end) in zip(inner + outer, itertools.pairwise(edges), strict=True):
            yield word, content[start:end]

    def _encode(self, encode: Callable[..., list[Any]], texts: Sequence[str]) -> list[Any]:
        try:
            wanted = [text.encode() for text in texts]
        except UnicodeEncodeError as error:
            raise UserError(f"The text is not valid Unicode: {error.reason}.") from None
        encodings = encode(texts, add_special_tokens=False)
        for text, content, encoding in zip(texts, wanted, encodings, strict=True):
            if not self._is_spelled(content, encoding.ids):  # only another program's can fail
                alike = itertools.takewhile(bool, map(str.__eq__, text, self.decode(encoding.ids)))
                start = max(0, sum(alike) - 20)
                raise UserError(
                    "The model's tokenizer drops or changes characters of "
                    f"{text[start : start + 40]!r}. Only a text that it spells exactly can be used."
                )
        return encodings

    def _is_spelled(self, content: bytes, ids: Sequence[int]) -> bool:
        spelled = self._bytes(ids)
        if not self.adds_space:
            return spelled == content
        # It may add one after each special token too, and it reads ▁ as a space.
        return _SPACES.sub(b"", spelled) == _SPACES.sub(b"", content)

    def _ending(self, before: tuple[int, ...], tail: bytes) -> Ending:
        last = self._starting_with(tail)
        return Ending(before, last, [token for token in last if self.spellings[token] == tail])

    def _starting_with(self, prefix: bytes) -> list[int]:
        def start(index: int) -> bytes:
            return self.spellings[index][: len(prefix)]

        first = bisect.bisect_left(self._sorted_ids, prefix, key=start)
        return self._sorted_ids[first : bisect.bisect_right(self._sorted_ids, prefix, key=start)]

    @functools.cached_property
    def _ends_with_each_word(self) -> bool:
        """Whether a word has the same tokens alone as in a text."""
        texts = (spelling.decode(errors="replace") for spelling in self.spellings)
        return not (self.adds_space or any(map(_WORD_END.search, texts)))

    @functools.cached_property
    def _sorted_ids(self) -> list[int]:
        return sorted(range(len(self)), key=self.spellings.__getitem__)

    def _bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join(map(self.spellings.__getitem__, ids))


def _is_byte_level(definition: str) -> bool:
    parts = json.loads(definition)
    return '"ByteLevel"' in json.dumps([parts["pre_tokenizer"], parts["decoder"]])


def _spell_bytes(token: str) -> bytes:
    return bytes(_BYTE_OF_LETTER[letter] for letter in token)


def _spell_piece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()


def _visible(character: str) -> str:
    """A space as ▁, and what cannot be shown as its bytes, as SentencePiece has them."""
    if character == " ":
        return "▁"
    if character.isprintable() and character != "▁":
        return character
    return "".join(f"<0x{byte:02X}>" for byte in character.encode(errors="surrogateescape"))
