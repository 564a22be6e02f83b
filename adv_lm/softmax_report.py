"""The adversary's and the output embedding's part of a comparison or a report."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from adv_core.analysis.measures import Condition
from adv_core.analysis.page import Section, Table
from adv_core.analysis.reporter import Reporter
from adv_core.config import flatten
from adv_core.workdir.metrics import read_log
from adv_lm.adversary import DROP, SHARE, Adversary
from adv_lm.softmax_run import SoftmaxRun

# The patterns of the metrics that are measured on the validation data's context vectors.
CONTEXT_METRICS = ("diversity.dominating_words.*", "diversity.mean_context_norm")


class SoftmaxReporter(Reporter):
    """Adds how hard the adversary acted, and the diversity of the output embedding."""

    phrases: ClassVar = {
        SHARE: "share of tokens that the adversary acts on",
        DROP: "nats that it takes off the target's logit",
        "diversity.": "",
        "mean_norm": "mean length of an embedding",
        "mean_cosine": "mean cosine between embeddings",
        "mean_context_norm": "mean length of a context vector",
        "raw.": "",
        "normalised.": "normalised ",
        "nearest_distance.": "distance to the nearest word, ",
        "p10": "10th percentile",
        "p90": "90th percentile",
        "dominating_words.": "dominating words at ε = ",
    }

    def metrics(self, run: SoftmaxRun) -> dict[str, float]:
        diversity = run.diversity()
        del diversity["contexts"], diversity["spectrum"]
        return super().metrics(run) | _mean_effect(run) | flatten(diversity, "diversity.")

    def conditions(self, run: SoftmaxRun) -> Iterator[Condition]:
        yield Condition.of("diversity.*", "the vocabulary", sorted(run.vocabulary))

    def sections(self, runs: Mapping[str, SoftmaxRun]) -> Iterator[Section]:
        from adv_core.analysis.plots import line_plot  # slow to import

        effects = {label: _mean_effect(run) for label, run in runs.items()}
        if any(effects.values()):
            advice = {k: Adversary.of(run.config).advice(effects[k]) for k, run in runs.items()}
            warnings = [f"{label}: {text}" for label, text in advice.items() if text]
            named = {label: self.in_plain_names(effect) for label, effect in effects.items()}
            table = Table.of_columns("mean over training", named)
            yield Section("How hard the adversary acted", [table, *warnings])

        metrics = {
            label: self.in_plain_names(flatten(run.embedding_metrics()))
            for label, run in runs.items()
        }
        parts: list[Any] = [Table.of_columns("metric", metrics)]
        shares = np.linspace(0, 1, 201)[1:-1]
        for kind in ("raw", "normalised"):
            found = {label: run.geometries[kind] for label, run in runs.items()}
            distances = {k: (np.quantile(g.distances, shares), shares) for k, g in found.items()}
            spectra = {k: (1 + np.arange(len(g.spectrum)), g.spectrum) for k, g in found.items()}
            parts += [
                line_plot(
                    distances, f"Distance to the nearest word, {kind}", "Share of words within"
                ),
                line_plot(spectra, f"Rank of the singular value, {kind}", "Value over the largest"),
            ]
        yield Section("Diversity of the output embedding", parts)


def _mean_effect(run: SoftmaxRun) -> dict[str, float]:
    """The adversary's logged metrics, as means over the steps that have them."""
    lines = read_log(run.workdir)
    steps = np.diff([0, *(line["step"] for line in lines)])
    logged = [(line, count) for line, count in zip(lines, steps, strict=True) if SHARE in line]
    total = sum(count for _, count in logged)
    return {
        key: float(sum(line[key] * count for line, count in logged) / total)
        for key in (SHARE, DROP)
        if total
    }
