"""scikit-learn's side of a document model's command, with LSA. Its vectors are not ours."""

import pickle
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from benchmarks.cases import Outcome, Request, Round
from benchmarks.commands.text import read_lines

_FILE, _TOP, _STARTS = "lsa.pickle", 10, 10


def fit(texts: list[str], words: int, size: int, folder: Path) -> None:
    """Saves a model of so many words and dimensions, with the texts and their vectors."""
    from sklearn.decomposition import TruncatedSVD

    counter = TfidfVectorizer(max_features=words, sublinear_tf=True, dtype=np.float32)
    weights = counter.fit_transform(texts)
    projection = np.ascontiguousarray(TruncatedSVD(size, random_state=0).fit(weights).components_.T)
    model = counter, projection, normalize(weights @ projection), texts
    (folder / _FILE).write_bytes(pickle.dumps(model))


def start(request: Request) -> Round:
    """`embed`, `search` or `cluster`."""
    counter, projection, index, texts = pickle.loads(Path(request.export, _FILE).read_bytes())

    def run() -> Outcome:
        vectors = counter.transform(read_lines(request)) @ projection
        if request.name == "search":
            distances = -normalize(vectors) @ index.T
            nearest = np.argpartition(distances, _TOP)[:, :_TOP]
            order = np.take_along_axis(distances, nearest, 1).argsort()
            ranked = np.take_along_axis(nearest, order, 1).tolist()
            hits = [[texts[row][:200] for row in rows] for rows in ranked]
            return Outcome([len(hits), len(hits[0])])
        if request.name == "cluster":
            from sklearn.cluster import KMeans

            k_means = KMeans(request.flags["count"], n_init=_STARTS, random_state=0)
            return Outcome([len(set(k_means.fit_predict(normalize(vectors))))])
        return Outcome(list(vectors.shape))

    return run
