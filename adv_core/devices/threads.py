"""Running independent programs side by side on a CPU, where a small one keeps one core busy."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

from adv_core.devices import backend

Item = TypeVar("Item")
Result = TypeVar("Result")
State = TypeVar("State")

_MAX_LANES = 3  # each needs its own working memory


def lanes() -> int:
    """How many programs to run at once. Several devices must take theirs in one order."""
    is_lone_cpu = backend.is_cpu() and len(backend.devices()) == 1
    return min(os.cpu_count() or 1, _MAX_LANES) if is_lone_cpu else 1


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, which works only a few items ahead of its reader."""
    items = iter(items)
    first = list(itertools.islice(items, 2))
    if len(first) < 2 or lanes() == 1:
        yield from map(function, itertools.chain(first, items))
        return
    workers = lanes() + 1  # one may be compiling
    pending: collections.deque[Future[Result]] = collections.deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in itertools.chain(first, items):
            pending.append(pool.submit(lambda x: jax.block_until_ready(function(x)), item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)


def scan(
    step: Callable[[State, Item], tuple[Result, State]], state: State, items: Iterable[Item]
) -> Iterator[Result]:
    """Yields each step's result. With no array in their state, the steps are independent."""
    if not jax.tree.leaves(state):
        yield from side_by_side(lambda item: step(state, item)[0], items)
        return
    for item in items:
        result, state = step(state, item)
        yield result
