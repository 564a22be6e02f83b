"""Rewrites the tables of the manual from docs/results.

python -m experiments.tables
"""

import json
import re
import statistics
from collections.abc import Sequence

import numpy as np

from adv_docgan.report import PRECISION
from benchmarks.table import markdown, ratios
from experiments.arms import COLLECTIONS
from experiments.run import RESULTS, recorded, recorded_curves

PAGES = [RESULTS.with_name(name) for name in ("results.md", "performance.md")]

# A row bears a config's name only if it ran that config, with no key changed but the data's.
_BOOKS = {
    "english": ("`lm`", "English"),
    "french": ("`lm`", "French"),
    "russian": ("`lm`", "Russian"),
    "chinese": ("`lm`", "Chinese"),
    "gpt_plain": ("Small Transformer", "English"),
    "distilgpt2": ("Fine-tuned distilgpt2", "English"),
    "shakespeare": ("Wider LSTM", "Shakespeare"),
}
_VECTORS = {  # the study, and the kind of vectors in its records
    "`adm`": ("collections", "ours"),
    "TF-IDF": ("collections", "tfidf"),
    "LSA": ("collections", "lsa"),
    "all-MiniLM-L6-v2": ("collections", "pretrained"),
    "`adm_encoder`": ("encoder", "ours"),
}
_TREATMENTS = ("encoder", "centred", "pca")
_NEWS20 = {  # the study, the arm, and the split or baseline
    "`news20_best`": ("collections", "best", "test"),
    "TF-IDF on its terms": ("collections", "best", "tfidf"),
    "Weighted autoencoder": ("documents", "weighted", "test"),
    "DocNADE, with a tree": ("documents", "docnade_tree", "test"),
    "Glover's GAN": ("documents", "adm", "test"),
    "The GAN without corruption, with a learned scale": ("documents", "adm_ae", "test"),
    "Its autoencoder alone": ("documents", "dae", "test"),
}
_FRACTIONS = ("0.0002", "0.01", "0.2")
_GLOVERS_OWN = {  # read from his plot, and measured with his model's code
    "His paper": ("1", PRECISION["adm"]),
    "His code": ("3", ".543 .527 .502 .459 .387 .260 .136"),
}
_GLOVER = {  # the study and the arm
    "`news20_adm`": ("documents", "adm"),
    "With his tokens, order and initial weights": ("glover", "code"),
}


def refreshed(page: str) -> str:
    """The page, with the table under each `<!-- table: NAME -->` rebuilt from the recorded runs."""
    makers = {
        "books": _books,
        "collections": _collections,
        "encoder": _encoder,
        "glover": _glover,
        "news20": _news20,
        "speeds": _speeds,
    }
    pattern = r"(<!-- table: (\w+) -->\n\n)(?:\|.*\n)*"
    return re.sub(pattern, lambda match: match[1] + makers[match[2]](), page)


def _books() -> str:
    lines = {line["arm"]: line for line in recorded("books")}
    rows = []
    for arm, names in _BOOKS.items():
        line = lines[arm]
        scores = (f"{line[key]:.3f}" for key in ("test_bits_per_byte", "test_bzip2"))
        rows.append([*names, f"{line['seconds'] / 60:.0f}", *scores])
    return markdown(["model", "text", "minutes", "test", "bzip2"], rows)


def _collections() -> str:
    def cell(arm: str, study: str, kind: str) -> str:
        lines = [line["nearest"] for line in recorded(study) if line["arm"] == arm]
        return _mean([line[kind][0] for line in lines if kind in line])

    rows = ([name, *(cell(name, *x) for x in _VECTORS.values())] for name in COLLECTIONS)
    return markdown(["collection", *_VECTORS], rows)


def _encoder() -> str:
    rows = []
    for name in COLLECTIONS:
        lines = [line for line in recorded("encoder") if line["arm"] == name]
        scores = {
            kind: np.array([[*line["nearest"][kind], line["k_means"][kind]] for line in lines])
            for kind in ("ours", *_TREATMENTS)
        }
        best = np.max([scores[kind].mean(axis=0) for kind in _TREATMENTS], axis=0)
        pairs = zip(scores["ours"].T, best, strict=True)
        cells = [f"{_mean(ours)} / {_mean([theirs])}" for ours, theirs in pairs]
        rows.append([name, *cells])
    return markdown(["collection", "at 1", "at 10", "k-means"], rows)


def _news20() -> str:
    rows = []
    for name, source in _NEWS20.items():
        curves = recorded_curves(*source)
        means = (_mean([curve[fraction] for curve in curves]) for fraction in _FRACTIONS)
        rows.append([name, *means])
    return markdown(["model", *_FRACTIONS], rows)


def _glover() -> str:
    rows = [[name, runs, *curve.split()] for name, (runs, curve) in _GLOVERS_OWN.items()]
    for name, source in _GLOVER.items():
        curves = recorded_curves(*source, "test")
        means = (_mean([curve[fraction] for curve in curves]) for fraction in curves[0])
        rows.append([name, str(len(curves)), *means])
    return markdown(["test precision", "runs", *curves[0]], rows)


def _speeds() -> str:
    return ratios(json.loads((RESULTS / "benchmark.json").read_bytes()))


def _mean(precisions: Sequence[float]) -> str:
    return f"{statistics.mean(precisions):.3f}".removeprefix("0")


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
