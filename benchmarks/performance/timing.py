"""Times jobs in turns, beside the machine's own rates, so that ratios hold while its speed drifts."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ..data.shapes import wait

Job = Callable[[], object]
_PAUSE = 0.25  # seconds, for the last job's threads to stop spinning


class Figure(NamedTuple):
    what: str
    values: np.ndarray | float  # one for each round
    form: str
    least: float | None = None
    most: float | None = None

    @property
    def missed(self) -> bool:
        """NaN misses, even with no target."""
        low = -np.inf if self.least is None else self.least
        return not low <= np.median(self.values) <= (np.inf if self.most is None else self.most)

    def __str__(self) -> str:
        low, median, high = map(self.form.format, np.quantile(self.values, [0, 0.5, 1]))
        bounds = (("at least", self.least), ("at most", self.most))
        target = ", ".join(f"{word} {self.form.format(each)}" for word, each in bounds if each is not None)
        spread = f"{low} to {high}" if np.ndim(self.values) else ""
        return f"| {self.what} | {median} | {spread} | {target}{' MISSED' * self.missed} |"


class Clock:
    """On a GPU, its marks are CUDA events. They lie in the queue with the work, and delay nothing."""

    def __init__(self, device: str) -> None:
        self._on_gpu, self._marks = device == "cuda", []

    def mark(self) -> None:
        if self._on_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def intervals(self) -> np.ndarray:
        """The seconds from each mark to the next."""
        if not self._on_gpu:
            return np.diff(self._marks)
        self._marks[-1].synchronize()
        return np.array([start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(self._marks)])


def seconds(job: Job, device: str) -> float:
    wait(device)
    start = time.perf_counter()
    job()
    wait(device)
    return time.perf_counter() - start


def in_turns(jobs: dict[str, Job], device: str, rounds: int) -> dict[str, np.ndarray]:
    """Each job's seconds in each round, and that round's "sgemm" FLOP/s. A first round warms up."""
    results: dict[str, list[float]] = {name: [] for name in [*jobs, "sgemm"]}
    for _ in range(rounds + 1):
        results["sgemm"].append(sgemm_rate(device))
        for name, job in jobs.items():
            time.sleep(_PAUSE)
            results[name].append(seconds(job, device))
    return {name: np.array(each[1:]) for name, each in results.items()}


def sgemm_rate(device: str) -> float:
    """FLOP/s of the best library and size, each kept up for about as long as the other jobs are."""
    rates = []
    for size in (1024, 2048) if device == "cpu" else (8192,):
        a, b, out = torch.rand(3, size, size, device=device)
        products = [partial(torch.mm, a, b, out=out)]
        if device == "cpu":
            products.append(partial(np.matmul, a.numpy(), b.numpy(), out=out.numpy()))
        repeats = max(32 * 1024**3 // size**3, 4)
        for product in products:
            time.sleep(_PAUSE)
            product()
            rates.append(2 * size**3 * repeats / seconds(partial(repeat, product, repeats), device))
    return max(rates)


def repeat(job: Job, times: int) -> None:
    for _ in range(times):
        job()
