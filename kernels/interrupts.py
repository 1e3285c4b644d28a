"""Keeps Ctrl-C prompt.

Python sees a signal only between calls, and only on its main thread. So long work is cut into calls of
bounded size, and before each one a worker thread looks whether it is still wanted.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from threading import Event

# Multiply-adds that one core does in about a tenth of a second.
WORK_PER_CALL = 3e9

_stops: ContextVar[tuple[Event, ...]] = ContextVar("stops", default=())


class Stopped(BaseException):
    """Unwinds a worker whose result is no longer wanted. Like Ctrl-C, it passes `except Exception`."""


@contextlib.contextmanager
def stopped_by(event: Event) -> Iterator[None]:
    """Once `event` is set, the block's next kernel call raises `Stopped`."""
    token = _stops.set((*_stops.get(), event))
    try:
        yield
    finally:
        _stops.reset(token)


def stop_if_asked() -> None:
    for event in _stops.get():
        if event.is_set():
            raise Stopped


def per_call(work_each: float) -> int:
    """How many things, each of so many multiply-adds, one call has time for. It may be none."""
    return int(WORK_PER_CALL // work_each)


def pieces(count: int, work_each: float, grain: int = 1) -> list[slice]:
    """Cuts `count` things into calls of whole grains. One grain is the least, however long it takes."""
    size = grain * max(1, per_call(work_each * grain))
    return [slice(start, start + size) for start in range(0, count, size)]
