"""Files that must not outlast their job, however it ends."""

import atexit
import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

# What shells, terminals and schedulers send to stop a job. By default each ends Python without unwinding it.
_NAMES = ("SIGTERM", "SIGHUP", "SIGINT", "SIGBREAK", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_STOPS = [number for number in signal.Signals if number.name in _NAMES]
# It gives None for the default. `signal.getsignal` does not see a handler that C code has set.
_handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))

_live: list[tuple[int, Path]] = []  # each with its process, since a forked child inherits the list


@contextlib.contextmanager
def removed_afterwards(path: Path) -> Iterator[None]:
    """Removes the file when the block ends, or when a signal ends the process inside it.

    A signal that the program handles or ignores is left to it. The others are borrowed for the block, which
    Python allows only on the main thread.
    """
    entry = (os.getpid(), path)
    _live.append(entry)
    with contextlib.ExitStack() as borrowed:
        try:
            with contextlib.suppress(ValueError):  # not the main thread
                for number in _STOPS:
                    if _handler_of(number) is None:
                        signal.signal(number, _die)
                        borrowed.callback(_give_back, number)
            yield
        finally:
            _remove(path)
            _live.remove(entry)


def _give_back(number: int) -> None:
    if signal.getsignal(number) is _die:  # or the program has set its own meanwhile
        signal.signal(number, signal.SIG_DFL)


def _die(number: int, _frame: object) -> NoReturn:
    """By the same signal, so that the parent sees the usual status. An exception could be swallowed."""
    _remove_all()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process is immune to the default action


@atexit.register  # a daemon thread is never unwound
def _remove_all() -> None:
    for process, path in _live[::-1]:
        if process == os.getpid():
            _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # a failure here must not hide why the job ended
        path.unlink()
