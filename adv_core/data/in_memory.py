"""Keeping a Python program's examples as JSON Lines, so that the one reader reads them."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from adv_core.data.cache import cached, draft_folder
from adv_core.errors import UserError

_KIND = "given"
_SPLITS = ("train", "valid", "validation", "dev", "test")


def save_examples(data: Any) -> Path:
    """Returns a file of these examples or, for a mapping from splits to examples, a folder.

    It lies in the private cache, since a run folder is for sharing and holds no corpus.
    """
    has_splits = isinstance(data, Mapping)
    if has_splits and ("train" not in data or not set(data) <= set(_SPLITS)):
        raise UserError(
            f"data has the keys {list(data)}. A dict's keys are splits: train, and any "
            "validation and test."
        )
    with draft_folder(_KIND) as draft:
        for name, examples in (data if has_splits else {"data": data}).items():
            with (draft / f"{name}.jsonl").open("w", encoding="utf-8") as file:
                file.writelines(map(_line, _rows(examples)))
        folder = cached(
            _KIND, [draft], None, lambda entry: shutil.copytree(draft, entry, dirs_exist_ok=True)
        )
    return folder if has_splits else folder / "data.jsonl"


def _rows(examples: Any) -> Iterable[Any]:
    if isinstance(examples, str | os.PathLike | Mapping):
        raise UserError(
            f"data takes a list of texts or records, not {examples!r:.40}. A file goes in "
            "config.data.path."
        )
    if hasattr(examples, "columns"):  # a data frame, which would yield its columns
        import pyarrow  # slow to import

        return pyarrow.table(examples).to_pylist()
    return examples


def _line(row: Any) -> str:
    if isinstance(row, list | np.ndarray) and all(isinstance(x, Mapping) for x in row):
        row = {"messages": list(row)}
    if isinstance(row, Mapping):
        row = {str(name): None if _is_missing(cell) else cell for name, cell in row.items()}
    elif not isinstance(row, str):
        raise UserError(f"data has {row!r:.40}, which is no text, dict or list of messages.")
    return json.dumps(row, default=_plain) + "\n"


def _is_missing(cell: Any) -> bool:
    return isinstance(cell, float) and math.isnan(cell)  # as pandas writes an empty cell


def _plain(cell: Any) -> Any:
    """What JSON can hold of bytes, an array, or any other object, such as a date."""
    if isinstance(cell, bytes):
        return cell.decode()
    return cell.tolist() if hasattr(cell, "tolist") else str(cell)
