"""A trained document model: its encoder, its corpus, and the index that its folder keeps."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from adv_core.display import say
from adv_core.errors import UserError
from adv_core.own_files import EVALUATION
from adv_core.run import Run
from adv_core.state import Params
from adv_core.storage import damaged
from adv_docgan import topics
from adv_docgan.bag_of_words import Bags
from adv_docgan.config import model_kind
from adv_docgan.data.collection import Collection, Document
from adv_docgan.data.sources import (
    DocumentLoader,
    corpus_documents,
    load_collection,
    read_documents,
)
from adv_docgan.encoder import Encoder
from adv_docgan.evaluation import Corpus
from adv_docgan.joined import stored_encoder
from adv_docgan.migrations import migrate_index
from adv_docgan.search import Index
from adv_docgan.topics import Axes


class IndexedRun(Run):
    """What the commands of `DocumentRun` work from."""

    loader_class = DocumentLoader

    @functools.cached_property
    def encoder(self) -> Encoder:
        """Turns texts into codes."""
        return stored_encoder(self.config, self.workdir)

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
        """What `encoder` takes: its weights, turned to the `axes` if the model has those."""
        return self.encoder.own_params(self.params, self.axes.rotation if self.axes else None)

    def read_input(self, path: str, data: ConfigDict) -> list[Document]:
        if data.vector_column and not self.config.data.vector_column:
            raise UserError("The run was trained without data.vector_column, so leave that out.")
        documents = list(read_documents(Path(path).expanduser(), data))
        if documents and data.id_column and not any(document.id for document in documents):
            fault = f"{path} has no ids in data.id_column={data.id_column!r}"
            if data.id_column != self.config.data.id_column:  # it was given for this very input
                raise UserError(f"{fault}.")
            say(f"{fault}, so its documents are known by their sources.")
        return documents

    def check_vocabulary(self) -> None:
        if len(self.encoder.bag.weights) != len(self.params["model"]["encoder"]["kernel"]):
            raise damaged(self.workdir)

    @functools.cached_property
    def corpus(self) -> Corpus:
        """The documents that the run trained and tested on."""
        return Corpus.of(self.dataset, self.config)

    @functools.cached_property
    def corpus_bags(self) -> Bags:
        """`_bags` with any outside vectors, for which a pretrained model may have to load."""
        documents = corpus_documents(self.config.data, self._data_dir)
        return self.encoder.bag.read(self.encoder.with_vectors(self.corpus.collection, documents))

    @functools.cached_property
    def corpus_vectors(self) -> np.ndarray:
        """The vector of every document of `corpus`."""
        index = self._kept_index
        return index.vectors if index.is_complete else self._vectors(self.corpus_bags)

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
        if model_kind(self.config) != "contrastive":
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

    def _vectors(self, bags: Bags) -> np.ndarray:
        return self.encoder.vectors(self.encoder_params, bags, self.origin)

    @property
    def _word_vectors(self) -> Any:
        """Each word's row of the encoder, plus its n-grams' rows by their relative weights."""
        bag, kernel = self.encoder.bag, self.encoder_params["model"]["encoder"]["kernel"]
        size = len(bag.words)
        ngrams = bag.spelling[:, size:] @ (bag.weights[:, None] * kernel)[size:]
        return np.float32(kernel[:size] + ngrams / bag.weights[:size, None])

    def _read_dataset(self) -> Collection:
        return load_collection(self.config.data, self._data_dir)

    def _files_read(self) -> Iterator[Path | int]:
        yield from super()._files_read()
        yield Path(self.config.data.vocabulary).expanduser()

    @functools.cached_property
    def _bags(self) -> Bags:
        return self.encoder.bag.read(self.corpus.collection)

    @functools.cached_property
    def _kept_index(self) -> Index:
        """The index in the run folder. A run that has ended has one, and then needs no corpus."""
        name = f"{EVALUATION}/documents_{self.step}"
        arrays, lists = self.kept_arrays(f"{name}.npz"), self.kept(f"{name}.json")
        if arrays and lists:
            blank = self.encoder.bag.read(self.encoder.count(""))
            (blank_code,) = self.encoder.codes(self.encoder_params, blank)
            return migrate_index(arrays | json.loads(lists), blank_code)
        say("Indexing the documents.")
        index = self._index_of(*self._vectors_and_origin(self.encoder_params))
        names = {"sources": index.sources, "labels": index.labels, "ids": index.ids}
        if self.keep(f"{name}.json", json.dumps(names).encode()):
            arrays = {k: x for k, x in index._asdict().items() if isinstance(x, np.ndarray)}
            self.keep_arrays(f"{name}.npz", arrays)
        return index

    def _vectors_and_origin(self, params: Params) -> tuple[np.ndarray, np.ndarray]:
        return self.encoder.vectors_and_origin(params, self.corpus_bags, self.corpus.rows["train"])

    def _index_of(self, vectors: np.ndarray, origin: np.ndarray) -> Index:
        collection = self.corpus.collection
        return Index(
            origin=origin,
            vectors=vectors,
            topics=topics.assign(vectors, self._bags.words, self._topic_words()),
            in_database=np.isin(np.arange(len(vectors)), self.corpus.database("test")),
            sources=collection.sources,
            labels=collection.labels,
            ids=collection.ids if any(collection.ids) else (),
        )
