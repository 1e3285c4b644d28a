"""Which rows belong together, and in what order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Layout:
    """Rows of one group and one time share a state. States are in the order of their groups, and then times.

    Attributes:
        levels: `[levels, rows]` whole numbers, with the outermost groups first. A group's number is unique in
            all the outer groups. All are 0 in a single series.
        times: `[rows]`, with NaN where a row has none. All are 0 if there is no time.
        clock: `[rows]` the same, by the local clock.
    """

    levels: np.ndarray
    times: np.ndarray
    clock: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Layout":
        return Layout(self.levels[:, rows], self.times[rows], self.clock[rows])

    @property
    def groups(self) -> np.ndarray:
        """The innermost ones."""
        return self.levels[-1]

    @cached_property
    def outer(self) -> list["Layout"]:
        """For each level, the layout that has no groups within it."""
        return [
            *(Layout(self.levels[:count], self.times, self.clock) for count in range(1, len(self.levels))),
            self,
        ]

    @cached_property
    def order(self) -> np.ndarray:
        return np.lexsort((self.times, *self.levels[::-1]))

    @cached_property
    def timed_order(self) -> np.ndarray:
        """Without the rows that have no time."""
        return self.order[~np.isnan(self.times[self.order])]

    @cached_property
    def _opens_state(self) -> np.ndarray:
        groups, times = self.groups[self.order], self.times[self.order]
        return np.append(True, (groups[1:] != groups[:-1]) | (times[1:] != times[:-1]))

    @cached_property
    def states(self) -> np.ndarray:
        """[rows] each one's."""
        return (self._opens_state.cumsum() - 1)[self.order.argsort()]

    @cached_property
    def first_rows(self) -> np.ndarray:
        """[states]"""
        return self.order[self._opens_state]

    @cached_property
    def follows(self) -> np.ndarray:
        """bool [states] where the one before is of the same innermost group."""
        return self.follows_within[-1]

    @cached_property
    def follows_within(self) -> np.ndarray:
        """bool [levels, states] likewise, for each level."""
        return np.diff(self.levels[:, self.first_rows], prepend=-1) == 0

    @cached_property
    def usual_step(self) -> float:
        steps = self.steps[np.isfinite(self.steps)]
        return float(np.median(steps)) if len(steps) else np.inf

    @cached_property
    def steps(self) -> np.ndarray:
        """[states] the time since the one before, which is infinite at a group's start or if unknown."""
        steps = np.diff(self.times[self.first_rows], prepend=np.nan)
        return np.where(self.follows & (steps > 0), steps, np.inf)

    @cached_property
    def members(self) -> np.ndarray:
        """[rows] each one's group, numbered from 0."""
        return np.unique(self.groups, return_inverse=True)[1]

    def parts(self, rows: int) -> Iterator[np.ndarray]:
        """Whole outermost groups, about this many rows at a time."""
        starts = np.flatnonzero(np.diff(self.levels[0, self.order], prepend=-1))
        cuts = starts[np.unique(starts // rows, return_index=True)[1]]
        return map(np.sort, np.split(self.order, cuts[1:]))

    def first_in_group(self, cells: np.ndarray) -> np.ndarray:
        """For each of `cells` [rows, columns], the first of its group that is not NaN, or else NaN."""
        rows, columns = cells.shape
        first = np.full((self.members.max() + 1, columns), rows)
        np.minimum.at(first, self.members, np.where(np.isnan(cells), rows, np.arange(rows)[:, None]))
        return np.take_along_axis(np.vstack([cells, np.full(columns, np.nan)]), first[self.members], 0)

    def best_in_group(self, cells: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """As `first_in_group`, of the cells with their group's highest score."""
        scores, best = np.fmax(scores, -np.inf), np.full(scores.shape, -np.inf)
        np.maximum.at(best, self.members, scores)
        return self.first_in_group(np.where(scores == best[self.members], cells, np.nan))

    def after_last(self, is_observed: np.ndarray) -> np.ndarray:
        """bool [rows, columns] where a row's group has no observed cell at that time or later."""
        members, times = self.members, np.nan_to_num(self.times, nan=-np.inf)[:, None]
        last = np.full((members.max() + 1, is_observed.shape[1]), -np.inf)
        np.maximum.at(last, members, np.where(is_observed, times, -np.inf))
        return times > last[members]

    def typical_in_group(self, rows: np.ndarray, columns: Sequence[int], numeric: int) -> np.ndarray:
        """In these columns, each group takes the median of its cells, or their commonest class."""
        rows, members = rows.copy(), self.members
        sizes = np.bincount(members)
        starts = sizes.cumsum(0) - sizes
        for column in columns:
            cells = key = rows[:, column]
            if column >= numeric:
                pairs = members * (1 + int(cells.max())) + cells.astype(int)
                _, which, counts = np.unique(pairs, return_inverse=True, return_counts=True)
                key = -counts[which]
            order = np.lexsort((key, members))
            rows[:, column] = cells[order[starts + (sizes // 2) * (column < numeric)]][members]
        return rows


def runs_of_whole_groups(groups: np.ndarray, rows: int) -> list[slice]:
    """Cuts a table about every so many `rows`, at places where no group has rows on both sides."""
    last = np.zeros(groups.max() + 1, np.int64)
    np.maximum.at(last, groups, np.arange(len(groups)))
    stops = 1 + np.flatnonzero(np.maximum.accumulate(last[groups]) == np.arange(len(groups)))
    starts = np.append(0, stops[:-1])
    cuts = starts[np.unique(starts // rows, return_index=True)[1]].tolist()
    return [slice(*ends) for ends in zip(cuts, [*cuts[1:], len(groups)], strict=True)]
