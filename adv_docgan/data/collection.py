"""Documents as sparse counts of all their words, before a vocabulary is chosen, and their split."""

import array
import dataclasses
import functools
import hashlib
import json
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict
from scipy import sparse

from adv_core.data.splits import Share, copy_key, eligible_keys
from adv_core.data.text import SPLITS, chunks
from adv_core.errors import UserError
from adv_docgan.data.words import fold, tokenise

MAX_DOCUMENT_LENGTH = 50_000_000  # characters; a long novel has 3 million

_SNIPPET_LENGTH = 200
_TEST, _VALID = Share(0.2, limit=5000, round_up=True), Share(0.1, limit=1000, round_up=True)


class Document(NamedTuple):
    """A text, with where it came from. Its label, split and id (the user's) are "" for none."""

    text: str
    label: str = ""
    source: str = ""
    split: str = ""
    id: str = ""
    vector: np.ndarray | None = None  # from `data.vector_column`


@dataclasses.dataclass(frozen=True)
class Collection:
    """N documents. All but `words` have one row or entry for each."""

    words: list[str]
    counts: sparse.csr_array  # [N, len(words)]
    labels: list[str]
    sources: list[str]
    snippets: list[str]
    splits: list[str]
    ids: list[str]
    vectors: np.ndarray | None = None  # [N, E] at length 1, or zero for a document without one

    @functools.cached_property
    def columns(self) -> dict[str, int]:
        """Each word's column of `counts`."""
        return {word: column for column, word in enumerate(self.words)}

    @classmethod
    def from_documents(
        cls, documents: Iterable[Document], word_rule: str, fold_unicode: bool = True
    ) -> "Collection":
        """Reads each document once, and keeps none of their texts whole."""
        ids: dict[str, int] = {}
        columns, counts, starts = array.array("i"), array.array("i"), array.array("q", [0])
        labels, sources, snippets, splits, given_ids = [], [], [], [], []
        vectors = {}
        for row, document in enumerate(documents):
            if len(document.text) > MAX_DOCUMENT_LENGTH:
                raise UserError(
                    f"Document {document.source} has {len(document.text):,} characters, and the "
                    f"limit is {MAX_DOCUMENT_LENGTH:,}. Split it into several."
                )
            bag: Counter[str] = Counter()
            for chunk in chunks(document.text):
                bag.update(tokenise(fold(chunk) if fold_unicode else chunk, word_rule))
            columns.extend([ids.setdefault(word, len(ids)) for word in bag])
            counts.extend(bag.values())
            starts.append(len(columns))
            if document.vector is not None:
                vectors[row] = document.vector
            labels.append(document.label)
            sources.append(document.source)
            first_words = document.text.split(maxsplit=_SNIPPET_LENGTH)
            snippets.append(" ".join(first_words)[:_SNIPPET_LENGTH])
            splits.append(document.split)
            given_ids.append(document.id)
        parts = np.asarray(counts, np.int32), np.asarray(columns, np.int32), np.asarray(starts)
        matrix = sparse.csr_array(parts, shape=(len(labels), len(ids)))
        matrix.sort_indices()
        stacked = _unit_vectors(vectors, sources)
        return cls(list(ids), matrix, labels, sources, snippets, splits, given_ids, stacked)

    @classmethod
    def load(cls, folder: Path) -> "Collection":
        """What `save` wrote."""
        lists = json.loads((folder / "lists.json").read_bytes())
        if (folder / "vectors.npy").exists():
            lists["vectors"] = np.load(folder / "vectors.npy")
        return cls(counts=sparse.load_npz(folder / "counts.npz"), **lists)

    def save(self, folder: Path) -> None:
        """Writes the counts, the lists and any vectors."""
        lists = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        sparse.save_npz(folder / "counts.npz", lists.pop("counts"), compressed=False)
        if self.vectors is not None:
            np.save(folder / "vectors.npy", lists.pop("vectors"))
        (folder / "lists.json").write_text(json.dumps(lists), encoding="utf-8")

    def __len__(self) -> int:
        return len(self.labels)

    def copy_keys(self) -> np.ndarray:
        """[N] a hash of each bag of words. To a model, documents with one bag are copies."""
        word_keys = np.array([copy_key(word) for word in self.words], np.int64)
        return self.counts.astype(np.int64) @ word_keys  # it wraps around, as a hash may

    def split_rows(self, data: ConfigDict) -> dict[str, np.ndarray]:
        """Returns each split's rows, in order.

        A missing split takes its share of the shuffled training documents, the test split first.
        Without labels to test with, no test split is held out.
        """
        shares = {"test": _TEST, "valid": _VALID} if any(self.labels) else {"valid": _VALID}
        keys = self.copy_keys() if data.hold_out == "distinct" else np.arange(len(self))
        order = np.random.default_rng(0).permutation(len(self))
        names = np.array([name or "train" for name in self.splits])[order]
        rows = {split: order[names == split] for split in SPLITS}
        for split, share in shares.items():
            train = rows["train"]
            if len(train) and not len(rows[split]):
                candidates, size = eligible_keys(keys[train], share, 1)
                is_drawn = np.isin(keys[train], candidates[:size])
                rows[split], rows["train"] = train[is_drawn], train[~is_drawn]
        return {split: np.sort(chosen[: data.max_documents]) for split, chosen in rows.items()}

    def lookalike_labels(self) -> list[list[str]]:
        """Groups of labels that differ only in case, letter width or a final full stop."""
        groups: dict[str, list[str]] = {}
        for label in sorted(set(self.labels) - {""}):
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            groups.setdefault(plain, []).append(label)
        return [group for group in groups.values() if len(group) > 1]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the counts, labels, splits and vectors, the same however they were stored."""
        sha = hashlib.sha256(json.dumps([self.words, self.labels, self.splits]).encode())
        for part in (self.counts.indptr, self.counts.indices, self.counts.data):
            sha.update(part.astype(np.int64).data)
        if self.vectors is not None:
            sha.update(self.vectors.data)
        return sha.hexdigest()[:24]


def _unit_vectors(by_row: dict[int, np.ndarray], sources: list[str]) -> np.ndarray | None:
    if not by_row:
        return None
    first = min(by_row)
    vectors = np.zeros((len(sources), len(by_row[first])), np.float32)
    for row, vector in by_row.items():
        if len(vector) != vectors.shape[1]:
            raise UserError(
                f"The vector of {sources[row]} has {len(vector)} numbers, and that of "
                f"{sources[first]} has {vectors.shape[1]}. Give vectors from one model."
            )
        vectors[row] = vector / (math.hypot(*vector.tolist()) or 1)
    return vectors
