"""A run's dynamic evaluation and neural cache, with what they derive kept in its folder."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from adv_core.display import describe, say
from adv_core.evaluation import Score
from adv_core.own_files import EVALUATION
from adv_core.state import Params
from adv_core.workdir.outputs import RunFiles
from adv_lm.language import dynamic, inference, neural_cache
from adv_lm.language.data.text import Stream
from adv_lm.language.evaluation import evaluate
from adv_lm.language.model import LanguageModel

_PRIOR = 1 / 101  # of an adapted model, which can then cost a whole text a factor of 1.01 at most


def hedged(base: Score, adapted: Score) -> Score:
    """Returns the score of the Bayesian mixture of two models that have scored the same text.

    The mixture predicts each token with the models weighted by their posterior on the tokens
    before it. Those predictions multiply to (1 − prior)·P_base + prior·P_adapted for the whole
    text, so the two totals are enough. A model that has diverged counts as giving it no chance.

    >>> round(hedged(Score(2.0, tokens=1), Score(math.nan, tokens=1)).perplexity / math.exp(2), 6)
    1.01
    """
    log_p = math.log1p(-_PRIOR) - base.loss * base.tokens
    if math.isfinite(adapted.loss):
        log_p = np.logaddexp(log_p, math.log(_PRIOR) - adapted.loss * adapted.tokens)
    return Score(-float(log_p) / base.tokens, base.tokens)


@dataclasses.dataclass
class Adaptation:
    """Scores a text while adapting to it. It reads the corpus only for what is not yet kept.

    Attributes:
      model: the run's.
      params: the weights of step `step`.
      step: names the kept files.
      config: the run's.
      files: where statistics and tuned settings are kept.
      read_split: a split of the run's corpus, by name.
    """

    model: LanguageModel
    params: Params
    step: int
    config: ConfigDict
    files: RunFiles
    read_split: Callable[[str], Stream]

    def evaluate(
        self, stream: Stream, is_dynamic: bool, has_cache: bool
    ) -> tuple[Score, Score | None, dict[str, Any]]:
        """The score, that without any cache, and the settings of each method by its name.

        Each method is hedged with the model that lacks it, so none can do much harm.
        """
        if not has_cache:
            plain = evaluate(self.model, self.params, stream, 1, self.config.max_eval_batches)
            adapted = self._evaluate_dynamically(self._dynamic_settings, stream)
            return hedged(plain, adapted), None, {"dynamic": self._dynamic_settings._asdict()}
        cached, plain, used = self._evaluate_with_cache(stream, is_dynamic=False)
        if not is_dynamic:
            return cached, plain, used
        both, adapted, used = self._evaluate_with_cache(stream, is_dynamic=True)
        used = {"dynamic": self._dynamic_settings._asdict(), **used}
        return hedged(cached, both), hedged(plain, adapted), used

    def tune_dynamic(self) -> None:
        """Searches dynamic evaluation's settings on validation data, and keeps them."""
        valid = self.read_split("valid").head(self.config.dynamic.tune_tokens)

        def loss(settings: dynamic.Settings) -> float:
            score = self._evaluate_dynamically(settings, valid)
            say(f"Tuning: {describe(settings._asdict() | {'perplexity': score.perplexity})}")
            return score.loss

        # Always from the config's settings, so that a search which was killed repeats itself.
        self._dynamic_settings = best = dynamic.search(loss, self._configured_settings())
        self.files.keep(self._file("dynamic_settings"), json.dumps(best._asdict()).encode())

    def _evaluate_with_cache(
        self, stream: Stream, is_dynamic: bool
    ) -> tuple[Score, Score, dict[str, Any]]:
        batches: Iterable[neural_cache.Predictions] = self._predictions(stream, is_dynamic)
        if (settings := self._kept_cache_settings(is_dynamic)) is None:
            say("Tuning the neural cache on the validation text.")
            valid = self.read_split("valid").head(self.config.cache.tune_tokens)
            tuned_on = list(self._predictions(valid, is_dynamic))
            self._keep_cache_settings(settings := neural_cache.tune(tuned_on), is_dynamic)
            if len(valid) == len(stream) and np.array_equal(valid[:], stream[:]):
                batches = tuned_on
        cached, alone = neural_cache.evaluate_with_cache(batches, settings)
        return hedged(alone, cached), alone, {"cache": settings._asdict()}

    def _evaluate_dynamically(self, settings: dynamic.Settings, stream: Stream) -> Score:
        cap = self.config.max_eval_batches
        return dynamic.evaluate_dynamically(
            self.model, self.params, self._statistics, settings, stream, cap
        )

    def _predictions(self, stream: Stream, is_dynamic: bool) -> Iterator[neural_cache.Predictions]:
        shared = stream, self.config.max_eval_batches, neural_cache.predictions
        if not is_dynamic:
            return inference.measure_stream(self.model, self.params, *shared)
        return dynamic.measure_dynamically(
            self.model, self.params, self._statistics, self._dynamic_settings, *shared
        )

    def _kept_cache_settings(self, is_dynamic: bool) -> neural_cache.Settings | None:
        """None, too, if they were tuned under other settings of dynamic evaluation."""
        name, tuned_under = self._cache_record(is_dynamic)
        kept = json.loads(self.files.kept(name) or "{}")
        is_current = kept and kept["dynamic"] == tuned_under
        return neural_cache.Settings(**kept["cache"]) if is_current else None

    def _keep_cache_settings(self, settings: neural_cache.Settings, is_dynamic: bool) -> None:
        name, tuned_under = self._cache_record(is_dynamic)
        content = {"cache": settings._asdict(), "dynamic": tuned_under}
        self.files.keep(name, json.dumps(content).encode())

    def _cache_record(self, is_dynamic: bool) -> tuple[str, dict[str, float] | None]:
        """The file of the cache's settings, and the dynamic settings that they depend on."""
        if is_dynamic:
            return self._file("dynamic_cache_settings"), self._dynamic_settings._asdict()
        return self._file("cache_settings"), None

    @functools.cached_property
    def _dynamic_settings(self) -> dynamic.Settings:
        tuned = self.files.kept(self._file("dynamic_settings"))
        return self._configured_settings()._replace(**json.loads(tuned or "{}"))

    def _configured_settings(self) -> dynamic.Settings:
        return dynamic.Settings(*(self.config.dynamic[name] for name in dynamic.Settings._fields))

    @functools.cached_property
    def _statistics(self) -> Params:
        name = self._file("dynamic_statistics", "npz")
        if saved := self.files.kept_arrays(name):
            return jax.device_put(traverse_util.unflatten_dict(saved, sep="/"))
        say("Measuring gradients on the training text, for dynamic evaluation.")
        train = self.read_split("train").head(self.config.data.max_train_tokens)
        cap = self.config.max_eval_batches
        statistics = dynamic.gradient_statistics(self.model, self.params, train, cap)
        self.files.keep_arrays(name, traverse_util.flatten_dict(statistics, sep="/"))
        return statistics

    def _file(self, stem: str, extension: str = "json") -> str:
        return f"{EVALUATION}/{stem}_{self.step}.{extension}"
