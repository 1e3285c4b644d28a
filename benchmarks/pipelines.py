"""Large real tables with keys, beside LightGBM and a group-by. It needs `pip install lightgbm`."""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import TypeVar

import numpy as np
import pandas as pd

import vadfast

from .boosting import centre, error, fill_by_peer, fit_peer, is_category

Result = TypeVar("Result")

_FILES = ("flights.parquet", "storms.parquet", "chem97.parquet", "rand_hie.npz", "adult.csv")
_HIDDEN, _MOST_HIDDEN_CLASSES = 0.2, 200  # a key with more levels, such as a tail number, stays whole
_SHIFTS = {"flights": ("month <= 2", "month == 7"), "storms": ("year < 1995", "year > 2010")}
_SHIFTED_ROWS, _OLD_ROWS, _NEW_ROWS, _UNSEEN_ROWS = 12_000, 50_000, 5000, 20_000


def load(path: Path) -> pd.DataFrame:
    """Its distinct rows, shuffled. Text and columns of two values are categories, and the others floats."""
    if path.suffix == ".npz":
        table = pd.DataFrame(np.load(path)["X"]).add_prefix("x")
    elif path.suffix == ".csv":
        table = pd.read_csv(path, skipinitialspace=True, na_values="?")
    else:
        table = pd.read_parquet(path)
    counts, numbers = table.nunique(), table.select_dtypes("number").columns
    types = {name: float if name in numbers and counts[name] > 2 else "category" for name in table}
    table = table.astype(types)[counts.index[counts > 1]].drop_duplicates()
    return table.sample(frac=1, random_state=0, ignore_index=True)


def hide(table: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    may_lose = [
        not is_category(table[name]) or table[name].nunique() <= _MOST_HIDDEN_CLASSES for name in table
    ]
    return table.mask((np.random.default_rng(seed).random(table.shape) < _HIDDEN) & may_lose)


def ours(training: pd.DataFrame, shown: pd.DataFrame) -> pd.DataFrame:
    return vadfast.fit(training, progress=False).impute(shown)


def peer(training: pd.DataFrame, shown: pd.DataFrame) -> pd.DataFrame:
    return fill_by_peer(fit_peer(training, list(shown.columns[shown.isna().any()])), shown)


def errors(
    filled: pd.DataFrame, truth: pd.DataFrame, shown: pd.DataFrame, plain: dict[str, object]
) -> np.ndarray:
    """For each column of `plain` that has hidden cells, the error over that of filling in its one value."""
    ratios = []
    for name, value in plain.items():
        cells = truth[name][shown[name].isna()].dropna()
        if len(cells) and (baseline := error(pd.Series(value, cells.index), cells)):
            ratios.append(error(filled[name][cells.index], cells) / baseline)
    return np.array(ratios)


def mean_error(filled: pd.DataFrame, truth: pd.DataFrame, shown: pd.DataFrame) -> float:
    return float(errors(filled, truth, shown, {name: centre(shown[name]) for name in shown}).mean())


def on_cpu_clock(job: Callable[[], Result]) -> tuple[Result, float]:
    start = time.process_time()
    result = job()
    return result, time.process_time() - start


def tables(folder: Path) -> None:
    print("| Table | vadfast | LightGBM or a group-by |\n|---|---|---|")
    figures = []
    for path in (folder / name for name in _FILES):
        truth = load(path)
        shown = hide(truth)
        runs = [on_cpu_clock(partial(method, shown, shown)) for method in (ours, peer)]
        figures.append([(mean_error(filled, truth, shown), seconds) for filled, seconds in runs])
        _print_row(f"{path.stem} {len(truth):,} x {truth.shape[1]}", figures[-1])
    _print_row("geometric mean", np.apply_along_axis(geometric_mean, 0, figures))


def drift(folder: Path) -> None:
    """The numeric columns' errors in later rows, over that of the earlier rows' median."""
    for name, periods in _SHIFTS.items():
        whole = load(folder / f"{name}.parquet")
        earlier, later = (whole.query(period)[:_SHIFTED_ROWS] for period in periods)
        medians, shown = earlier.select_dtypes("number").median().to_dict(), hide(later)
        for method in (ours, peer):
            ratios = errors(method(hide(earlier), shown), later, shown, medians)
            print(f"{name}, {method.__name__}: mean {ratios.mean():.2f}, worst column {ratios.max():.2f}")


def update(folder: Path) -> None:
    """`partial_fit` beside a new fit to all the rows, on rows that neither has seen."""
    truth = load(folder / "flights.parquet")
    shown = hide(truth)
    seen, unseen = shown[: _OLD_ROWS + _NEW_ROWS], shown[-_UNSEEN_ROWS:]
    old = vadfast.fit(seen[:_OLD_ROWS], progress=False)
    jobs = partial(old.partial_fit, seen[_OLD_ROWS:]), partial(vadfast.fit, seen, progress=False)
    for name, job in zip(("update", "new fit"), jobs, strict=True):
        model, seconds = on_cpu_clock(job)
        _print_row(name, [(mean_error(model.impute(unseen), truth[-_UNSEEN_ROWS:], unseen), seconds)])


def _print_row(label: str, figures: list[tuple[float, float]]) -> None:
    cells = (f"{each:.3f} ({seconds:.0f} s)" for each, seconds in figures)
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (tables, drift, update)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with {', '.join(_FILES)}")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name in options.parts:
        parts[name](options.data)


if __name__ == "__main__":
    main()
