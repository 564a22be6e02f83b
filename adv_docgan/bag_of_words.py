"""From counts of all words to the models' inputs: the vocabulary and the term weights.

A term is a whole word, a character n-gram, or the hash of a word that only one document has.
Shape key: N documents, W words, V terms.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from ml_collections import ConfigDict
from scipy import sparse

from adv_core.errors import UserError
from adv_core.storage import damaged, load_words, replacing, save_words
from adv_docgan.data.collection import Collection
from adv_docgan.data.words import is_plain, ngrams_of

WEIGHTED_LENGTH = 10.0  # of every document under "tfidf"

_NGRAMS_FILE, _HASHES_FILE = "ngrams.txt", "hashes.txt"
_HASH_BYTES = 3  # so that each hash fits thousands of strings of eight letters
_NGRAM_WEIGHT = 0.7  # against a word that is as rare; a word has several n-grams
_MAX_CHOOSING_DOCUMENTS = 20_000  # with n-grams, of which a larger sample would have millions
_DOCUMENTS_PER_CHUNK = 4096


@dataclasses.dataclass(frozen=True)
class Bags:
    """Documents as counts of the words that have a known term, with any vectors from outside."""

    words: sparse.csr_array  # [N, W]
    spelling: sparse.csr_array  # [W, V] each word's terms
    vectors: np.ndarray | None = None  # [N, E] at length 1, or zero for a document without one

    def __len__(self) -> int:
        return self.words.shape[0]

    def __getitem__(self, rows: np.ndarray | slice) -> "Bags":
        vectors = None if self.vectors is None else self.vectors[rows]
        return Bags(self.words[rows], self.spelling, vectors)

    def with_words(self, words: sparse.csr_array) -> "Bags":
        """Other documents over the same words, without vectors."""
        return Bags(words, self.spelling)

    def has_words(self) -> np.ndarray:
        """[N] whether a document has a known word."""
        return np.diff(self.words.indptr) > 0

    def has_vector(self) -> np.ndarray:
        """[N] whether a document has a vector from outside."""
        if self.vectors is None:
            return np.zeros(len(self), bool)
        return np.count_nonzero(self.vectors, axis=1) > 0

    def is_blank(self) -> np.ndarray:
        """[N] whether a document has neither."""
        return ~(self.has_words() | self.has_vector())

    def terms(self) -> sparse.csr_array:
        """[N, V] how often each document has each term."""
        return (self.words @ self.spelling).sorted_indices()

    def parts(self) -> Iterator["Bags"]:
        """A few documents at a time, since n-grams multiply the size of their `terms`."""
        for start in range(0, max(1, len(self)), _DOCUMENTS_PER_CHUNK):
            yield self[start : start + _DOCUMENTS_PER_CHUNK]


@dataclasses.dataclass(frozen=True)
class BagOfWords:
    """A vocabulary, with each term's weight: a power of its inverse document frequency.

    The ids go to the words, then to the n-grams, and then to the hashes.
    """

    words: tuple[str, ...]
    weights: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))  # until `fit`
    ngrams: tuple[str, ...] = ()
    hashes: tuple[str, ...] = ()

    def fit(self, collection: Collection, rows: np.ndarray, idf_power: float) -> Self:
        """Returns it with weights, from idf = ln((1 + N) / documents with the term) in the rows."""
        chunks = (part.terms() for part in self.read(collection)[rows].parts())
        found_in = sum(np.bincount(chunk.indices, minlength=chunk.shape[1]) for chunk in chunks)
        weights = np.log((1 + len(rows)) / np.maximum(found_in, 1)) ** idf_power
        weights[len(self.words) : len(self.words) + len(self.ngrams)] *= _NGRAM_WEIGHT
        return dataclasses.replace(self, weights=weights.astype(np.float32))

    @classmethod
    def load(cls, folder: Path) -> "BagOfWords":
        """Reads a run folder's vocabulary and weights."""
        words = tuple(load_words(folder))
        ngrams, hashes = (
            tuple(load_words(folder, name)) if (folder / name).exists() else ()
            for name in (_NGRAMS_FILE, _HASHES_FILE)
        )
        try:
            weights = np.load(folder / "term_weights.npy")
        except (ValueError, EOFError):
            raise damaged(folder / "term_weights.npy") from None
        if len(words) + len(ngrams) + len(hashes) != len(weights):
            raise damaged(folder)
        return cls(words, weights, ngrams, hashes)

    def save(self, folder: Path) -> None:
        """Writes them into a run folder."""
        save_words(folder, self.words)
        for name, terms in {_NGRAMS_FILE: self.ngrams, _HASHES_FILE: self.hashes}.items():
            if terms:
                save_words(folder, terms, name)
        with replacing(folder / "term_weights.npy") as draft:
            np.save(draft, self.weights)

    def read(self, collection: Collection) -> Bags:
        """A collection's documents. Its words that the vocabulary has keep the vocabulary's ids."""
        own, _, _ = self._ids
        others = [word for word in collection.words if word not in own]
        spelling = self._spell(others)
        known = np.flatnonzero(np.diff(spelling.indptr))
        new = {others[index]: len(self.words) + place for place, index in enumerate(known)}
        counts = _select(collection, own | new, len(self.words) + len(new))
        return Bags(counts, sparse.vstack([self.spelling, spelling[known]]), collection.vectors)

    @functools.cached_property
    def spelling(self) -> sparse.csr_array:
        """[W, V] how often each of the vocabulary's words has each term."""
        return self._spell(self.words)

    def _spell(self, words: Sequence[str]) -> sparse.csr_array:
        """[W, V] how often each word has each term."""
        word_ids, ngram_ids, hash_ids = self._ids
        size = len(self.ngrams[0]) if self.ngrams else 0
        columns, starts = list[int](), [0]
        for word in words:
            if word in word_ids:
                columns.append(word_ids[word])
            elif hash_ids and is_plain(word) and _hash(word) in hash_ids:
                columns.append(hash_ids[_hash(word)])
            columns += [ngram_ids[ngram] for ngram in ngrams_of(word, size) if ngram in ngram_ids]
            starts.append(len(columns))
        parts = tuple(np.array(part, np.int32) for part in ([1] * len(columns), columns, starts))
        terms = len(self.words) + len(self.ngrams) + len(self.hashes)
        return sparse.csr_array(parts, shape=(len(words), terms))

    def inputs(self, bags: Bags, weighting: str) -> sparse.csr_array:
        """[N, V] what a model reads."""
        return sparse.vstack([self.weigh(part.terms(), weighting) for part in bags.parts()], "csr")

    def weigh(self, counts: sparse.csr_array, weighting: str) -> sparse.csr_array:
        """[N, V] float32 inputs.

        "binary" is 1 for a term that occurs. "tfidf" is ln(1 + count)·weight, scaled to length
        10. "log_counts" is round(ln(1 + count)).
        """
        inputs = counts.astype(np.float32)
        inputs.data = np.log1p(inputs.data)
        if weighting == "binary":
            inputs.data[:] = 1
        elif weighting == "log_counts":
            inputs.data = inputs.data.round()
        else:
            inputs.data *= self.weights[inputs.indices]
            lengths = np.sqrt((inputs * inputs).sum(axis=1))
            inputs.data *= WEIGHTED_LENGTH / np.repeat(lengths, np.diff(inputs.indptr))
        return inputs

    @functools.cached_property
    def _ids(self) -> list[dict[str, int]]:
        """The ids of the words, of the n-grams and of the hashes."""
        ids, kinds = itertools.count(), (self.words, self.ngrams, self.hashes)
        return [{term: next(ids) for term in terms} for terms in kinds]


