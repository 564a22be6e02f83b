"""A trained document model, and its commands."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from adv_core.display import say
from adv_core.errors import UserError
from adv_core.own_files import EVALUATION, PathLike, is_stream, writing
from adv_core.run import Run
from adv_core.state import Params
from adv_core.storage import damaged
from adv_docgan import evaluation, topics
from adv_docgan.bag_of_words import BagOfWords, Bags
from adv_docgan.data.collection import Collection, Document
from adv_docgan.data.sources import DocumentLoader, load_collection, read_documents
from adv_docgan.encoder import Encoder, Texts
from adv_docgan.evaluation import Corpus, half_match, precision
from adv_docgan.migrations import migrate_index
from adv_docgan.models import Projection
from adv_docgan.search import Index, exact_matches, rank
from adv_docgan.topics import Axes

_TYPICAL_DOCUMENTS = 3


class DocumentRun(Run):
    """A trained document model, which turns documents into vectors."""

    loader_class = DocumentLoader

    @functools.cached_property
    def encoder(self) -> Encoder:
        """Turns counts into codes."""
        return Encoder.of(self.config, BagOfWords.load(self.workdir))

    @functools.cached_property
    def vocabulary(self) -> tuple[str, ...]:
        """The words, by id."""
        return self.encoder.bag.words

    @functools.cached_property
    def model(self) -> Any:
        """The Flax module of `params["model"]`."""
        return self.encoder.model

    @functools.cached_property
    def encoder_params(self) -> Params:
        """What `encoder` takes: the first layer, turned to the `axes` if the model has those."""
        layer = jax.device_get(self.params["model"]["encoder"])
        if self.axes:
            layer = {"kernel": layer["kernel"] @ self.axes.rotation}
        return {"model": {"encoder": layer}}

    def read_input(self, path: str, data: ConfigDict) -> list[Document]:
        return list(read_documents(Path(path).expanduser(), data))

    def embed(self, texts: Texts, output: str | os.PathLike[str] | None = None) -> Any:
        """[N, size] vectors, a row for every text. One with no known word has zeros.

        With `output` (`X.npy`), writes them there and their sources to `X.ids.txt`, and returns a
        summary in their place. Standard output (`-`) and other streams get only the vectors.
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
                ids = "".join(" ".join(source.splitlines()) + "\n" for source in collection.sources)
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

    def check_vocabulary(self) -> None:
        if len(self.encoder.bag.weights) != len(self.params["model"]["encoder"]["kernel"]):
            raise damaged(self.workdir)

    @functools.cached_property
    def corpus(self) -> Corpus:
        """The documents that the run trained and tested on."""
        return Corpus.of(self.dataset, self.config)

    @functools.cached_property
    def corpus_vectors(self) -> np.ndarray:
        """The vector of every document of `corpus`."""
        index = self._kept_index
        return index.vectors if index.is_complete else self._vectors(self._bags)

    @property
    def origin(self) -> np.ndarray:
        """[size] what is taken off a code to give a document's vector."""
        return self._kept_index.origin

    @functools.cached_property
    def index(self) -> Index:
        """What `search` searches: every document, unless the kept index and corpus lack some."""
        if self._kept_index.is_complete or not self.has_dataset():
            return self._kept_index
        return self._index_of(self.corpus_vectors, self.origin)

    @functools.cached_property
    def axes(self) -> Axes | None:
        """A contrastive model's. Like `index`, they are kept once the run has ended."""
        if not isinstance(self.model, Projection):
            return None
        name = f"{EVALUATION}/axes_{self.step}.npz"
        arrays = self.kept_arrays(name)
        if arrays:
            return Axes(**arrays)
        vectors, _ = self._vectors_and_origin(self.params)
        rows = self.corpus.database("test")
        rows = rows[~self._bags.is_blank()[rows]]
        axes = topics.find_axes(vectors[rows], self._bags[rows].words, self.vocabulary)
        self.keep_arrays(name, axes._asdict())
        return axes

    def _topic_words(self) -> np.ndarray:
        """[H, K] each axis's words; without `axes`, by the size of their encoder weights."""
        if self.axes:
            return self.axes.words
        return np.argsort(-np.abs(self._word_vectors).T, kind="stable")

    def _document(self, row: int) -> dict[str, Any]:
        index = self.index
        return {
            "source": index.sources[row],
            "label": index.labels[row] or None,
            "text": self._snippets[row],
        }

    def _vectors(self, bags: Bags) -> np.ndarray:
        return self.encoder.vectors(self.encoder_params, bags, self.origin)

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

    @property
    def _word_vectors(self) -> Any:
        """Each word's row of the encoder, plus its n-grams' rows by their relative weights."""
        bag, kernel = self.encoder.bag, self.encoder_params["model"]["encoder"]["kernel"]
        size = len(bag.words)
        ngrams = bag.spell(bag.words)[:, size:] @ (bag.weights[:, None] * kernel)[size:]
        return np.float32(kernel[:size] + ngrams / bag.weights[:size, None])

    def _read_dataset(self) -> Collection:
        return load_collection(self.config.data, self._data_dir)

    def _files_read(self) -> Iterator[Path | int]:
        yield from super()._files_read()
        yield Path(self.config.data.vocabulary).expanduser()

    @functools.cached_property
    def _snippets(self) -> Sequence[str | None]:
        if self.has_dataset():
            return self.dataset.snippets
        if self.index.snippets:
            return self.index.snippets
        say("The corpus is missing or has changed, so the documents' text is not shown.")
        return [None] * len(self.index.sources)

    @functools.cached_property
    def _bags(self) -> Bags:
        return self.encoder.bag.read(self.corpus.collection)

    @functools.cached_property
    def _kept_index(self) -> Index:
        """The index in the run folder. A run that has ended has one, and then needs no corpus."""
        name = f"{EVALUATION}/documents_{self.step}"
        arrays, lists = self.kept_arrays(f"{name}.npz"), self.kept(f"{name}.json")
        if arrays and lists:
            (blank_code,) = self.encoder.codes(self.encoder_params, self.encoder.read(""))
            return migrate_index(arrays | json.loads(lists), blank_code)
        say("Indexing the documents.")
        index = self._index_of(*self._vectors_and_origin(self.encoder_params))
        lists = json.dumps({"sources": index.sources, "labels": index.labels}).encode()
        if self.keep(f"{name}.json", lists):
            arrays = {k: x for k, x in index._asdict().items() if isinstance(x, np.ndarray)}
            self.keep_arrays(f"{name}.npz", arrays)
        return index

    def _vectors_and_origin(self, params: Params) -> tuple[np.ndarray, np.ndarray]:
        return self.encoder.vectors_and_origin(params, self._bags, self.corpus.rows["train"])

    def _index_of(self, vectors: np.ndarray, origin: np.ndarray) -> Index:
        collection = self.corpus.collection
        return Index(
            origin=origin,
            vectors=vectors,
            topics=topics.assign(vectors, self._bags.words, self._topic_words()),
            in_database=np.isin(np.arange(len(vectors)), self.corpus.database("test")),
            sources=collection.sources,
            labels=collection.labels,
        )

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
