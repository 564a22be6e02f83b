"""From counts to document vectors."""

import dataclasses
from collections.abc import Iterable

import numpy as np
from ml_collections import ConfigDict
from scipy import sparse

from adv_core.data.text import normalise
from adv_core.state import Params
from adv_docgan.bag_of_words import BagOfWords, Bags
from adv_docgan.config import model_kind
from adv_docgan.data.collection import Collection
from adv_docgan.data.files import Document
from adv_docgan.models import Autoencoder, DocNADE, Projection

Texts = str | Iterable[str | Document]


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A model's first layer, on sparse input and with no corruption.

    Attributes:
      bag: the vocabulary and its term weights.
      weighting: what `bag` makes of counts for this model.
      model: the Flax module.
      centre: whether vectors are given less the mean of the training documents' vectors.
      word_rule: how texts are split into words. The default is for pickles of format version 1.
    """

    bag: BagOfWords
    weighting: str
    model: Autoencoder | DocNADE | Projection
    centre: bool
    word_rule: str = "english"

    @classmethod
    def of(cls, config: ConfigDict, bag: BagOfWords) -> "Encoder":
        """The encoder that a config describes."""
        kind, sizes = model_kind(config), (len(bag.weights), config.model.size)
        weighting, centre = config.data.weighting, config.model.centre
        model: Autoencoder | DocNADE | Projection
        if kind == "contrastive":
            model = Projection(*sizes)
        elif kind == "autoencoder":
            model = Autoencoder(*sizes, config.model.leak)
        else:
            model, weighting = DocNADE(*sizes, tree=kind == "docnade_tree"), "log_counts"
        return cls(bag, weighting, model, centre, config.data.word_rule)

    def collect(self, texts: Texts) -> Collection:
        """Counts the words of texts given in Python, or of documents read from a file."""
        documents = (
            text if isinstance(text, Document) else Document(normalise(text), source=str(number))
            for number, text in enumerate([texts] if isinstance(texts, str) else texts)
        )
        return Collection.from_documents(documents, self.word_rule)

    def read(self, texts: Texts) -> Bags:
        """The texts' known words."""
        return self.bag.read(self.collect(texts))

    def inputs(self, bags: Bags) -> sparse.csr_array:
        """[N, V] what the model reads."""
        return self.bag.inputs(bags, self.weighting)

    def codes(self, params: Params, bags: Bags) -> np.ndarray:
        """[N, H] the hidden layer, not yet centred."""
        layer = params["model"]["encoder"]
        kernel, bias = np.asarray(layer["kernel"]), np.asarray(layer.get("bias", np.float32(0)))
        inputs = (self.bag.weigh(counts, self.weighting) for counts in bags.chunks())
        summed = np.concatenate([chunk @ kernel + bias for chunk in inputs])
        return np.asarray(self.model.activate(summed))

    def origin(self, training_codes: np.ndarray) -> np.ndarray:
        """[H] what is taken off a code to give the document's vector."""
        mean = training_codes.mean(axis=0, dtype=np.float64).astype(np.float32)
        return mean if self.centre else np.zeros_like(mean)
