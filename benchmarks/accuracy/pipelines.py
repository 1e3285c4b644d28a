"""Large real tables with keys, beside LightGBM and a group-by. It needs `pip install lightgbm`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

import vadfast

from ..data.keyed import errors, hide, load, mean_error
from ..harness.clock import on_cpu_clock
from ..harness.results import Record
from ..peers.boosting import fill_by_peer, fit_peer

FILES = {"flights": "parquet", "storms": "parquet", "chem97": "parquet", "rand_hie": "npz", "adult": "csv"}
PERIODS = {"flights": ("month <= 2", "month == 7"), "storms": ("year < 1995", "year > 2010")}
PEER = "LightGBM or a group-by"
_PERIOD_ROWS, _OLD_ROWS, _NEW_ROWS, _UNSEEN_ROWS = 12_000, 50_000, 5000, 20_000

Fill = Callable[[pd.DataFrame], pd.DataFrame]


def _ours(training: pd.DataFrame) -> Fill:
    return vadfast.fit(training, progress=False).impute


def _peer(training: pd.DataFrame) -> Fill:
    return partial(fill_by_peer, fit_peer(training, list(training.columns[training.isna().any()])))


_METHODS = {"vadfast": _ours, PEER: _peer}


def large(name: str, data: Path) -> Record:
    truth = load(data / f"{name}.{FILES[name]}")
    shown, methods = hide(truth), {}
    for method, fit in _METHODS.items():
        fill, fitting = on_cpu_clock(fit, shown)
        filled, filling = on_cpu_clock(fill, shown)
        error = mean_error(filled, truth, shown)
        methods[method] = {"error": error, "seconds": fitting + filling, "filling": filling}
    return {"shape": truth.shape, "methods": methods}


def drift(name: str, data: Path) -> Record:
    """The numeric columns' errors in later rows, over that of the earlier rows' median."""
    whole = load(data / f"{name}.parquet")
    earlier, later = (whole.query(period)[:_PERIOD_ROWS] for period in PERIODS[name])
    medians, shown = earlier.select_dtypes("number").median().to_dict(), hide(later)
    ratios = {
        each: errors(fit(hide(earlier))(shown), later, shown, medians) for each, fit in _METHODS.items()
    }
    return {method: {"mean": each.mean(), "worst": each.max()} for method, each in ratios.items()}


def update(name: str, data: Path) -> Record:
    """`partial_fit` beside a new fit to all the rows, on rows that neither has seen."""
    truth = load(data / f"{name}.parquet")
    shown, found = hide(truth), {}
    seen, unseen = shown[: _OLD_ROWS + _NEW_ROWS], shown[-_UNSEEN_ROWS:]
    old = vadfast.fit(seen[:_OLD_ROWS], progress=False)
    jobs = {"update": partial(old.partial_fit, seen[_OLD_ROWS:]), "new fit": partial(vadfast.fit, seen)}
    for method, job in jobs.items():
        model, seconds = on_cpu_clock(job)
        error = mean_error(model.impute(unseen), truth[-_UNSEEN_ROWS:], unseen)
        found[method] = {"error": error, "seconds": seconds}
    return found
