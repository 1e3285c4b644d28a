"""Keeps fills off the values that mark a gap in their file, since they would be read back as gaps."""

from collections.abc import Mapping

import numpy as np

from ..data.schema import Column, Name
from ..data.table import Markers
from ..rules.solver import CellLimits
from .imputer import Imputer
from .structure import Structure

_LEAST_STEP = 1e-6  # of a marker's size; even as float32, a fill so far from it differs from it


class Avoidance:
    """For one call. It adds to `stuck` the columns in which the rules hold a fill on a marker."""

    def __init__(
        self, markers: Mapping[int, Markers], imputer: Imputer, structure: Structure, stuck: set[Name]
    ) -> None:
        self._markers, self._schema = markers, structure.schema
        self._solver, self._transform = imputer.solver, imputer.transform
        self._stuck = stuck

    def applied(self, values: np.ndarray, filled: np.ndarray, limits: CellLimits) -> np.ndarray:
        """`filled`, with each gap of `values` that lies on a marker at the next value that it can have."""
        gaps, filled = np.isnan(values), filled.copy()
        for index, markers in self._markers.items():
            column = self._schema.column_at(index)
            grid = column.spacing or column.step  # such a column's fills are not rounded any further
            for marker, rounding in zip(*markers, strict=True):
                step = grid or max(rounding, _LEAST_STEP * (abs(marker) or self._transform.spread[index]))
                reach = step * (_LEAST_STEP if grid else 0.5 + _LEAST_STEP)
                cells = self._schema.decoded(filled)[:, index]
                rows = np.flatnonzero(gaps[:, index] & (np.abs(cells - marker) <= reach))
                for value in self._neighbours(index, marker, step) if len(rows) else ():
                    moved = self._moved(filled[rows], gaps[rows], index, value)
                    is_allowed = self._keeps_rules(filled[rows], moved, gaps[rows])
                    is_allowed &= moved[:, index] != filled[rows, index]  # a derived cell goes back
                    if index in limits:
                        is_allowed &= (limits[index][0, rows] <= value) & (value <= limits[index][1, rows])
                    filled[rows[is_allowed]] = moved[is_allowed]
                    rows = rows[~is_allowed]
                if len(rows):
                    self._stuck.add(column.name)
        return filled

    def _neighbours(self, index: int, marker: float, step: float) -> list[float]:
        """The nearest on each side. That towards the middle is first, as a marker often ends a scale."""
        column, markers = self._schema.column_at(index), self._markers[index].values
        values = _values_around(column, marker, step, len(markers))
        values = values[np.abs(values[:, None] - markers).min(1) > step / 2]
        if column.period:
            low, high = column.origin, column.origin + column.period - step / 2
        else:
            low, high = self._transform.bounds[:, index]
        below = values[(low <= values) & (values < marker)][-1:].tolist()
        above = values[(marker < values) & (values <= high)][:1].tolist()
        return below + above if self._transform.training_range[:, index].mean() < marker else above + below

    def _moved(self, rows: np.ndarray, gaps: np.ndarray, index: int, value: float) -> np.ndarray:
        """With the value in that column, and the derived cells computed anew."""
        places = slice(index, index + 1 + (index in self._schema.cosines))
        rows[:, places] = value
        self._schema.encoded(rows[:, places], places)
        return self._solver.rules.applied(rows, gaps)

    def _keeps_rules(self, before: np.ndarray, after: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """bool [rows] where no further rule is broken, and the same questions are asked."""
        is_broken = self._solver.broken(after, ~gaps) & ~self._solver.broken(before, ~gaps)
        keeps = ~is_broken.any(0) & (np.isnan(before) == np.isnan(after)).all(1)
        for rule in self._solver.rules.rules:
            if rule.kind == "where":
                keeps &= (rule.expression(before) == 1) == (rule.expression(after) == 1)
        return keeps


def _values_around(column: Column, marker: float, step: float, count: int) -> np.ndarray:
    """In rising order, those that the column can have, with at least `count` on each side if it has them."""
    return np.array(column.codes) if column.codes else marker + step * np.arange(-count, count + 1)
