"""The commands of a trained document model."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from adv_core.display import say
from adv_core.errors import UserError
from adv_core.own_files import PathLike, is_stream, writing
from adv_docgan import clusters, duplicates, evaluation, topics
from adv_docgan.bag_of_words import Bags
from adv_docgan.data.collection import Collection, Document
from adv_docgan.data.sources import corpus_documents
from adv_docgan.encoder import Texts, as_documents
from adv_docgan.evaluation import half_match, precision
from adv_docgan.indexed_run import IndexedRun
from adv_docgan.listing import Listing, check_table_name, write_table
from adv_docgan.search import exact_matches, rank

_TYPICAL_DOCUMENTS = 3
_TOPICS_OF_A_DOCUMENT = 3


class DocumentRun(IndexedRun):
    """A trained document model, which turns documents into vectors."""

    def embed(self, texts: Texts, output: str | PathLike | None = None) -> Any:
        """[N, size] vectors, a row for every text. One with no known word has zeros.

        With `output` (`X.npy`), writes them there and their ids, or else sources, to `X.ids.txt`,
        and returns a summary in their place. Streams, such as `-`, get only the vectors.
        """
        ids_path = None if output is None else self._check_vectors_output(output)
        collection, bags, vectors = self._read(texts)
        if output is None:
            return vectors
        with contextlib.ExitStack() as both:
            np.save(both.enter_context(writing(output)), vectors)
            if ids_path:
                names = Listing.of(collection).ids or collection.sources
                ids = "".join(" ".join(name.splitlines()) + "\n" for name in names)
                both.enter_context(writing(ids_path)).write(ids.encode(errors="replace"))
        path, blank = Path(output).expanduser(), int(bags.is_blank().sum())
        return {"output": str(path), "documents": len(vectors), "without_known_words": blank}

    def search(
        self, query: str | None = None, top: int = 10, *, texts: Texts | None = None
    ) -> list[dict[str, Any]]:
        """The `top` documents of the whole collection that are nearest to a text.

        The `score` is the cosine, unless the query has words that are only in the corpus and not in
        the vocabulary. Each `text` is a document's start; None if the corpus is missing or changed.
        With `texts` in place of a `query`, it returns each of those with its `hits`, if it has any.
        """
        _check_top(top)
        if texts is None and query is not None:
            (answer,) = self.search(top=top, texts=query)
            if answer["hits"]:
                return answer["hits"]
            raise UserError("No word of the query is in the run's vocabulary or a corpus at hand.")
        if texts is None or query is not None:
            raise UserError("Give either --query, or a file of queries as --input.")
        asked, _, queries = self._read(texts)
        matches: Iterator[Any] = itertools.repeat((0.0, 1.0))
        if self.has_dataset():
            matches = exact_matches(asked, set(self.vocabulary), self.dataset)
        shown, answers = Listing.of(asked), []
        for number, hits in enumerate(rank(queries, self.index.vectors, matches, top)):
            found = [
                {"cosine": round(cosine, 6), "score": round(score, 6), **self._listing.entry(row)}
                for row, score, cosine in hits
            ]
            answers.append({**shown.entry(number), "hits": found})
        return answers

    def topics(self, top: int = 10, *, texts: Texts | None = None) -> list[dict[str, Any]]:
        """Each topic that has documents, largest first: its `top` words, share and typical ones.

        `coherence` is the NPMI of its first ten words; None if the corpus is missing or changed.
        With `texts`, it returns each of those with its main `topics`, and their shares of it.
        """
        _check_top(top)
        if texts is not None:
            return self._topics_of(texts, top)
        ranked, index = self._topic_words(), self.index
        coherence = [None] * len(ranked)
        if self.has_dataset():
            counts = self._bags[self.corpus.rows["train"]].words
            first_words = ranked[:, : topics.COHERENCE_WORDS]
            coherence = topics.coherence(first_words, counts).round(4).tolist()
        found = []
        for unit, share in topics.listed_shares(index.vectors, index.topics).items():
            members = np.flatnonzero(index.topics == unit)
            rows = topics.typical_documents(index.vectors, members, _TYPICAL_DOCUMENTS, unit)
            found.append(
                {
                    "unit": unit,
                    "words": [self.vocabulary[word] for word in ranked[unit, :top]],
                    "share": round(share, 6),
                    "coherence": coherence[unit],
                    "documents": [self._listing.entry(row) for row in rows],
                }
            )
        return found

    def cluster(
        self,
        count: int | None = None,
        top: int = 10,
        *,
        texts: Texts | None = None,
        output: PathLike | None = None,
    ) -> list[dict[str, Any]]:
        """The clusters, largest first: each one's `top` words, typical `documents` and `members`.

        Documents with no known word come last, as the cluster None.

        Args:
          count: how many clusters; by default the number that separates the documents best.
          top: how many words to give each.
          texts: documents to cluster in place of the run's own.
          output: a .csv or .xlsx file for a row on each document, in place of `members`.
        """
        _check_top(top)
        self._check_table_output(output)
        if texts is None:
            shown, vectors = self._listing, self.index.vectors
            bags = self._bags if self.has_dataset() else None
        else:
            collection, bags, vectors = self._read(texts)
            shown = Listing.of(collection)
        assigned = clusters.assign(vectors, count, self.config.seed)
        groups = [np.flatnonzero(assigned == number) for number in range(assigned.max() + 1)]
        found: list[dict[str, Any]] = []
        for rows, words in zip(groups, self._words_of(groups, bags), strict=True):
            typical = topics.typical_documents(vectors, rows, _TYPICAL_DOCUMENTS)
            named = [self.vocabulary[word] for word in words[:top]]
            summary = {"cluster": len(found), "size": len(rows), "words": named}
            found.append({**summary, "documents": [shown.entry(row) for row in typical]})
        blank = np.flatnonzero(assigned == clusters.NO_CLUSTER)
        if len(blank):
            groups.append(blank)
            found.append({"cluster": None, "size": len(blank), "words": [], "documents": []})
        if output is None:
            members = ([{"row": x, **shown.name(x)} for x in rows.tolist()] for rows in groups)
            return [{**one, "members": own} for one, own in zip(found, members, strict=True)]
        cells = [{"cluster": one["cluster"], "words": " ".join(one["words"])} for one in found]
        # `NO_CLUSTER` picks the last cells, which are then the blank documents'.
        table = (shown.entry(row) | cells[number] for row, number in enumerate(assigned))
        write_table(output, [*shown.columns(), "cluster", "words"], table)
        return found

    def duplicates(
        self,
        texts: Texts | None = None,
        *,
        threshold: float = duplicates.THRESHOLD,
        output: PathLike | None = None,
    ) -> list[dict[str, Any]]:
        """The groups of near-copies, largest first. Each `similarity` is to a group's first.

        Args:
          texts: documents to look among in place of the run's own, which need the corpus.
          threshold: the least share of their runs of characters that two near-copies both have.
          output: a .csv or .xlsx file for a row on each of these documents too.
        """
        if not 0 < threshold <= 1:
            raise UserError(f"threshold must be above 0 and at most 1, not {threshold}.")
        self._check_table_output(output)
        documents: Iterable[Document]
        if texts is not None:
            documents = list(as_documents(texts))
            shown = Listing.of(self.encoder.count(documents))
        elif self.has_dataset():
            documents, shown = corpus_documents(self.config.data, self._data_dir), self._listing
        else:
            raise UserError(
                "A run keeps no text, and its corpus is missing or has changed. Restore it, or "
                "give the documents as --input."
            )
        groups = duplicates.near_copies((document.text for document in documents), threshold)
        say(f"Groups of near-copies: {len(groups):,}, with {sum(map(len, groups)):,} documents.")
        found: list[dict[str, Any]] = []
        for number, group in enumerate(groups):
            members = [{**shown.entry(row), "similarity": round(x, 4)} for row, x in group.items()]
            found.append({"group": number, "size": len(group), "documents": members})
        if output is not None:
            table = ({**one, **document} for one in found for document in one["documents"])
            write_table(output, [*shown.columns(), "group", "similarity"], table)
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
            bags, labels, vectors = self._bags[rows], corpus.labels[rows], self.corpus_vectors[rows]
            database = self.corpus_vectors[searched], corpus.labels[searched]
            extra = {"partial": len(rows) < len(corpus.rows[split])}
        elif split:
            raise UserError("--split is for the run's corpus, not for --input.")
        else:
            queries, bags, vectors = self._read(texts)
            split, labels, index = "input", np.array(queries.labels, object), self._kept_index
            searched, extra = index.in_database, {}
            database = index.vectors[searched], np.array(index.labels, object)[searched]
        if not bags.words.nnz:
            raise UserError(f"No word of the {split} documents is in the run's vocabulary.")
        metrics: dict[str, Any] = {"split": split, "step": self.step, "queries": len(labels)}
        curve = precision((vectors, labels), database)
        if curve:
            metrics["precision"] = curve
        metrics["half_match"] = half_match(bags, self._vectors)
        if baselines:
            metrics |= self._baselines(bags, labels, "valid" if split == "valid" else "test")
        return metrics | extra

    def _read(self, texts: Texts) -> tuple[Collection, Bags, np.ndarray]:
        """Returns new documents with their known words and their vectors."""
        collection = self.encoder.collect(texts)
        bags = self.encoder.bag.read(collection)
        return collection, bags, self._vectors(bags)

    def _topics_of(self, texts: Texts, top: int) -> list[dict[str, Any]]:
        collection, _, vectors = self._read(texts)
        if not len(collection):
            return []
        units = list(topics.listed_shares(self.index.vectors, self.index.topics))
        words = [[self.vocabulary[word] for word in own] for own in self._topic_words()[:, :top]]
        shown, found = Listing.of(collection), []
        for row, shares in enumerate(topics.memberships(vectors).round(4).tolist()):
            main = sorted(units, key=shares.__getitem__, reverse=True)[:_TOPICS_OF_A_DOCUMENT]
            own = [{"unit": x, "share": shares[x], "words": words[x]} for x in main if shares[x]]
            found.append({**shown.entry(row), "topics": own})
        return found

    def _words_of(self, groups: list[np.ndarray], bags: Bags | None) -> Iterable[np.ndarray]:
        """Each cluster's words by id. Without counts, they are those of the topic nearest to it."""
        if bags is not None:
            return topics.group_words(groups, bags.words, self.vocabulary)
        nearest = [topics.shares(self.index.vectors[rows]).argmax() for rows in groups]
        return self._topic_words()[nearest]

    def _check_table_output(self, output: PathLike | None) -> None:
        if output is not None:
            check_table_name(output)
            self.check_output(output)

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
    def _listing(self) -> Listing:
        """The documents of `index`, with the ids that the corpus has now."""
        index = self.index
        if self.has_dataset():
            return Listing.of(self.dataset)
        if not index.snippets:
            say("The corpus is missing or has changed, so the documents' text is not shown.")
        return Listing(index.sources, index.ids, index.labels, index.snippets)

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
