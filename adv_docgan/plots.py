"""The plots of a document model."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from scipy.spatial.distance import cdist
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from adv_core.analysis.page import Image
from adv_core.analysis.plots import COLOURS, add_legend, image_of, line_plot

_STYLES: list[dict[str, Any]] = [
    {"marker": m, "color": c} for m, c in itertools.product("o^x", COLOURS)
]
_HALO = withStroke(linewidth=2.5, foreground="white")
_LETTER_SIZE = np.array([0.009, 0.025])  # as shares of a map's width and height
_MAX_MAPPED, _MAX_LABELS = 2000, 99


def precision_plot(curves: Mapping[str, Mapping[str, float]]) -> Image:
    """Precision against the share of the database retrieved, which Glover's plot calls recall."""
    lines = {name: ([*map(float, curve)], [*curve.values()]) for name, curve in curves.items()}
    x_label = "Recall (share of the database retrieved)"
    return line_plot(lines, x_label, "Precision", xscale="log", ylim=(0, 1.02))


def map_points(vectors: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows of a sample of the documents, and their [rows, 2] places on a t-SNE map."""
    rows = np.flatnonzero(vectors.any(axis=1))  # a blank document has no direction
    if len(rows) < 2:
        rows = np.arange(len(vectors))
    rows = np.random.default_rng(seed).permutation(rows)[:_MAX_MAPPED]
    tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), init="random", random_state=seed)
    with threadpool_limits(1):  # on a busy machine, threads spin while they wait for each other
        return rows, tsne.fit_transform(normalize(vectors[rows]))


def cluster_map(points: np.ndarray, clusters: np.ndarray, names: Sequence[str]) -> Image:
    """The map with a colour for each cluster, and its name where its documents are densest."""
    figure, axes = _empty_map(10, 7.5)
    groups = {}
    for number in np.unique(clusters):
        own = groups[names[number]] = points[clusters == number]
        axes.scatter(own[:, 0], own[:, 1], s=10, **_STYLES[number % len(_STYLES)])
    _write_names(axes, groups)
    return image_of(figure, "A t-SNE map of the documents, by cluster")


def label_map(points: np.ndarray, labels: Sequence[str]) -> Image:
    """The map with the commonest labels told apart.

    If there are more labels than styles, each also has a number where its documents are densest.
    """
    names = np.array(labels, object)
    common = Counter(filter(None, names)).most_common(_MAX_LABELS)
    named = sorted((label for label, _ in common), key=lambda label: (label.casefold(), label))
    is_numbered = len(named) > len(_STYLES)
    figure, axes = _empty_map(10, 7.5 + len(named) / 18) if is_numbered else _empty_map(9, 6)
    others = points[[name not in named for name in names]]
    axes.scatter(others[:, 0], others[:, 1], s=10, color="0.6")
    handles, groups = [], {}
    for number, (name, style) in enumerate(zip(named, itertools.cycle(_STYLES)), start=1):
        own = groups[str(number)] = points[[name == other for other in names]]
        handles.append(axes.scatter(own[:, 0], own[:, 1], s=10, **style))
    if is_numbered:
        _write_names(axes, groups)
        key = [f"{number}.\N{NO-BREAK SPACE}{name}" for number, name in enumerate(named, start=1)]
        add_legend(figure, handles, key, loc="outside lower center", ncols=3, fontsize=7.5)
    elif named:
        add_legend(figure, handles, named, loc="outside right upper", markerscale=2)
    return image_of(figure, "A t-SNE map of the documents")


def _empty_map(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="t-SNE 1", ylabel="t-SNE 2", xticks=[], yticks=[])
    return figure, axes


def _write_names(axes: Axes, groups: Mapping[str, np.ndarray]) -> None:
    """Writes each name over the densest of its points that earlier names have left free, if any."""
    taken: list[tuple[np.ndarray, int]] = []
    letter = _LETTER_SIZE * axes.dataLim.size
    for name, points in groups.items():
        covered = np.zeros(len(points))
        for place, length in taken:
            reach = letter * [(length + len(name)) / 2 + 1, 1]
            covered += np.all(np.abs(points - place) < reach, axis=1)
        spread = np.sqrt(cdist(points, points)).sum(axis=1)
        place = points[np.lexsort((spread, covered))[0]]
        text = axes.annotate(name, place, (0, 4), textcoords="offset points", parse_math=False)
        text.set(fontsize=9, horizontalalignment="center", path_effects=[_HALO])
        taken.append((place, len(name)))
