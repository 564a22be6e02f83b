"""The protocol that every tokenizer implements."""

import abc
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

END_OF_TEXT = "<|endoftext|>"  # ends a record, in a file and in a vocabulary
ENDS_FILE = "text_ends.json"  # how a language model's texts start and end


class Tokenizer(Sequence[str]):
    """Maps texts to token ids and back. As a sequence, it holds the tokens by id.

    `load` may take more keywords, all with defaults.

    Attributes:
      tokens: by id, as they are shown.
      start_id: the token that a text is read after.
      eos_id: the token that closes every text.
      has_records: whether its texts are a language model's records.
      are_lines: whether each of those records is one line.
    """

    tokens: Sequence[str]
    start_id: int
    eos_id: int
    has_records = False
    are_lines = False

    @property
    def record_start(self) -> int | None:
        """The token that every record is read after, if its texts are records."""
        return self.start_id if self.has_records else None

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, closed by `eos_id`."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text that the ids spell."""

    @abc.abstractmethod
    def save(self, folder: Path) -> None:
        """Writes `vocabulary.txt` into a run folder, with whatever else `load` needs."""

    @classmethod
    @abc.abstractmethod
    def load(cls, folder: Path) -> Self:
        """Reads a run folder's tokenizer. A missing or damaged file raises `UserError`."""

    def __getitem__(self, index: Any) -> Any:
        return self.tokens[index]

    def __len__(self) -> int:
        return len(self.tokens)
