"""Measures what a corpus costs before the first step: memory, and the time of each start.

    python -m benchmarks.corpus 50 5000 mine.jsonl

A number is the size in MB of a made-up corpus. A file holds JSON Lines with a field `text`. Each
is given to the real command, which is ended as training begins. The temporary folder, or
`--folder`, needs four times a corpus's size. What `--folder` already has is not prepared again.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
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
_BLOCK_BYTES = 50e6  # far more text than any tokenizer here remembers the words of
_REFERENCE_BYTES, _TEXTS_PER_BATCH = 10e6, 1000


def main() -> None:
    """Prints a line of JSON for each corpus."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+")
    parser.add_argument("--form", choices=_FORMS, default="records")
    parser.add_argument("--words", type=int, default=500_000, help="that a corpus is made of")
    parser.add_argument("--folder", type=Path, help="keeps the corpora and their caches")
    parser.add_argument("--repeats", type=int, default=3, help="of the later start")
    arguments = parser.parse_args()
    name, config = _FORMS[arguments.form]
    for corpus in arguments.corpora:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (arguments.folder or Path(scratch)) / f"{arguments.form}-{Path(corpus).stem}"
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / name if corpus.isdigit() else Path(corpus)
            if corpus.isdigit() and not path.exists():
                _write_corpus(path, int(corpus) * 1e6, arguments.form, arguments.words)
            results = measure(config, path, folder, arguments.repeats)
            if arguments.form in ("records", "text") and "first" in results:
                results |= _against_encode_batch(results, path, folder / "first" / "tokenizer.json")
            print(json.dumps({"corpus": corpus, "form": arguments.form} | results), flush=True)


def measure(config: str, path: Path, folder: Path, repeats: int) -> dict[str, Any]:
    """Returns the costs of a first start, unless the folder has had one, and of later starts."""
    results: dict[str, Any] = {"later": []}
    if not (folder / "first").exists():
        results["first"] = _start(config, path, folder / "cache", folder / "first")
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as workdir:
            results["later"].append(_start(config, path, folder / "cache", Path(workdir)))
    return results


def _start(config: str, path: Path, cache: Path, workdir: Path) -> dict[str, float]:
    """The costs of all the command's processes together, up to its line "Training on"."""
    command = [sys.executable, "-m", "launch.main", f"--config={config}", f"--workdir={workdir}"]
    command += [f"--config.data.path={path}"]
    environment = os.environ | {"ADVTEXT_CACHE": str(cache)}
    began, peak = time.perf_counter(), 0
    process = psutil.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )

    def watch() -> None:
        nonlocal peak
        while process.returncode is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(one.memory_info().rss for one in family))
            time.sleep(0.25)

    def so_far() -> dict[str, float]:
        return {
            "peak_mb": round(peak / 1e6),
            "wall_seconds": round(time.perf_counter() - began, 1),
            "cpu_seconds": round(sum(process.cpu_times()[:4]), 1),  # with its ended workers'
        }

    threading.Thread(target=watch, daemon=True).start()
    with process:
        for line in process.stdout:
            print(line, end="", file=sys.stderr)
            if line.startswith("Training on"):
                costs = so_far()
                process.kill()
                return costs
    raise SystemExit("The start failed.")


def _against_encode_batch(results: dict[str, Any], path: Path, definition: Path) -> dict[str, Any]:
    """The speed of all preparation, as a share of that of `tokenizers` on texts in memory."""
    tokenizer = tokenizers.Tokenizer.from_file(str(definition))
    with path.open(encoding="utf-8") as file:
        lines = list(_up_to(_REFERENCE_BYTES, file))
    texts = [json.loads(line)["text"] for line in lines] if path.suffix == ".jsonl" else lines
    cpu, wall = time.process_time(), time.perf_counter()
    for start in range(0, len(texts), _TEXTS_PER_BATCH):
        tokenizer.encode_batch(texts[start : start + _TEXTS_PER_BATCH])
    spent = {"wall_seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    scale = path.stat().st_size / len("".join(lines).encode())
    shares = {}
    for clock, seconds in spent.items():
        # What a later start takes too, such as importing JAX, is no preparation.
        later = min(one[clock] for one in results["later"])
        shares[clock] = round(scale * seconds / (results["first"][clock] - later), 2)
    whole = {clock: round(scale * seconds, 1) for clock, seconds in spent.items()}
    return {"encode_batch": whole, "share_of_its_speed": shares}


def _write_corpus(path: Path, size: float, form: str, vocabulary: int) -> None:
    """Writes a block of records again and again. Each text opens with its block's number."""
    texts = _texts(vocabulary, most_sentences=2 if form == "pairs" else 20)
    columns = {"chats": ["prompt", "response"], "pairs": ["de", "en"]}.get(form, ["text"])
    records = (json.dumps({name: next(texts) for name in columns}) for _ in itertools.count())
    lines = (f"{line}\n" for line in (texts if form == "text" else records))
    block = "".join(_up_to(min(size, _BLOCK_BYTES), lines)).encode()
    with path.open("wb") as file:
        for number in range(math.ceil(size / _BLOCK_BYTES)):
            file.write(block.replace(b"###", b"%03d" % number))


def _texts(vocabulary: int, most_sentences: int) -> Iterator[str]:
    """Yields texts without end, of made-up words that are drawn one by one under Zipf's law."""
    random = np.random.default_rng(0)
    syllables = np.array([first + second for first in "bdfgklmnprstvz" for second in "aeiou"])
    lengths = 1 + np.log10(np.arange(1, vocabulary + 1)).astype(int) * 3 // 4
    spellings = zip(random.choice(syllables, (vocabulary, 4)).tolist(), lengths, strict=True)
    words = np.array(["".join(own[:length]) + "n" for own, length in spellings], object)
    while True:
        rows = words[(vocabulary ** random.random((most_sentences, 24))).astype(int) - 1].tolist()
        counts = random.integers(6, 25, random.integers(2, most_sentences + 1))
        sentences = (" ".join(row[:count]) for row, count in zip(rows, counts, strict=False))
        yield "### " + " ".join(f"{sentence.capitalize()}." for sentence in sentences)


def _up_to(size: float, texts: Iterator[str]) -> Iterator[str]:
    for text in texts:
        yield text
        size -= len(text)
        if size <= 0:
            return


if __name__ == "__main__":
    main()
