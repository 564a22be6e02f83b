"""What the user sees on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import io
import itertools
import os
import statistics
import sys
from collections.abc import Iterator, Mapping
from time import monotonic
from typing import TextIO

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 20
_DAY = 86_400
# The first estimate of a phase's time waits for one of these, or for `_SECONDS_BETWEEN_LINES`.
_UPDATES_TO_TIME, _SHARE_TO_TIME = 16, 0.04

_is_silent = False


def silence() -> None:
    """Shows nothing from now on: on several hosts, only the first speaks."""
    global _is_silent
    _is_silent = True


def say(message: str) -> None:
    """Prints a line above the bar, if there is one. On several hosts, only the first does."""
    if not _is_silent:
        say_on_any_host(message)


def say_on_any_host(message: str) -> None:
    """Prints a line above the bar. If standard error has been closed, the work goes on unseen."""
    try:
        tqdm.write(message, file=sys.stderr)
    except OSError:
        _discard(sys.stderr)


@contextlib.contextmanager
def printing() -> Iterator[None]:
    """For writing to standard output. A reader that has had enough, such as `head`, is no error."""
    try:
        sys.stdout.flush()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # whatever the locale
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        _discard(sys.stdout)


def _discard(stream: TextIO) -> None:
    """Sends the rest nowhere, so that Python's last flush does not fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def describe(metrics: Mapping[str, float]) -> str:
    """Metrics as a short phrase.

    >>> describe({"loss": 4.56789, "valid_perplexity": 12345.6})
    'loss 4.568, valid perplexity 12,346'
    """
    return ", ".join(f"{name.replace('_', ' ')} {number(x)}" for name, x in metrics.items())


def number(value: float) -> str:
    """To four significant digits, or whole if it has more."""
    return f"{value:{',.0f' if abs(value) >= 1000 else '.4g'}}"


def duration(seconds: float) -> str:
    """A length of time, in days from two days on.

    >>> duration(210), duration(10_262 * 3600)
    ('03:30', '428 days')
    """
    days = seconds / _DAY
    return f"{days:,.0f} days" if days >= 2 else tqdm.format_interval(seconds)


def in_words(seconds: float) -> str:
    """A rough length of time, in the largest unit of which it has two.

    >>> in_words(0.2), in_words(100), in_words(5400), in_words(30_000)
    ('2 seconds', '100 seconds', '90 minutes', '8 hours')
    """
    for unit, size in (("days", _DAY), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


class ProgressDisplay:
    """Shows one phase's step, loss, speed and time left."""

    def __init__(self, name: str, unit: str, step: int, last_step: int) -> None:
        self._name, self._unit = name, unit
        self._bar = tqdm(
            desc=name,
            initial=step,
            total=last_step,
            postfix="compiling",
            file=sys.stderr,
            disable=_is_silent or None,  # None is off when standard error is no terminal
            leave=False,
            dynamic_ncols=True,
            bar_format="{desc} |{bar}| {n}/{total}{postfix}",
        )
        self._first: tuple[float, int] | None = None
        self._count = 0.0
        self._early: list[tuple[float, int]] | None = []  # times and steps, until the estimate
        self._last_line = monotonic()

    def update(self, step: int, last_step: int, loss: float, count: float) -> None:
        """Takes note of the steps up to `step`, which read `count` more tokens or documents."""
        now, status = monotonic(), f"loss {loss:.3f}"
        if self._first is None:  # the first step's time is mostly compilation
            self._first, self._last_line = (now, step), now
        else:
            self._count += count
            seconds, steps = max(now - self._first[0], 1e-9), step - self._first[1]
            left = max(0, last_step - step) * seconds / steps
            status += f", {self._count / seconds:,.0f} {self._unit}/s, {duration(left)} left"
        self._estimate(now, step, last_step)
        if not self._bar.disable:
            self._bar.total = last_step
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(step - self._bar.n)
        elif now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            say(f"{self._name}: step {step}/{last_step}, {status}")

    def close(self) -> None:
        """Removes the bar."""
        self._bar.close()

    def _estimate(self, now: float, step: int, last_step: int) -> None:
        """Says once how long the phase will take. The median leaves out later compilations."""
        if self._early is None:
            return
        self._early.append((now, step))
        start, first_step = self._early[0]
        if step == first_step:
            return
        has_enough = len(self._early) > _UPDATES_TO_TIME or now - start > _SECONDS_BETWEEN_LINES
        if not has_enough and step - first_step <= _SHARE_TO_TIME * (last_step - first_step):
            return
        pace = statistics.median(
            (later - time) / (later_step - own)
            for (time, own), (later, later_step) in itertools.pairwise(self._early)
        )
        self._early = None
        if step < last_step:
            wait = in_words(pace * (last_step - step))
            say(f"{self._name}: at this speed, {last_step:,} steps will take about {wait} more.")
