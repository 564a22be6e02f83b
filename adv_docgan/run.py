"""A trained document model, and its commands."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from adv_core.display import say
from adv_core.divergence import diverged
from adv_core.errors import UserError
from adv_core.own_files import EVALUATION
from adv_core.run import Run
from adv_core.state import Params
from adv_core.workdir import outputs
from adv_core.workdir.vocabulary import damaged
from adv_docgan import evaluation, topics
from adv_docgan.bag_of_words import BagOfWords, Bags
from adv_docgan.data.collection import Collection
from adv_docgan.data.files import Document, find_files, read_documents
from adv_docgan.data.sources import DocumentLoader, load_collection
from adv_docgan.encoder import Encoder, Texts
from adv_docgan.evaluation import Corpus, half_match, precision
from adv_docgan.models import Projection
from adv_docgan.retrieval import cosines
from adv_docgan.topics import Axes

_TYPICAL_DOCUMENTS = 3


class Index(NamedTuple):
    """The training and validation documents, as the run folder keeps them."""

    origin: np.ndarray  # what was taken off every code
    vectors: np.ndarray
    sources: list[str]
    labels: list[str]
    snippets: list[str] | None = None  # only format version 1 stored any of their text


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
        """[N, size] vectors, a row for every text, known words or none.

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
            np.save(both.enter_context(outputs.writing(output)), vectors)
            if ids_path:
                ids = "".join(" ".join(source.splitlines()) + "\n" for source in collection.sources)
                both.enter_context(outputs.writing(ids_path)).write(ids.encode(errors="replace"))
        path, blank = Path(output).expanduser(), int(np.sum(np.diff(bags.words.indptr) == 0))
        return {"output": str(path), "documents": len(vectors), "without_known_words": blank}

    def search(self, query: str, top: int = 10) -> list[dict[str, Any]]:
        """The `top` training and validation documents nearest to a text, by cosine.

        Each one's `text` is its start, from the corpus; None if that is missing or has changed.
        """
        _check_top(top)
        if not (bags := self.encoder.read(query)).words.nnz:
            raise UserError("No word of the query is in the run's vocabulary.")
        ((_, (cosines_N,)),) = cosines(self._vectors(bags), self.index.vectors)
        return [
            {"cosine": round(float(cosines_N[row]), 6), **self._document(row)}
            for row in np.argsort(-cosines_N, kind="stable")[:top]
        ]

    def topics(self, top: int = 10) -> list[dict[str, Any]]:
        """Each axis's `top` words, its share of the documents, and the most typical of those.

        `coherence` is the NPMI of its first ten words; None if the corpus is missing or changed.
        """
        _check_top(top)
        ranked, vectors = self._topic_words(), self.index.vectors
        coherence = [None] * len(ranked)
        if self.has_dataset():
            counts = self._bags[self.corpus.rows["train"]].words
            coherence = (
                topics.coherence(ranked[:, : topics.COHERENCE_WORDS], counts).round(4).tolist()
            )
        typical = topics.typical_documents(vectors, _TYPICAL_DOCUMENTS)
        return [
            {
                "unit": unit,
                "words": [self.vocabulary[word] for word in ranked[unit, :top]],
                "share": round(share, 6),
                "coherence": coherence[unit],
                "documents": [self._document(row) for row in typical[unit]],
            }
            for unit, share in enumerate(topics.shares(vectors).tolist())
        ]

    def evaluate(
        self, texts: Texts | None = None, *, split: str | None = None, baselines: bool = False
    ) -> dict[str, Any]:
        """Retrieval precision where there are labels, and the label-free `half_match`.

        Args:
          texts: documents to query the training and validation documents with, in place of a split.
          split: "valid" or "test"; by default test, or valid for a corpus that has no test split.
          baselines: also score TF-IDF and LSA, fitted to the run's corpus.
        """
        if texts is not None:
            if split:
                raise UserError("--split is for the run's corpus, not for --input.")
            queries = self.encoder.collect(texts)
            bags, labels = self.encoder.bag.read(queries), np.array(queries.labels, object)
            metrics = self._metrics("input", bags, labels, self.index)
            return metrics | (self._baselines(bags, labels, "test") if baselines else {})
        corpus = self.corpus
        split = split or ("test" if len(corpus.rows["test"]) else "valid")
        if split not in ("valid", "test") or not len(corpus.rows[split]):
            raise UserError(f"The run has no {split} queries. Use --split=valid.")
        rows = corpus.queries(split)
        bags, labels = self._bags[rows], corpus.labels[rows]
        metrics = self._metrics(split, bags, labels, self._index_of(corpus.database(split)))
        metrics |= self._baselines(bags, labels, split) if baselines else {}
        return metrics | {"partial": len(rows) < len(corpus.rows[split])}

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
        return self._codes - self.index.origin

    @functools.cached_property
    def index(self) -> Index:
        """What `search` searches. A run that has ended keeps it, and then needs no corpus."""
        name = f"{EVALUATION}/documents_{self.step}"
        arrays, lists = self.files.kept_arrays(f"{name}.npz"), self.files.kept(f"{name}.json")
        if arrays and lists:
            return Index(arrays["origin"], arrays["vectors"], **json.loads(lists))
        say("Indexing the training documents.")
        index = self._index_of(self.corpus.database("test"))
        lists = json.dumps({"sources": index.sources, "labels": index.labels}).encode()
        if self.files.keep(f"{name}.json", lists):
            self.files.keep_arrays(
                f"{name}.npz", {"origin": index.origin, "vectors": index.vectors}
            )
        return index

    @functools.cached_property
    def axes(self) -> Axes | None:
        """A contrastive model's. Like `index`, they are kept once the run has ended."""
        if not isinstance(self.model, Projection):
            return None
        name = f"{EVALUATION}/axes_{self.step}.npz"
        if arrays := self.files.kept_arrays(name):
            return Axes(**arrays)
        codes, rows = (
            _finite(self.encoder.codes(self.params, self._bags)),
            self.corpus.database("test"),
        )
        vectors = codes[rows] - self.encoder.origin(codes[self.corpus.rows["train"]])
        axes = topics.find_axes(vectors, self._bags[rows].words, self.vocabulary)
        self.files.keep_arrays(name, axes._asdict())
        return axes

    def _topic_words(self) -> np.ndarray:
        """[H, K] each axis's words; without `axes`, by the size of their encoder weights."""
        return (
            self.axes.words
            if self.axes
            else np.argsort(-np.abs(self._word_vectors).T, kind="stable")
        )

    def _document(self, row: int) -> dict[str, Any]:
        index = self.index
        return {
            "source": index.sources[row],
            "label": index.labels[row] or None,
            "text": self._snippets[row],
        }

    def _vectors(self, bags: Bags) -> np.ndarray:
        return self.encoder.codes(self.encoder_params, bags) - self.index.origin

    def _check_vectors_output(self, output: outputs.Output) -> Path | None:
        """Refuses an output that `embed` must not write, and says where the sources go."""
        path = Path(output).expanduser()
        if path.suffix != ".npy" and not outputs.is_stream(output):
            raise UserError(f"--output must end in .npy, not {path.name}.")
        self.check_output(output)
        if path.suffix != ".npy":
            return None
        self.check_output(ids_path := path.with_suffix(".ids.txt"))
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

    def _files_read(self, inputs: Sequence[Path]) -> Iterator[Path]:
        yield from super()._files_read([file.path for path in inputs for file in find_files(path)])
        yield Path(self.config.data.vocabulary).expanduser()

    @functools.cached_property
    def _snippets(self) -> Sequence[str | None]:
        if self.index.snippets is not None:
            return self.index.snippets
        if self.has_dataset():
            return [self.dataset.snippets[row] for row in self.corpus.database("test")]
        say("The corpus is missing or has changed, so the documents' text is not shown.")
        return [None] * len(self.index.sources)

    @functools.cached_property
    def _bags(self) -> Bags:
        return self.encoder.bag.read(self.corpus.collection)

    @functools.cached_property
    def _codes(self) -> np.ndarray:
        return _finite(self.encoder.codes(self.encoder_params, self._bags))

    def _index_of(self, rows: np.ndarray) -> Index:
        origin = self.encoder.origin(self._codes[self.corpus.rows["train"]])
        collection = self.corpus.collection
        lists = (collection.sources, collection.labels)
        sources, labels = ([values[row] for row in rows] for values in lists)
        return Index(origin, self._codes[rows] - origin, sources, labels)

    def _metrics(
        self, split: str, bags: Bags, labels: np.ndarray, database: Index
    ) -> dict[str, Any]:
        if not bags.words.nnz:
            raise UserError(f"No word of the {split} documents is in the run's vocabulary.")

        def encode(bags: Bags) -> np.ndarray:
            return self.encoder.codes(self.encoder_params, bags) - database.origin

        curve = precision(encode(bags), labels, database.vectors, np.array(database.labels, object))
        metrics = {"split": split, "step": self.step, "queries": len(labels)}
        metrics |= {"precision": curve} if curve else {}
        return metrics | {"half_match": half_match(bags, encode)}

    def _baselines(self, bags: Bags, labels: np.ndarray, split: str) -> dict[str, Any]:
        corpus, model, rows = self.corpus, self.config.model, self.corpus.database(split)
        fitted = evaluation.baselines(
            self._bags[corpus.rows["train"]], model.size, model.centre, self.config.seed
        )
        return {
            f"{name}_precision": precision(
                encode(bags), labels, encode(self._bags[rows]), corpus.labels[rows]
            )
            for name, encode in fitted.items()
        }


def _finite(codes: np.ndarray) -> np.ndarray:
    if not np.isfinite(codes).all():
        raise diverged("its document vectors are not finite")
    return codes


def _check_top(top: int) -> None:
    if top < 1:
        raise UserError(f"top must be above 0, not {top}.")
