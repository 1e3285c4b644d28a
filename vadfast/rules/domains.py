"""The interval that each cell can still lie in, and how constraints narrow those in turn."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .constraints import Constraint
from .operations import Array, Interval

_ROUNDS = 64  # over the constraints; a chain of orders may need one for each link
_PROGRESS = 0.01  # of an interval's width; less than that is not worth another round
_NARROW = 1e-8  # of a column's spread; such an interval is one value, give or take rounding


@dataclass(frozen=True, eq=False)
class Axis:
    """The values that a column can take, whatever the rest of its row."""

    low: float
    high: float
    spread: float = 1.0
    spacing: float = 0.0  # they are multiples of this, unless it is 0
    levels: Array | None = None  # all of them, if they are few and uneven

    def inward(self, low: Array, high: Array) -> Interval:
        """To the first and last of its values in an interval."""
        if self.levels is not None:
            levels = np.concatenate([[-np.inf], self.levels, [np.inf]])
            return levels[np.searchsorted(levels, low)], levels[np.searchsorted(levels, high, "right") - 1]
        if not self.spacing:
            return low, high
        first, last = low / self.spacing, high / self.spacing
        first, last = first * (1 - 1e-13 * np.sign(first)), last * (1 + 1e-13 * np.sign(last))
        return np.ceil(first) * self.spacing + 0.0, np.floor(last) * self.spacing + 0.0

    def nearest(self, values: Array) -> Array:
        if self.levels is not None:
            return self.levels[np.searchsorted((self.levels[1:] + self.levels[:-1]) / 2, values)] + 0 * values
        values = values.clip(self.low, self.high)
        return np.rint(values / self.spacing) * self.spacing + 0.0 if self.spacing else values

    def only_value(self, low: Array, high: Array) -> Array:
        """NaN where an interval has room for several. A narrow one gives a short decimal, as 4.5 or 0."""
        width, middle = high - low, low / 2 + high / 2
        result = np.where(width == 0, low, np.nan)
        if len(narrow := np.flatnonzero((width > 0) & (width <= _NARROW * self.spread))):
            scale = 10 ** np.ceil(1 - np.log10(width[narrow]))
            short = np.fmax(np.fmin(np.rint(middle[narrow] * scale) / scale, high[narrow]), low[narrow])
            result[narrow] = np.where((low[narrow] <= 0) & (high[narrow] >= 0), 0, short)
        return result


@dataclass(frozen=True, eq=False)
class Network:
    constraints: Sequence[Constraint]  # in order of their priority
    axes: Mapping[int, Axis]  # of every column that is to be narrowed

    @cached_property
    def readers(self) -> dict[int, list[int]]:
        """By column, the constraints that read it."""
        readers: dict[int, list[int]] = {column: [] for column in self.axes}
        for index, constraint in enumerate(self.constraints):
            for column in constraint.columns:
                readers[column].append(index)
        return readers


@dataclass(frozen=True, eq=False)
class Domains:
    """It has so many `copies` of each row, one after another. A copy of a row is called a case."""

    network: Network
    ends: dict[int, Array]  # by column, [2, cases] the lows and highs
    observed: Array  # bool [rows, columns]
    active: Array  # bool [constraints, rows]; one that a row cannot meet is off
    copies: int = 1

    def take(self, rows: Array | slice, copies: int = 1) -> "Domains":
        ends = {column: each[:, rows].repeat(copies, 1) for column, each in self.ends.items()}
        return replace(
            self, ends=ends, observed=self.observed[rows], active=self.active[:, rows], copies=copies
        )

    def settle(self) -> None:
        """Narrows all rows, by the first constraints first. One that can no longer hold gives way."""
        for index, constraint in enumerate(self.network.constraints):
            self.active[index] &= ~self.observed[:, constraint.columns].all(1)
        rows = np.arange(len(self.observed))
        while len(rows):  # a row starts again without what gave way, which may have narrowed it already
            trial, before = Trial(self, rows), self.active[:, rows]
            trial.waiting.update(enumerate(before.copy()))
            trial.propagate(gives_way=True)
            trial.failed = (self.active[:, rows] != before).any(0)
            trial.commit()
            rows = rows[trial.failed]

    def fix(self, cases: Array, values: Mapping[int, Array]) -> Array:
        """Gives columns these values, in the cases where the constraints allow that. NaN leaves a cell free.

        Returns those cases, as flags.
        """
        trial = self.tried(cases, values)
        trial.commit()
        return ~trial.failed

    def tried(self, cases: Array, values: Mapping[int, Array]) -> "Trial":
        trial, everywhere = Trial(self, cases), np.arange(len(cases))
        for column, value in values.items():
            low, high = trial.ends(column)
            trial.failed |= (value < low) | (value > high)
            trial.update(column, everywhere, np.fmax(value, low), np.fmin(value, high))
        trial.propagate(gives_way=False)
        return trial

    def determined(self, rows: Array, columns: Iterable[int]) -> Array:
        """The rows with those gaps of these columns filled that have one value left."""
        rows = rows.copy()
        for column in columns:
            if len(gaps := np.flatnonzero(np.isnan(rows[:, column]))):
                with np.errstate(all="ignore"):
                    rows[gaps, column] = self.network.axes[column].only_value(*self.ends[column][:, gaps])
        return rows


class Trial:
    """Narrows its own copy of some cases, which may repeat."""

    def __init__(self, domains: Domains, cases: Array) -> None:
        self._domains, self._cases, self._rows = domains, cases, cases // domains.copies
        self._ends: dict[int, Array] = {}
        self._changed: set[int] = set()
        self.waiting: dict[int, Array] = {}  # by constraint, the cases that it has yet to narrow
        self.failed = np.zeros(len(cases), bool)

    def ends(self, column: int) -> Array:
        if column not in self._ends:
            self._ends[column] = self._domains.ends[column].take(self._cases, axis=1)
        return self._ends[column]

    def update(self, column: int, at: Array, low: Array, high: Array, cause: int | None = None) -> None:
        """`cause` is the constraint that narrowed it."""
        ends = self.ends(column)
        old_low, old_high = ends.take(at, axis=1)
        is_changed = (low != old_low) | (high != old_high)
        if not is_changed.any():
            return
        ends[0, at], ends[1, at] = low, high
        self._changed.add(column)
        with np.errstate(invalid="ignore"):
            is_slight = (high - low > (1 - _PROGRESS) * (old_high - old_low)) & np.isfinite(high - low)
        network = self._domains.network
        for index in network.readers[column]:
            if index == cause and not network.constraints[index].repeats:
                continue
            if index not in self.waiting:
                self.waiting[index] = np.zeros(len(self._cases), bool)
            self.waiting[index][at[is_changed & ~is_slight]] = True

    def propagate(self, gives_way: bool) -> None:
        for _ in range(_ROUNDS):
            for index in sorted(self.waiting):
                at = np.flatnonzero(self.waiting.pop(index) & ~self.failed)
                if len(at := at[self._domains.active[index][self._rows[at]]]):
                    with np.errstate(all="ignore"):
                        self._revise(index, at, gives_way)

    def commit(self) -> None:
        kept = np.flatnonzero(~self.failed)
        for column in self._changed:
            for side, own in zip(self._domains.ends[column], self._ends[column], strict=True):
                side[self._cases[kept]] = own[kept]

    def _revise(self, index: int, at: Array, gives_way: bool) -> None:
        network = self._domains.network
        old = {column: self.ends(column).take(at, axis=1) for column in network.constraints[index].columns}
        fails, asked = network.constraints[index].narrowed(
            lambda column: (old[column][0], old[column][1]),
            lambda column: self._domains.observed[self._rows[at], column],
        )
        fails, new = fails | np.zeros(len(at), bool), {}
        for column, (low, high) in asked.items():
            # What is asked may miss an interval by a rounding error, so it only moves the ends within that.
            least, most = old[column]
            low = np.minimum(np.fmax(low, least), most)
            high = np.maximum(np.fmin(high, most), low)
            if len(cut := np.flatnonzero((low > least) | (high < most))):
                low, high = network.axes[column].inward(low[cut], high[cut])
                fails[cut] |= (low > high) | (low == np.inf) | (high == -np.inf)
                new[column] = cut, low, high
        for column, (cut, low, high) in new.items():
            kept = ~fails[cut]
            self.update(column, at[cut[kept]], low[kept], high[kept], index)
        if gives_way:
            self._domains.active[index, self._rows[at[fails]]] = False
        else:
            self.failed[at[fails]] = True
