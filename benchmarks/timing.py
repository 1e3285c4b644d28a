"""Times jobs in turns, beside the machine's own rates, so that ratios hold while its speed drifts."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from .shapes import wait

Job = Callable[[], object]
_PAUSE = 0.25  # seconds, for the last job's threads to stop spinning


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


def copy_bandwidth(device: str) -> float:
    """Bytes read and written in a second."""
    source, target = torch.ones(2, 1 << 26, device=device)
    copies = 1 if device == "cpu" else 50  # a GPU's one copy is so short that the wait for it would count
    job = partial(repeat, partial(target.copy_, source), copies)
    return 2 * source.nbytes * copies / min(seconds(job, device) for _ in range(5))


def repeat(job: Job, times: int) -> None:
    for _ in range(times):
        job()
