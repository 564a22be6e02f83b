"""A corpus of chats: its splits in the token store, and its windows under a chat template."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from ml_collections import ConfigDict

from adv_core.data import shards, splits
from adv_core.data.cache import cached, draft_folder
from adv_core.data.text import SPLITS
from adv_core.storage import read_json, write_json
from adv_lm.data import records
from adv_lm.data.store import Store, Writer, blocks
from adv_lm.language.data.chat_batches import ChatWindows, cut_windows, survey_windows
from adv_lm.language.data.chats import split_last_answer
from adv_lm.language.data.text import RawText
from adv_lm.tokenizers.byte_pairs import BytePairs
from adv_lm.tokenizers.chat_template import Chat, ChatTemplate

_ABOUT, _LENGTHS, _SURVEY = "chats.json", "lengths", "survey.npz"
_SHARE = splits.Share(0.05, limit=1000)  # of the prompts, for each of validation and test
_CHATS_PER_PASS = 250
_MAX_BYTES_TO_LEARN_FROM = 20_000_000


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
            spell = functools.partial(json.dumps, ensure_ascii=False)
            stores = records.store_examples(given, spell, scratch, name, "chats")

            def draw(keys: np.ndarray, missing: list[str]) -> records.Drawn:
                if rule == "tail":
                    return _last_prompts(keys, missing)
                return records.draw_sample(stores["train"], keys, missing, _SHARE, math.inf)

            dealt, notes = records.deal(stores, folder, _prompt_key, draw, "prompts")
        sha = hashlib.sha256()
        for split, store in dealt.items():
            for block in blocks(store.values):
                sha.update(block.data)
            sha.update(split.encode())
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
        train = self.splits["train"]
        stride = math.ceil(len(train.values) / _MAX_BYTES_TO_LEARN_FROM)
        sample = _chats(train.pick(range(0, len(train), stride)))
        turns = itertools.chain.from_iterable(sample)
        texts = ([f"{turn['role'].capitalize()}:", turn["content"]] for turn in turns)
        with draft_folder("tokens") as scratch:
            text = RawText.write(scratch, {"train": texts})
            return dataclasses.replace(text, has_records=True).fit_tokenizer(data)

    def windows(self, split: str, template: ChatTemplate, limit: int | None) -> ChatWindows:
        """Returns a split's windows. A corpus is tokenised once, into the cache."""
        store = self.splits[split]

        def write_shard(rows: slice, folder: Path) -> None:
            lengths: list[int] = []
            chats = (chat for _, part in store.parts(rows) for chat in _chats(part))
            windows = _encode_windows(chats, template, limit, lengths)
            Store.write(folder, np.int32, ([window] for window in windows))
            Store.write(folder / _LENGTHS, np.int32, [[lengths]])

        def write(folder: Path) -> None:
            title = f"Tokenising the {split} split"
            with (
                Writer(folder, np.int32) as windows,
                Writer(folder / _LENGTHS, np.int32) as lengths,
            ):
                for shard in shards.write_shards(title, store.shards(), write_shard):
                    windows.add_shard(shard)
                    lengths.add_shard(shard / _LENGTHS)
            np.savez(folder / _SURVEY, **survey_windows(Store.open(folder)))

        reader = template.source, template.special_tokens, template.tokenizer.definition
        folder = cached("encoded", [], (self.fingerprint, split, reader, limit, _SURVEY), write)
        with np.load(folder / _SURVEY) as survey:
            return ChatWindows.of(Store.open(folder), Store.open(folder / _LENGTHS).values, survey)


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


def _last_prompts(keys: np.ndarray, missing: list[str]) -> records.Drawn:
    """The rows of the prompts that are the last to appear."""
    prompts, size = splits.eligible_keys(keys, _SHARE, len(missing))
    taken = zip(missing, np.split(prompts[-size * len(missing) :], len(missing)), strict=True)
    return {split: np.flatnonzero(splits.is_among(keys, own)) for split, own in taken}


def _chats(lines: Iterable[np.ndarray]) -> Iterator[Chat]:
    return (json.loads(line.tobytes()) for line in lines)


def _prompt_key(line: np.ndarray) -> int:
    """Equal for chats that are alike up to their last answer, whatever the case and spacing."""
    prompt, _ = split_last_answer(json.loads(line.tobytes()))
    return splits.copy_key("\0".join(turn["content"] for turn in prompt))
