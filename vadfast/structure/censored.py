"""Gives the cells beyond detection limits their values first, so that the rows' other gaps can follow them.

Drawn later, such a cell would stay near its limit, to suit earlier draws that knew nothing of it.
"""

import math
from collections.abc import Callable

import numpy as np

from ..rules.operations import above
from .chunk import Chunk
from .structure import with_gaps_from

_QUANTILES = 32  # that stand for a truncated normal
_SWEEPS = 6  # of Gibbs sampling, in a row with several such cells
Shares = Callable[[int, int], np.ndarray]  # from a sweep and a column to [quantiles, rows]


def with_means(chunk: Chunk, known: np.ndarray, context: np.ndarray | None) -> np.ndarray:
    shares = (np.arange(_QUANTILES)[:, None] + 0.5) / _QUANTILES
    return with_quantiles(chunk, known, context, lambda *_: np.broadcast_to(shares, (_QUANTILES, len(known))))


def with_quantiles(chunk: Chunk, known: np.ndarray, context: np.ndarray | None, shares: Shares) -> np.ndarray:
    """Each such cell takes the mean of those quantiles within its interval. One at random is a draw."""
    if not chunk.detection_limits:
        return known
    domains, rows = chunk.problem.domains, known.copy()
    is_censored = chunk.is_censored & np.isnan(known)
    for sweep in range(_SWEEPS):
        is_wanted = is_censored & (is_censored.sum(1, keepdims=True) > min(sweep, 1))
        for column in np.flatnonzero(is_wanted.any(0)).tolist():
            at = np.flatnonzero(is_wanted[:, column])
            rows[at, column] = math.nan
            values = chunk.structure.extended(rows[at], None if context is None else context[at])
            axis, (low, high) = domains.network.axes[column], domains.ends[column][:, at]
            # At 0 itself, the normal's tail would pile up, and leave a concentration with no logarithm.
            ends = np.stack([np.where((low == 0) & (axis.spacing == 0), above(0.0), low), high])
            found = chunk.imputer.truncated_means(values, column, ends, shares(sweep, column)[:, at])
            rows[at, column] = axis.nearest(found).clip(low, high)
    for level, columns in chunk.constant:
        rows[:, columns] = with_gaps_from(known[:, columns], level.first_in_group(rows[:, columns]))
    return rows
