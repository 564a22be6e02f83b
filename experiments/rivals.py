"""A document run beside its rivals, on its own splits: precision, clusters and coherence.

The pretrained rival needs the extra `encoders`.
"""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF, PCA, LatentDirichletAllocation
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfTransformer
from sklearn.metrics.cluster import contingency_matrix

import adv_core
from adv_docgan import evaluation, topics
from adv_docgan.data.sources import corpus_documents
from adv_docgan.data.words import is_plain
from adv_docgan.retrieval import unit_rows

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"

_NEAREST = np.array([1, 10])


def scores(workdir: Path, with_rivals: bool) -> dict[str, Any]:
    """Each kind of vectors' test precision and, for 20 Newsgroups, each topic model's NPMI."""
    run: Any = adv_core.load_run(workdir)
    corpus, vectors = run.corpus, {"ours": run.corpus_vectors}
    more: dict[str, Any] = {}
    if with_rivals:
        bags = run.encoder.bag.read(corpus.collection)
        training = bags[corpus.rows["train"]]
        fitted = evaluation.baselines(training, run.config.model.size, True, run.config.seed)
        vectors |= {name: encode(bags) for name, encode in fitted.items()}
        texts = [document.text for document in corpus_documents(run.config.data, None)]
        vectors["pretrained"] = _pretrained_vectors(texts)
        if run.config.data.name == "news20":
            more["coherence"] = _coherence(run, training.words)
    if run.config.model.encoder:
        train, test = corpus.rows["train"], corpus.rows["test"]
        vectors |= _simple_treatments(run.corpus_bags.vectors, train, run.config.model.size)
        more["encoder_share"] = run.config.head.encoder_share
        more["k_means"] = {
            name: _cluster_accuracy(x[test], corpus.labels[test], run.config.seed)
            for name, x in vectors.items()
        }
    fractions = _NEAREST / len(corpus.database("test"))
    nearest = {
        name: [*corpus.precision(x, "test", fractions).values()] for name, x in vectors.items()
    }
    return {"nearest": nearest} | more


def _simple_treatments(vectors: np.ndarray, train: np.ndarray, size: int) -> dict[str, np.ndarray]:
    """An encoder's vectors as they are, centred, and reduced by PCA."""
    pca = PCA(size, svd_solver="covariance_eigh").fit(vectors[train])
    return {"encoder": vectors, "centred": vectors - pca.mean_, "pca": pca.transform(vectors)}


def _cluster_accuracy(vectors: np.ndarray, labels: np.ndarray, seed: int) -> float:
    """The share that k-means gets right, with a cluster for each label and the best matching."""
    clusters = KMeans(len(set(labels)), n_init=10, random_state=seed).fit(unit_rows(vectors))
    counts = contingency_matrix(labels, clusters.labels_)
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / len(labels))


def _pretrained_vectors(texts: list[str]) -> np.ndarray:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(PRETRAINED).bfloat16().encode(texts)


def _coherence(run: Any, counts: Any) -> dict[str, list[float]]:
    """Each topic's NPMI, largest topic first. The rivals get the same words, less a stop list."""
    words = [n for n, x in enumerate(run.vocabulary) if is_plain(x) and x not in ENGLISH_STOP_WORDS]
    counts, size, seed = counts[:, words], run.config.model.size, run.config.seed
    models = {
        "nmf": (
            NMF(size, max_iter=400, random_state=seed),
            TfidfTransformer().fit_transform(counts),
        ),
        "lda": (LatentDirichletAllocation(size, max_iter=20, random_state=seed), counts),
    }
    found = {"ours": [topic["coherence"] for topic in run.topics()]}
    for name, (model, inputs) in models.items():
        sizes = model.fit_transform(inputs).sum(axis=0)
        sizes *= model.components_.sum(axis=1) if name == "nmf" else 1
        ranked = np.argsort(-model.components_[np.argsort(-sizes)])[:, : topics.COHERENCE_WORDS]
        found[name] = topics.coherence(ranked, counts).tolist()
    return found
