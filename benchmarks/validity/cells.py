"""Whether draws look like the truth on real tables: their intervals' coverage, and the energy distance."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

import vadfast

from ..data.tables import hide, load
from ..harness.clock import on_cpu_clock
from ..harness.results import Record
from ..peers.mice import mice, timed_mice

_COVERAGE_DRAWS, _FEW_ROWS = 39, 300
_ENERGY_DRAWS, _ENERGY_ROWS = 2, 2000


def continuous(truth: np.ndarray) -> np.ndarray:
    """The columns in which no value fills over a tenth of the rows.

    Whole columns are chosen, since choosing cells by their own true values would bias the coverage.
    """
    return np.array([np.unique(column, return_counts=True)[1].max() for column in truth.T]) <= len(truth) / 10


def covered(draws: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For each cell, whether the central 90% of its draws holds the truth.

    With 20k - 1 draws, the ends are the kth from each side (numpy's "weibull" quantiles). If the draws are
    right, the truth has each of 20k ranks equally often, and exactly 90% of the ranks are inside. A truth
    that ties with draws could have several ranks: it counts by the share of them that are inside.
    """
    tail, rest = divmod(len(draws) + 1, 20)
    if rest:
        raise ValueError(f"the draws must number one less than a multiple of 20, not {len(draws)}")
    first, last = (draws < truth).sum(axis=0), (draws <= truth).sum(axis=0)
    inside = (np.minimum(last, len(draws) - tail) - np.maximum(first, tail) + 1).clip(0)
    return inside / (last - first + 1)


def energy_distance(completed: np.ndarray, truth: np.ndarray) -> float:
    """Between the two sets of rows, in the true columns' standard deviations (Székely and Rizzo).

    The means include each row's distance to itself, so the result is 0 for equal tables and never negative.
    """
    x, y = completed / truth.std(axis=0), truth / truth.std(axis=0)
    return float(2 * cdist(x, y).mean() - cdist(x, x).mean() - cdist(y, y).mean())


def draws(table: np.ndarray, n: int) -> np.ndarray:
    return np.stack(vadfast.fit(table, progress=False).draw(table, n=n))


def coverage(truth: np.ndarray) -> Record:
    shown = hide(truth)
    is_covered, hidden = covered(draws(shown, _COVERAGE_DRAWS), truth), np.isnan(shown)
    cells = {"all": is_covered[hidden], "continuous": is_covered[hidden & continuous(truth)]}
    return {name: each.mean() if each.size else None for name, each in cells.items()}


def energy(truth: np.ndarray) -> Record:
    """Each completed table is scored alone."""
    shown = hide(truth, rate=0.2)
    cart = [each.to_numpy() for each in mice(pd.DataFrame(shown), n=_ENERGY_DRAWS, method="cart")]
    tables = {"vadfast": draws(shown, _ENERGY_DRAWS), "CART": cart}
    return {name: np.mean([energy_distance(each, truth) for each in own]) for name, own in tables.items()}


def cells(name: str, data: Path) -> Record:
    truth, few = load(data, name), load(data, name, _FEW_ROWS)
    return {"usual": coverage(truth), "few": coverage(few), "energy": energy(load(data, name, _ENERGY_ROWS))}


def twenty_draws(name: str, data: Path) -> Record:
    """The CPU seconds to fit and draw. Those of mice leave out the start of R."""
    shown = hide(load(data, name))
    peers = {each: timed_mice(pd.DataFrame(shown), n=20, method=each)[1] for each in ("cart", "default")}
    return {"shape": shown.shape, "vadfast": on_cpu_clock(draws, shown, 20)[1], **peers}
