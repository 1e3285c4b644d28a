"""How many threads the native kernels and the engine use."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar

_limit: ContextVar[int | None] = ContextVar("native threads", default=None)


def native_threads() -> int:
    """They follow `torch.set_num_threads`. In a process without torch, they take its default."""
    return _limit.get() or getattr(sys.modules.get("torch"), "get_num_threads", _usual_threads)()


@contextlib.contextmanager
def limit_native_threads(count: int) -> Iterator[None]:
    """Give the kernels that this thread calls `count` threads."""
    token = _limit.set(count)
    try:
        yield
    finally:
        _limit.reset(token)


@functools.cache
def _usual_threads() -> int:
    if (given := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()).isdecimal():
        return max(int(given), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
