"""Finds the classes of one column that limit another: to one value, to a range, or to some of its classes.

A category has its own classes. A number has one for each value if it has few, or for its least value and for
the rest if that value is common, as 0 often is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...data.schema import CATEGORICAL, Column
from ...data.values.normal import ndtr, ndtri
from ..constraints import Implication
from ..operations import Array, above
from .chance import (
    autocorrelation,
    chance_below,
    design_effect,
    latent_correlation,
    least_evidence,
    neighbours_among,
    normal_scores,
)
from .edges import edge_between

_FEW_VALUES, _MOST_CLASSES = 12, 32  # of a number that has classes; of a category whose classes are ruled out
_LEAST_CLASS_ROWS, _LEAST_TELLING_ROWS, _LEAST_MASS = 5, 20, 0.05
_WORK, _LEAST_ROWS = 5e7, 256  # cells compared
_MOST_PAIRS, _PAIRS_EACH = 512, 4  # that are tested: in all, and for each column
_MOST_SOURCES = 4  # for one column
_COPY, _MOST_EXPLAINED = 0.97, 0.8  # latent correlations
_EDGE_CELLS, _THINNING = 32, 0.4  # their first quarter takes 0.25 of their span at an edge, and 0.6 in a tail
# A normal expects only 4% of a flat class beyond each edge. With this factor, half as many rows show one.
_FLAT = 2.5
_NODES = (np.arange(16) + 0.5) / 16  # quantiles within a class


@dataclass(frozen=True, eq=False)
class _Table:
    x: Array  # [rows, columns]
    columns: Sequence[Column]
    sequences: Sequence[Array]

    @cached_property
    def is_category(self) -> list[bool]:
        return [each.kind in CATEGORICAL for each in self.columns]

    @cached_property
    def classes(self) -> dict[int, tuple[Array, Array]]:
        """By column, [2, classes] the interval of each, and [rows] each row's class or -1."""
        found = {}
        for column, cells in enumerate(self.x.T):
            seen = ~np.isnan(cells)
            values, counts = np.unique(cells[seen], return_counts=True)
            if len(values) < 2:
                continue
            if self.is_category[column] or len(values) <= _FEW_VALUES:
                ends = np.stack([values, values])
            elif counts[0] >= max(_LEAST_MASS * counts.sum(), 2 * counts[1]):
                ends = np.array([[values[0], above(values[0])], [values[0], np.inf]])
            else:
                continue
            classes = np.full(len(cells), -1)
            classes[seen] = ends[0].searchsorted(cells[seen], "right") - 1
            found[column] = ends, classes
        return found

    def targets(self, rows: int) -> tuple[Array, Array]:
        """float32 [rows, targets] and each one's column. A category also has an indicator for each class."""
        parts, owners = [], []
        for column, cells in enumerate(self.x[:rows].T):
            count = len(self.columns[column].categories)
            own = [cells == code for code in range(count * (2 < count <= _MOST_CLASSES))]
            for each in (cells, *own):
                parts.append(np.full(rows, np.nan, np.float32))
                seen = ~np.isnan(cells)
                parts[-1][seen] = _shares(each[seen])
                owners.append(column)
        return np.stack(parts, axis=1), np.array(owners)

    @cached_property
    def scores(self) -> Array:
        """[rows, columns] normal scores, over their variance, so that their covariances are about latent."""
        scores = np.full(
            (min(len(self.x), int(_WORK) // 64 // self.x.shape[1] + _LEAST_ROWS), self.x.shape[1]), np.nan
        )
        for own, cells in zip(scores.T, self.x[: len(scores)].T, strict=True):
            if (seen := ~np.isnan(cells)).any():
                own[seen] = normal_scores(cells[seen])
                own /= own[seen].var() + 1e-3
        return scores

    def explained(self, a: Array, b: Array, rows: Array) -> float:
        """The most that a third column explains of the latent correlation of these rows' scores."""
        kept = rows < len(self.scores)
        others = self.scores[rows[kept]]
        counts = (~np.isnan(others)).sum(0).clip(min=_LEAST_TELLING_ROWS)
        ra, rb = (np.nan_to_num(others).T @ each[kept] / (each.var() * counts) for each in (a, b))
        products = np.where(np.maximum(np.abs(ra), np.abs(rb)) < _COPY, ra * rb, 0)
        return float(np.clip(products.max(), 0, _MOST_EXPLAINED))


def find_implications(
    x: Array, columns: Sequence[Column], sequences: Sequence[Array], related: set[frozenset[int]]
) -> list[Implication]:
    """Pairs that are `related` have a rule already."""
    table = _Table(x, columns, sequences)
    if not table.classes:
        return []
    least = least_evidence(sum(ends.shape[1] for ends, _ in table.classes.values()) * len(columns))
    pairs = [pair for pair in _promising(table, least) if frozenset(pair) not in related]
    found, sources = [], np.zeros(len(columns), int)
    for source, target in pairs[: min(_MOST_PAIRS, _PAIRS_EACH * (len(columns) + 8))]:
        if sources[target] < _MOST_SOURCES and (rules := _Pair(table, source, target).rules(least)):
            found += rules
            sources[target] += 1
    for rule in sorted(found, key=lambda rule: (not rule.excludes, rule.clauses.shape[1])):
        if not _adds(rule, [each for each in found if each.columns == rule.columns[::-1]], x):
            found.remove(rule)
    return found


def _adds(rule: Implication, others: list[Implication], x: Array) -> bool:
    """Whether it forbids a pair of cells that the others do not, or fills gaps as a functional dependency."""
    if not others or (rule.clauses.shape[1] > 1 and not rule.excludes):
        return True
    source, target = (np.unique(x[:, column]) for column in rule.columns)
    source, target = (each[:: len(each) // _LEAST_ROWS + 1] for each in (source, target))
    pairs = np.stack(np.meshgrid(source, target), axis=2).reshape(-1, 2)
    own, *theirs = (
        replace(each, columns=[rule.columns.index(column) for column in each.columns]).broken(pairs)
        for each in (rule, *others)
    )
    return bool((own & ~np.any(theirs, axis=0)).any())


def _shares(cells: Array) -> Array:
    """Of the cells that lie below each, with half of those that are tied with it."""
    ordered = np.sort(cells)
    return (ordered.searchsorted(cells) + ordered.searchsorted(cells, "right")) / max(2 * len(cells), 1)


def _promising(table: _Table, least: float) -> list[tuple[int, int]]:
    """The pairs in which a class leaves an end of the target empty, with the most telling first."""
    rows = min(len(table.x), max(int(_WORK / (len(table.classes) * len(table.columns))), _LEAST_ROWS))
    shares, owners = table.targets(rows)
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    is_seen = ~np.isnan(shares)
    # [rows, 2, targets] so that one maximum finds both ends. A gap is below every cell.
    signed = np.where(is_seen[:, None], np.stack([1 - shares, shares], axis=1), -1)
    seen, evidence = is_seen.astype(np.float32), np.zeros((len(table.columns),) * 2)
    for source, (_, classes) in table.classes.items():
        order = np.flatnonzero(classes[:rows] >= 0)
        is_member = classes[order] == np.flatnonzero(np.bincount(classes[order]))[:, None]  # [classes, rows]
        if len(is_member) < 2:
            continue
        ends = np.array([signed[order[each]].max(0) for each in is_member])  # [classes, 2, targets]
        empty = (ends.max(0) - ends).sum(1)
        counts = is_member.astype(np.float32) @ seen[order]
        # By chance, a class leaves about one row's share empty at each end.
        surprise = np.maximum(counts * empty - 2, 0).sum(0) * len(table.x) / rows
        evidence[source] = np.maximum.reduceat(surprise, starts)
    np.fill_diagonal(evidence, 0)
    pairs = np.argwhere(evidence >= least / 4)
    return list(map(tuple, pairs[(-evidence[*pairs.T]).argsort(kind="stable")].tolist()))


class _Pair:
    """A source and a target, in the rows that show both."""

    def __init__(self, table: _Table, source: int, target: int) -> None:
        self._table, self._columns, (ends, classes) = table, [source, target], table.classes[source]
        self._rows = np.flatnonzero((classes >= 0) & ~np.isnan(table.x[:, target]))
        used, self._class, self._sizes = np.unique(
            classes[self._rows], return_inverse=True, return_counts=True
        )
        self._ends, self._cells = ends[:, used], table.x[self._rows, target]
        self._values, self._value = np.unique(self._cells, return_inverse=True)
        # [classes] the first and the last of the target's values in each
        self._first, self._last = np.full(len(used), len(self._values)), np.full(len(used), -1)
        np.minimum.at(self._first, self._class, self._value)
        np.maximum.at(self._last, self._class, self._value)

    def rules(self, least: float) -> list[Implication]:
        if len(self._sizes) < 2 or len(self._values) < 2:
            return []
        is_single = self._functional(self._first == self._last, self._first)
        find = self._of_category if self._table.is_category[self._columns[1]] else self._of_number
        # Most pairs have no rule, and the design effect could only ask for more evidence.
        if next(find(is_single, least), None) is None:
            return []
        return list(find(is_single, least * design_effect(max(map(self._likeness, self._table.sequences)))))

    def _likeness(self, sequence: Array) -> float:
        """The source's autocorrelation, which is Cohen's kappa, times the target's within a class."""
        neighbours = neighbours_among(self._rows, sequence)
        is_same = np.equal(*self._class[neighbours])
        by_chance = (self._sizes**2).sum() / len(self._rows) ** 2
        return (
            (is_same.mean() - by_chance)
            / (1 - by_chance)
            * autocorrelation(self._residuals, neighbours[:, is_same])
        )

    @cached_property
    def _residuals(self) -> Array:
        """[rows, scores or indicators] of the target, about their means in each class."""
        if self._table.is_category[self._columns[1]]:
            own = 1.0 * (self._value[:, None] == np.arange(min(len(self._values), _MOST_CLASSES)))
        else:
            own = normal_scores(self._value)[:, None]
        means = np.array([np.bincount(self._class, each) / self._sizes for each in own.T]).T
        return (own - means[self._class]).round(9)

    def _functional(self, holds: Array, results: Array) -> Array:
        """bool [classes] those that `hold`, if together they make a functional dependency."""
        holds = holds & (self._sizes >= _LEAST_CLASS_ROWS)
        if not holds.any():
            return holds
        # Rows with the commonest result tell little, since they may agree by chance.
        telling = (
            self._sizes[holds].sum() - np.bincount(results[holds], self._sizes[holds], minlength=1).max()
        )
        return holds & (telling >= max(_LEAST_TELLING_ROWS, 2 * self._sizes[~holds].sum()))

    def _of_category(self, is_single: Array, least: float) -> Iterator[Implication]:
        excluded = np.zeros((len(self._sizes), 0), bool)
        if len(self._values) <= _MOST_CLASSES and not is_single.all():
            counts = np.zeros((len(self._sizes), len(self._values)))
            np.add.at(counts, (self._class, self._value), 1)
            places = _places_of_classes(counts)
            edges = np.append(0, counts.sum(0)[places.argsort()].cumsum()) / counts.sum()
            expected = np.diff(self._expected_below(places[self._value], edges[None]))[:, places]
            expected = np.minimum(expected, np.outer(self._sizes, counts.sum(0)) / counts.sum()) * (
                counts == 0
            )
            is_single = is_single | ((self._first == self._last) & (expected.sum(1) >= least))
            excluded = (expected >= least) & ~is_single[:, None]
        if is_single.any():
            yield self._rule(is_single, self._values[self._first], self._values[self._first])
        for value in np.flatnonzero(excluded.any(0)):
            code = np.full(len(excluded), self._values[value])
            yield self._rule(excluded[:, value], code, code, excludes=True)

    def _of_number(self, is_single: Array, least: float) -> Iterator[Implication]:
        values, first, last = self._values, self._first, self._last
        is_apart = self._functional(_apart(first, last), np.arange(len(first)))
        is_edge = self._are_edges(least)
        for side, each in np.argwhere(is_edge):
            is_edge[side, each] = _is_abrupt(self._value * (1 - 2 * side), self._class == each)
        has_low, has_high = is_edge | is_single | is_apart
        if not (has_low | has_high).any():
            return
        is_single = (first == last) & (has_low | has_high)
        # [2, classes] the greatest value that the lower side of each end can have, and the least of the upper
        padded, column = np.r_[-np.inf, values, np.inf], self._table.columns[self._columns[1]]
        starts, stops = (
            np.array([edge_between(padded[i], padded[i + 1], column) for i in each]).T
            for each in (first, last + 1)
        )
        has_classes = self._columns[1] in self._table.classes  # so that it is a source in its own turn
        if (
            is_apart.any()
            and self._table.is_category[self._columns[0]]
            and not (has_classes and is_single.all())
        ):
            order = np.flatnonzero(is_apart)[first[is_apart].argsort()]
            sure = np.stack([starts.max(0), stops.min(0), *self._ends])[:, order]
            if (sure[0] <= sure[1]).any():  # there the number gives the class, too
                yield Implication(self._columns[::-1], sure[:, sure[0] <= sure[1]])
        low, high = starts[1], stops[0]
        low = np.where(is_single, values[first], np.where(has_low, low, -np.inf))
        high = np.where(is_single, values[last], np.where(has_high, high, np.inf))
        if (holds := np.isfinite(low) | np.isfinite(high)).any():
            yield self._rule(holds, low, high)

    def _are_edges(self, least: float) -> Array:
        """bool [2, classes] where `least` rows are expected below its range, and above it."""
        shares = np.append(0, np.bincount(self._value).cumsum()) / len(self._value)
        edges = np.stack([shares[self._first], shares[self._last + 1]], axis=1)
        independent = self._sizes * np.stack([edges[:, 0], 1 - edges[:, 1]])
        if not (flags := independent >= least).any():
            return flags
        means = np.bincount(self._class, self._cells) / self._sizes
        stds = np.sqrt(np.bincount(self._class, (self._cells - means[self._class]) ** 2) / self._sizes)
        middles = np.r_[-np.inf, (self._values[1:] + self._values[:-1]) / 2, np.inf]
        distances = np.stack([middles[self._first] - means, means - middles[self._last + 1]])
        normal = np.where(self._first == self._last, np.inf, self._sizes * ndtr(distances / stds))
        if not (flags := flags & (_FLAT * normal >= least)).any():
            return flags  # the copula costs most
        low, high = self._expected_below(self._value, edges).T
        return flags & (np.stack([low, self._sizes - high]) >= least)

    def _expected_below(self, ranks: Array, shares: Array) -> Array:
        """[classes, edges] each one's rows among the lowest `shares` of the target, under the copula."""
        b = normal_scores(ranks)
        order = (np.bincount(self._class, b) / self._sizes).argsort(kind="stable")
        places = order.argsort()
        a = normal_scores(places[self._class])
        if (np.diff(np.sort(places[self._class] * len(self._values) + ranks) % len(self._values)) >= 0).all():
            # Only a correlation of 1 would fit, so the pair says nothing of how smooth it could be.
            correlation = self._table.explained(a, b, self._rows)
        else:
            correlation = latent_correlation(a, b)
        before = (self._sizes[order].cumsum() - self._sizes[order])[places]
        latent = ndtri((before[:, None] + self._sizes[:, None] * _NODES) / len(b))  # [classes, nodes]
        return self._sizes[:, None] * chance_below(shares[..., None], latent[:, None], correlation).mean(2)

    def _rule(self, holds: Array, low: Array, high: Array, excludes: bool = False) -> Implication:
        return Implication(self._columns, np.stack([*self._ends, low, high])[:, holds], excludes)


def _is_abrupt(ranks: Array, is_member: Array) -> bool:
    """Whether a class is as common at its lowest cells as a little further in. A tail thins out instead."""
    lowest = np.sort(ranks[is_member])[:_EDGE_CELLS]
    passed = np.searchsorted(
        np.sort(ranks[~is_member]), lowest[[0, len(lowest) // 4, -1]]
    )  # of the other rows
    return bool(passed[1] - passed[0] <= _THINNING * (passed[2] - passed[0]))


def _places_of_classes(counts: Array) -> Array:
    """The order of a table's columns along its first axis of correspondence analysis."""
    rows, columns = np.sqrt(counts.sum(1, keepdims=True)), np.sqrt(counts.sum(0))
    residuals = counts / rows / columns - rows * columns / counts.sum()
    axis = np.linalg.eigh(residuals.T @ residuals)[1][:, -1] / columns
    return axis.argsort(kind="stable").argsort()


def _apart(first: Array, last: Array) -> Array:
    """bool [classes] whether its range touches no other's."""
    order = first.argsort()
    touches = np.pad(first[order][1:] <= np.maximum.accumulate(last[order])[:-1], 1)
    return ~(touches[:-1] | touches[1:])[order.argsort()]
