"""Measures what a corpus costs before the first step: memory, and the time of two starts.

    python -m benchmarks.corpus 50 5000

Sizes are in MB. Each corpus is made up, and is deleted afterwards with its cache. That takes four
times its size in the temporary folder.
"""

import argparse
import contextlib
import itertools
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tokenizers

_FORMS = {  # each one's file and config
    "records": ("corpus.jsonl", "gpt"),
    "text": ("corpus.txt", "gpt"),
    "chats": ("chats.jsonl", "gpt"),
    "pairs": ("pairs.jsonl", "nmt"),
}
_WORDS, _SENTENCES = 200_000, 200_000
_REFERENCE_BYTES, _TEXTS_PER_BATCH = 40e6, 1000

_START = """
import sys, jax
from adv_core import load_config
from adv_core.plan import checked_config, make_plan
from adv_core.workdir.folder import RunFolder

name, path, folder = sys.argv[1:]
config, run, phases = load_config(name), RunFolder(folder), []
config.data.path = path
plan = make_plan(checked_config(config), run, None)
plan.task.save_vocabulary(run.path)
plan.task.recipe(phases.append)
jax.block_until_ready(jax.jit(plan.task.initial)(jax.random.key(0)))
phases[0].batch_at(0)
print(plan.task.summary, file=sys.stderr)
"""


def main() -> None:
    """Prints a line of JSON for each size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=float, nargs="+")
    parser.add_argument("--form", choices=_FORMS, default="records")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(Path(folder), arguments.form, size * 1e6)), flush=True)


def measure(folder: Path, form: str, size: float) -> dict[str, Any]:
    """Returns the costs of a first and a second start, and the first one's speed."""
    name, config = _FORMS[form]
    with (folder / name).open("w", encoding="utf-8") as file:
        file.writelines(_up_to(size, _lines(form)))
    first, second = (_start(config, folder / name, folder / run) for run in ("first", "second"))
    results = {"form": form, "mb": size / 1e6, "first": first, "second": second}
    if form in ("records", "text"):
        reference = _encode_batch(folder / "first" / "tokenizer.json")
        for clock, seconds in reference.items():
            # What a second start takes too, such as importing JAX, is no preparation.
            ratio = seconds * size / _REFERENCE_BYTES / (first[clock] - second[clock])
            results[f"share_of_encode_batch_by_{clock}"] = round(ratio, 2)
        results["encode_batch_of_40_mb"] = reference
    return results


def _texts(most_sentences: int) -> Iterator[str]:
    """Yields different texts without end, of made-up words with Zipf's frequencies."""
    random = np.random.default_rng(0)
    syllables = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
    lengths = 1 + np.log10(np.arange(1, _WORDS + 1)).astype(int) * 3 // 4
    words = np.array(["".join(random.choice(syllables, n)) + "n" for n in lengths], object)
    ranks = (_WORDS ** random.random((_SENTENCES, 24))).astype(int) - 1
    sentences = np.array(
        [" ".join(words[row[: random.integers(6, 25)]]).capitalize() + "." for row in ranks], object
    )
    while True:
        for row in random.integers(_SENTENCES, size=(1000, most_sentences)):
            yield " ".join(sentences[row[: 2 + row[0] % (most_sentences - 1)]])


def _lines(form: str) -> Iterator[str]:
    texts = _texts(2 if form == "pairs" else 20)
    if form == "text":
        return (f"{text}\n" for text in texts)
    columns = {"records": ["text"], "chats": ["prompt", "response"], "pairs": ["de", "en"]}[form]
    return (json.dumps({name: next(texts) for name in columns}) + "\n" for _ in itertools.count())


def _up_to(size: float, texts: Iterator[str]) -> Iterator[str]:
    while size > 0:
        text = next(texts)
        size -= len(text)
        yield text


def _start(config: str, path: Path, workdir: Path) -> dict[str, float]:
    """Runs all that comes before the first step. Memory is that of all its processes together."""
    workdir.mkdir()
    environment = os.environ | {"ADVTEXT_CACHE": str(path.parent / "cache")}
    command = [sys.executable, "-c", _START, config, str(path), str(workdir)]
    cpu, wall, peak = _cpu_seconds(resource.RUSAGE_CHILDREN), time.perf_counter(), 0
    with psutil.Popen(command, env=environment) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(one.memory_info().rss for one in family))
            time.sleep(0.1)
        if process.wait():
            raise SystemExit("The start failed.")
    return {
        "peak_mb": round(peak / 1e6),
        "wall_seconds": round(time.perf_counter() - wall, 1),
        "cpu_seconds": round(_cpu_seconds(resource.RUSAGE_CHILDREN) - cpu, 1),
    }


def _encode_batch(definition: Path) -> dict[str, float]:
    """The seconds that `tokenizers` takes, on all cores, for such texts in memory."""
    tokenizer = tokenizers.Tokenizer.from_file(str(definition))
    texts = list(_up_to(_REFERENCE_BYTES, _texts(20)))
    cpu, wall = _cpu_seconds(resource.RUSAGE_SELF), time.perf_counter()
    for start in range(0, len(texts), _TEXTS_PER_BATCH):
        tokenizer.encode_batch(texts[start : start + _TEXTS_PER_BATCH])
    return {
        "wall_seconds": round(time.perf_counter() - wall, 1),
        "cpu_seconds": round(_cpu_seconds(resource.RUSAGE_SELF) - cpu, 1),
    }


def _cpu_seconds(who: int) -> float:
    usage = resource.getrusage(who)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
