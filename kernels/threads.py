"""How many threads to use, also in a forked child."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

import torch

_FIRST_PROCESS = os.getpid()
_native: ContextVar[int | None] = ContextVar("native threads", default=None)


def native_threads() -> int:
    """The kernels follow `torch.set_num_threads`."""
    return _native.get() or torch.get_num_threads()


@contextlib.contextmanager
def limit_native_threads(count: int) -> Iterator[None]:
    """Give the kernels that this thread calls `count` threads."""
    token = _native.set(count)
    try:
        yield
    finally:
        _native.reset(token)


@contextlib.contextmanager
def fork_safe() -> Iterator[None]:
    """In a forked child, keep torch on one thread: OpenMP waits for ever on its parent's pool.

    The native kernels start their own threads, and keep them all.
    """
    threads = torch.get_num_threads()
    if os.getpid() == _FIRST_PROCESS or threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        with limit_native_threads(threads):
            yield
    finally:
        torch.set_num_threads(threads)
