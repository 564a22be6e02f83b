"""Draws the README's plot from docs/results.

python -m experiments.plot
"""

from statistics import mean

from adv_core.analysis.page import Image
from adv_core.analysis.plots import line_plot
from experiments.run import RESULTS, recorded_curves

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


if __name__ == "__main__":
    (RESULTS / "retrieval.png").write_bytes(retrieval_plot().png)
