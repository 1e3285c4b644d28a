"""Finds the codes, such as -999 or 255, that stand in a column of measurements where one is missing."""

import re
from collections.abc import Callable

import numpy as np

from .predictors import rank_scores

# As devices, statistical packages and codebooks write them: runs of nines, with 97 and 98, and so on.
_PATTERN = re.compile(r"-?(9+[678]?|99+0|([6-8])\2+)(\.9+)?|-[1-9](00+)?|-(\d)\4+")
_LIMITS = {
    sign * (2.0**bits - less) for bits in (7, 8, 10, 12, 15, 16, 31, 32) for sign, less in ((1, 1), (-1, 0))
}
_LIMITS |= {-32767.0, 254.0, 65534.0, 6553.5, 3276.7, -3276.8}
_VAST = 1e19  # the fill values of floats are beyond this
_FILL_VALUE = re.compile(r"-?(1|9\.9\d*|3\.4(0\d*)?|1\.79\d*)e\+\d+")  # a power of ten, or the greatest float
_MOST_CODES = 4  # at each end
_FAR = 0.5  # of the range of the other values
_FEW_VALUES, _FAR_FROM_FEW = 12, 5  # likewise, if they are a few scattered ones, as prices or doses are
_STEPS = 3  # likewise, of their usual spacing
_LEAST_CELLS, _PREDICTORS, _RIDGE = 10, 16, 0.05
_TOP_SHARE, _CLEARLY = 0.1, 2.5  # the second is in standard errors


def is_code(value: float) -> bool:
    if abs(value) > _VAST:
        return bool(_FILL_VALUE.fullmatch(f"{value:.7g}"))
    return value in _LIMITS or bool(_PATTERN.fullmatch(f"{value:.7g}" if value % 1 else f"{value:.0f}"))


@np.errstate(over="ignore")
def far_codes(cells: np.ndarray) -> list[float]:
    """Those of a column's observed cells that look like codes, and lie far from all the rest."""
    values, counts = np.unique(cells, return_counts=True)
    lows, highs = (_codes_at_start(each.tolist()) for each in (values, values[::-1]))
    # From the most codes to the fewest, since 97 and 98 are far only together with 99.
    for low, high in sorted(np.ndindex(lows + 1, highs + 1), key=sum, reverse=True):
        rest = values[low : len(values) - high]
        if len(rest) < 2 or counts[low : len(values) - high].sum() < _LEAST_CELLS:
            continue
        least = _STEPS * np.median(np.diff(rest))
        is_scattered = len(rest) <= _FEW_VALUES and np.ptp(rest) > 2 * len(rest)
        far = max((_FAR_FROM_FEW if is_scattered else _FAR) * np.ptp(rest), least)
        # Below a column that is never negative, a code need only stand apart.
        is_below = not low or rest[0] - values[low - 1] >= (least if values[low - 1] < 0 <= rest[0] else far)
        is_above = not high or values[-high] - rest[-1] >= far
        are_common = (
            not count or own.sum() >= (3 if np.abs(codes).max() < 10 else 1 + (codes[0] > 0))
            for count, codes, own in (
                (low, values[:low], counts[:low]),
                (high, values[-high:], counts[-high:]),
            )
        )
        if is_below and is_above and all(are_common):
            return [*values[:low].tolist(), *values[len(values) - high :].tolist()]
    return []


def _codes_at_start(values: list[float]) -> int:
    return [*map(is_code, values[:_MOST_CODES]), False].index(False)


def follows_its_row(
    cells: np.ndarray, code: float, others: Callable[[], np.ndarray], rest: np.ndarray
) -> bool:
    """Whether the code's rows look like those with the nearest real values, as a top-code's do.

    `others` gives the other columns as predictors, and `rest` flags the cells that are measurements.
    """
    if code < 0 <= cells[rest].min() or abs(code) > _VAST or not (x := others()).shape[1]:
        return False
    ranks = rank_scores(cells[rest] * np.sign(code - cells[rest].mean()))
    x = x - x[rest].mean(0)
    x = x[:, (-np.abs(ranks @ x[rest])).argsort(kind="stable")[:_PREDICTORS]]
    predicted = x @ np.linalg.solve(
        x[rest].T @ x[rest] + _RIDGE * rest.sum() * np.eye(x.shape[1]), ranks @ x[rest]
    )
    own, top = predicted[cells == code], predicted[rest][ranks >= np.quantile(ranks, 1 - _TOP_SHARE)]
    error = predicted[rest].std() * np.sqrt(1 / len(own) + 1 / rest.sum())
    return bool(own.mean() > max(_CLEARLY * error, top.mean() / 2))
