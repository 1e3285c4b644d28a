"""Counts the different values in each level, up to three, exactly and in a way that batches can share."""

from typing import NamedTuple

import numpy as np


class Distinct(NamedTuple):
    """Each is [columns, levels]."""

    lows: np.ndarray  # NaN where a level has no value
    highs: np.ndarray
    has_third: np.ndarray  # bool: a value between those

    @classmethod
    def of_rows(cls, cells: np.ndarray) -> "Distinct":
        return cls(cells, cells, np.zeros(cells.shape, bool))

    @property
    def counts(self) -> np.ndarray:
        return (self.lows <= self.highs).astype(int) + (self.lows < self.highs) + self.has_third

    def merged(self, level: np.ndarray, size: int) -> "Distinct":
        """Into `size` levels, where `level` has the one that each of these joins."""
        lows, highs = np.full((2, len(self.lows), size), np.nan)
        has_third = np.zeros(lows.shape, bool)
        for column, (own_lows, own_highs, own_third) in enumerate(zip(*self, strict=True)):
            np.fmin.at(lows[column], level, own_lows)
            np.fmax.at(highs[column], level, own_highs)
            low, high = lows[column, level], highs[column, level]
            is_between = ((low < own_lows) & (own_lows < high)) | ((low < own_highs) & (own_highs < high))
            has_third[column, level[own_third | is_between]] = True
        return Distinct(lows, highs, has_third)
