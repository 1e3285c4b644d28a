"""Reads a file's next batch and writes its last one while the model works on the one between."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

Item = TypeVar("Item")


def read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, none of which may be None. An error is raised in its item's turn."""
    context = copy_context()

    def advance() -> Item | None:
        return context.run(next, items, None)

    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(advance)
        while (item := coming.result()) is not None:
            coming = thread.submit(advance)
            yield item


@contextlib.contextmanager
def write_behind() -> Iterator[Callable[[Callable[[], None]], None]]:
    """Yields a function that starts a job once the last has ended, or raises that one's error."""
    started: list[Future[None]] = []

    def start(job: Callable[[], None]) -> None:
        wait()
        started.append(thread.submit(copy_context().run, job))

    def wait() -> None:
        if started:
            started.pop().result()

    with ThreadPoolExecutor(1) as thread:
        yield start
        wait()
