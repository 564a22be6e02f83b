"""The evaluations that end a language model's recipe, and their names in its results."""

from collections.abc import Mapping
from typing import Any

from adv_core.display import describe, say
from adv_lm.language.run import LanguageModelRun

_SPLITS = ("valid", "test")


def recipe_results(run: LanguageModelRun, finished: bool) -> dict[str, Any]:
    """The plain scores and, for a finished run, those of the methods that its config enables."""
    plain = {split: run.evaluate(split=split) for split in _SPLITS}
    results = _headline(plain, "")
    dynamic, cache = (finished and run.config[name].enabled for name in ("dynamic", "cache"))
    if dynamic or cache:
        say(f"{describe(results)}. Now adapting to the text.")
    passes = [plain]
    if cache:
        passes.append(cached := {split: run.evaluate(split=split, cache=True) for split in _SPLITS})
        results |= _headline(cached, "cache_") | {"cache_settings": cached["test"]["cache"]}
    if dynamic:
        valid = run.evaluate(split="valid", dynamic=True, cache=cache, tune=run.config.dynamic.tune)
        test = run.evaluate(split="test", dynamic=True, cache=cache)
        adapted = {"valid": valid, "test": test}
        passes.append(adapted)
        results |= _dynamic_results(adapted)
    for split in _SPLITS:
        results |= {f"{split}_{key}": plain[split][key] for key in ("tokens", "unknown_share")}
    return results | {"partial": any(one[split]["partial"] for one in passes for split in _SPLITS)}


def _dynamic_results(metrics: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """A pass with the cache also gives the scores of dynamic evaluation alone."""
    alone = {split: own.get("without_cache", own) for split, own in metrics.items()}
    results = _headline(alone, "dynamic_") | {"dynamic_settings": metrics["test"]["dynamic"]}
    if settings := metrics["test"].get("cache"):
        results |= _headline(metrics, "dynamic_cache_") | {"dynamic_cache_settings": settings}
    return results


def _headline(metrics: Mapping[str, Mapping[str, Any]], prefix: str) -> dict[str, Any]:
    """Each split's perplexity and any bits per byte, under their names in the results."""
    return {
        f"{split}_{prefix}{name}": own[name]
        for name in ("perplexity", "bits_per_byte")
        for split, own in metrics.items()
        if name in own
    }
