"""Telling whether a metric is the same measure in several runs."""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from adv_core.storage import digest

SPLIT_NAMES = {"valid": "validation", "test": "test"}


class Condition(NamedTuple):
    """Something that runs must share for some of their metrics to be compared.

    Attributes:
      metrics: a pattern for those metrics' keys, such as `valid_*`.
      name: what it is, to follow "they differ in".
      content: a hash of it.
    """

    metrics: str
    name: str
    content: str

    @classmethod
    def of(cls, metrics: str, name: str, content: Iterable[Any]) -> "Condition":
        """The condition that these plain Python values are the same, and in the same order."""
        return cls(metrics, name, digest([], *content))


Mismatches = Sequence[Sequence[str]]  # the `metrics` and `name` of conditions that do not hold


def mismatches(runs: Sequence[Sequence[Condition]]) -> Mismatches:
    """Those of the runs' conditions that are not the same in all of them."""
    unshared = (one for own in runs for one in own if not all(one in other for other in runs))
    return list(dict.fromkeys((one.metrics, one.name) for one in unshared))


def obstacles(keys: Sequence[str], found: Mismatches) -> str:
    """What keeps any of these metrics from being one measure, in words; "" if nothing does.

    >>> obstacles(["valid_bleu"], [("valid_*", "the text"), ("*_loss", "the tokens")])
    'the text'
    >>> obstacles(["valid_loss"], [("valid_*", "the text"), ("*_loss", "the tokens")])
    'the text and the tokens'
    """
    names = dict.fromkeys(name for pattern, name in found if fnmatch.filter(keys, pattern))
    *others, last = names or [""]
    return f"{', '.join(others)} and {last}" if others else last
