"""The plots that a run writes."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize

from adv_core.storage import replacing

# Okabe and Ito's colours, which stay apart under colour blindness; markers tell the rest apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
_STYLES = [{"marker": m, "color": c} for m, c in itertools.product("o^x", _COLOURS)]
MOST_MAPPED = 2000


def precision_plot(curves: Mapping[str, Mapping[str, float]]) -> Figure:
    """Precision against the share of the database retrieved, which Glover's plot calls recall."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for (name, curve), style in zip(curves.items(), _STYLES, strict=False):
        axes.semilogx([float(f) for f in curve], list(curve.values()), label=name, **style)
    axes.set(xlabel="Recall (share of the database retrieved)", ylabel="Precision", ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def document_map(vectors: np.ndarray, labels: Sequence[str], seed: int) -> Figure:
    """A t-SNE map of at least two documents' directions, with the commonest labels told apart."""
    tsne = TSNE(perplexity=min(30, (len(vectors) - 1) / 3), init="random", random_state=seed)
    points = tsne.fit_transform(normalize(vectors))
    named = sorted(label for label, _ in Counter(filter(None, labels)).most_common(len(_STYLES)))
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()

    def draw(chosen: list[bool], **style: Any) -> Any:
        return axes.scatter(points[chosen, 0], points[chosen, 1], s=10, **style)

    draw([label not in named for label in labels], color="0.6")
    handles = [
        draw([label == name for label in labels], **style)
        for name, style in zip(named, _STYLES, strict=False)
    ]
    axes.set(xlabel="t-SNE 1", ylabel="t-SNE 2", xticks=[], yticks=[])
    if named:
        lines = ["\n".join(textwrap.wrap(name, 40)[:2]) for name in named]
        legend = figure.legend(handles, lines, loc="outside right upper", markerscale=2)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a label such as $5 to $10 is not a formula
    return figure


def save(figure: Figure, path: Path) -> None:
    """Writes a figure whole."""
    with replacing(path) as draft:
        figure.savefig(draft, dpi=130)
