"""Finds columns that add up to another, or to a constant."""

from collections.abc import Iterable

import numpy as np

from ..constraints import Linear
from ..operations import Array
from .chance import least_evidence

MOST_PARTS = 64
_SPARE_ROWS, _MOST_ROWS = 12, 1024  # complete ones: beyond the number of parts, and in all
_EXACT, _FLOAT32 = 1e-11, 2**-22  # of the cells' size
_MOST_ROUNDING = 0.05  # of the total's std
_MOST_DECIMALS = 6


def find_sums(x: Array, candidates: Iterable[tuple[int, list[int]]]) -> list[Linear]:
    """Each candidate is a column, with the others in the order of how much they bear on it."""
    found: list[Linear] = []
    is_gap, least = np.isnan(x), least_evidence(x.shape[1] ** 3)
    for total, partners in candidates:
        complete = np.logical_and.accumulate(~is_gap[:, [total, *partners]], axis=1)
        counts = complete.sum(0)
        size = int((counts >= np.arange(len(counts)) + _SPARE_ROWS).sum())
        # Fewer partners leave more complete rows, in which a rare part has a chance to show.
        for used in sorted({min(2**power + 1, size) for power in (2, 4, 6)} - {0, 1}):
            columns = [total, *partners[: used - 1]]
            rule = _sum_of(x, columns, np.flatnonzero(complete[:, used - 1])[:_MOST_ROWS])
            if rule and _expected_breaks(x, rule) >= least:
                if all({*rule.columns} != {*each.columns} for each in found):
                    found.append(rule)
                break
    return found


def _sum_of(x: Array, columns: list[int], rows: Array) -> Linear | None:
    cells = x[rows[:, None], columns]
    cells = cells - cells.mean(0)
    stds = cells.std(0)
    if not stds[0]:
        return None
    scaled = cells / np.where(stds > 0, stds, 1)
    # A partner that the earlier ones determine, as a subtotal is, would leave the slopes open.
    left = np.abs(np.linalg.qr(scaled[:, 1:]).R.diagonal()) / np.sqrt(len(rows))
    kept = 1 + np.flatnonzero(left > 1e-6)
    slopes = np.linalg.lstsq(scaled[:, kept], scaled[:, 0])[0] * stds[0] / stds[kept]
    residual = cells[:, 0] - cells[:, kept] @ slopes
    is_part = np.abs(np.abs(slopes) - 1) < 0.25
    if residual.std() > _MOST_ROUNDING * stds[0] or not is_part.any():
        return None
    parts = sorted(
        zip(np.array(columns)[kept[is_part]].tolist(), np.sign(slopes[is_part]).tolist(), strict=True)
    )
    return _verified(x, [columns[0], *(part for part, _ in parts)], [1, *(-int(sign) for _, sign in parts)])


def _verified(x: Array, columns: list[int], signs: list[int]) -> Linear | None:
    """The rule, if the sum is the same in all rows, or differs only by the cells' own rounding."""
    cells = x[:, columns]
    cells = cells[~np.isnan(cells).any(1)]
    totals, size = cells @ signs, np.abs(cells).sum(1).max()
    middle, slack = (totals.max() + totals.min()) / 2, _EXACT * size
    if slack < np.ptp(totals) <= _FLOAT32 * size:
        slack = _FLOAT32 * size
    elif np.ptp(totals) > slack:
        slack += sum(map(_rounding, cells.T))
        if np.ptp(totals) > 2 * slack or np.ptp(totals) > 4 * _MOST_ROUNDING * cells.std(0).max():
            return None
    # The shortest number that all the totals are near, such as 0 or 100.
    shorter = (round(middle, digits) + 0.0 for digits in range(-15, 16))
    middle = next((each for each in shorter if np.abs(totals - each).max() <= slack), middle)
    if np.sum(signs) > 0 and min(signs) < 0:  # so that the total stands alone on the left
        signs, middle = [-sign for sign in signs], -middle
    return Linear(columns, signs, float(middle - slack), float(middle + slack))


def _rounding(cells: Array) -> float:
    """The most by which a cell was rounded: to its decimals, or to float32."""
    for decimals in range(_MOST_DECIMALS + 1):
        if np.allclose(cells, cells.round(decimals), rtol=2e-7, atol=0):
            return 0.5 * 10.0**-decimals
    return float(np.abs(cells).max() * _FLOAT32)


def _expected_breaks(x: Array, rule: Linear) -> float:
    """The rows that would break it if one of its columns were shuffled."""
    cells = x[:, rule.columns]
    ordered = np.sort(cells[~np.isnan(cells).any(1)][:_MOST_ROWS].T)
    slack = rule.high - rule.low
    alike = [
        np.searchsorted(each, each + slack, "right") - np.searchsorted(each, each - slack) for each in ordered
    ]
    # Two columns must each tell, since the others may be rare parts.
    return float(np.sort([len(each) - each.mean() for each in alike])[-2])
