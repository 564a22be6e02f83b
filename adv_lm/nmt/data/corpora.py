"""The named corpora, and the sample that needs no download."""

import itertools
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from adv_core.data.corpora import Corpus, Download, Rows
from adv_core.data.text import SPLITS, read_lines
from adv_lm.nmt.data.pairs import Pair, aligned

LANGUAGES = ("de", "en")

_SEGMENT = re.compile(r'<seg id="\d+">(.*)</seg>')  # these files are not always well-formed XML
_TALK_DETAILS = re.compile("<(url|talkid|keywords)>")
_TALK_TAGS = re.compile("</?(title|description)>")
_GERMAN = """ein zwei drei vier fünf sechs sieben acht neun zehn elf zwölf dreizehn vierzehn
    fünfzehn sechzehn siebzehn achtzehn neunzehn zwanzig dreißig vierzig fünfzig sechzig siebzig
    achtzig neunzig"""
_ENGLISH = """one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty
    ninety"""
_VALUES = [*range(1, 20), *range(20, 100, 10)]
_IN_GERMAN = dict(zip(_VALUES, _GERMAN.split(), strict=True))
_IN_ENGLISH = dict(zip(_VALUES, _ENGLISH.split(), strict=True))


def _sentences(path: Path) -> Iterator[str]:
    if path.suffix in (".sgm", ".xml"):
        return (found[1].strip() for found in map(_SEGMENT.search, read_lines(path)) if found)
    return read_lines(path)


def _talk_sentences(path: Path) -> Iterator[str]:
    lines = itertools.filterfalse(_TALK_DETAILS.search, _sentences(path))
    return (_TALK_TAGS.sub("", line).strip() for line in lines)


def _pairs(files: dict[str, Path], split: str, read: Callable[[Path], Any]) -> Iterator[Pair]:
    """Yields a split's pairs. A part is named by its split, any other words, and a language."""
    paths = [path for part, path in files.items() if part.startswith(split)]
    for german, english in zip(paths[::2], paths[1::2], strict=True):
        yield from aligned(read(german), read(english), german, english)


def _read_splits(files: dict[str, Path]) -> Rows:
    return {split: _pairs(files, split, _sentences) for split in SPLITS}


def _read_iwslt14(files: dict[str, Path]) -> Rows:
    """Keeps pairs of 1 to 175 Moses tokens a side and of like length. Every 23rd validates."""
    from sacremoses import MosesTokenizer  # slow to import

    german, english = map(MosesTokenizer, LANGUAGES)
    train = []
    for pair in _pairs(files, "train", _talk_sentences):
        fewer, more = sorted([len(german.tokenize(pair[0])), len(english.tokenize(pair[1]))])
        if fewer >= 1 and more <= min(175, 1.5 * fewer):
            train.append(pair)
    valid = train[22::23]
    del train[22::23]
    return {"train": train, "valid": valid, "test": _pairs(files, "test", _talk_sentences)}


def _corpus(folder: str, paths: dict[str, str], *downloads: Download, **details: Any) -> Corpus:
    """Describes a corpus from each part's path as it is published, with {} for the language."""
    unpacked = {
        f"{part} {language}": path.format(language, "src" if language == "de" else "ref")
        for part, path in paths.items()
        for language in LANGUAGES
    }
    files = {part: path.rpartition("/")[2] for part, path in unpacked.items()}
    return Corpus(folder, files, downloads, unpacked, fields=LANGUAGES, **details)


_MULTI30K_URL = (
    "https://raw.githubusercontent.com/multi30k/dataset/"
    "a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1"
)
_MULTI30K_SPLITS = {"train": "train", "valid": "val", "test": "test_2016_flickr"}
_MULTI30K_SHA256 = {
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "test_2016_flickr.lc.norm.tok.de": (
        "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4"
    ),
    "test_2016_flickr.lc.norm.tok.en": (
        "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2"
    ),
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "train.lc.norm.tok.de": "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505",
    "train.lc.norm.tok.en": "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "val.lc.norm.tok.de": "97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00",
    "val.lc.norm.tok.en": "46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec",
}


def _multi30k(name: str, form: str, folder: str, ending: str) -> Corpus:
    paths = {split: f"{stem}.{ending}" for split, stem in _MULTI30K_SPLITS.items()}
    files = [path.format(language) for path in paths.values() for language in LANGUAGES]
    return _corpus(
        "multi30k",
        paths,
        *(Download(one, f"{_MULTI30K_URL}/{folder}/{one}", _MULTI30K_SHA256[one]) for one in files),
        name=name,
        credit=f"Multi30k (Elliott et al. 2016), {form}. For research and education.",
        read=_read_splits,
        counts={"train": 29_000, "valid": 1014, "test": 1000},
    )


