"""A run's dynamic evaluation and neural cache, with what they derive kept in its folder."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from adv_core.devices import hosts
from adv_core.devices.sharding import is_sharded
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


def evaluate(
    members: Sequence["Adaptation"],
    stream: Stream,
    max_batches: int | None,
    is_dynamic: bool,
    has_cache: bool,
) -> tuple[Score, Score | None]:
    """Returns the score of the members' mean probabilities, and that without any cache.

    Each member adapts as it would alone. Each method is hedged with the model that lacks it, so
    none can do much harm.
    """

    def cached_and_not(adapts: bool) -> tuple[Score, Score]:
        log_ps = [member.with_cache(stream, max_batches, adapts) for member in members]
        cached, alone = map(evaluation.score_of_mean, zip(*log_ps, strict=True))
        return hedged(alone, cached), alone

    if not has_cache:
        plain = evaluation.evaluate_together([x.static for x in members], stream, max_batches)
        adapted = evaluation.evaluate_together([x.learner for x in members], stream, max_batches)
        return hedged(plain, adapted), None
    cached, plain = cached_and_not(adapts=False)
    if not is_dynamic:
        return cached, plain
    both, adapted = cached_and_not(adapts=True)
    return hedged(cached, both), hedged(plain, adapted)


class Adaptation:
    """One run's ways of adapting to a text. The corpus is read only for what is not yet kept.

    Attributes:
      static: the model that does not adapt.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._config, self._cap = run, run.config, run.config.max_eval_batches
        # Frozen weights may be in half precision, which would round every update away.
        params = jax.tree.map(lambda x: x.astype(np.float32), run.params)
        self.static = evaluation.StaticModel(run.model, params)
        self._caches: dict[bool, neural_cache.Settings] = {}  # by whether the weights adapt

    def settings(self, is_dynamic: bool, has_cache: bool) -> dict[str, Any]:
        """The settings of each method that `evaluate` has used, by its name."""
        used: dict[str, Any] = {}
        if is_dynamic:
            used["dynamic"] = self.learner.settings._asdict()
        if has_cache:
            used["cache"] = self._caches[is_dynamic]._asdict()
        return used

    def tune_dynamic(self) -> None:
        """Searches dynamic evaluation's settings on validation data, and keeps them."""
        valid = self._head("valid", self._config.dynamic.tune_tokens)

        def loss(settings: dynamic.Settings) -> float:
            score = dataclasses.replace(self.learner, settings=settings).evaluate(valid, self._cap)
            say(f"Tuning: {describe(settings._asdict() | {'perplexity': score.perplexity})}")
            return score.loss

        # Always from the config's settings, so that a search which was killed repeats itself.
        best = dynamic.search(loss, self._configured_settings())
        self.learner = dataclasses.replace(self.learner, settings=best)
        self._run.keep(self._file("dynamic_settings"), json.dumps(best._asdict()).encode())

    def with_cache(
        self, stream: Stream, max_batches: int | None, is_dynamic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each token's log p with the cache and without it."""
        name, measure, tuned_under = self._file("cache_settings"), self.static.measure, None
        if is_dynamic:
            name, measure = self._file("dynamic_cache_settings"), self.learner.measure
            tuned_under = self.learner.settings._asdict()
        batches: Iterable[Any] = measure(stream, max_batches, neural_cache.predictions)
        used = json.loads(self._run.kept(name) or "{}")
        if not used or used["dynamic"] != tuned_under:
            say("Tuning the neural cache on the validation text.")
            valid = self._head("valid", self._config.cache.tune_tokens)
            tuned_on = list(measure(valid, self._cap, neural_cache.predictions))
            used = {"dynamic": tuned_under, "cache": neural_cache.tune(tuned_on)._asdict()}
            self._run.keep(name, json.dumps(used).encode())
            is_same = len(valid) == len(stream) and np.array_equal(valid[:], stream[:])
            if is_same and max_batches == self._cap:
                batches = tuned_on
        self._caches[is_dynamic] = neural_cache.Settings(**used["cache"])
        return neural_cache.with_cache(batches, self._caches[is_dynamic])

    @functools.cached_property
    def learner(self) -> dynamic.DynamicModel:
        """The model that learns from the text, under any tuned settings."""
        tuned = json.loads(self._run.kept(self._file("dynamic_settings")) or "{}")
        settings = self._configured_settings()._replace(**tuned)
        model, params, _ = self.static
        dynamic.check_room(model, "Evaluate without --dynamic and --tune.")
        if is_sharded(params):
            params = jax.device_put(hosts.fetch(params))
        return dynamic.DynamicModel(model, params, self._statistics(params), settings)

    def _configured_settings(self) -> dynamic.Settings:
        return dynamic.Settings(*(self._config.dynamic[name] for name in dynamic.Settings._fields))

    def _statistics(self, params: Params) -> Params:
        name = self._file("dynamic_statistics", "npz")
        saved = self._run.kept_arrays(name)
        if saved:
            return jax.device_put(traverse_util.unflatten_dict(saved, sep="/"))
        say("Measuring gradients on the training text, for dynamic evaluation.")
        train = self._head("train", self._config.data.max_train_tokens)
        statistics = dynamic.gradient_statistics(self.static.model, params, train, self._cap)
        self._run.keep_arrays(name, traverse_util.flatten_dict(statistics, sep="/"))
        return statistics

    def _head(self, split: str, tokens: int | None) -> Stream:
        return self._run.dataset.stream(split, self._run.vocabulary).head(tokens)

    def _file(self, stem: str, extension: str = "json") -> str:
        return f"{EVALUATION}/{stem}_{self._run.step}.{extension}"
