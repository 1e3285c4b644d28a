"""What the solver needs of a rule, and the two forms that `fit` finds: linear relations and implications."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from .operations import Array, Interval, above, below

_FEW_CLAUSES = 12

Cells = Callable[[int], Interval]  # from a column to the intervals of its cells
Narrowed = tuple[Array, dict[int, Interval]]  # where a rule cannot hold; what it asks of each column


class Constraint(Protocol):
    @property
    def columns(self) -> list[int]:
        """Those that it reads, by their places in a row."""

    @property
    def constants(self) -> Sequence[float]:
        """The values at which it may begin or cease to hold."""

    @property
    def repeats(self) -> bool:
        """Whether what it has narrowed is worth narrowing by it again."""

    def broken(self, rows: Array, observed: Array) -> Array:
        """bool [rows]. A gap that leaves it in doubt does not break it."""

    def narrowed(self, cells: Cells, observed: Callable[[int], Array]) -> Narrowed: ...


@dataclass(frozen=True, eq=False)
class Linear:
    """low <= the sum of the columns, each with its sign, <= high. An order is such a sum of two."""

    columns: list[int]
    signs: list[int]
    low: float
    high: float
    constants, repeats = (), False

    def broken(self, rows: Array, observed: Array | None = None) -> Array:
        total = rows[:, self.columns] @ np.array(self.signs, float)
        return (total < self.low) | (total > self.high)

    def can_fix(self, column: int) -> bool:
        """Whether it can leave that column one value, or only ever a range."""
        return bool(np.isfinite(self.high - self.low))

    def determines(self, rows: Array) -> dict[int, Array]:
        """By column, bool [rows] where the other cells leave it one value, give or take rounding."""
        gaps = np.isnan(rows[:, self.columns])
        alone = (gaps.sum(1, keepdims=True) == gaps).T
        return dict(zip(self.columns, alone, strict=True)) if np.isfinite(self.high - self.low) else {}

    def narrowed(self, cells: Cells, observed: Callable[[int], Array]) -> Narrowed:
        ends = [cells(column) for column in self.columns]
        terms = [end if sign > 0 else (-end[1], -end[0]) for end, sign in zip(ends, self.signs, strict=True)]
        lows, highs = (np.array(side) for side in zip(*terms, strict=True))  # [terms, cells]
        least, most = self.low - _others(highs), self.high - _others(lows)
        asked = {
            column: (low, high) if sign > 0 else (-high, -low)
            for column, sign, low, high in zip(self.columns, self.signs, least, most, strict=True)
        }
        return (highs.sum(0) < self.low) | (lows.sum(0) > self.high), asked


def _others(terms: Array) -> Array:
    """For each of `terms` [terms, cells], the sum of the rest. An infinite one could not be taken off."""
    if len(terms) == 2:
        return terms[::-1]
    sums = np.zeros_like(terms)
    sums[1:] += terms[:-1].cumsum(0)
    sums[:-1] += terms[:0:-1].cumsum(0)[::-1]
    return sums


@dataclass(frozen=True, eq=False)
class Implication:
    """In each clause, a source within one interval puts the target within another, or keeps it out of that.

    A functional dependency, such as a code and its label, has a clause for each code.
    """

    columns: list[int]  # the source and the target
    clauses: Array  # [4, clauses] the source's low and high, in rising order and apart, and the target's
    excludes: bool = False

    @property
    def repeats(self) -> bool:
        """A round takes one clause off each end of the source. With many, the search does that sooner."""
        return 1 < self.clauses.shape[1] <= _FEW_CLAUSES

    @property
    def constants(self) -> list[float]:
        return self.clauses.ravel().tolist()

    def broken(self, rows: Array, observed: Array | None = None) -> Array:
        return self.broken_clauses(rows) >= 0

    def broken_clauses(self, rows: Array) -> Array:
        """[rows] the clause that each breaks, or -1."""
        source, target = (rows[:, column] for column in self.columns)
        clause = self._clause_of(source)
        return np.where(self._contradicts(clause, (target, target)), clause, -1)

    def can_fix(self, column: int) -> bool:
        return column == self.columns[1] and not self.excludes and bool(np.equal(*self.clauses[2:]).any())

    def determines(self, rows: Array) -> dict[int, Array]:
        *_, low, high = self._padded[:, self._clause_of(rows[:, self.columns[0]])]
        return {} if self.excludes else {self.columns[1]: low == high}

    def narrowed(self, cells: Cells, observed: Callable[[int], Array]) -> Narrowed:
        source, target = map(cells, self.columns)
        first, last = map(self._clause_of, source)
        # The source leaves a clause at either of its ends, if the target contradicts that.
        leaves_first, leaves_last = self._contradicts(first, target), self._contradicts(last, target)
        source = (
            np.where(leaves_first, above(self._padded[1])[first], -np.inf),
            np.where(leaves_last, below(self._padded[0])[last], np.inf),
        )
        clause = np.where(first == last, first, -1)  # the one that the source is sure to meet
        low, high = self._padded[2][clause], self._padded[3][clause]
        if self.excludes:
            low, high = (
                np.where(low <= target[0], above(high), np.nan),
                np.where(high >= target[1], below(low), np.nan),
            )
        return leaves_first & (first == last), dict(zip(self.columns, (source, (low, high)), strict=True))

    @cached_property
    def _padded(self) -> Array:
        """Clause -1 is all NaN, and so contradicts nothing and asks nothing."""
        return np.pad(self.clauses, ((0, 0), (0, 1)), constant_values=np.nan)

    def _clause_of(self, source: Array) -> Array:
        clause = np.searchsorted(self.clauses[0], source, "right") - 1
        return np.where(source <= self._padded[1][clause], clause, -1)

    def _contradicts(self, clause: Array, target: Interval) -> Array:
        low, high = self._padded[2][clause], self._padded[3][clause]
        if self.excludes:
            return (low <= target[0]) & (target[1] <= high)
        return (target[1] < low) | (target[0] > high)


Found = Linear | Implication
