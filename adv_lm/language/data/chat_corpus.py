"""A corpus of chats: its splits in the token store, and its windows under a chat template."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from ml_collections import ConfigDict

from adv_core.data import splits
from adv_core.data.cache import cached, draft_folder
from adv_core.data.text import SPLITS
from adv_core.errors import UserError
from adv_core.storage import read_json, write_json
from adv_lm.data.store import Store
from adv_lm.language.data.chat_batches import ChatWindows, cut_windows
from adv_lm.language.data.chats import split_last_answer
from adv_lm.language.data.text import RawText
from adv_lm.tokenizers.byte_pairs import BytePairs
from adv_lm.tokenizers.chat_template import Chat, ChatTemplate

_ABOUT = "chats.json"
_SHARE = splits.Share(0.05, limit=1000)  # of the prompts, for each of validation and test
_CHATS_PER_PASS = 1000


@dataclasses.dataclass(frozen=True)
class ChatCorpus:
    """Chats before a tokenizer is chosen.

    Attributes:
      splits: each split's chats, as JSON.
      notes: for the user, on the splits' overlap.
      fingerprint: a hash of the splits, the same however their source stored them.
    """

    splits: dict[str, Store]
    notes: Sequence[str]
    fingerprint: str

    has_records: ClassVar[bool] = True
    are_lines: ClassVar[bool] = False

    @staticmethod
    def write(folder: Path, given: Mapping[str, Iterable[Chat]], rule: str, name: str) -> None:
        """Stores all three splits. Missing ones take whole prompts, with all of their answers."""
        with draft_folder("tokens") as scratch:
            stores = {split: _store(scratch / split, chats) for split, chats in given.items()}
            for split, store in stores.items():
                if not len(store):
                    raise UserError(f"{name} has no records for its {split} split.")
            keys = {split: _prompt_keys(store) for split, store in stores.items()}
            rows = {split: np.arange(len(store)) for split, store in stores.items()}
            missing = [split for split in SPLITS if split not in stores]
            if missing:
                masks = _hold_out(keys["train"], missing, rule)
                rows |= {split: np.flatnonzero(mask) for split, mask in masks.items()}

            sha, kept_keys = hashlib.sha256(), {}
            for split in SPLITS:
                origin = "train" if split in missing else split
                chats = ([stores[origin][row]] for row in rows[split].tolist())
                sha.update(Store.write(folder / split, np.uint8, chats).values.data)
                sha.update(split.encode())
                kept_keys[split] = keys[origin][rows[split]]
        notes = splits.describe_overlap(kept_keys, "prompts")
        write_json(folder / _ABOUT, {"notes": notes, "fingerprint": sha.hexdigest()[:24]})

    @classmethod
    def open(cls, folder: Path) -> Self | None:
        """Returns the corpus in a folder, memory-mapped; None if the folder holds text."""
        about = read_json(folder / _ABOUT)
        if about is None:
            return None
        return cls({split: Store.open(folder / split) for split in SPLITS}, **about)

    def chats(self, split: str) -> Iterator[Chat]:
        """Yields a split's chats."""
        return _chats(self.splits[split])

    def fit_tokenizer(self, data: ConfigDict) -> BytePairs:
        """Returns a tokenizer learned from the training chats, as the plain template has them."""
        turns = itertools.chain.from_iterable(self.chats("train"))
        texts = ([f"{turn['role'].capitalize()}:", turn["content"]] for turn in turns)
        with draft_folder("tokens") as scratch:
            text = RawText.write(scratch, {"train": texts})
            return dataclasses.replace(text, has_records=True).fit_tokenizer(data)

    def windows(self, split: str, template: ChatTemplate, limit: int | None) -> ChatWindows:
        """Returns a split's windows. A corpus is tokenised once, into the cache."""

        def write(folder: Path) -> None:
            lengths: list[int] = []
            windows = _encode_windows(self.chats(split), template, limit, lengths)
            Store.write(folder, np.int32, ([window] for window in windows))
            np.save(folder / "lengths.npy", lengths)

        reader = template.source, template.special_tokens, template.tokenizer.definition
        folder = cached("encoded", [], (self.fingerprint, split, reader, limit), write)
        return ChatWindows.of(Store.open(folder), np.load(folder / "lengths.npy"))


def windows_in_memory(
    chats: Iterable[Chat], template: ChatTemplate, limit: int | None
) -> ChatWindows:
    """Returns the windows of chats that are no corpus, and so stay out of the cache."""
    lengths: list[int] = []
    windows = [window.tolist() for window in _encode_windows(chats, template, limit, lengths)]
    return ChatWindows.of(Store.of(windows), lengths)


def _encode_windows(
    chats: Iterable[Chat], template: ChatTemplate, limit: int | None, lengths: list[int]
) -> Iterator[np.ndarray]:
    """Yields the chats' windows, as `cut_windows` does, and adds each chat's length to a list."""
    chats = iter(chats)
    while batch := list(itertools.islice(chats, _CHATS_PER_PASS)):
        for chat in template.encode(batch):
            lengths.append(chat.length)
            yield from cut_windows(chat, limit)


def _hold_out(keys: np.ndarray, missing: list[str], rule: str) -> dict[str, np.ndarray]:
    """[N] masks for the missing splits and train: of the last prompts, or of random ones."""
    if rule != "tail":
        return splits.hold_out_sample(keys, np.ones(len(keys), bool), missing, _SHARE)
    prompts, size = splits.eligible_keys(keys, _SHARE, len(missing))
    last = prompts[-size * len(missing) :]
    taken = zip(missing, np.split(last, len(missing)), strict=True)
    return {split: np.isin(keys, own) for split, own in taken} | {"train": ~np.isin(keys, last)}


def _store(folder: Path, chats: Iterable[Chat]) -> Store:
    lines = ([json.dumps(chat, ensure_ascii=False).encode()] for chat in chats)
    return Store.write(folder, np.uint8, lines)


def _chats(store: Store) -> Iterator[Chat]:
    return (json.loads(line.tobytes()) for line in store)


def _prompt_keys(store: Store) -> np.ndarray:
    """[N] equal for chats that are alike up to their last answer, whatever the case and spacing."""
    prompts = (split_last_answer(chat)[0] for chat in _chats(store))
    texts = ("\0".join(turn["content"] for turn in prompt) for prompt in prompts)
    return np.fromiter(map(splits.copy_key, texts), np.int64)
