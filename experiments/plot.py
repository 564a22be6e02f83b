"""Draws the manual's plots from docs/results.

python -m experiments.plot
"""

from collections.abc import Iterator
from statistics import mean

import numpy as np

from adv_core.page import Image
from adv_core.plots import line_plot
from experiments.run import RESULTS, SHARES, recorded_curves, recorded_pairs

_ARMS = {
    "best": "Autoencoder of term weights (news20_best)",
    "docnade_tree": "DocNADE (news20_docnade_tree)",
    "adm": "Glover's GAN (news20_adm)",
    "dae": "Its autoencoder alone (news20_dae)",
}


def retrieval_plot() -> Image:
    """Test precision on 20 Newsgroups, as the mean over each arm's seeds."""
    lines = {}
    for arm, name in _ARMS.items():
        curves = recorded_curves("documents", arm, "test")
        lines[name] = [*map(float, curves[0])], [mean(c[f] for c in curves) for f in curves[0]]
    return line_plot(lines, "Share of 20 Newsgroups retrieved", "Precision", xscale="log", ylim=0)


def diversity_plots() -> Iterator[tuple[str, Image]]:
    """The output embeddings of `ptb_small` by name of plot, as the mean over the paired seeds."""
    pairs = recorded_pairs("confirmation", "noise", "both")
    arms = dict(zip(("Noise", "Noise and the adversary"), zip(*pairs, strict=True), strict=False))
    for kind in ("raw", "normalised") if pairs else ():
        distances, spectra = {}, {}
        for name, lines in arms.items():
            curves = [line[kind] for line in lines]
            distances[name] = np.mean([c["distances"] for c in curves], axis=0), SHARES
            spectrum = np.mean([c["spectrum"] for c in curves], axis=0)
            spectra[name] = 1 + np.arange(len(spectrum)), spectrum
        labels = f"Distance to the nearest word, {kind}", "Share of words within"
        yield f"distances_{kind}", line_plot(distances, *labels)
        labels = f"Rank of the singular value, {kind}", "Value over the largest"
        yield f"spectrum_{kind}", line_plot(spectra, *labels, yscale="log")


if __name__ == "__main__":
    for stem, image in [("retrieval", retrieval_plot()), *diversity_plots()]:
        (RESULTS / f"{stem}.png").write_bytes(image.png)
