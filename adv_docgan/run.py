"""The commands of a trained document model."""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adv_core.display import say
from adv_core.errors import UserError
from adv_core.own_files import PathLike, is_stream, writing
from adv_docgan import evaluation, topics
from adv_docgan.bag_of_words import Bags
from adv_docgan.encoder import Texts
from adv_docgan.evaluation import half_match, precision
from adv_docgan.indexed_run import IndexedRun
from adv_docgan.search import exact_matches, rank

_TYPICAL_DOCUMENTS = 3


class DocumentRun(IndexedRun):
    """A trained document model, which turns documents into vectors."""

    def embed(self, texts: Texts, output: str | os.PathLike[str] | None = None) -> Any:
        """[N, size] vectors, a row for every text. One with no known word has zeros.

        With `output` (`X.npy`), writes them there and their ids, or else sources, to `X.ids.txt`,
        and returns a summary in their place. Streams, such as `-`, get only the vectors.
        """
        ids_path = None if output is None else self._check_vectors_output(output)
        collection = self.encoder.collect(texts)
        bags = self.encoder.bag.read(collection)
        vectors = self._vectors(bags)
        if output is None:
            return vectors
        with contextlib.ExitStack() as both:
            np.save(both.enter_context(writing(output)), vectors)
            if ids_path:
                names = collection.ids if any(collection.ids) else collection.sources
                ids = "".join(" ".join(name.splitlines()) + "\n" for name in names)
                both.enter_context(writing(ids_path)).write(ids.encode(errors="replace"))
        path, blank = Path(output).expanduser(), int(bags.is_blank().sum())
        return {"output": str(path), "documents": len(vectors), "without_known_words": blank}

    def search(self, query: str, top: int = 10) -> list[dict[str, Any]]:
        """The `top` documents of the whole collection that are nearest to a text.

        The `score` is the cosine, unless the query has words that are only in the corpus and not in
        the vocabulary. Each `text` is a document's start; None if the corpus is missing or changed.
        """
        _check_top(top)
        asked, vectors = self.encoder.collect(query), self.index.vectors
        (vector,) = self._vectors(self.encoder.bag.read(asked))
        exact, weight = np.zeros(len(vectors)), 1.0
        if self.has_dataset():
            exact, weight = exact_matches(asked.words, set(self.vocabulary), self.dataset)
        hits = rank(vector, vectors, exact, weight, top)
        if not hits:
            raise UserError("No word of the query is in the run's vocabulary or a corpus at hand.")
        return [
            {"cosine": round(cosine, 6), "score": round(score, 6), **self._document(row)}
            for row, score, cosine in hits
        ]

    def topics(self, top: int = 10) -> list[dict[str, Any]]:
        """Each topic that has documents, largest first: its `top` words, share and typical ones.

        `coherence` is the NPMI of its first ten words; None if the corpus is missing or changed.
        """
        _check_top(top)
        ranked, index = self._topic_words(), self.index
        coherence = [None] * len(ranked)
        if self.has_dataset():
            counts = self._bags[self.corpus.rows["train"]].words
            first_words = ranked[:, : topics.COHERENCE_WORDS]
            coherence = topics.coherence(first_words, counts).round(4).tolist()
        found = []
        for unit, share in topics.listed_shares(index.vectors, index.topics).items():
            rows = topics.typical_documents(index.vectors, index.topics, unit, _TYPICAL_DOCUMENTS)
            found.append(
                {
                    "unit": unit,
                    "words": [self.vocabulary[word] for word in ranked[unit, :top]],
                    "share": round(share, 6),
                    "coherence": coherence[unit],
                    "documents": [self._document(row) for row in rows],
                }
            )
        return found

    def evaluate(
        self, texts: Texts | None = None, *, split: str | None = None, baselines: bool = False
    ) -> dict[str, Any]:
        """Retrieval precision where there are labels, and the label-free `half_match`.

        Args:
          texts: documents to query the training and validation documents with, in place of a split.
          split: "valid" or "test"; by default test, or valid for a corpus that has no test split.
          baselines: also score TF-IDF and LSA, fitted to the run's corpus.
        """
        if texts is None:
            corpus = self.corpus
            split = split or ("test" if len(corpus.rows["test"]) else "valid")
            if split not in ("valid", "test") or not len(corpus.rows[split]):
                raise UserError(f"The run has no {split} queries. Use --split=valid.")
            rows, searched = corpus.queries(split), corpus.database(split)
            bags, labels = self._bags[rows], corpus.labels[rows]
            database = self.corpus_vectors[searched], corpus.labels[searched]
            extra = {"partial": len(rows) < len(corpus.rows[split])}
        elif split:
            raise UserError("--split is for the run's corpus, not for --input.")
        else:
            split, queries, index = "input", self.encoder.collect(texts), self._kept_index
            bags, labels = self.encoder.bag.read(queries), np.array(queries.labels, object)
            searched, extra = index.in_database, {}
            database = index.vectors[searched], np.array(index.labels, object)[searched]
        if not bags.words.nnz:
            raise UserError(f"No word of the {split} documents is in the run's vocabulary.")
        metrics: dict[str, Any] = {"split": split, "step": self.step, "queries": len(labels)}
        curve = precision((self._vectors(bags), labels), database)
        if curve:
            metrics["precision"] = curve
        metrics["half_match"] = half_match(bags, self._vectors)
        if baselines:
            metrics |= self._baselines(bags, labels, "valid" if split == "valid" else "test")
        return metrics | extra

    def _document(self, row: int) -> dict[str, Any]:
        index = self.index
        return {
            "source": index.sources[row],
            "label": index.labels[row] or None,
            "text": self._snippets[row],
        }

    def _check_vectors_output(self, output: PathLike) -> Path | None:
        """Refuses an output that `embed` must not write, and says where the sources go."""
        path = Path(output).expanduser()
        ids_path = path.with_suffix(".ids.txt") if path.suffix == ".npy" else None
        if not ids_path and not is_stream(output):
            raise UserError(f"--output must end in .npy, not {path.name}.")
        self.check_output(output)
        if ids_path:
            self.check_output(ids_path)
        return ids_path

    @functools.cached_property
    def _snippets(self) -> Sequence[str | None]:
        if self.has_dataset():
            return self.dataset.snippets
        if self.index.snippets:
            return self.index.snippets
        say("The corpus is missing or has changed, so the documents' text is not shown.")
        return [None] * len(self.index.sources)

    def _baselines(self, bags: Bags, labels: np.ndarray, split: str) -> dict[str, Any]:
        corpus, model, rows = self.corpus, self.config.model, self.corpus.database(split)
        training, curves = self._bags[corpus.rows["train"]], {}
        fitted = evaluation.baselines(training, model.size, model.centre, self.config.seed)
        for name, encode in fitted.items():
            database = encode(self._bags[rows]), corpus.labels[rows]
            curves[f"{name}_precision"] = precision((encode(bags), labels), database)
        return curves


def _check_top(top: int) -> None:
    if top < 1:
        raise UserError(f"top must be above 0, not {top}.")
