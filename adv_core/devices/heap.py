"""Keeping a CPU step's working memory from one step to the next.

XLA asks `malloc` for that memory at every step, and glibc maps a large block afresh each time. The
page faults then take up to a quarter of the step. glibc can reuse such a block only in the main
thread's heap, so both functions here are needed. Neither changes a result.
"""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

import jax

from adv_core.devices import backend

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's numbers for `mallopt`
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc adapts its thresholds only until one is set. These are the values that they grow to.
_USUAL = {_MMAP_MAX: 65_536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}


def compute_in_calling_thread() -> None:
    """Turns off a CPU's asynchronous dispatch, unless the user has set it or JAX has started."""
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """On a CPU under glibc, keeps freed memory for reuse, and returns it to the system after."""
    if not backend.is_cpu() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in _KEEPING.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in _USUAL.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
