"""A group-by's table. A *level* is one combination of values in the columns that the rows are grouped by.

A single row is a level too. So one function, `merged`, serves rows, batches, ranks and updates.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..data.schema import LEAST_ROWS
from .distinct import Distinct

MOST_LEVELS = 1 << 21
_LEAST_VARIANCE = 1e-7  # of a level whose cells differ; half precision can just hold it
_MOST_VARIANCE = 6e4
_MOST_COUNT = 2048  # half precision holds every count up to this
# Levels are graded by their number of cells if those agree, and otherwise by their error over the model's.
GRADE_COUNTS, GRADE_ERRORS = (LEAST_ROWS, 4, 7), (0.03, 0.1, 0.2, 0.35, 0.55, 0.8, 1.2, 2.0)
CONSTANT_GRADES = 1 + len(GRADE_COUNTS)
GRADES = CONSTANT_GRADES + 1 + len(GRADE_ERRORS) + 1  # the last is for levels with too few cells


@dataclass(frozen=True, eq=False)
class Design:
    """Which columns a group-by has. A number is adjusted for its inputs, as in an analysis of covariance."""

    sources: np.ndarray  # int64 [sources] the columns that the rows are grouped by
    targets: np.ndarray  # int64 [targets] those that each level describes
    is_class: np.ndarray  # bool [targets]
    units: np.ndarray  # [targets] the error of the rest of the model: its RMSE, or its rate of wrong classes
    source_is_class: np.ndarray  # bool [sources]
    source_units: np.ndarray  # [sources]
    inputs: np.ndarray  # int64 [inputs] columns
    classes: np.ndarray  # int64 [inputs] the class that each indicates, or -1 for a number
    limits: np.ndarray  # [inputs] of the distance from a level's centre, so that a wild cell cannot rule
    slopes: np.ndarray  # [targets, inputs] within levels
    varying: np.ndarray  # int64 the columns that vary most within levels, and so tell rows from copies

    @property
    def columns(self) -> list[int]:
        """Those that it can predict."""
        return [*self.targets.tolist(), *self.sources.tolist()]

    def subset(self, kept: np.ndarray) -> "Design":
        """With the targets that are `kept`, and the inputs that they use."""
        used = self.slopes[kept].any(0)
        targets = self.targets[kept], self.is_class[kept], self.units[kept]
        inputs = self.inputs[used], self.classes[used], self.limits[used]
        sources = self.source_is_class, self.source_units
        return Design(self.sources, *targets, *sources, *inputs, self.slopes[kept][:, used], self.varying)

    def shifts(self, inputs: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """[targets, rows] from two of [inputs, rows]. A gap in either adds nothing."""
        distances = (inputs - centres).clip(-self.limits[:, None], self.limits[:, None])
        return self.slopes @ np.where(np.isnan(distances), 0, distances)


class Rows(NamedTuple):
    values: np.ndarray  # [rows, columns] in the user's units
    people: np.ndarray  # [columns, rows] a number for each value of the columns that may identify people


class Levels(NamedTuple):
    """All have levels on their last axis."""

    hashes: np.ndarray  # int64 of the sources' values, in rising order once merged
    cells: np.ndarray  # [sources] those values
    rows: np.ndarray  # how many it has; infinite once published
    values: np.ndarray  # [targets] the mean, at the inputs' centres, or the commonest class
    offsets: np.ndarray  # [targets] the adjustment that is withheld from a level whose cells all agree
    counts: np.ndarray  # [targets] of observed cells
    variances: np.ndarray  # [targets] in squared units, or the share of other classes; 0 if all cells agree
    centres: np.ndarray  # [inputs] means, or NaN
    centre_counts: np.ndarray  # [inputs]
    distinct: Distinct | None = None  # in the `varying` columns, then of people; None once published

    def take(self, places: np.ndarray) -> "Levels":
        distinct = self.distinct and Distinct._make(part[:, places] for part in self.distinct)
        return Levels._make([*(np.asarray(part)[..., places] for part in self[:-1]), distinct])

    def agreement(self) -> np.ndarray:
        """[targets] the share of the levels with several cells in which those are all equal."""
        several = self.counts >= LEAST_ROWS
        return (several & (self.variances == 0)).sum(1) / several.sum(1).clip(min=1)

    def errors(self) -> np.ndarray:
        """[targets, levels] what a new cell's is expected to be, in the terms of the `variances`."""
        squares, counts = self.counts * self.variances, self.counts.clip(min=1)
        typical = squares.sum(1, keepdims=True) / self.counts.sum(1, keepdims=True).clip(min=1)
        # With one made-up cell of the typical variance, and the error of the mean itself.
        return (squares + typical) / counts * (1 + 1 / counts)


