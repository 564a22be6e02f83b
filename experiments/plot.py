"""Draws the manual's plots from docs/results.

python -m experiments.plot
"""

from statistics import mean

import numpy as np

from adv_core.analysis.page import Image
from adv_core.analysis.plots import line_plot
from experiments.run import QUANTILES, RESULTS, recorded_curves, recorded_pairs

_ARMS = {
    "best": "The contrastive model (news20_best)",
    "docnade_tree": "DocNADE (news20_docnade_tree)",
    "adm": "Glover's GAN (news20_adm)",
    "dae": "Its autoencoder alone (news20_dae)",
}


def retrieval_plot() -> Image:
    """Test precision on 20 Newsgroups, as the mean over each arm's seeds."""
    lines = {}
    for arm, name in _ARMS.items():
        curves = recorded_curves("collections" if arm == "best" else "documents", arm, "test")
        lines[name] = [*map(float, curves[0])], [mean(c[f] for c in curves) for f in curves[0]]
    return line_plot(lines, "Share of 20 Newsgroups retrieved", "Precision", xscale="log", ylim=0)


def diversity_plots() -> dict[str, Image]:
    """Plots of `ptb_small`'s normalised output embedding by name, as the mean over paired seeds."""
    noise, both = zip(*recorded_pairs("diversity", "noise", "both"), strict=True)
    distances, spectra = {}, {}
    for name, runs in {"Noise": noise, "Noise and the adversary": both}.items():
        curves = [run["normalised"] for run in runs]
        distances[name] = np.mean([c["distances"] for c in curves], axis=0), QUANTILES
        spectrum = np.mean([c["spectrum"] for c in curves], axis=0)
        spectra[name] = 1 + np.arange(len(spectrum)), spectrum
    return {
        "distances_normalised": line_plot(
            distances, "Distance to the nearest word, normalised", "Share of words within"
        ),
        "spectrum_normalised": line_plot(
            spectra,
            "Rank of the singular value, normalised",
            "Value over the largest",
            yscale="log",
        ),
    }


if __name__ == "__main__":
    for stem, image in {"retrieval": retrieval_plot(), **diversity_plots()}.items():
        (RESULTS / f"{stem}.png").write_bytes(image.png)
