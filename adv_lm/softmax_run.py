"""What a trained language model and a trained translator share: an output embedding."""

import abc
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from adv_core.data.text import SPLITS
from adv_core.errors import UserError
from adv_core.run import Run
from adv_lm.diversity import dominates, nearest_neighbor_distances

Texts = str | Iterable[str]

CONTEXTS = 10_000  # validation tokens, about, on which `diversity` looks for dominating words

_RADII = (0.01, 0.1, 0.3, 1.0)


def choose_split(split: str | None, has_input: bool) -> str:
    """The name of what `evaluate` scores: "input", or a split, which is by default "test"."""
    if has_input and split is not None:
        raise UserError("Give --input or --split, not both.")
    if split not in (None, *SPLITS):
        raise UserError(f"split must be one of {', '.join(SPLITS)}, not {split!r}.")
    return "input" if has_input else split or "test"


class Geometry(NamedTuple):
    """The nearest-neighbour distances and the spectrum of an embedding matrix."""

    distances: np.ndarray  # [V] to the nearest neighbour
    spectrum: np.ndarray  # [D] singular values, over the largest

    @classmethod
    def of(cls, vectors_VD: np.ndarray) -> "Geometry":
        """Measures an embedding matrix."""
        values = np.linalg.svd(np.float64(vectors_VD), compute_uv=False)
        distances_V = nearest_neighbor_distances(jax.device_put(vectors_VD))
        return cls(np.asarray(distances_V), values / values[0])

    def summary(self) -> dict[str, Any]:
        """Quantiles of the distances, and exp(entropy) of the spectrum (Roy and Vetterli 2007)."""
        shares = self.spectrum[self.spectrum > 0] / self.spectrum.sum()
        quantiles = np.quantile(self.distances, [0.1, 0.5, 0.9]).tolist()
        return {
            "nearest_distance": dict(zip(("p10", "median", "p90"), quantiles, strict=True)),
            "effective_rank": float(np.exp(-np.sum(shares * np.log(shares)))),
        }


class SoftmaxRun(Run, abc.ABC):
    """A trained model that ends in a softmax over an output embedding."""

    @property
    def output_embedding(self) -> Array:
        """[V, D] the softmax's weights, which in a tied model are also the input vectors."""
        return self.params["embedding"]

    def diversity(self, texts: Texts | None = None) -> dict[str, Any]:
        """How far apart the output vectors are, raw and at length 1.

        `dominating_words` counts, for each ε, the words that dominate on some context of `texts`
        (by default, the start of the validation data), and so lie over ε from every other.
        """
        hidden_NKD, targets_N = self._contexts(texts)
        targets_NK = np.broadcast_to(targets_N[:, None], hidden_NKD.shape[:2])
        hidden, targets = jax.device_put((hidden_NKD, targets_NK))
        wins = {e: np.asarray(dominates(hidden, self.output_embedding, targets, e)) for e in _RADII}
        counts = {str(e): len(set(targets_NK[wins_NK])) for e, wins_NK in wins.items()}
        spectra = {name: one.spectrum.tolist() for name, one in self.geometries.items()}
        return {
            **self.embedding_metrics(),
            "contexts": len(targets_N),
            "mean_context_norm": float(np.linalg.norm(hidden_NKD, axis=-1).mean()),
            "dominating_words": counts,
            "spectrum": spectra,
        }

    @abc.abstractmethod
    def _contexts(self, texts: Texts | None) -> tuple[np.ndarray, np.ndarray]:
        """[N, K, D] context vectors of texts, or of validation data, and their [N] targets."""

    @property
    def _word_vectors(self) -> Array:
        return self.output_embedding

    @functools.cached_property
    def _units(self) -> np.ndarray:
        vectors_VD = np.asarray(self.output_embedding)
        return vectors_VD / np.maximum(np.linalg.norm(vectors_VD, axis=1, keepdims=True), 1e-30)

    @functools.cached_property
    def geometries(self) -> dict[str, Geometry]:
        """The output embedding's geometry, `raw` and `normalised` to length 1."""
        tables = {"raw": np.asarray(self.output_embedding), "normalised": self._units}
        return {name: Geometry.of(table) for name, table in tables.items()}

    def embedding_metrics(self) -> dict[str, Any]:
        """The part of `diversity` that needs no text."""
        units_VD, vocab_size = self._units.astype(np.float64), len(self._units)
        # Over all pairs, Σ uᵢ·uⱼ is ‖Σ uᵢ‖², less i = j.
        cosines = np.sum(units_VD.sum(axis=0) ** 2) - np.sum(units_VD**2)
        return {
            "mean_norm": float(np.linalg.norm(self.output_embedding, axis=1).mean()),
            "mean_cosine": float(cosines / (vocab_size * (vocab_size - 1))),
            **{name: geometry.summary() for name, geometry in self.geometries.items()},
        }
