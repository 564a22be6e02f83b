"""The cases' text, from the named corpora's files. It needs no TFDS."""

import json
from collections.abc import Iterable
from pathlib import Path

from adv_core.data.corpora import locate
from adv_core.data.text import read_lines
from adv_lm.language.data.corpora import CORPORA as TEXTS
from adv_lm.nmt.data.corpora import CORPORA as PAIRS

_PARAGRAPHS, _CHATS = 5000, 40
_FEWEST_WORDS, _OPENING_WORDS = 10, 6


def corpus(name: str, folder: Path) -> str:
    """Returns a `data.path`: of "ptb", "wikitext2", its "paragraphs", or Multi30k's "pairs".

    "chats" are a few of those pairs, as prompts and answers.
    """
    if name in TEXTS:
        return str(locate(TEXTS[name], None)["train"].parent)
    if name == "paragraphs":
        return write(folder / "paragraphs.txt", _paragraphs("train")[:_PARAGRAPHS])
    columns, pairs = ("de", "en"), _pairs("train")
    if name == "chats":
        columns, pairs = ("prompt", "response"), pairs[:_CHATS]
    records = (json.dumps(dict(zip(columns, pair, strict=True))) for pair in pairs)
    return write(folder / f"{name}.jsonl", records)


def lines(kind: str, count: int) -> list[str]:
    """Returns so many lines of test text. "kilobytes" are one line of that size."""
    if kind in ("sentences", "questions"):
        sentences = [english for _, english in _pairs("test")[:count]]
        if kind == "questions":
            return [f"Write a long story that begins: {sentence}" for sentence in sentences]
        return sentences
    if kind == "kilobytes":
        return [" ".join(_paragraphs("test"))[: 1000 * count].strip()]
    paragraphs = _paragraphs("test")[:count]
    if kind == "openings":
        return [" ".join(paragraph.split()[:_OPENING_WORDS]) for paragraph in paragraphs]
    return paragraphs


def write(path: Path, texts: Iterable[str]) -> str:
    """Writes lines unless the file has them, since a cache goes by its time. Returns its path."""
    content = "".join(f"{text}\n" for text in texts).encode()
    if not path.exists() or path.read_bytes() != content:
        path.write_bytes(content)
    return str(path)


def _paragraphs(split: str) -> list[str]:
    words = (line.split() for line in read_lines(locate(TEXTS["wikitext2"], None)[split]))
    known = ([word for word in own if word != "<unk>"] for own in words)
    return [" ".join(own) for own in known if len(own) >= _FEWEST_WORDS]


def _pairs(split: str) -> list[tuple[str, ...]]:
    multi30k = PAIRS["multi30k_raw"]
    return list(multi30k.read(locate(multi30k, None))[split])
