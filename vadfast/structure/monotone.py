"""Columns that never fall over time, as a meter does, or that never rise."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..rules.finding.chance import least_evidence
from .layout import Layout

Direction = tuple[int, int]  # a column's place in a row, and 1 if it never falls or -1 if it never rises


def count_steps(runs: Iterable[tuple[np.ndarray, Layout]], columns: Sequence[int]) -> np.ndarray:
    """[2, columns] the rises and the falls from one observed cell of a group to the next."""
    counts = np.zeros((2, len(columns)), int)
    for values, layout in runs:
        rows = layout.timed_order
        for own, column in zip(counts.T, columns, strict=True):
            seen = rows[~np.isnan(values[rows, column])]
            steps = np.diff(values[seen, column])[np.diff(layout.groups[seen]) == 0]
            own += (steps > 0).sum(), (steps < 0).sum()
    return counts


def find_directions(counts: np.ndarray, columns: Sequence[int]) -> tuple[Direction, ...]:
    """By chance, each step would go either way."""
    least = 3 * least_evidence(2 * len(columns)) / np.log(2)
    steps = zip(columns, *counts.tolist(), strict=True)
    return tuple((c, 1 if up else -1) for c, up, down in steps if min(up, down) == 0 and up + down >= least)


def unbroken(directions: Sequence[Direction], counts: np.ndarray) -> tuple[Direction, ...]:
    return tuple(each for each, own in zip(directions, counts.T, strict=True) if not own[int(each[1] > 0)])


def _neighbours(cells: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[2, cells] the places of the observed cells of its group before and after each, or -1."""
    places, seen = np.arange(len(cells)), ~np.isnan(cells)
    before = np.maximum.accumulate(np.where(seen, places, -1))
    after = np.minimum.accumulate(np.where(seen, places, len(cells))[::-1])[::-1]
    both = np.stack([before, np.where(after < len(cells), after, -1)])
    return np.where(groups[both] == groups, both, -1)


def limits_between(values: np.ndarray, layout: Layout, direction: Direction) -> np.ndarray:
    """[2, rows] a gap lies between its neighbours, unless those break the rule, as at a meter's reset."""
    (column, sign), rows = direction, layout.timed_order
    cells = values[rows, column]
    low, high = np.append(cells, np.nan)[_neighbours(cells, layout.groups[rows])][::sign]
    is_sound, ends = np.isnan(cells) & ~(low > high), np.repeat([[-np.inf], [np.inf]], len(values), axis=1)
    ends[:, rows[is_sound]] = np.fmax(low, -np.inf)[is_sound], np.fmin(high, np.inf)[is_sound]
    return ends


def sorted_runs(filled: np.ndarray, values: np.ndarray, layout: Layout, direction: Direction) -> np.ndarray:
    """[rows] the column, with the fills of each run of gaps put in order."""
    (column, sign), rows = direction, layout.timed_order
    cells, groups, result = values[rows, column], layout.groups[rows], filled[:, column].copy()
    low, high = np.append(cells, np.nan)[places := _neighbours(cells, groups)][::sign]
    gaps = np.isnan(cells) & ~(low > high)
    own = result[rows[gaps]]
    result[rows[gaps]] = own[np.lexsort((sign * own, places[0, gaps], groups[gaps]))]
    return result
