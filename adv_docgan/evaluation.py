"""How good a set of document vectors is for retrieval."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from adv_core.errors import UserError
from adv_docgan.bag_of_words import Bags
from adv_docgan.data.collection import Collection
from adv_docgan.retrieval import mean_reciprocal_rank, precision_at_fractions

FRACTIONS = (0.0001, 0.0002, 0.0005, 0.002, 0.01, 0.05, 0.2)
SELECTION_FRACTION = 0.0002

Encode = Callable[[Bags], Any]  # to [N, D] vectors, dense or sparse
Labelled = tuple[Any, np.ndarray]  # such vectors and their [N] labels, which are "" for none

_MAX_CANDIDATES = 1000  # for a half to be ranked among; as many as a drawn validation split has


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A collection, split. Validation queries the training documents, and test queries both."""

    collection: Collection
    rows: dict[str, np.ndarray]
    labels: np.ndarray
    max_queries: int | None

    @classmethod
    def of(cls, collection: Collection, config: ConfigDict) -> "Corpus":
        """Splits a collection as a config says."""
        rows = collection.split_rows(config.data)
        if not len(rows["train"]):
            raise UserError(f"{config.data.path or config.data.name} has no training documents.")
        batches = config.max_eval_batches
        max_queries = None if batches is None else batches * config.batch_size
        return cls(collection, rows, np.array(collection.labels, object), max_queries)

    def queries(self, split: str) -> np.ndarray:
        """The rows of a split that are evaluated."""
        return self.rows[split][: self.max_queries]

    def database(self, split: str) -> np.ndarray:
        """The rows that a split's queries search."""
        if split == "test":
            return np.union1d(self.rows["train"], self.rows["valid"])
        return self.rows["train"]

    def precision(
        self, vectors: Any, split: str, fractions: Sequence[float] = FRACTIONS
    ) -> dict[str, float] | None:
        """`precision` for a split, from the vectors of all documents."""
        sides = self.queries(split), self.database(split)
        queries, database = ((vectors[rows], self.labels[rows]) for rows in sides)
        return precision(queries, database, fractions)


def precision(
    queries: Labelled, database: Labelled, fractions: Sequence[float] = FRACTIONS
) -> dict[str, float] | None:
    """Precision by fraction among the documents that have a label; None if either side has none."""
    sides = []
    for vectors, labels in (queries, database):
        rows = np.flatnonzero(labels != "")
        if not len(rows):
            return None
        sides.append((vectors[rows], labels[rows]))
    values = precision_at_fractions(*sides[0], *sides[1], fractions)
    return dict(zip(map(str, fractions), values.tolist(), strict=True))


def half_match(bags: Bags, encode: Encode) -> float:
    """The score that needs no labels: how well half of a document finds its own other half.

    Each document's distinct words are dealt into two halves at random. The score is the mean
    reciprocal rank of the right second half among the second halves of at most 1,000 documents.
    """
    counts, first = bags.words, bags.words.copy()
    first.data *= np.random.default_rng(0).integers(2, size=counts.nnz, dtype=np.int32)
    first.eliminate_zeros()
    queries, matches = (encode(bags.with_words(half)) for half in (first, counts - first))
    total = len(bags)
    count = math.ceil(total / _MAX_CANDIDATES)
    groups = [np.arange(start, total, count) for start in range(count)]
    scores = [mean_reciprocal_rank(queries[rows], matches[rows]) for rows in groups]
    return float(np.dot(scores, [len(rows) / total for rows in groups]))


def baselines(training: Bags, size: int, centre: bool, seed: int) -> dict[str, Encode]:
    """scikit-learn's TF-IDF and LSA, fitted to the same terms and with the same centring."""
    from sklearn.decomposition import TruncatedSVD  # slow to import
    from sklearn.feature_extraction.text import TfidfTransformer

    weights = TfidfTransformer(sublinear_tf=True)
    inputs = weights.fit_transform(training.terms())

    def tfidf(bags: Bags) -> Any:
        return weights.transform(bags.terms())

    if inputs.shape[1] < 2:
        return {"tfidf": tfidf}
    svd = TruncatedSVD(min(size, *inputs.shape), random_state=seed).fit(inputs)
    origin = svd.transform(inputs).mean(axis=0) if centre else 0
    return {"tfidf": tfidf, "lsa": lambda bags: svd.transform(tfidf(bags)) - origin}
