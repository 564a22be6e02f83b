"""A document run beside its rivals, on its own splits: precision at 1 and 10, and coherence.

The pretrained rival needs `pip install sentence-transformers`.
"""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.decomposition import NMF, LatentDirichletAllocation
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfTransformer

import adv_core
from adv_core.data.corpora import locate
from adv_docgan import evaluation, topics
from adv_docgan.data import corpora
from adv_docgan.data.words import is_plain

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"

_NEAREST = np.array([1, 10])


def scores(workdir: Path, with_rivals: bool) -> dict[str, Any]:
    """Each kind of vectors' test precision and, for 20 Newsgroups, each topic model's NPMI."""
    run: Any = adv_core.load_run(workdir)
    corpus, vectors, more = run.corpus, {"ours": run.corpus_vectors}, {}
    if with_rivals:
        bags = run.encoder.bag.read(corpus.collection)
        training = bags[corpus.rows["train"]]
        fitted = evaluation.baselines(training, run.config.model.size, True, run.config.seed)
        vectors |= {name: encode(bags) for name, encode in fitted.items()}
        vectors["pretrained"] = _pretrained_vectors(_texts(run))
        if run.config.data.name == "news20":
            more["coherence"] = _coherence(run, training.words)
    fractions = _NEAREST / len(corpus.database("test"))
    nearest = {
        name: [*corpus.precision(x, "test", fractions).values()] for name, x in vectors.items()
    }
    return {"nearest": nearest} | more


def _texts(run: Any) -> list[str]:
    data = run.config.data
    if data.path:
        return [document.text for document in run.read_input(data.path, data)]
    posts = {post.source: post.text for post in corpora.read_posts(locate(corpora.NEWS20, None))}
    return [corpora.without_header(posts[source]) for source in run.corpus.collection.sources]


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
