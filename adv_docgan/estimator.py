"""The document model as a scikit-learn transformer."""

import dataclasses
import functools
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from adv_core import load_config, load_run, train
from adv_core.config import flatten, resolve
from adv_core.data.cache import temporary_cache
from adv_core.migrations import FORMAT_VERSION
from adv_docgan.bag_of_words import BagOfWords
from adv_docgan.data.sources import CACHE_KIND
from adv_docgan.encoder import Encoder
from adv_docgan.joined import encoder_of
from adv_docgan.migrations import migrate_estimator
from adv_docgan.run import DocumentRun


class AdversarialDocumentModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Turns a list of texts into an [N, n_components] array. It uses no labels.

    Args:
      n_components: the vectors' size.
      max_steps: stops training early; None runs the config's whole schedule.
      random_state: the seed.
      workdir: keeps the run there, to be resumed or opened by the commands. A folder holds one run,
        so leave this None in a search over settings.
      config: a `ConfigDict`, or what `load_config` takes. The default is "adm", our best model;
        "adm:autoencoder" is the weighted autoencoder, and "adm:paper" is Glover's.
      encoder: the name or folder of a `sentence-transformers` model, to join the words with. A
        pickle holds this name and a hash, not that model. It needs the extra `encoders`.

    Attributes:
      vocabulary_: the words that at least two of the training texts have, by id.
    """

    def __init__(
        self,
        n_components: int = 50,
        max_steps: int | None = None,
        random_state: int | None = 0,
        workdir: str | os.PathLike[str] | None = None,
        config: ConfigDict | str | None = None,
        encoder: str | os.PathLike[str] | None = None,
    ) -> None:
        self.n_components = n_components
        self.max_steps = max_steps
        self.random_state = random_state
        self.workdir = workdir
        self.config = config
        self.encoder = encoder

    @classmethod
    def from_run(cls, workdir: str | os.PathLike[str]) -> "AdversarialDocumentModel":
        """A fitted transformer from a run folder. Fitting it again leaves that folder alone."""
        run = load_run(workdir)
        if not isinstance(run, DocumentRun):
            raise ValueError(f"{workdir} holds a {run.config.task} run, not a document model.")
        config = run.config
        return cls(config.model.size, config.max_steps, config.seed, config=config)._adopt(run)

    def fit(self, X: Iterable[str], y: Any = None) -> "AdversarialDocumentModel":
        """Trains on the texts, a tenth of which (at most 1,000) select the checkpoint.

        No copy of the texts is left on disk. The cache keeps the `encoder`'s vectors.
        """
        texts, config = _texts(X), self._config()
        with tempfile.TemporaryDirectory() as scratch, temporary_cache(CACHE_KIND):
            path = Path(scratch, "texts.jsonl")
            with path.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
            config.data.update(
                path=str(path), text_column="text", label_column="", encoding="utf-8", format=""
            )
            return self._adopt(train(config, self.workdir or Path(scratch, "run")))

    def fit_transform(self, X: Iterable[str], y: Any = None) -> np.ndarray:
        """Trains on the texts and returns their vectors. They may come from a generator."""
        texts = _texts(X)
        return self.fit(texts).transform(texts)

    def transform(self, X: Iterable[str]) -> np.ndarray:
        """The texts' vectors. One with no known word has zeros, unless the `encoder` reads it."""
        check_is_fitted(self)
        bags = self._encoder.read(_texts(X))
        params, origin = self._fitted["params"], self._fitted["origin"]
        if self._fitted.get("keeps_blank_codes"):
            return self._encoder.codes(params, bags) - origin
        return self._encoder.vectors(params, bags, origin)

    def set_params(self, **params: Any) -> "AdversarialDocumentModel":
        """Changes the settings. A fitted model then looks for its encoder at a new `encoder`."""
        self.__dict__.pop("_encoder", None)
        return super().set_params(**params)

    def __getstate__(self) -> dict[str, Any]:
        """Returns plain values and arrays, so that a pickle names no other class of ours."""
        state = self.__dict__ | {"format_version": FORMAT_VERSION}
        state.pop("_encoder", None)
        if isinstance(self.config, ConfigDict):
            state["config"] = flatten(self.config)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(migrate_estimator(state))
        if isinstance(self.config, dict):
            self.config = resolve(self.config)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags

    def _config(self) -> ConfigDict:
        given = self.config
        config = given if isinstance(given, ConfigDict) else load_config(given or "adm")
        if config.task != "documents":
            raise ValueError(f"config is for the task {config.task}, not for a document model.")
        config = resolve(flatten(config))
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        config.update(seed=int(seed), figures=False)
        config.model.size = int(self.n_components)  # a grid may hold NumPy integers
        if self.encoder:
            config.model.encoder = os.fspath(self.encoder)
        if self.max_steps is not None:
            config.max_steps = int(self.max_steps)
        return config

    def _adopt(self, run: DocumentRun) -> "AdversarialDocumentModel":
        """Keeps only arrays and plain objects, so that it pickles and outlives the folder."""
        self._fitted: dict[str, Any] = {
            "settings": flatten(run.config),
            "bag": dataclasses.asdict(run.encoder.bag),
            "params": run.encoder_params,
            "origin": run.origin,
            "fingerprint": run.encoder.fingerprint,
        }
        self.vocabulary_ = run.vocabulary
        self.__dict__.pop("_encoder", None)  # that of an earlier fit
        return self

    @functools.cached_property
    def _encoder(self) -> Encoder:
        fitted = self._fitted
        config = resolve(fitted["settings"])
        if config.model.encoder and self.encoder:  # it may have moved; its hash must still fit
            config.model.encoder = os.fspath(self.encoder)
        return encoder_of(config, BagOfWords(**fitted["bag"]), fitted.get("fingerprint", ""))

    @property
    def _n_features_out(self) -> int:
        return len(self._fitted["origin"])


def _texts(given: Iterable[str]) -> list[str]:
    if isinstance(given, str) or getattr(given, "ndim", 1) != 1:
        raise ValueError("Give a list of texts, or one column of them.")
    texts = list(given)
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(f"Row {row} is {text!r:.40}, not a text. Give '' for a missing one.")
    return texts
