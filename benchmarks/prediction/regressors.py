"""`VADRegressor` on real tables with half of their cells hidden, beside boosting."""

from pathlib import Path

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import root_mean_squared_error

import vadfast

from ..data.tables import hide
from ..harness.results import Record

_MOST_ROWS = 10_000


def regressors(name: str, data: Path) -> Record:
    arrays = np.load(data / f"{name}.npz")
    distinct = np.unique(arrays["X"], axis=0, return_index=True)[1]
    order = np.random.default_rng(0).permutation(distinct)[:_MOST_ROWS]
    X, y, rows = (
        hide(arrays["X"][order].astype(float), rate=0.5, seed=1),
        arrays["y"][order],
        4 * len(order) // 5,
    )
    methods = {
        "vadfast": vadfast.VADRegressor(progress=False),
        "boosting": HistGradientBoostingRegressor(early_stopping=True, max_iter=10_000, random_state=0),
    }
    errors = {
        each: root_mean_squared_error(y[rows:], method.fit(X[:rows], y[:rows]).predict(X[rows:]))
        for each, method in methods.items()
    }
    low, high = methods["vadfast"].predict_quantiles(X[rows:], [0.05, 0.95]).T
    return {"rows": rows, "errors": errors, "coverage": np.mean((low <= y[rows:]) & (y[rows:] <= high))}
