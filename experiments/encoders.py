"""Is the generator more than a way of down-weighting frequent words? Validation data only.

    python -m experiments.encoders

A word's row of the encoder has a length and a direction. This swaps them between the `adm` and
`dae` runs of the study `documents`, and also tries other ways to finish the `best` runs' codes.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.decomposition import PCA

from adv_core import load_run
from adv_docgan.run import DocumentRun
from experiments.arms import STUDIES
from experiments.run import record, recorded

Trials = dict[str, dict]


def reweighted(adm: DocumentRun, dae: DocumentRun) -> Trials:
    """Validation precision under each change, and how row lengths go with word frequency."""
    inputs, train = adm.encoder.inputs(adm.corpus.collection), adm.corpus.rows["train"]
    frequencies_V = inputs[train].sum(axis=0)
    idf_V = np.log(len(train) / np.maximum(frequencies_V, 1))

    def lengths(run: DocumentRun) -> np.ndarray:
        return np.linalg.norm(run.params["model"]["encoder"]["kernel"], axis=1)

    def scaled(run: DocumentRun, by_V: np.ndarray) -> dict:
        layer = run.params["model"]["encoder"]
        layer = layer | {"kernel": layer["kernel"] * by_V[:, None]}
        return _score(run, run.encoder.codes({"model": {"encoder": layer}}, inputs))

    found = {}
    for name, run, other in (("adm", adm, dae), ("dae", dae, adm)):
        vectors = run.corpus_vectors
        correlation = stats.spearmanr(lengths(run), frequencies_V).statistic
        found[name] = _score(run, vectors) | {"length_frequency_correlation": correlation}
        found[f"{name}, the other's lengths"] = scaled(run, lengths(other) / lengths(run))
        found[f"{name}, times idf"] = scaled(run, idf_V / idf_V.mean())
        found[f"{name}, centred"] = _score(run, vectors - vectors[train].mean(axis=0))
        found[f"{name}, whitened"] = _whitened(run)
    return found


def refinished(best: DocumentRun) -> Trials:
    """Validation precision with the codes standardised, and whitened."""
    vectors, train = best.corpus_vectors, best.corpus.rows["train"]
    standardised = _score(best, vectors / vectors[train].std(axis=0))
    return {"best, standardised": standardised, "best, whitened": _whitened(best)}


def _score(run: DocumentRun, vectors: np.ndarray) -> dict:
    return {"valid_precision": run.corpus.precision(vectors, "valid")}


def _whitened(run: DocumentRun) -> dict:
    vectors, train = run.corpus_vectors, run.corpus.rows["train"]
    return _score(run, PCA(whiten=True).fit(vectors[train]).transform(vectors))


def _record_seeds(trials: Callable[..., Trials], *arms: str) -> None:
    done = {line["seed"] for line in recorded("encoders") if line["arm"].startswith(arms)}
    for seed in sorted(set(range(STUDIES["documents"][arms[0]].seeds)) - done):
        folders = [Path("runs", "documents", f"{arm}-{seed}") for arm in arms]
        if not all((folder / "results.json").exists() for folder in folders):
            print(f"Seed {seed} needs these runs finished: {', '.join(map(str, folders))}.")
            continue
        for name, figures in trials(*map(load_run, folders)).items():
            record("encoders", {"arm": name, "seed": seed} | figures)


def main() -> None:
    """The command. A seed that has its lines is passed over."""
    _record_seeds(reweighted, "adm", "dae")
    _record_seeds(refinished, "best")


if __name__ == "__main__":
    main()
