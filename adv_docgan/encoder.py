"""From texts to document vectors. Tasks, runs and estimators know a model only by this."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from scipy import sparse

from adv_core.data.text import normalise
from adv_core.progress import diverged
from adv_core.state import Params
from adv_docgan.bag_of_words import BagOfWords, Bags
from adv_docgan.config import model_kind
from adv_docgan.data.collection import Collection, Document
from adv_docgan.models import Autoencoder, DocNADE, Projection

Texts = str | Iterable[str | Document] | Mapping[Any, str]


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A model's first layer, on sparse input and with no corruption.

    Attributes:
      bag: the vocabulary and its term weights.
      weighting: what `bag` makes of counts for this model.
      model: the Flax module.
      centre: whether vectors are given less the mean of the training documents' vectors.
      word_rule: how texts are split into words.
      fold_unicode: whether they are first brought to plain spelling.
    """

    bag: BagOfWords
    weighting: str
    model: Autoencoder | DocNADE | Projection
    centre: bool
    word_rule: str
    fold_unicode: bool

    @classmethod
    def of(cls, config: ConfigDict, bag: BagOfWords) -> "Encoder":
        """The encoder of a config's words."""
        kind, sizes = model_kind(config), (len(bag.weights), config.model.size)
        weighting, centre = config.data.weighting, config.model.centre
        model: Autoencoder | DocNADE | Projection
        if kind == "contrastive":
            model = Projection(*sizes)
        elif kind == "autoencoder":
            model = Autoencoder(*sizes, config.model.leak)
        else:
            model, weighting = DocNADE(*sizes, tree=kind == "docnade_tree"), "log_counts"
        return cls(bag, weighting, model, centre, config.data.word_rule, config.data.fold_unicode)

    @property
    def fingerprint(self) -> str:
        """A hash of the pretrained model that it needs, or ""."""
        return ""

    def save(self, folder: Path) -> None:
        """Writes all but the weights into a run folder."""
        self.bag.save(folder)

    def count(self, texts: Texts) -> Collection:
        """Counts the words of texts given in Python, or of documents read from a file."""
        return Collection.from_documents(as_documents(texts), self.word_rule, self.fold_unicode)

    def collect(self, texts: Texts) -> Collection:
        """`count`, with any outside vectors."""
        return self.count(texts)

    def with_vectors(self, collection: Collection, documents: Iterable[Document]) -> Collection:
        """The collection of these documents, with any outside vectors that `codes` needs."""
        return collection

    def read(self, texts: Texts) -> Bags:
        """What `codes` takes, of texts."""
        return self.bag.read(self.collect(texts))

    def inputs(self, bags: Bags) -> sparse.csr_array:
        """[N, V] what the model reads."""
        return self.bag.inputs(bags, self.weighting)

    def vectors(self, params: Params, bags: Bags, origin: np.ndarray) -> np.ndarray:
        """[N, H] the hidden layer less `origin`; zero for a blank document."""
        return _from_origin(self.codes(params, bags), bags, origin)

    def vectors_and_origin(
        self, params: Params, bags: Bags, training_rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns `vectors`, and their [H] origin: the training documents' mean, or zero."""
        codes = self.codes(params, bags)
        if not np.isfinite(codes).all():
            raise diverged("its document vectors are not finite")
        origin = np.zeros(codes.shape[1], np.float32)
        if self.centre:
            known = training_rows[~bags.is_blank()[training_rows]]
            origin = codes[known].mean(axis=0, dtype=np.float64).astype(np.float32)
        return _from_origin(codes, bags, origin), origin

    def codes(self, params: Params, bags: Bags) -> np.ndarray:
        """[N, H] the hidden layer, not yet centred."""
        layer = params["model"]["encoder"]
        kernel, bias = np.asarray(layer["kernel"]), np.asarray(layer.get("bias", np.float32(0)))
        inputs = (self.bag.weigh(part.terms(), self.weighting) for part in bags.parts())
        summed = np.concatenate([chunk @ kernel + bias for chunk in inputs])
        return np.asarray(self.model.activate(summed))

    def own_params(self, params: Params, rotation: np.ndarray | None) -> Params:
        """The parameters that `codes` reads, on the host. A linear code is turned by `rotation`."""
        layer = jax.device_get(params["model"]["encoder"])
        if rotation is not None:
            layer = {"kernel": layer["kernel"] @ rotation}
        return {"model": {"encoder": layer}}


def as_documents(texts: Texts) -> Iterator[Document]:
    """Yields a text given in Python as a document whose source is its number. Keys are ids."""
    if isinstance(texts, Mapping):
        for number, (key, content) in enumerate(texts.items()):
            yield Document(normalise(content), source=str(number), id=str(key))
        return
    for number, text in enumerate([texts] if isinstance(texts, str) else texts):
        yield text if isinstance(text, Document) else Document(normalise(text), source=str(number))


def _from_origin(codes: np.ndarray, bags: Bags, origin: np.ndarray) -> np.ndarray:
    """Blank documents share one code, the bias's, which would give them a cosine of 1."""
    return np.where(bags.is_blank()[:, None], 0, codes - origin)
