"""Runs the parts' cases in other processes, and keeps each result as soon as it has it."""

import json
import multiprocessing
import os
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import vadfast
from vadfast.io.outputs import replacing

from . import results
from .results import Record

_DIGITS = 5


class Part(NamedTuple):
    """`measure` takes the name of one of the `cases`, and the folder of the real tables."""

    measure: Callable[[str, Path], Record]
    cases: Sequence[str]
    alone: bool = False  # it reads the wall clock, so each case gets the whole machine


def measure(parts: dict[str, Part], data: Path) -> list[str]:
    """Stores each part once all its cases are done. Returns the cases that failed."""
    shared = {name: part for name, part in parts.items() if not part.alone}
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"), _processes(results.cores()) as pool:
        failed = _run(shared, data, pool)
    # A new process for each case, which no earlier one has left its threads or its memory in.
    with _processes(1, max_tasks_per_child=1) as pool:
        return failed + _run({name: part for name, part in parts.items() if part.alone}, data, pool)


def _run(parts: dict[str, Part], data: Path, pool: ProcessPoolExecutor) -> list[str]:
    folder, failed = results.work_folder(), []
    about = {"commit": folder.name, "machine": results.machine()}
    folder.mkdir(parents=True, exist_ok=True)
    paths = {
        name: {case: folder / f"{name} {case}.json" for case in part.cases} for name, part in parts.items()
    }
    waiting = {
        pool.submit(_measure_case, parts[name], case, data, path): (name, case)
        for name, own in paths.items()
        for case, path in own.items()
    }
    try:
        for future in as_completed(waiting):
            name, case = waiting.pop(future)
            if error := future.exception():
                traceback.print_exception(error)
                failed.append(f"{name} ({case})")
            elif all(path.exists() for path in paths[name].values()):
                done = {each: json.loads(path.read_bytes()) for each, path in paths[name].items()}
                seconds = round(sum(seconds for seconds, _ in done.values()))
                cases = {each: record for each, (_, record) in done.items()}
                results.store(name, about | {"seconds": seconds, "cases": cases})
            print(f"{name} ({case}) {'failed' if error else 'is done'}; {len(waiting)} to go", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return failed


def _measure_case(part: Part, case: str, data: Path, path: Path) -> None:
    if path.exists():
        return
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        _warm_up()
        record = part.measure(case, data)
    text = json.dumps([time.perf_counter() - start, record], allow_nan=False, default=float)
    rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.{_DIGITS}g}"))
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(rounded), "utf-8")


def _warm_up() -> None:
    """So that no case pays for imports."""
    small = np.random.default_rng(0).normal(size=(50, 3))
    small[::3, 1] = np.nan
    vadfast.fit(small, epochs=1, effort="fast", progress=False).draw(small, n=1)


def _processes(count: int, **options: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), **options)