def choose_vocabulary(collection: Collection, rows: np.ndarray, data: ConfigDict) -> BagOfWords:
    """Returns the terms with the largest sum of squared "tfidf" weights over these rows.

    Those are the terms that most sway a cosine. The first word is always kept. A word of only one
    document may be a secret, so neither it nor its n-grams are kept. If room is left and it is all
    letters, unlike a card number or an address, its hash is.
    """
    if data.ngram_size:
        rows = rows[:: math.ceil(len(rows) / _MAX_CHOOSING_DOCUMENTS)]
    seen = _words_of(collection, rows, min_documents=1)
    words = sorted(_english(seen) if data.word_rule == "english" else seen)
    _, first_copies = np.unique(collection.copy_keys()[rows], return_index=True)
    shared = _words_of(collection, rows[first_copies], min_documents=2) & set(words)
    if not shared:
        raise UserError(
            "No word is in two different training documents, so nothing relates them. Give more "
            "text, or a list of words as data.vocabulary."
        )
    ngrams = sorted({ngram for word in shared for ngram in ngrams_of(word, data.ngram_size)})
    bag = BagOfWords(tuple(words), ngrams=tuple(ngrams)).fit(collection, rows, data.idf_power)
    inputs = bag.inputs(bag.read(collection)[rows], "tfidf")
    is_rare = [word not in shared for word in words] + [False] * len(ngrams)
    ranked = np.lexsort((-(inputs * inputs).sum(axis=0), is_rare))
    first_word = np.flatnonzero(ranked < len(words))[:1]
    chosen = [*ranked[first_word], *np.delete(ranked, first_word)][: data.max_vocabulary]
    chosen_words = [words[index] for index in chosen if index < len(words)]
    rare = filter(is_plain, set(chosen_words) - shared) if data.hash_rare_words else ()
    return BagOfWords(
        words=tuple(word for word in chosen_words if word in shared),
        ngrams=tuple(ngrams[index - len(words)] for index in chosen if index >= len(words)),
        hashes=tuple(sorted(set(map(_hash, rare)))),
    )


def _words_of(collection: Collection, rows: np.ndarray, min_documents: int) -> set[str]:
    found_in = np.bincount(collection.counts[rows].indices)
    return {collection.words[index] for index in np.flatnonzero(found_in >= min_documents)}


def _hash(word: str) -> str:
    return hashlib.blake2b(word.encode(), digest_size=_HASH_BYTES).hexdigest()


def _english(words: Iterable[str]) -> set[str]:
    """The words that are not English stop words, single characters or numbers."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS  # slow to import

    return {word for word in words if len(word) > 1 and word[0].isalpha()} - ENGLISH_STOP_WORDS


def _select(collection: Collection, ids: Mapping[str, int], size: int) -> sparse.csr_array:
    pairs = [(column, ids[word]) for column, word in enumerate(collection.words) if word in ids]
    rows, columns = np.array(pairs, np.int32).reshape(-1, 2).T
    shape = len(collection.words), size
    selection = sparse.csr_array((np.ones(len(pairs), np.int32), (rows, columns)), shape=shape)
    return (collection.counts @ selection).sorted_indices()
