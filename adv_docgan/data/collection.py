"""Documents as sparse counts of all their words, before any vocabulary is chosen."""

import array
import dataclasses
import functools
import hashlib
import json
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy import sparse

from adv_core.data.splits import copy_key
from adv_core.data.text import chunks
from adv_core.errors import UserError
from adv_docgan.data.files import MAX_DOCUMENT_LENGTH, Document
from adv_docgan.data.words import fold, tokenise

_SNIPPET_LENGTH = 200


@dataclasses.dataclass(frozen=True)
class Collection:
    """N documents. All but `words` have one row or entry for each."""

    words: list[str]
    counts: sparse.csr_array  # [N, len(words)]
    labels: list[str]
    sources: list[str]
    snippets: list[str]
    splits: list[str]

    @classmethod
    def from_documents(
        cls, documents: Iterable[Document], word_rule: str, fold_unicode: bool = True
    ) -> "Collection":
        """Reads each document once, and keeps none of their texts whole."""
        ids: dict[str, int] = {}
        columns, counts, starts = array.array("i"), array.array("i"), array.array("q", [0])
        labels, sources, snippets, splits = [], [], [], []
        for document in documents:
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
            labels.append(document.label)
            sources.append(document.source)
            snippets.append(
                " ".join(document.text.split(maxsplit=_SNIPPET_LENGTH))[:_SNIPPET_LENGTH]
            )
            splits.append(document.split)
        parts = np.asarray(counts, np.int32), np.asarray(columns, np.int32), np.asarray(starts)
        matrix = sparse.csr_array(parts, shape=(len(labels), len(ids)))
        matrix.sort_indices()
        return cls(list(ids), matrix, labels, sources, snippets, splits)

    @classmethod
    def load(cls, folder: Path) -> "Collection":
        """What `save` wrote."""
        lists = json.loads((folder / "lists.json").read_bytes())
        return cls(counts=sparse.load_npz(folder / "counts.npz"), **lists)

    def save(self, folder: Path) -> None:
        """Writes the counts and the lists."""
        lists = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        sparse.save_npz(folder / "counts.npz", lists.pop("counts"), compressed=False)
        (folder / "lists.json").write_text(json.dumps(lists), encoding="utf-8")

    def __len__(self) -> int:
        return len(self.labels)

    def copy_keys(self) -> np.ndarray:
        """[N] a hash of each bag of words. To a model, documents with one bag are copies."""
        word_keys = np.array([copy_key(word) for word in self.words], np.int64)
        return self.counts.astype(np.int64) @ word_keys  # it wraps around, as a hash may

    def distinct(self, rows: np.ndarray) -> np.ndarray:
        """Returns the first copy of each document among these rows."""
        _, firsts = np.unique(self.copy_keys()[rows], return_index=True)
        return rows[np.sort(firsts)]

    def lookalike_labels(self) -> list[list[str]]:
        """Groups of labels that differ only in case, letter width or a final full stop."""
        groups: dict[str, list[str]] = {}
        for label in sorted(set(self.labels) - {""}):
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            groups.setdefault(plain, []).append(label)
        return [group for group in groups.values() if len(group) > 1]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the counts, labels and splits, the same however they were stored."""
        sha = hashlib.sha256(json.dumps([self.words, self.labels, self.splits]).encode())
        for part in (self.counts.indptr, self.counts.indices, self.counts.data):
            sha.update(part.astype(np.int64).data)
        return sha.hexdigest()[:24]
