"""Columns that never fall over time, as a meter does, or that never rise."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..rules.solver import Problem
from .layout import Layout

Direction = tuple[int, int]  # a column's place in a row, and 1 if it never falls or -1 if it never rises
_ROUNDS = 32  # each passes a limit on from the rules of one row to the next


def limited(problem: Problem, layout: Layout, directions: Sequence[Direction]) -> Problem:
    """A gap lies between its observed neighbours, and between what the rules leave open in other gaps."""
    if not directions:
        return problem
    runs = [_Runs(problem.values, layout, each) for each in directions]
    problem = _within(problem, {each.column: each.ends for each in runs})
    for _ in range(_ROUNDS):
        ends = problem.domains.ends
        narrower = {each.column: each.envelope(*ends[each.column]) for each in runs}
        if all(np.allclose(ends[column], own, rtol=1e-9, atol=0) for column, own in narrower.items()):
            break
        problem = _within(problem, narrower)
    return problem


def in_order(
    raw: np.ndarray,
    problem: Problem,
    layout: Layout,
    directions: Sequence[Direction],
    solve: Callable[[Problem, np.ndarray], np.ndarray],
) -> np.ndarray:
    """Sorts each run of gaps. Where the other rules undo that, a gap gets the one before it as a limit."""
    runs, raw = [_Runs(problem.values, layout, each) for each in directions], raw.copy()
    for each in runs:
        raw[:, each.column] = each.sorted(raw[:, each.column])
    raw = solve(problem, raw)
    for _ in range(_ROUNDS):
        if not any(each.breaks(raw[:, each.column]).any() for each in runs):
            break
        raw = solve(_within(problem, {each.column: each.after(raw[:, each.column]) for each in runs}), raw)
    return raw


def breaks(raw: np.ndarray, problem: Problem, layout: Layout, directions: Sequence[Direction]) -> np.ndarray:
    """bool [rows] whose fill goes the wrong way from an earlier one."""
    flags = np.zeros(len(raw), bool)
    for each in directions:
        flags |= _Runs(problem.values, layout, each).breaks(raw[:, each[0]])
    return flags


def _within(problem: Problem, added: dict[int, np.ndarray]) -> Problem:
    """An earlier limit wins over one that contradicts it."""
    limits = dict(problem.limits)
    for column, ends in added.items():
        old = limits.get(column, ends)
        both = np.stack([np.maximum(old[0], ends[0]), np.minimum(old[1], ends[1])])
        limits[column] = np.where(both[0] <= both[1], both, old)
    return replace(problem, limits=limits)


class _Runs:
    """A column's gaps in the order of time, unless their neighbours break the rule, as at a meter's reset.

    Attributes:
        ends: [2, rows] the observed cells on either side of each.
    """

    def __init__(self, values: np.ndarray, layout: Layout, direction: Direction) -> None:
        (self.column, self._sign), rows = direction, layout.timed_order
        cells, groups = values[rows, self.column], layout.groups[rows]
        places = _neighbours(cells, groups)
        low, high = np.append(cells, np.nan)[places][:: self._sign]
        gaps = np.isnan(cells) & ~(low > high)
        self._rows, self.ends = rows[gaps], np.repeat([[-np.inf], [np.inf]], len(values), axis=1)
        self.ends[:, self._rows] = np.fmax(low, -np.inf)[gaps], np.fmin(high, np.inf)[gaps]
        self._run = (np.diff(np.stack([places[0], groups])[:, gaps], prepend=-2) != 0).any(0).cumsum()

    def sorted(self, cells: np.ndarray) -> np.ndarray:
        result, own = cells.copy(), cells[self._rows]
        result[self._rows] = own[np.lexsort((self._sign * own, self._run))]
        return result

    def envelope(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """[2, rows] in a rising run, no gap is below an earlier one's low or above a later one's high."""
        return np.stack([self._running_max(low, self._sign), -self._running_max(-high, -self._sign)])

    def after(self, cells: np.ndarray) -> np.ndarray:
        """[2, rows] the limits that the earlier `cells` of its run set each gap."""
        ends, before = self.ends.copy(), self._sign * self._running_max(self._sign * cells, 1)
        follows = np.flatnonzero(np.diff(self._run) == 0)
        ends[int(self._sign < 0), self._rows[follows + 1]] = before[self._rows[follows]]
        return np.where(np.isnan(ends), self.ends, ends)

    def breaks(self, cells: np.ndarray) -> np.ndarray:
        (low, high), slack = self.after(cells), 1e-9 * np.abs(cells)
        return (cells < low - slack) | (cells > high + slack)

    def _running_max(self, cells: np.ndarray, step: int) -> np.ndarray:
        """Within each run, forwards or backwards. Ranks let all the runs go in one pass."""
        result, rows, run = cells.copy(), self._rows[::step], step * self._run[::step]
        values, ranks = np.unique(cells[rows], return_inverse=True)
        result[rows] = values[np.maximum.accumulate(ranks + run * len(values)) - run * len(values)]
        return result


def _neighbours(cells: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[2, cells] the places of the observed cells of its group before and after each, or -1."""
    places, seen = np.arange(len(cells)), ~np.isnan(cells)
    before = np.maximum.accumulate(np.where(seen, places, -1))
    after = np.minimum.accumulate(np.where(seen, places, len(cells))[::-1])[::-1]
    both = np.stack([before, np.where(after < len(cells), after, -1)])
    return np.where(groups[both] == groups, both, -1)
