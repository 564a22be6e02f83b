"""Is the generator more than a way of down-weighting frequent words? Validation data only.

    python -m experiments.encoders

A word's row of the encoder has a length and a direction. This swaps them between the `adm` and
`dae` runs of the study `documents`, and also tries other ways to finish the `best` runs' codes.
"""

from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.decomposition import PCA

from adv_core import load_run
from adv_docgan.run import DocumentRun
from experiments.arms import STUDIES
from experiments.run import record, recorded

_ARMS = ("adm", "dae", "best")


def trials(adm: DocumentRun, dae: DocumentRun, best: DocumentRun) -> dict[str, dict]:
    """Validation precision under each change, and how row lengths go with word frequency."""
    inputs, train = adm.encoder.inputs(adm.corpus.collection), adm.corpus.rows["train"]
    frequencies_V = inputs[train].sum(axis=0)

    def score(vectors: np.ndarray) -> dict:
        return {"valid_precision": adm.corpus.precision(vectors, "valid")}

    def lengths(run: DocumentRun) -> np.ndarray:
        return np.linalg.norm(run.params["model"]["encoder"]["kernel"], axis=1)

    def scaled(run: DocumentRun, by_V: np.ndarray) -> dict:
        layer = run.params["model"]["encoder"]
        layer = layer | {"kernel": layer["kernel"] * by_V[:, None]}
        return score(run.encoder.codes({"model": {"encoder": layer}}, inputs))

    def whitened(run: DocumentRun) -> dict:
        return score(PCA(whiten=True).fit(run.corpus_vectors[train]).transform(run.corpus_vectors))

    found = {}
    for name, run, other in (("adm", adm, dae), ("dae", dae, adm)):
        vectors, idf_V = run.corpus_vectors, np.log(len(train) / np.maximum(frequencies_V, 1))
        correlation = stats.spearmanr(lengths(run), frequencies_V).statistic
        found[name] = score(vectors) | {"length_frequency_correlation": correlation}
        found[f"{name}, the other's lengths"] = scaled(run, lengths(other) / lengths(run))
        found[f"{name}, times idf"] = scaled(run, idf_V / idf_V.mean())
        found[f"{name}, centred"] = score(vectors - vectors[train].mean(axis=0))
        found[f"{name}, whitened"] = whitened(run)
    found["best, standardised"] = score(best.corpus_vectors / best.corpus_vectors[train].std(0))
    return found | {"best, whitened": whitened(best)}


def main() -> None:
    """The command. A seed that has its lines is passed over."""
    done = {line["seed"] for line in recorded("encoders")}
    for seed in sorted(set(range(STUDIES["documents"]["adm"].seeds)) - done):
        folders = [Path("runs", "documents", f"{arm}-{seed}") for arm in _ARMS]
        if not all((folder / "results.json").exists() for folder in folders):
            print(f"Seed {seed} needs the finished runs {', '.join(map(str, folders))}.")
            continue
        runs = [load_run(folder) for folder in folders]
        for name, figures in trials(*runs).items():
            record("encoders", {"arm": name, "seed": seed} | figures)


if __name__ == "__main__":
    main()
