"""A document model's part of a comparison or a report."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from adv_core.analysis.measures import SPLIT_NAMES, Condition
from adv_core.analysis.page import Section, Table
from adv_core.analysis.reporter import Reporter, corpus_name
from adv_docgan.evaluation import FRACTIONS

# Precision on 20 Newsgroups at `FRACTIONS`, read from Glover's (2016) plot to about ±0.003.
PRECISION = {
    "docnade": ".588 .575 .558 .529 .481 .364 .180",
    "adm": ".561 .547 .522 .475 .403 .272 .143",
    "adm_ae": ".518 .504 .484 .449 .388 .268 .136",
    "dae": ".482 .469 .435 .372 .294 .198 .115",
}
_ABOUT_CLUSTERS = (
    "Similar documents lie close together on this map of a sample. Each cluster has its number, "
    "and the largest have a word too. A document is shown by its id or source. The command "
    "“advtext cluster” gives its text and every member, and takes another --count."
)
_CLUSTER_WORDS = 5  # they fit on a line
_CLUSTERS_WITH_A_WORD = 20  # more words would cover each other


class DocumentReporter(Reporter):
    """Adds Glover's published curves, the retrieval curves, and each run's clusters and topics."""

    headline = ("valid_precision.0.0002", "valid_half_match")
    higher_is_better = True
    phrases: ClassVar = {"precision.": "precision at fraction "}
    curves: ClassVar = {
        "valid_precision": "Validation precision",
        "valid_half_match": "Validation half match",
    }
    adversary_test = "The generator was tested on the autoencoder, where it is tuned."

    def conditions(self, run: Any) -> Iterator[Condition]:
        """Precision needs the same labelled queries and database, and the half match the same bags.

        For precision, a document is known by its start, so that other rules for words compare.
        """
        corpus, documents = run.corpus, run.dataset
        for split, name in SPLIT_NAMES.items():
            roles = {
                f"the {name} documents or their labels": corpus.queries(split),
                "the searched documents or their labels": corpus.database(split),
            }
            for role, rows in roles.items():
                labelled = [(documents.snippets[row], documents.labels[row]) for row in rows]
                content = sorted((start, label) for start, label in labelled if label)
                yield Condition.of(f"{split}_precision*", role, content)
        bags = documents.copy_keys()[corpus.queries("valid")].tolist()
        yield Condition.of("valid_half_match", "the validation documents' words", bags)
        # Half a document has no outside vector, so the score does not see what one adds.
        outside = [run.config.model.encoder, run.config.data.vector_column]
        yield Condition.of("valid_half_match", "the sources of outside vectors", outside)

    def published(self, run: Any) -> Table | None:
        rows = [[f"news20_{name}", *curve.split()] for name, curve in PRECISION.items()]
        header = ["test precision at", *map(str, FRACTIONS)]
        return Table(header, rows) if corpus_name(run) == "news20" else None

    def sections(self, runs: Mapping[str, Any]) -> Iterator[Section]:
        from adv_docgan import plots  # slow to import

        curves = {
            f"{label}, {split}": run.results[f"{split}_precision"]
            for label, run in runs.items()
            for split in ("test", "valid")
            if f"{split}_precision" in run.results
        }
        if curves:
            yield Section("Retrieval", [plots.precision_plot(curves)])
        for label, run in runs.items():
            rows, points = plots.map_points(run.index.vectors, run.config.seed)
            found = [one for one in run.cluster(top=_CLUSTER_WORDS) if one["cluster"] is not None]
            picture = plots.cluster_map(points, _numbers(found, rows), [*map(_map_name, found)])
            yield Section(f"Clusters of {label}", [_ABOUT_CLUSTERS, picture, _clusters(found, run)])
            if any(run.index.labels):
                picture = plots.label_map(points, [run.index.labels[row] for row in rows])
                yield Section(f"Labels of {label}", [picture])
            yield Section(f"Topics of {label}", _topics(run))


def _numbers(found: list[dict[str, Any]], rows: np.ndarray) -> np.ndarray:
    numbers = {member["row"]: one["cluster"] for one in found for member in one["members"]}
    return np.array([numbers.get(row, 0) for row in rows])


def _map_name(cluster: dict[str, Any]) -> str:
    words = cluster["words"][:1] if cluster["cluster"] < _CLUSTERS_WITH_A_WORD else []
    return " ".join([str(cluster["cluster"]), *words])


def _clusters(found: list[dict[str, Any]], run: Any) -> Table:
    rows, labels = [], run.index.labels
    for one in found:
        typical = _name(one["documents"][0])
        cells = [one["cluster"], f"{one['size']:,}", ", ".join(one["words"]), typical]
        counts = Counter(filter(None, (labels[member["row"]] for member in one["members"])))
        commonest = [f"{name} ({n / counts.total():.0%})" for name, n in counts.most_common(1)]
        rows.append([*cells, "".join(commonest)])
    header = ["cluster", "size", "words", "most typical document", "commonest label"]
    width = len(header) if any(labels) else len(header) - 1
    return Table(header[:width], [row[:width] for row in rows])


def _name(document: dict[str, Any]) -> str:
    """A document's id or source. Its text could hold a secret, and a report is for sharing."""
    return document.get("id") or document["source"]


def _topics(run: Any) -> list[str | Table]:
    rows = []
    for topic in run.topics():
        typical = topic["documents"][0]
        shown = _name(typical) + (f"\n({typical['label']})" if typical["label"] else "")
        rows.append([topic["unit"], f"{topic['share']:.1%}", " ".join(topic["words"]), shown])
    table = Table(["topic", "share", "words", "most typical document"], rows)
    coherence = run.results.get("topic_coherence")
    if coherence is None:
        return [table]
    return [f"The topics' mean coherence (NPMI, from −1 to 1) is {coherence:.3f}.", table]
