"""Rewrites the tables of docs/results.md and docs/performance.md from docs/results.

python -m experiments.tables
"""

import json
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from adv_core.analysis.comparison import paired_difference
from adv_core.display import number
from adv_docgan.report import PRECISION
from benchmarks import table
from experiments.run import RESULTS, recorded, recorded_curves, recorded_pairs

PAGES = [RESULTS.with_name(name) for name in ("results.md", "performance.md")]

_FRACTIONS = ("0.0002", "0.01", "0.2")
_PAPER_FRACTIONS = ("0.0001", "0.0002", "0.0005", "0.002", "0.01", "0.05", "0.2")
_CONFIRMATION_METRICS = {
    "test perplexity": "test_perplexity",
    "validation perplexity": "valid_perplexity",
    "‖h‖": "diversity.mean_context_norm",
    "mean cosine": "diversity.mean_cosine",
    "median nearest distance, normalised": "diversity.normalised.nearest_distance.median",
    "effective rank": "diversity.raw.effective_rank",
}


def refreshed(page: str) -> str:
    """The page, with the table under each `<!-- table: NAME -->` rebuilt from the recorded runs."""
    made = {
        "books": _books(),
        "confirmation": _confirmation(),
        "multi30k": _multi30k(),
        "paper": _paper(),
        "best": _best(),
        "negatives": _negatives(),
    }
    made |= table.tables(json.loads((RESULTS / "benchmark.json").read_bytes()))
    pattern = r"(<!-- table: (\w+) -->\n\n)(?:\|.*\n)*"
    return re.sub(pattern, lambda match: match[1] + made[match[2]], page)


def _books() -> str:
    def row(line: dict[str, Any]) -> list[str]:
        text = re.findall(r"texts/(\w+)", line["changes"])[0].title()
        bits, bzip2 = line["test_bits_per_byte"], line["test_bzip2"]
        scores = (f"{x:.3f}" for x in (line["valid_bits_per_byte"], bits, bzip2))
        minutes = f"{line['seconds'] / 60:.0f}"
        return [text, f"`{line['config']}`", minutes, *scores, f"{1 - bits / bzip2:.1%}"]

    header = ["text", "config", "minutes", "validation", "test", "bzip2", "saving"]
    return table.markdown(header, map(row, recorded("books")))


def _confirmation() -> str:
    pairs = recorded_pairs("confirmation", "noise", "both")
    rows = []
    for name, key in _CONFIRMATION_METRICS.items():
        noise, both = ([line[key] for line in arm] for arm in zip(*pairs, strict=True))
        paired = paired_difference(both, noise)
        means = statistics.mean(noise), statistics.mean(both), paired["difference"]
        interval = " to ".join(map(number, paired["interval"] or ()))
        rows.append([name, *map(number, means), interval])
    header = ["metric", "without", "with", "difference", "95% interval"]
    return table.markdown(header, rows)


def _multi30k() -> str:
    metrics = {
        "validation loss": "valid_loss",
        "validation BLEU": "valid_bleu",
        "test2016 BLEU": "test_bleu",
        "test2016 chrF": "test_chrf",
    }
    rows = (
        [f"`{line['config']}`", *(f"{line[key]:#.4g}" for key in metrics.values())]
        for line in recorded("translation")
    )
    return table.markdown(["config", *metrics], rows)


def _paper() -> str:
    arms_of_model = {"docnade": ("docnade_tree", "docnade")}
    rows = []
    for model, values in PRECISION.items():
        for arm in arms_of_model.get(model, (model,)):
            rows.append([f"`news20_{arm}`", *_precision_cells(arm, "test")])
        published = dict(zip(_PAPER_FRACTIONS, values.split(), strict=True))
        rows.append(["published", "", *(published[fraction] for fraction in _FRACTIONS)])
    return _precision_table("config", rows)


def _best() -> str:
    sources = {
        "`news20_best`": ("best", "test"),
        "DocNADE, same input": ("docnade_as_best", "test"),
        "LSA, same input": ("best", "lsa"),
        "TF-IDF, same input": ("best", "tfidf"),
        "LSA, Glover's input": ("adm", "lsa"),
        "TF-IDF, Glover's input": ("adm", "tfidf"),
    }
    rows = ([name, *_precision_cells(*source)] for name, source in sources.items())
    return _precision_table("model", rows)


def _negatives() -> str:
    arms = {
        "best, generator": "best_generator",
        "best, none": "best",
        "best, shuffled": "best_shuffled",
        "best, random": "best_random",
        "binary, generator": "adm",
        "binary, none": "dae",
        "binary, shuffled": "binary_shuffled",
        "binary, random": "binary_random",
    }
    rows = ([name, *_precision_cells(arm, "test")] for name, arm in arms.items())
    return _precision_table("model, negatives", rows)


def _precision_cells(arm: str, kind: str) -> list[str]:
    """The number of seeds, and the precision at each fraction. `kind` is a split or a baseline."""
    curves = recorded_curves("documents", arm, kind)
    if not curves:
        return ["not run", *("" for _ in _FRACTIONS)]
    return [str(len(curves)), *(_mean_and_deviation([c[f] for c in curves]) for f in _FRACTIONS)]


def _mean_and_deviation(values: Sequence[float]) -> str:
    numbers = [statistics.mean(values)]
    if len(values) > 1:
        numbers.append(statistics.stdev(values))
    return " ± ".join(f"{x:.3f}".removeprefix("0") for x in numbers)


def _precision_table(first_column: str, rows: Iterable[Sequence[str]]) -> str:
    return table.markdown([first_column, "seeds", *_FRACTIONS], rows)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