def hash_sources(values: np.ndarray, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `values` [rows, columns] that show all the sources, and their hashes."""
    cells = values[:, sources] + 0.0  # -0 + 0 is 0
    rows = np.flatnonzero(~np.isnan(cells.sum(1)))
    hashes = np.zeros(len(rows), np.uint64)
    for bits in np.ascontiguousarray(cells[rows].T).view(np.uint64):
        for odd in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            hashes ^= bits
            hashes = (hashes ^ (hashes >> np.uint64(31))) * np.uint64(odd)  # products wrap
    return rows, hashes.view(np.int64)


def encode_inputs(cells: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """`cells` [inputs, rows] with indicators in place of the classes."""
    return np.where((classes[:, None] < 0) | np.isnan(cells), cells, cells == classes[:, None])


def summarise(design: Design, table: Rows) -> Levels:
    values, people = table
    rows, hashes = hash_sources(values, design.sources)
    columns = design.sources, design.targets, design.inputs
    cells, targets, inputs = (values.T[each].take(rows, axis=1) for each in columns)
    inputs, ones = encode_inputs(inputs, design.classes), np.ones(len(rows))
    zeros = np.broadcast_to(0.0, targets.shape)
    own = targets, zeros, ~np.isnan(targets), zeros
    distinct = Distinct.of_rows(np.vstack([values.T[design.varying].take(rows, axis=1), people[:, rows]]))
    return merged(design, [Levels(hashes, cells, ones, *own, inputs, ~np.isnan(inputs), distinct)])


def _joined(parts: list[Levels]) -> Levels:
    arrays = [np.hstack(each) for each in zip(*(part[:-1] for part in parts), strict=True)]
    if not (columns := max(len(part.distinct.lows) if part.distinct else 0 for part in parts)):
        return Levels._make([*arrays, None])
    each = (part.distinct or Distinct.of_rows(np.full((columns, len(part.rows)), np.nan)) for part in parts)
    return Levels._make([*arrays, Distinct._make(map(np.hstack, zip(*each, strict=True)))])


def merged(design: Design, parts: list[Levels]) -> Levels:
    """Beyond MOST_LEVELS, the rarest are dropped."""
    whole = parts[0] if len(parts) == 1 else _joined(parts)
    hashes, level = np.unique(whole.hashes, return_inverse=True)
    size = len(hashes)
    sources = np.empty((len(design.sources), size))
    sources[:, level] = whole.cells

    centres, centre_counts = np.empty((2, len(design.inputs), size))
    for input, (cells, counts) in enumerate(zip(whole.centres, whole.centre_counts, strict=True)):
        centre_counts[input] = np.bincount(level, counts, size)
        total = np.bincount(level, np.where(counts > 0, cells, 0) * counts, size)
        centres[input] = total / np.where(centre_counts[input] > 0, centre_counts[input], np.nan)
    shifts = design.shifts(whole.centres, centres[:, level]) - whole.offsets

    values, offsets, counts, variances = np.zeros((4, len(design.targets), size))
    for target, unit in enumerate(design.units):
        seen = np.flatnonzero(whole.counts[target])
        own = [each[target, seen] for each in (whole.values, whole.counts, whole.variances)]
        if design.is_class[target]:
            values[target], counts[target], variances[target] = _commonest(level[seen], size, own)
        else:
            found = _mean(level[seen], size, own, shifts[target, seen], unit)
            values[target], offsets[target], counts[target], variances[target] = found
    rows = np.bincount(level, whole.rows, size)
    distinct = whole.distinct and whole.distinct.merged(level, size)
    levels = Levels(
        hashes, sources, rows, values, offsets, counts, variances, centres, centre_counts, distinct
    )
    if size <= MOST_LEVELS:
        return levels
    return levels.take(np.sort((-levels.counts.max(0)).argsort(kind="stable")[:MOST_LEVELS]))


def _mean(
    level: np.ndarray, size: int, parts: list[np.ndarray], shifts: np.ndarray, unit: float
) -> tuple[np.ndarray, ...]:
    values, counts, variances = parts
    first = np.zeros(size)
    first[level] = values  # any one of them, which keeps the sums small, and a constant exact
    differs = np.bincount(level, (values != first[level]) | (variances > 0), size) > 0
    count = np.bincount(level, counts, size)
    offsets = (values - first[level] - shifts) / unit
    mean = np.bincount(level, counts * offsets, size) / count.clip(min=1)
    squares = np.bincount(level, counts * (variances + (offsets - mean[level]) ** 2), size)
    variance = (squares / count.clip(min=1)).clip(_LEAST_VARIANCE, _MOST_VARIANCE)
    return first + differs * mean * unit, ~differs * mean * unit, count, differs * variance


def _commonest(level: np.ndarray, size: int, parts: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """A part votes for its own commonest class alone."""
    values, counts, variances = parts
    pairs, pair = np.unique((level << 32) + values.astype(np.int64), return_inverse=True)
    votes, most, winner = np.bincount(pair, counts * (1 - variances)), np.zeros(size), np.zeros(size)
    np.maximum.at(most, pairs >> 32, votes)
    winners = pairs[votes == most[pairs >> 32]]
    winner[winners >> 32] = winners & 0xFFFFFFFF
    count = np.bincount(level, counts, size)
    return winner, count, (count - most) / count.clip(min=1)


def published(design: Design, levels: Levels, bounds: np.ndarray, is_constant: np.ndarray) -> Levels:
    """What a model may keep: nothing from fewer than LEAST_ROWS rows or people, or beyond the `bounds`.

    Rows that agree wherever they are observed count as one.

    One cell is enough of a target that `is_constant` within levels, since all their rows have its value.
    """
    support = np.where(
        design.is_class[:, None], (levels.counts * (1 - levels.variances)).round(), levels.counts
    )
    is_kept = (support >= LEAST_ROWS) | (is_constant[:, None] & (support > 0) & (levels.variances == 0))
    is_kept &= levels.rows >= LEAST_ROWS
    if levels.distinct:
        varying, people = np.split(levels.distinct.counts, [len(design.varying)])
        is_kept &= np.isinf(levels.rows) | ((varying > 1).any(0) & (people >= LEAST_ROWS).all(0))
    is_kept &= levels.values == levels.values.clip(*bounds[:, design.targets, None])
    places = np.flatnonzero(is_kept.any(0))
    levels, is_kept = levels.take(places), is_kept[:, places]
    has_centre = levels.centre_counts >= LEAST_ROWS
    variances = np.where(levels.variances > 0, levels.variances.clip(min=_LEAST_VARIANCE), 0)
    return Levels(
        levels.hashes,
        levels.cells,
        np.full(len(places), np.inf),
        np.where(variances > 0, _rounded(levels.values), levels.values) * is_kept,
        np.broadcast_to(0.0, is_kept.shape),
        (levels.counts * is_kept).clip(max=_MOST_COUNT).astype(np.float32),
        (variances * is_kept).astype(np.float16).astype(np.float32),
        np.where(has_centre, _rounded(levels.centres), np.nan),
        (levels.centre_counts * has_centre).clip(max=_MOST_COUNT).astype(np.float32),
    )


def _rounded(means: np.ndarray) -> np.ndarray:
    """To single precision, which halves a file, in each row where that loses next to nothing."""
    with np.errstate(over="ignore", invalid="ignore"):
        single = means.astype(np.float32)
        loss, span = (np.fmax.reduce(np.abs(means - each), 1, initial=0) for each in (single, means[:, :1]))
    return np.where((loss <= 1e-6 * span)[:, None], single, means)
