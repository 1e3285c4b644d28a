"""The time of vadfast and of the chained imputers, against the rows of a table."""

import importlib.util
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from . import mice
from .imputers import forgetful_forest
from .shapes import Shape, make_table

DRAWS = 20  # a peer's are so many separate chains, so one is timed
_COLUMNS = 16
_TITLES = {"fill": "fit and fill once", "draws": f"fit and draw {DRAWS} times"}

Seconds = dict[str, dict[int, dict[str, float]]]  # by method, rows and job


def _seconds(job: Callable[[], object]) -> float:
    with warnings.catch_warnings(action="ignore"):
        start = time.perf_counter()
        job()
        return time.perf_counter() - start


def mice_cart(partial: np.ndarray) -> float:
    """Of one chain, without the start of R."""
    return mice.timed_mice(pd.DataFrame(partial), n=1, method="cart")[1]


def _miceforest(partial: np.ndarray) -> float:
    import miceforest

    frame = pd.DataFrame(partial).add_prefix("x")
    return _seconds(lambda: miceforest.ImputationKernel(frame, random_state=0).mice(5))


def _installed() -> dict[str, Callable[[np.ndarray], float]]:
    peers = {
        "chained forest": lambda table: _seconds(lambda: forgetful_forest(table, torch.get_num_threads()))
    }
    if importlib.util.find_spec("miceforest"):
        peers["miceforest"] = _miceforest
    if mice.installed():
        peers["mice, CART"] = mice_cart
    return peers


def against_rows(ours: Callable[[np.ndarray], dict[str, float]], most_rows: int, patience: float) -> Seconds:
    """The rows grow tenfold at a time. A peer that has taken longer than `patience` gets no more."""
    peers, found = _installed(), Seconds()
    print("\n| rows | method | fit and fill | fit and 20 draws |\n|---|---|---|---|")
    for rows in [10**power for power in range(3, 10) if 10**power < most_rows] + [most_rows]:
        partial = make_table(Shape(rows, _COLUMNS, 6, 0), "cpu", missing=0.3).double().numpy()
        results = {"vadfast": ours(partial)}
        for name, peer in list(peers.items()):
            results[name] = {"fill": (one := peer(partial)), "draws": DRAWS * one}
            if one > patience:
                del peers[name]
        for name, each in results.items():
            found.setdefault(name, {})[rows] = each
            print(f"| {rows:,} | {name} | {each['fill']:,.1f} s | {each['draws']:,.1f} s |", flush=True)
    return found


def plot(seconds: Seconds, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.6, 3.2), layout="constrained")
    for axes, (job, title) in zip(figure.subplots(1, 2, sharey=True), _TITLES.items(), strict=True):
        for name, by_rows in seconds.items():
            axes.loglog(list(by_rows), [each[job] for each in by_rows.values()], "o-", label=name)
        axes.set(title=title, xlabel=f"rows of {_COLUMNS} columns")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("seconds")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)
