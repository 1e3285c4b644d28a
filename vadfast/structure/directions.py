"""Finds the columns that never fall over time, or that never rise."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..rules.finding.chance import least_evidence
from .layout import Layout
from .monotone import Direction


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
