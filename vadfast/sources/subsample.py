"""The few rows that make what is inferred from a sample true of the whole table."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..data.schema import MOST_CATEGORIES

_ENOUGH_CELLS = 256


class ForcedRows:
    """Sees one column a stretch at a time, in order. `start` is the row at which a stretch begins."""

    def __init__(self, enough: int) -> None:
        self._enough, self._observed = enough, 0
        self._early: list[int] = []
        self._low, self._high = np.inf, -np.inf
        self._facts: dict[Hashable, int] = {}
        self._categories: dict[Any, int] = {}

    def first(self, fact: Hashable, start: int, flags: Callable[[], np.ndarray]) -> None:
        """Keep the first row that `flags` marks."""
        if fact not in self._facts and (marked := flags()).any():
            self._facts[fact] = start + int(marked.argmax())

    def count(self, start: int, observed: np.ndarray) -> None:
        self._observed += int(np.count_nonzero(observed))
        if lacking := self._enough - len(self._early):
            self._early += (start + np.flatnonzero(observed)[:lacking]).tolist()

    def numbers(self, start: int, values: np.ndarray) -> None:
        """`values` are floats, with NaN in the gaps. An infinite one is kept as the least or the greatest."""
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        if low < self._low:
            self._low, self._facts["low"] = low, start + int((values == low).argmax())
        if high > self._high:
            self._high, self._facts["high"] = high, start + int((values == high).argmax())
        self.first("fraction", start, lambda: np.floor(values) < values)

    @property
    def wants_categories(self) -> bool:
        return len(self._categories) <= MOST_CATEGORIES

    def categories(
        self, start: int, codes: np.ndarray, labels: Callable[[np.ndarray], Sequence[Any]] = list
    ) -> None:
        """`codes` are floats, with NaN in the gaps. `labels` makes them comparable between stretches."""
        rows = np.flatnonzero(~np.isnan(codes))
        found, firsts = np.unique(codes[rows], return_index=True)
        earliest = firsts.argsort()[: MOST_CATEGORIES + 1]
        for label, row in zip(labels(found[earliest]), rows[firsts[earliest]].tolist(), strict=True):
            if self.wants_categories:
                self._categories.setdefault(label, start + row)

    def rows(self, share: float) -> list[int]:
        """Those to add to a sample that holds this share of the table."""
        sparse = self._observed * share < self._enough
        return [*self._facts.values(), *self._categories.values(), *(self._early if sparse else ())]


class Sampler:
    """Picks `size` rows at random, and the witnesses of each column."""

    def __init__(self, rows: int, columns: int, size: int, random: np.random.Generator) -> None:
        self.even = np.sort(random.choice(rows, size, replace=False, shuffle=False))
        # However many columns are sparse, their cells add at most half as many rows again.
        self.forced = [ForcedRows(min(_ENOUGH_CELLS, size // 2 // columns)) for _ in range(columns)]
        self._share = size / rows

    def forced_rows(self) -> np.ndarray:
        """The rows that have been found so far. A later stretch may replace some, but adds no earlier one."""
        return np.unique(np.array([row for each in self.forced for row in each.rows(self._share)], int))

    def positions(self) -> np.ndarray:
        return np.union1d(self.even, self.forced_rows())
