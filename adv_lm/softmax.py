"""What language models and translators share: the base classes of their tasks, runs and reports."""

import abc
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from adv_core.analysis.measures import Condition
from adv_core.analysis.page import Section, Table
from adv_core.analysis.reporter import Reporter
from adv_core.config import flatten
from adv_core.data.text import SPLITS
from adv_core.devices import hosts
from adv_core.errors import UserError
from adv_core.evaluation import Score
from adv_core.loop import Check
from adv_core.run import Run
from adv_core.task import Task
from adv_core.workdir.metrics import read_log
from adv_lm.adversary import DROP, SHARE, Adversary
from adv_lm.adversary_config import has_own_loss
from adv_lm.diversity import dominates, nearest_neighbor_distances
from adv_lm.head import Head
from adv_lm.input_adversary import RISE
from adv_lm.registry import loss_hash
from adv_lm.token_loss import OwnLoss, TokenLoss
from adv_lm.tokenizers.base import Tokenizer

_MAX_STEPS_PER_DISPATCH, _FLOPS_PER_DISPATCH = 10, 3e11  # a few seconds of a laptop
Texts = str | Iterable[str]

CONTEXTS = 10_000  # validation tokens, about, on which `diversity` looks for dominating words

_RADII = (0.01, 0.1, 0.3, 1.0)
# The patterns of the metrics that are measured on the validation data's context vectors.
CONTEXT_METRICS = ("diversity.dominating_words.*", "diversity.mean_context_norm")


class SoftmaxTask(Task):
    """A task that predicts a tokenizer's tokens with the adversarial softmax."""

    tokenizer: Tokenizer
    token_loss: TokenLoss
    _config: ConfigDict
    adversary_strengths = (
        "adversary.alpha",
        "adversary.epsilon",
        "adversary.margin",
        "adversary.input_epsilon",
    )

    def save_vocabulary(self, folder: Path) -> None:
        self.tokenizer.save(folder)

    def loss_limit(self, first_loss: float) -> float:
        """A training loss well above an untrained model's, which is about ln V."""
        return 1.2 * max(first_loss, math.log(len(self.tokenizer)))

    @abc.abstractmethod
    def _target_counts(self) -> np.ndarray:
        """[V] how often each token is a target in the training data."""

    def _choose_loss(self, shape_BT: tuple[int, int], width: int, experts: int = 1) -> None:
        """Sets `token_loss`. A registered one is checked, and the hash of its code recorded."""
        name, options = self._config.loss.name, self._config.loss.options
        if not has_own_loss(self._config):
            self.token_loss = Adversary.of(self._config)
            if options:
                self.summary += f"\nloss.options has no effect, since loss.name={name}."
            return
        self.dependencies = {**self.dependencies, "loss.name": loss_hash(name)}
        self.token_loss = loss = OwnLoss.of(self._config, self._target_counts())
        loss.check(shape_BT, width, experts)
        self.summary += f"\nThe loss is {name}, in place of the paper's adversary."


def steps_per_dispatch(flops: float) -> int:
    """Several for a short step of one shape. They then share their temporary buffers."""
    return max(1, min(_MAX_STEPS_PER_DISPATCH, int(_FLOPS_PER_DISPATCH / flops)))


def validation_of(score: Score, **more: float) -> Check:
    """A validation that ranks weights by their loss, and logs it with its perplexity and `more`."""
    metrics = {"loss": score.loss, "perplexity": score.perplexity, **more}
    return Check(score.loss, {f"valid_{name}": value for name, value in metrics.items()})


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

    takes_slices = True

    @functools.cached_property
    def output_embedding(self) -> Array:
        """[V, D] the softmax's weights, which in a tied model are also the input vectors."""
        return jnp.asarray(hosts.fetch(Head.of(self.params).embedding))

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
        return Head.of(self.params).embedding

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


class SoftmaxReporter(Reporter):
    """Adds how hard the adversary acted, and the diversity of the output embedding."""

    phrases: ClassVar = {
        SHARE: "share of tokens that the adversary acts on",
        DROP: "nats that it takes off the target's logit",
        RISE: "nats that the adversary on the input adds to the loss",
        "diversity.": "",
        "mean_norm": "mean length of an embedding",
        "mean_cosine": "mean cosine between embeddings",
        "mean_context_norm": "mean length of a context vector",
        "raw.": "",
        "normalised.": "normalised ",
        "nearest_distance.": "distance to the nearest word, ",
        "p10": "10th percentile",
        "p90": "90th percentile",
        "dominating_words.": "dominating words at ε = ",
    }

    def metrics(self, run: SoftmaxRun) -> dict[str, float]:
        diversity = run.diversity()
        del diversity["contexts"], diversity["spectrum"]
        return super().metrics(run) | _mean_effect(run) | flatten(diversity, "diversity.")

    def conditions(self, run: SoftmaxRun) -> Iterator[Condition]:
        yield Condition.of("diversity.*", "the vocabulary", sorted(run.vocabulary))

    def sections(self, runs: Mapping[str, SoftmaxRun]) -> Iterator[Section]:
        from adv_core.analysis.plots import line_plot  # slow to import

        effects = {label: _mean_effect(run) for label, run in runs.items()}
        if any(effects.values()):
            advice = {k: Adversary.of(run.config).advice(effects[k]) for k, run in runs.items()}
            warnings = [f"{label}: {text}" for label, text in advice.items() if text]
            named = {label: self.in_plain_names(effect) for label, effect in effects.items()}
            table = Table.of_columns("mean over training", named)
            yield Section("How hard the adversary acted", [table, *warnings])

        metrics = {
            label: self.in_plain_names(flatten(run.embedding_metrics()))
            for label, run in runs.items()
        }
        parts: list[Any] = [Table.of_columns("metric", metrics)]
        shares = np.linspace(0, 1, 201)[1:-1]
        for kind in ("raw", "normalised"):
            found = {label: run.geometries[kind] for label, run in runs.items()}
            distances = {k: (np.quantile(g.distances, shares), shares) for k, g in found.items()}
            spectra = {k: (1 + np.arange(len(g.spectrum)), g.spectrum) for k, g in found.items()}
            parts += [
                line_plot(
                    distances, f"Distance to the nearest word, {kind}", "Share of words within"
                ),
                line_plot(spectra, f"Rank of the singular value, {kind}", "Value over the largest"),
            ]
        yield Section("Diversity of the output embedding", parts)


def _mean_effect(run: SoftmaxRun) -> dict[str, float]:
    """The adversary's logged metrics, as means over the steps that have them."""
    lines = read_log(run.workdir)
    steps = np.diff([0, *(line["step"] for line in lines)])
    means = {}
    for key in (SHARE, DROP, RISE):
        logged = [(line[key], n) for line, n in zip(lines, steps, strict=True) if key in line]
        if logged:
            values, counts = zip(*logged, strict=True)
            means[key] = float(np.average(values, weights=counts))
    return means
