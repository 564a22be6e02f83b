"""A language model's commands, for a peer that can score and continue ids."""

import itertools
import json
from pathlib import Path
from typing import Any, Protocol

from benchmarks.cases import Request

Window = tuple[list[int], int]  # ids, and how many of their predictions the window before has made


class Model(Protocol):
    """What a peer provides."""

    tokenizer: Any  # of `tokenizers`

    def score(self, windows: list[Window]) -> list[float]:
        """Returns the log-probability of each window's new tokens."""

    def generate(self, prompts: list[list[int]], length: int) -> list[list[int]]:
        """Returns each prompt's greedy continuation."""


def read_lines(request: Request) -> list[str]:
    """Returns the request's input."""
    return Path(request.input).read_text(encoding="utf-8").removesuffix("\n").split("\n")


def read_settings(request: Request) -> dict[str, Any]:
    """Returns what a peer must know of the run, to read a text as it does."""
    return json.loads(Path(request.export, "settings.json").read_bytes())


def answer(request: Request, model: Model) -> list[Any]:
    """Returns the texts of `generate`, or the log-probabilities of `score` or `evaluate`."""
    lines, settings = read_lines(request), read_settings(request)

    def encode(texts: list[str]) -> list[list[int]]:
        return [[*settings["start"], *one.ids] for one in model.tokenizer.encode_batch_fast(texts)]

    if request.name == "generate":
        prompts = encode([settings["template"].replace("{}", line) for line in lines])
        return model.tokenizer.decode_batch(model.generate(prompts, request.flags["length"]))
    texts = [f"{line}\n" for line in lines]
    encoded = encode(["".join(texts)] if request.name == "evaluate" else texts)
    windows = [_windows(ids, settings["context"]) for ids in encoded]
    scores = iter(model.score(list(itertools.chain(*windows))))
    return [sum(itertools.islice(scores, len(own))) for own in windows]


def _windows(ids: list[int], context: int) -> list[Window]:
    overlap = context // 2
    starts = range(0, max(1, len(ids) - 1 - overlap), context - overlap)
    return [(ids[start : start + context + 1], overlap if start else 0) for start in starts]
