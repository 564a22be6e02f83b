"""Prints the tables of docs/results.md from docs/results/*.jsonl.

python -m experiments.tables
"""

import statistics
from collections.abc import Iterable, Sequence

from adv_docgan.published import PRECISION
from experiments.run import recorded

_FRACTIONS = ("0.0001", "0.0002", "0.0005", "0.002", "0.01", "0.05", "0.2")
_FEW_FRACTIONS = ("0.0002", "0.01", "0.2")


def tables() -> list[str]:
    """Every table, in Markdown."""
    return [_paper(), _best(), _search(), _negatives(), _encoders()]


def _paper() -> str:
    rows = []
    for arm, published in PRECISION.items():
        rows.append([f"`news20_{arm}`", *_curve("documents", arm, "test", _FRACTIONS)])
        rows.append(["published", *published.split()])
    return _table(["fraction", *_FRACTIONS], rows)


def _best() -> str:
    sources = {
        "`news20_best`": ("best", "test"),
        "DocNADE, same input": ("docnade_as_best", "test"),
        "LSA, same input": ("best", "lsa"),
        "TF-IDF, same input": ("best", "tfidf"),
        "LSA, Glover's input": ("adm", "lsa"),
        "TF-IDF, Glover's input": ("adm", "tfidf"),
    }
    rows = ([name, *_curve("documents", *source, _FRACTIONS)] for name, source in sources.items())
    return _table(["fraction", *_FRACTIONS], rows)


def _search() -> str:
    rows = [["none", *_curve("documents", "best", "valid")]]
    for study in ("document_search", "encoders"):
        arms = [arm for arm in _arms(study) if study != "encoders" or arm.startswith("best")]
        rows += [[arm.removeprefix("best, "), *_curve(study, arm, "valid")] for arm in arms]
    return _table(["change", *_FEW_FRACTIONS], rows)


def _negatives() -> str:
    arms = {
        "generator": ("best_generator", "adm"),
        "none": ("best", "dae"),
        "shuffled": ("best_shuffled", "binary_shuffled"),
        "random": ("best_random", "binary_random"),
    }
    header = [f"{model}, {f}" for model in ("best", "binary") for f in _FEW_FRACTIONS]
    rows = (
        [negatives, *(cell for arm in pair for cell in _curve("documents", arm, "test"))]
        for negatives, pair in arms.items()
    )
    return _table(["negatives", *header], rows)


def _encoders() -> str:
    arms = [arm for arm in _arms("encoders") if not arm.startswith("best")]
    rows = [[arm, *_curve("encoders", arm, "valid")] for arm in arms]
    rows.append(["dae, trained on term weights", *_curve("documents", "dae_weighted", "valid")])
    return _table(["encoder", *_FEW_FRACTIONS], rows)


def _arms(study: str) -> list[str]:
    return list(dict.fromkeys(line["arm"] for line in recorded(study)))


def _curve(study: str, arm: str, kind: str, fractions: Sequence[str] = _FEW_FRACTIONS) -> list[str]:
    key = f"{kind}_precision"
    curves = [line[key] for line in recorded(study) if line["arm"] == arm and key in line]
    return [_mean_and_spread([curve[fraction] for curve in curves]) for fraction in fractions]


def _mean_and_spread(values: Sequence[float]) -> str:
    if not values:
        return "not run"
    spread = [statistics.stdev(values)] if len(set(values)) > 1 else []
    return " ± ".join(f"{x:.3f}".removeprefix("0") for x in (statistics.mean(values), *spread))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


if __name__ == "__main__":
    print(*tables(), sep="\n", end="")
