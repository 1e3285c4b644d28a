"""Detection limits: a cell such as <0.5 or >150 among numbers is a gap with a bound."""

from typing import NamedTuple

import numpy as np


class Limits(NamedTuple):
    """Each field is [cells], in the order of their rows. A cell lies strictly within its bounds."""

    rows: np.ndarray
    columns: np.ndarray  # their places in a row
    low: np.ndarray
    high: np.ndarray

    def by_column(self, first: int, count: int) -> dict[int, np.ndarray]:
        """[2, count] the lows and highs of each column that has a limit in so many rows from `first`."""
        if not len(self.rows):
            return {}
        cells = slice(*np.searchsorted(self.rows, [first, first + count]))
        rows, columns, low, high = (field[cells] for field in self)
        ends = {}
        for column in np.unique(columns).tolist():
            ends[column], own = np.repeat([[-np.inf], [np.inf]], count, axis=1), columns == column
            ends[column][:, rows[own] - first] = low[own], high[own]
        return ends


NO_LIMITS = Limits(np.empty(0, int), np.empty(0, int), np.empty(0), np.empty(0))


def joined(parts: list[Limits]) -> Limits:
    if not parts:
        return NO_LIMITS
    fields = [np.concatenate(field) for field in zip(*parts, strict=True)]
    order = fields[0].argsort(kind="stable")
    return Limits(*(field[order] for field in fields))
