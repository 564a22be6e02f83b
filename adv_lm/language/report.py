"""A language model's part of a comparison or a report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from adv_core.analysis.page import Section, Table
from adv_core.analysis.reporter import corpus_name
from adv_lm.language import inference
from adv_lm.language.evaluation import BATCH_LENGTH
from adv_lm.softmax_report import SoftmaxReporter

_FREQUENCY_BANDS = {"top_100": (0, 100), "next_900": (100, 1000), "rest": (1000, math.inf)}
_RANKED_TOKENS = 10_000_000  # enough to tell those bands apart

# The papers' perplexities: validation / test, plain and with dynamic evaluation.
PERPLEXITIES = {
    "ptb": [
        ("AWD-LSTM", "60.0 / 57.3", "51.60 / 51.10"),
        ("AWD-LSTM, adversarial", "", "49.31 / 48.72"),
        ("MoS", "56.54 / 54.44", "48.33 / 47.69"),
        ("MoS, adversarial", "55.08 / 52.97", "47.15 / 46.52"),
    ],
    "wikitext2": [
        ("AWD-LSTM", "68.6 / 65.8", "46.40 / 44.30"),
        ("AWD-LSTM, adversarial", "", "42.48 / 40.71"),
        ("MoS", "63.88 / 61.45", "42.41 / 40.68"),
        ("MoS, adversarial", "", "40.27 / 38.65"),
    ],
}


class LanguageModelReporter(SoftmaxReporter):
    """Adds perplexity by word frequency, the published perplexities, and samples."""

    headline = ("valid_bits_per_byte", "valid_perplexity")
    phrases: ClassVar = SoftmaxReporter.phrases | {
        "vocab_size": "size of the vocabulary",
        "unknown_share": "share of unknown words",
        "dynamic_cache": "dynamic and cache",
        "_by_frequency.top_100": ", 100 commonest tokens",
        "_by_frequency.next_900": ", next 900",
        "_by_frequency.rest": ", rarer ones",
    }
    training_loss = "cross_entropy"

    def metrics(self, run: Any) -> dict[str, float]:
        columns, cap = run.config.evaluation.valid_columns, run.config.max_eval_batches
        valid = run.dataset.stream("valid", run.vocabulary)
        ids_N = valid.head(None if cap is None else cap * columns * BATCH_LENGTH)[:]
        pieces = np.array_split(ids_N, min(columns, len(ids_N)))
        log_p_N = np.concatenate(run.measure_ids(pieces, inference.log_probabilities))
        ranks_N = _frequency_ranks(run)[ids_N]
        return (
            super().metrics(run)
            | {"vocab_size": float(len(run.vocabulary))}
            | {
                f"valid_perplexity_by_frequency.{name}": float(np.exp(-np.mean(log_p, dtype=float)))
                for name, (first, end) in _FREQUENCY_BANDS.items()
                if len(log_p := log_p_N[(first <= ranks_N) & (ranks_N < end)])
            }
        )

    def comparable(self, comparison: Mapping[str, Any]) -> Sequence[str]:
        sizes = {
            arm["figures"].get("vocab_size", {}).get("mean") for arm in comparison["arms"].values()
        }
        keys = super().comparable(comparison)
        return [key for key in keys if len(sizes) == 1 or "perplexity" not in key]

    def published(self, run: Any) -> Table | None:
        if run.config.data.tokenizer != "words":  # the papers' perplexities are of words
            return None
        header = ["model", "validation / test", "with dynamic evaluation"]
        return Table(header, rows) if (rows := PERPLEXITIES.get(corpus_name(run))) else None

    def sections(self, runs: Mapping[str, Any]) -> Iterator[Section]:
        yield from super().sections(runs)
        samples = [[label, run.generate(length=80)] for label, run in runs.items()]
        yield Section("Samples", [Table(["run", "text"], samples)])


def _frequency_ranks(run: Any) -> np.ndarray:
    """[V] each token's rank in the training text. Words are already in that order."""
    if run.config.data.tokenizer == "words":
        return np.arange(len(run.vocabulary))
    train = run.dataset.stream("train", run.vocabulary).head(_RANKED_TOKENS)
    counts_V = train.counts(len(run.vocabulary))
    return np.argsort(np.argsort(-counts_V, kind="stable"))
