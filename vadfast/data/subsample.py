"""Picks the subsample of a large table.

Besides a random sample, it has forced rows: those with each column's extremes, categories and first fraction,
and the cells of a sparse column. With them, the schema and range of the subsample are those of the table.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from .schema import MOST_CATEGORIES

_ENOUGH_CELLS = 256
_SAS_ZERO = 2.0**-260  # 5.4e-79, which pandas.read_sas makes of a 0 in a transport file


def have_fractions(values: np.ndarray) -> np.ndarray:
    fractions = np.floor(values) < values
    return fractions & (np.abs(values) != _SAS_ZERO) if values.dtype == np.float64 else fractions


class ForcedRows:
    """Sees one column a batch at a time, in order. `start` is the row at which a batch begins."""

    def __init__(self, kind: str | None, enough: int) -> None:
        self.kind, self._enough, self._observed = kind, enough, 0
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
        self.first("fraction", start, lambda: have_fractions(values))

    @property
    def wants_categories(self) -> bool:
        return len(self._categories) <= MOST_CATEGORIES

    def categories(
        self, start: int, codes: np.ndarray, labels: Callable[[np.ndarray], Sequence[Any]] = list
    ) -> None:
        """`codes` are floats, with NaN in the gaps. `labels` makes them comparable between batches."""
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
    """Picks `size` rows at random, and adds the forced rows of each column that may be modelled.

    Attributes:
        forced: By the column's place. A source shows each its column before it asks for `picks`.
    """

    def __init__(
        self, rows: int, kinds: Sequence[str | None], size: int, random: "np.random.Generator"
    ) -> None:
        self._even = np.sort(random.choice(rows, size, replace=False, shuffle=False))
        self._share = size / rows
        # However many columns are sparse, their cells add at most half as many rows again.
        enough = min(_ENOUGH_CELLS, size // 2 // len(kinds))
        self.forced = {
            place: ForcedRows(kind, enough) for place, kind in enumerate(kinds) if kind != "passthrough"
        }

    def picks(self, among: range | np.ndarray) -> np.ndarray:
        """The sorted picks from a batch of rows. A later batch may replace some of them, but adds none."""
        forced = np.array([row for each in self.forced.values() for row in each.rows(self._share)], int)
        picks = np.concatenate([self._even, forced])
        return np.unique(picks[(among[0] <= picks) & (picks <= among[-1])])
