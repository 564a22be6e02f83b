"""What a pretrained model says of its tokens beyond what training needs, kept for the export."""

from pathlib import Path
from typing import Any, NamedTuple

from adv_core.storage import read_json, write_json

_FILE = "pretrained_extras.json"


class Extras(NamedTuple):
    """Settings that pass from an imported model, through run folders, to an exported one.

    Attributes:
      tokenizer: keys of `tokenizer_config.json`, such as the pad token and the chat template.
      stop_ids: the tokens at which `transformers` stops generating.
    """

    tokenizer: dict[str, Any]
    stop_ids: list[int]

    @classmethod
    def load(cls, folder: Path) -> "Extras | None":
        """Returns those that a run folder keeps, if any."""
        kept = read_json(folder / _FILE)
        return cls(**kept) if kept else None

    def save(self, folder: Path) -> None:
        """Writes them into a run folder."""
        write_json(folder / _FILE, self._asdict())