_IWSLT_TESTS = ("TED.dev2010", "TEDX.dev2012", "TED.tst2010", "TED.tst2011", "TED.tst2012")
_IWSLT14 = _corpus(
    "iwslt14",
    {"train": "de-en/train.tags.de-en.{}"}
    | {f"test {name}": f"de-en/IWSLT14.{name}.de-en.{{}}.xml" for name in _IWSLT_TESTS},
    Download(
        "de-en.tgz",
        "https://dl.fbaipublicfiles.com/fairseq/data/iwslt14/de-en.tgz",
        # As another project gives it. We have not checked it against the archive.
        "2c0e4d19e99384ffc7a395d6639297f98fd86a424b02a2ac1f52cd1ff85cf275",
    ),
    name="iwslt14",
    credit="IWSLT14 (Cettolo et al. 2014), in the standard splits, not tokenised or lower-cased.",
    read=_read_iwslt14,
    counts={"test": 6750},
)

_WMT14_SHA256 = {
    "www.statmt.org/wmt13/training-parallel-europarl-v7.tgz": (
        "0224c7c710c8a063dfd893b0cc0830202d61f4c75c17eb8e31836103d27d96e7"
    ),
    "www.statmt.org/wmt13/training-parallel-commoncrawl.tgz": (
        "c7a74e2ea01ac6c920123108627e35278d4ccb5701e15428ffa34de86fa3a9e5"
    ),
    "www.statmt.org/wmt14/training-parallel-nc-v9.tgz": (
        "cb8953f292298e6877ae433c98912b927cb0766b303f4540512ddd286c748485"
    ),
    "data.statmt.org/wmt19/translation-task/dev.tgz": (
        "7a7deccf82ebb05ba508dba5eb21356492224e8f630ec4f992132b029b4b25e7"
    ),
}
_WMT14 = _corpus(
    "wmt14",
    {
        "train europarl": "training/europarl-v7.de-en.{}",
        "train crawl": "commoncrawl.de-en.{}",
        "train news": "training/news-commentary-v9.de-en.{}",
        "valid": "dev/newstest2013.{}",
        "test": "dev/newstest2014-deen-{1}.{0}.sgm",
    },
    *(Download(url.split("/")[-1], f"https://{url}", sha) for url, sha in _WMT14_SHA256.items()),
    name="wmt14",
    credit="WMT14 (Bojar et al. 2014): Europarl v7, Common Crawl and News Commentary v9.",
    read=_read_splits,
    counts={"valid": 3000, "test": 3003},
)

_MULTI30K = _multi30k("multi30k", "lower-cased and tokenised", "tok", "lc.norm.tok.{}")
_MULTI30K_RAW = _multi30k("multi30k_raw", "as it was written", "raw", "{}.gz")
CORPORA = {corpus.name: corpus for corpus in (_MULTI30K, _MULTI30K_RAW, _IWSLT14, _WMT14)}


def sample_pairs() -> list[Pair]:
    """Pairs for 20,000 numbers below a million, all different so that none held out is seen."""
    chooser = random.Random(0)
    numbers = [*range(1, 1000), *chooser.sample(range(1000, 1_000_000), 19_001)]
    return [in_words(number) for number in numbers]


def in_words(number: int) -> Pair:
    """A number from 1 to 999,999, in German and in English.

    >>> in_words(42_301)
    ('zweiundvierzigtausenddreihunderteins', 'forty-two thousand three hundred and one')
    """
    ending = "s" if number % 100 == 1 else ""
    return _german(number) + ending, _english(number)


def _german(number: int) -> str:
    for size, name in ((1000, "tausend"), (100, "hundert")):
        if number >= size:
            return _german(number // size) + name + _german(number % size)
    if number == 0 or number in _IN_GERMAN:
        return _IN_GERMAN.get(number, "")
    return f"{_IN_GERMAN[number % 10]}und{_IN_GERMAN[number // 10 * 10]}"


def _english(number: int) -> str:
    for size, name in ((1000, "thousand"), (100, "hundred")):
        if number >= size:
            head, rest = f"{_english(number // size)} {name}", number % size
            joint = " and " if rest < 100 else " "
            return head + joint + _english(rest) if rest else head
    if number in _IN_ENGLISH:
        return _IN_ENGLISH[number]
    return f"{_IN_ENGLISH[number // 10 * 10]}-{_IN_ENGLISH[number % 10]}"
