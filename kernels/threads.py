"""Whose threads do the work: ours or torch's."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from threading import Event
from typing import TypeVar

import torch

from .. import _FIRST_PROCESS
from .interrupts import Stopped, stop_if_asked, stopped_by
from .thread_count import limit_native_threads, native_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

_WAKE_SECONDS = 0.05  # a signal that lands on another thread does not end the main one's wait
_PART_CELLS, _LEAST_PART_CELLS, _LEAST_PART_ROWS = {"cpu": 1 << 18, "cuda": 1 << 24}, 1 << 13, 64
# These act on the calling thread alone. `torch.set_num_threads` would also reach threads that start later.
# threadpoolctl cannot find the MKL that is linked into torch.
# Windows does not look for a symbol in the libraries that a library loads, so there OpenMP is named.
_WINDOWS_OPENMP = os.path.join(torch.__path__[0], "lib", "libiomp5md.dll")
_TORCH = ctypes.CDLL(_WINDOWS_OPENMP if os.path.exists(_WINDOWS_OPENMP) else torch._C.__file__)
_set_openmp = getattr(_TORCH, "omp_set_num_threads", lambda count: None)
_swap_mkl = getattr(_TORCH, "MKL_Set_Num_Threads_Local", lambda count: 0)


@contextlib.contextmanager
def serial_torch(wanted: bool = True) -> Iterator[None]:
    """Keep torch on this thread, while the native kernels keep all of theirs.

    OpenMP's threads spin between torch's ops. That takes cores from our kernels and, if another process
    wants them too, makes many small ops up to twenty times slower.
    """
    if not wanted:
        yield
        return
    with limit_native_threads(native_threads()):
        openmp, mkl = torch.get_num_threads(), _swap_mkl(1)
        _set_openmp(1)
        try:
            yield
        finally:
            _set_openmp(openmp)
            _swap_mkl(mkl)


def fork_safe() -> contextlib.AbstractContextManager[None]:
    """In a forked child, OpenMP would wait for ever on its parent's pool."""
    return serial_torch(os.getpid() != _FIRST_PROCESS)


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Under `serial_torch`, shares the items among plain threads, which sleep when idle. Else a loop.

    If one item raises or the caller is interrupted, the others stop at their next kernel call. No thread
    outlives this call.
    """
    items = list(items)
    workers = min(native_threads(), len(items))
    if workers < 2 or torch.get_num_threads() > 1:
        return [work(item) for item in items]
    share, stop = native_threads() // workers, Event()

    def run(item: Item) -> Result:
        try:
            with stopped_by(stop), limit_native_threads(share), serial_torch(), torch.no_grad():
                return work(item)
        except BaseException:
            stop.set()
            raise

    pool = ThreadPoolExecutor(workers)
    try:
        # With the caller's context, workers also stop when the caller is a worker that must.
        futures = [pool.submit(copy_context().run, run, item) for item in items]
        for future in futures:
            while not wait([future], _WAKE_SECONDS).done:
                stop_if_asked()
            if future.exception() is not None:
                break
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
    for future in futures:
        if not future.cancelled() and not isinstance(future.exception(), Stopped):
            future.result()  # raises the cause, which may come after the items that it stopped
    return [future.result() for future in futures]


def even_parts(
    rows: int, cells_each: int, device: torch.device, most_cells: int | None = None
) -> list[slice]:
    """Slices of rows that stay in cache. Unless they are tiny, each thread gets as many."""
    cells = rows * cells_each
    threads = min(native_threads(), cells // _LEAST_PART_CELLS) if device.type == "cpu" else 1
    count = max(threads, 1) * -(-cells // ((most_cells or _PART_CELLS[device.type]) * max(threads, 1)))
    count = max(min(count, rows // _LEAST_PART_ROWS), 1)
    return [slice(rows * part // count, rows * (part + 1) // count) for part in range(count)]
