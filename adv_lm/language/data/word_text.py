"""Text as the ids of its words, for the word tokenizer."""

import array
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from adv_core.data.splits import bytes_key
from adv_core.data.text import chunks
from adv_lm.language.data.text import Lines, Stream, Text, count_ids, line_edges
from adv_lm.tokenizers.base import END_OF_TEXT
from adv_lm.tokenizers.words import EOS, Words, join_words


class WordText(Text):
    """A corpus whose values are ids into a list of all its words, before a vocabulary is chosen."""

    unit = "tokens"
    dtype = np.int32

    @staticmethod
    def spell(line: str, word_ids: dict[str, int]) -> Sequence[int]:
        ids = array.array("i")
        for chunk in chunks(line):
            ids.extend([word_ids.setdefault(word, len(word_ids)) for word in chunk.split()])
        ids.append(word_ids.setdefault(EOS, len(word_ids)))
        return ids

    def rewrite(self, folder: Path, splits: Mapping[str, Iterable[np.ndarray]]) -> Self:
        """As `Text.rewrite`, with the end token after each record's last `<eos>`."""
        if not self.has_records:
            return super().rewrite(folder, splits)
        words = list(dict.fromkeys([*self.words, END_OF_TEXT]))
        end = words.index(END_OF_TEXT)
        closed = {
            split: (np.append(record, end) for record in records)
            for split, records in splits.items()
        }
        return dataclasses.replace(super().rewrite(folder, closed), words=words)

    def decode(self, values: np.ndarray) -> str:
        text = join_words(self.words[index] for index in values.tolist())
        return text.removesuffix(END_OF_TEXT) if self.has_records else text

    def is_line_end(self, values: np.ndarray) -> np.ndarray:
        return values == self.words.index(EOS)

    def counts(self, split: str) -> dict[str, int]:
        """Returns how often each word occurs in a split, for those that do."""
        counts = count_ids(self.splits[split].values, len(self.words))
        return {
            word: count for word, count in zip(self.words, counts.tolist(), strict=True) if count
        }

    def has_words(self, split: str) -> bool:
        return bool(self.counts(split).keys() - {EOS})

    def lines(self, values: np.ndarray, max_length: int) -> Lines:
        edges = line_edges(self.is_line_end(values), max_length)
        caseless: dict[str, int] = {}
        folded = np.array([caseless.setdefault(w.casefold(), len(caseless)) for w in self.words])
        keys = (bytes_key(folded[values[a:b]].tobytes()) for a, b in itertools.pairwise(edges))
        return Lines(np.diff(edges), np.fromiter(keys, np.int64), np.diff(edges) - 1)

    def stream(self, split: str, tokenizer: Words) -> Stream:
        unknown = sum(n for word, n in self.counts(split).items() if word not in tokenizer)
        lookup = tokenizer.lookup(self.words)
        return Stream(self.splits[split].values, lookup, unknown, tokenizer.start_id)
