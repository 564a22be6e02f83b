"""A run's dynamic evaluation and neural cache, with what they derive kept in its folder."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from adv_core.display import describe, say
from adv_core.evaluation import Score
from adv_core.own_files import EVALUATION
from adv_core.run import Run
from adv_core.state import Params
from adv_lm.language import dynamic, evaluation, neural_cache
from adv_lm.language.data.text import Stream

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


class Adaptation:
    """Scores a text while a run adapts to it. The corpus is read only for what is not yet kept."""

    def __init__(self, run: Run) -> None:
        self._run, self._model = run, run.model
        # Frozen weights may be in half precision, which would round every update away.
        self._params = jax.tree.map(lambda x: x.astype(np.float32), run.params)
        self._config, self._cap = run.config, run.config.max_eval_batches

    def evaluate(
        self, stream: Stream, is_dynamic: bool, has_cache: bool
    ) -> tuple[Score, Score | None, dict[str, Any]]:
        """The score, that without any cache, and the settings of each method by its name.

        Each method is hedged with the model that lacks it, so none can do much harm.
        """
        if not has_cache:
            plain = evaluation.evaluate(self._model, self._params, stream, 1, self._cap)
            adapted = self._dynamic.evaluate(stream, self._cap)
            return hedged(plain, adapted), None, {"dynamic": self._dynamic.settings._asdict()}
        cached, plain, used = self._evaluate_with_cache(stream, None)
        if not is_dynamic:
            return cached, plain, {"cache": used["cache"]}
        both, adapted, used = self._evaluate_with_cache(stream, self._dynamic)
        return hedged(cached, both), hedged(plain, adapted), used

    def tune_dynamic(self) -> None:
        """Searches dynamic evaluation's settings on validation data, and keeps them."""
        valid = self._head("valid", self._config.dynamic.tune_tokens)

        def loss(settings: dynamic.Settings) -> float:
            score = dataclasses.replace(self._dynamic, settings=settings).evaluate(valid, self._cap)
            say(f"Tuning: {describe(settings._asdict() | {'perplexity': score.perplexity})}")
            return score.loss

        # Always from the config's settings, so that a search which was killed repeats itself.
        best = dynamic.search(loss, self._configured_settings())
        self._dynamic = dataclasses.replace(self._dynamic, settings=best)
        self._run.keep(self._file("dynamic_settings"), json.dumps(best._asdict()).encode())

    def _evaluate_with_cache(
        self, stream: Stream, adapting: dynamic.DynamicModel | None
    ) -> tuple[Score, Score, dict[str, Any]]:
        """Returns the scores with the cache and without it, and both methods' settings."""
        name, tuned_under = self._file("cache_settings"), None
        measure: Callable = functools.partial(evaluation.measure_stream, self._model, self._params)
        if adapting:
            name, tuned_under = self._file("dynamic_cache_settings"), adapting.settings._asdict()
            measure = adapting.measure
        batches = measure(stream, self._cap, neural_cache.predictions)
        used = json.loads(self._run.kept(name) or "{}")
        if not used or used["dynamic"] != tuned_under:
            say("Tuning the neural cache on the validation text.")
            valid = self._head("valid", self._config.cache.tune_tokens)
            tuned_on = list(measure(valid, self._cap, neural_cache.predictions))
            used = {"dynamic": tuned_under, "cache": neural_cache.tune(tuned_on)._asdict()}
            self._run.keep(name, json.dumps(used).encode())
            if len(valid) == len(stream) and np.array_equal(valid[:], stream[:]):
                batches = tuned_on
        settings = neural_cache.Settings(**used["cache"])
        cached, alone = neural_cache.evaluate_with_cache(batches, settings)
        return hedged(alone, cached), alone, used

    @functools.cached_property
    def _dynamic(self) -> dynamic.DynamicModel:
        tuned = json.loads(self._run.kept(self._file("dynamic_settings")) or "{}")
        settings = self._configured_settings()._replace(**tuned)
        return dynamic.DynamicModel(self._model, self._params, self._statistics(), settings)

    def _configured_settings(self) -> dynamic.Settings:
        return dynamic.Settings(*(self._config.dynamic[name] for name in dynamic.Settings._fields))

    def _statistics(self) -> Params:
        name = self._file("dynamic_statistics", "npz")
        saved = self._run.kept_arrays(name)
        if saved:
            return jax.device_put(traverse_util.unflatten_dict(saved, sep="/"))
        say("Measuring gradients on the training text, for dynamic evaluation.")
        train = self._head("train", self._config.data.max_train_tokens)
        statistics = dynamic.gradient_statistics(self._model, self._params, train, self._cap)
        self._run.keep_arrays(name, traverse_util.flatten_dict(statistics, sep="/"))
        return statistics

    def _head(self, split: str, tokens: int | None) -> Stream:
        return self._run.dataset.stream(split, self._run.vocabulary).head(tokens)

    def _file(self, stem: str, extension: str = "json") -> str:
        return f"{EVALUATION}/{stem}_{self._run.step}.{extension}"
