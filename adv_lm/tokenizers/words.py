"""A tokenizer whose tokens are words, split on white space."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from adv_core.storage import load_words, read_json, save_words, write_json
from adv_lm.tokenizers.base import END_OF_TEXT, ENDS_FILE, Tokenizer

EOS, UNK = "<eos>", "<unk>"


def split_words(line: str) -> list[str]:
    """A line's words, and then `<eos>`."""
    return [*line.split(), EOS]


def join_words(words: Iterable[str]) -> str:
    """The words with spaces between them, and a line break for each `<eos>`."""
    text = " ".join("\n" if word == EOS else word for word in words)
    return "\n".join(line.strip() for line in text.split("\n"))


def _words_and_breaks(text: str) -> list[str]:
    return [word for line in text.split("\n") for word in split_words(line)][:-1]


class Words(Tokenizer):
    """Words by id: `<eos>`, `<unk>`, and then the rest from the most frequent down.

    >>> words = Words.from_counts({"cat": 2, "sat": 1, "the": 3}, min_count=2)
    >>> list(words)
    ['<eos>', '<unk>', 'the', 'cat']
    >>> words.encode(["the dog"])
    [[2, 1, 0]]

    Attributes:
      has_records: whether its texts are records.
      end_id: the token that follows a record's last `<eos>`, if there is one.
    """

    eos_id, unknown_id = 0, 1
    is_lossless = False

    def __init__(
        self, words: Iterable[str], has_records: bool = False, are_lines: bool = False
    ) -> None:
        self.tokens = tuple(words)
        self._ids = {word: index for index, word in enumerate(self.tokens)}
        self.has_records, self.are_lines = has_records, are_lines
        self.end_id = self._ids[END_OF_TEXT] if has_records else None
        self.start_id = self.eos_id if self.end_id is None else self.end_id
        self.banned: tuple[int, ...] = (self.unknown_id,)  # from samples
        if END_OF_TEXT in self and not has_records:
            self.banned += (self._ids[END_OF_TEXT],)

    @classmethod
    def from_counts(
        cls, counts: dict[str, int], min_count: int = 1, vocab_size: int | None = None
    ) -> Self:
        """The most frequent words of those that occur `min_count` times."""
        words = [w for w, count in counts.items() if count >= min_count and w not in (EOS, UNK)]
        words.sort(key=lambda word: (-counts[word], word))
        return cls([EOS, UNK, *words][:vocab_size])

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Reads a run folder's vocabulary."""
        return cls(load_words(folder), **read_json(folder / ENDS_FILE) or {})

    def save(self, folder: Path) -> None:
        """Writes one word a line into a run folder."""
        save_words(folder, self)
        if self.has_records:
            write_json(folder / ENDS_FILE, {"has_records": True, "are_lines": self.are_lines})

    def for_corpus(self, has_records: bool, are_lines: bool = False) -> Self:
        """Returns the tokenizer for records or a long text. Records may add the end token, last."""
        added = [END_OF_TEXT] if has_records and END_OF_TEXT not in self else []
        return type(self)([*self, *added], has_records, are_lines)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, closed by `<eos>`. A record has that after each line, then `end_id`."""
        if self.end_id is None:
            return [self.lookup(split_words(text)).tolist() for text in texts]
        return [[*ids, self.eos_id, self.end_id] for ids in self.encode_open(texts)]

    def encode_open(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, with `<eos>` for each line break and none added."""
        return [self.lookup(_words_and_breaks(text)).tolist() for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        """The text, with a line break for each `<eos>`."""
        return join_words(self[index] for index in ids)

    def unknown_words(self, text: str) -> list[str]:
        """Those of a text's words that are read as `<unk>`."""
        return [word for word in text.split() if word not in self]

    def endings(self, text: str) -> list[Any]:
        """Returns no choice, since a text's last word is whole."""
        return []

    def complete(self, prompt: str, ids: Sequence[int], has_ended: bool) -> str:
        """The text of a prompt's ids and more. The prompt keeps its unknown words."""
        words = _words_and_breaks(prompt)
        text = join_words([*words, self.decode(ids[len(words) :])])
        return text.removesuffix("\n") if has_ended else text

    def lookup(self, words: Iterable[str]) -> np.ndarray:
        """The words' ids, with `<unk>` for those not known."""
        return np.array([self._ids.get(word, self.unknown_id) for word in words], np.int32)

    def __contains__(self, word: object) -> bool:
        return word in self._ids

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Words) and self.tokens == other.tokens

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} words>"
