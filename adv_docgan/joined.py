"""The contrastive model's code joined with a vector from outside, and the head that reads the two.

The vector is `model.encoder`'s, or else `data.vector_column`'s. Beside "model", the parameters have
"head", and under "join" the fixed means and share by which the two parts are joined.
Shape key: N documents, S those of a sample, V terms, H a code's size, E an outside vector's.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from adv_core.display import say
from adv_core.errors import UserError
from adv_core.state import Params
from adv_core.storage import load_words, save_words
from adv_docgan.bag_of_words import BagOfWords, Bags
from adv_docgan.config import is_joined
from adv_docgan.data.collection import Collection, Document
from adv_docgan.encoder import Encoder, Texts, as_documents
from adv_docgan.models import apply_head, initial_head
from adv_docgan.pretrained import Pretrained
from adv_docgan.retrieval import unit_rows

_FINGERPRINT_FILE = "encoder.txt"
_JUDGED_DOCUMENTS, _JUDGED_NEIGHBOURS = 2000, 10
_MAX_SHARE = 0.9  # so that words still place a text that has no vector


def encoder_of(config: ConfigDict, bag: BagOfWords, fingerprint: str = "") -> Encoder:
    """Returns the encoder that a config describes. Any `model.encoder` loads on first use."""
    words = Encoder.of(config, bag)
    if not is_joined(config):
        return words
    return JoinedEncoder(**vars(words), name=config.model.encoder, expected=fingerprint)


def stored_encoder(config: ConfigDict, folder: Path) -> Encoder:
    """Returns the encoder that `save` wrote into a run folder."""
    has_one = (folder / _FINGERPRINT_FILE).exists()
    fingerprint = load_words(folder, _FINGERPRINT_FILE)[0] if has_one else ""
    return encoder_of(config, BagOfWords.load(folder), fingerprint)


@dataclasses.dataclass(frozen=True)
class JoinedEncoder(Encoder):
    """An encoder that reads a document's words and its outside vector. Either may be missing.

    Attributes:
      name: `model.encoder`, or "" where the documents bring their vectors.
      expected: the fingerprint that the pretrained model must have, if any.
    """

    name: str
    expected: str

    @property
    def fingerprint(self) -> str:
        if not self.name:
            return ""
        return self.expected or self._pretrained.fingerprint

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.name:
            save_words(folder, [self.fingerprint], _FINGERPRINT_FILE)

    def collect(self, texts: Texts) -> Collection:
        documents = list(as_documents(texts))
        return self.with_vectors(self.count(documents), documents)

    def with_vectors(self, collection: Collection, documents: Iterable[Document]) -> Collection:
        if self.name:
            texts = [document.text for document in documents]
            return dataclasses.replace(collection, vectors=self._pretrained.encode(texts))
        given = 0 if collection.vectors is None else collection.vectors.any(axis=1).sum()
        if given < len(collection):
            say(
                f"Warning: {len(collection) - given:,} of {len(collection):,} texts have no vector "
                "in data.vector_column, so their words alone place them."
            )
        return collection

    def initial(self, key: Array, training: Bags, share: float) -> Params:
        """Returns the parameters beside "model", under which a vector is the words' code."""
        assert training.vectors is not None
        join = {
            "terms": self.inputs(training).sum(axis=0) / max(1, training.has_words().sum()),
            "outside": training.vectors.sum(axis=0) / max(1, training.has_vector().sum()),
            "share": [share],
        }
        head = initial_head(key, self.model.size, training.vectors.shape[1])
        return {"join": {name: jnp.array(x, jnp.float32) for name, x in join.items()}, "head": head}

    def joined(self, params: Params, bags: Bags) -> np.ndarray:
        """[N, H + E] both parts, centred, at lengths whose squares are their shares."""
        join, kernel_VH = jax.device_get((params["join"], params["model"]["encoder"]["kernel"]))
        (share,), width = join["share"], len(join["outside"])
        codes_NH = super().codes(params, bags) - join["terms"] @ kernel_VH
        words_NH = _at_length(codes_NH, math.sqrt(1 - share) * bags.has_words())
        if bags.vectors is None:
            return np.pad(words_NH, [(0, 0), (0, width)])
        if bags.vectors.shape[1] != width:
            raise UserError(
                f"These vectors have {bags.vectors.shape[1]} numbers, and those that the weights "
                f"were trained with had {width}. Give vectors from the same model."
            )
        outside_NE = _at_length(
            bags.vectors - join["outside"], math.sqrt(share) * bags.has_vector()
        )
        return np.hstack([words_NH, outside_NE])

    def codes(self, params: Params, bags: Bags) -> np.ndarray:
        head = jax.device_get(params["head"])
        return np.concatenate([apply_head(head, self.joined(params, x)) for x in bags.parts()])

    def own_params(self, params: Params, rotation: np.ndarray | None) -> Params:
        own: dict[str, Any] = jax.device_get(params)
        turned = {name: own["head"][name] @ rotation for name in ("linear", "output")}
        return own | {"head": own["head"] | turned}

    @functools.cached_property
    def _pretrained(self) -> Pretrained:
        return Pretrained(self.name, self.expected)


def outside_share(bag: BagOfWords, documents: Bags) -> float:
    """Returns the outside vectors' share of the joined cosine, found without labels.

    Vectors that understand a collection find neighbours with words in common. Their agreement is
    the TF-IDF cosine of their neighbours, on a scale from 0 for chance to 1 for TF-IDF's own
    neighbours. The share is its square, up to 0.9. The documents must be distinct.
    """
    has_both = np.flatnonzero(documents.has_words() & documents.has_vector())
    rows = np.random.default_rng(0).permutation(has_both)[:_JUDGED_DOCUMENTS]
    if documents.vectors is None or len(rows) < 2:
        return 0.0
    terms_SV, outside_SE = unit_rows(bag.inputs(documents[rows], "tfidf")), documents.vectors[rows]
    outside_SE = unit_rows(outside_SE - outside_SE.mean(axis=0))
    overlaps_SS, is_own_SS = (terms_SV @ terms_SV.T).toarray(), np.eye(len(rows), dtype=bool)
    count = min(_JUDGED_NEIGHBOURS, math.ceil(len(rows) / 10))

    def gain(cosines_SS: np.ndarray) -> float:
        nearest = np.argpartition(np.where(is_own_SS, np.inf, -cosines_SS), count)[:, :count]
        return np.take_along_axis(overlaps_SS, nearest, 1).mean() - overlaps_SS[~is_own_SS].mean()

    agreement = gain(outside_SE @ outside_SE.T) / max(gain(overlaps_SS), 1e-9)
    return round(min(max(float(agreement), 0) ** 2, _MAX_SHARE), 2)


def _at_length(vectors: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    scales = lengths / np.maximum(np.linalg.norm(vectors, axis=1), 1e-12)
    return vectors * scales[:, None].astype(np.float32)
