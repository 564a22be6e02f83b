"""TFDS builders for Multi30k, IWSLT14 and WMT14: one record a pair, with `de` and `en`."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import tensorflow_datasets as tfds

from adv_core.data.text import read_lines
from adv_core.data.tfds import TFDS_SPLITS, CorpusBuilder, Record
from adv_lm.nmt.data.corpora import LANGUAGES, PUBLISHED
from adv_lm.nmt.data.pairs import Pair, aligned

_SEGMENT = re.compile(r'<seg id="\d+">(.*)</seg>')  # these files are not always well-formed XML
_TALK_DETAILS = re.compile("<(url|talkid|keywords)>")
_TALK_TAGS = re.compile("</?(title|description)>")


class _PairBuilder(CorpusBuilder, skip_registration=True):  # type: ignore[call-arg]
    fields = LANGUAGES

    def _splits(self) -> dict[str, Iterator[Record]]:
        return {
            name: (dict(zip(LANGUAGES, pair, strict=True)) for pair in self._pairs(split))
            for split, name in TFDS_SPLITS.items()
        }

    def _pairs(self, split: str) -> Iterator[Pair]:
        paths = [path for part, path in self._split_files.items() if part.startswith(split)]
        for german, english in zip(paths[::2], paths[1::2], strict=True):
            yield from aligned(self._lines(german), self._lines(english), german, english)

    def _lines(self, path: Path) -> Iterable[str]:
        if path.suffix in (".sgm", ".xml"):
            return (found[1].strip() for found in map(_SEGMENT.search, read_lines(path)) if found)
        return read_lines(path)


class Multi30k(_PairBuilder):
    """Multi30k (Elliott et al. 2016), lower-cased and tokenised. For research and education."""

    VERSION = tfds.core.Version("1.0.0")
    corpus = PUBLISHED["multi30k"].corpus


class Multi30kRaw(_PairBuilder):
    """Multi30k (Elliott et al. 2016), as it was written. For research and education."""

    VERSION = tfds.core.Version("1.0.0")
    corpus = PUBLISHED["multi30k_raw"].corpus


class Iwslt14(_PairBuilder):
    """IWSLT14 (Cettolo et al. 2014), in the standard splits, but not tokenised or lower-cased."""

    VERSION = tfds.core.Version("1.0.0")
    corpus = PUBLISHED["iwslt14"].corpus

    def _pairs(self, split: str) -> Iterator[Pair]:
        if split == "test":
            return super()._pairs(split)
        is_valid = (number % 23 == 0 for number in itertools.count(1))
        kept = _of_like_length(super()._pairs("train"))
        return (pair for pair in kept if next(is_valid) == (split == "valid"))

    def _lines(self, path: Path) -> Iterable[str]:
        lines = itertools.filterfalse(_TALK_DETAILS.search, super()._lines(path))
        return (_TALK_TAGS.sub("", line).strip() for line in lines)


class Wmt14(_PairBuilder):
    """WMT14 (Bojar et al. 2014): Europarl v7, Common Crawl and News Commentary v9."""

    VERSION = tfds.core.Version("1.0.0")
    corpus = PUBLISHED["wmt14"].corpus

    def _max_records(self, split: str) -> int:
        return sum(1 for _ in self._pairs(split)) if split == "train" else 0


def _of_like_length(pairs: Iterable[Pair]) -> Iterator[Pair]:
    """Keeps the pairs with 1 to 175 Moses tokens a side, and a length ratio of at most 1.5."""
    from sacremoses import MosesTokenizer

    german, english = map(MosesTokenizer, LANGUAGES)
    for pair in pairs:
        fewer, more = sorted([len(german.tokenize(pair[0])), len(english.tokenize(pair[1]))])
        if fewer >= 1 and more <= min(175, 1.5 * fewer):
            yield pair


BUILDERS = {"multi30k": Multi30k, "multi30k_raw": Multi30kRaw, "iwslt14": Iwslt14, "wmt14": Wmt14}
