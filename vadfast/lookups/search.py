"""Proposes group-bys of up to three columns, from a sample of rows.

Sorting by the sources puts the rows of a level side by side. Half the squared difference between two such
neighbours estimates a column's variance within levels, and so the error that the group-by would have.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from ..data.schema import LEAST_ROWS
from ..regressions.selection import forward_selection
from .levels import Design, encode_inputs

_MOST_SOURCES, _MOST_PAIRED, _MOST_EXTENDED = 256, 32, 6  # columns alone and in pairs; pairs that get a third
_MOST_PROPOSED, _MOST_TARGETS = 32, 64
_AMPLE_ROWS = 20_000  # fewer can fill fewer levels, so they get a narrower search
_LEAST_PAIRED, _LEAST_PROPOSED = 10, 4
_NEIGHBOUR_CELLS, _LEAST_NEIGHBOURS, _MOST_NEIGHBOURS = 1 << 15, 128, 1024
PROBES = 1024  # rows on which the group-bys' overlap is judged
_MOST_ERROR, _MOST_TRIED_ERROR = 0.9, 1.5  # of the model's, to propose a group-by and to try it on a column
_CLEARLY, _FEW_COLUMNS = 2.0, 20  # standard errors, and more among more columns, which offer more chances
_LEAST_GAIN = 0.03  # of one column's squared error
_SLOPE_CELLS, _SLOPE_NEIGHBOURS, _SCREENED_INPUTS, _MOST_INPUTS, _MARGIN = 1 << 18, 8192, 128, 3, 4.0
_VARYING = 5  # columns
_LEAST_CLASS_SHARE = 0.05  # for an indicator to be an input


class _Candidate(NamedTuple):
    sources: tuple[int, ...]
    covers: np.ndarray  # bool [probes] rows whose level has enough others
    errors: np.ndarray  # [columns] over the model's, and 1 unless they are clearly less

    @property
    def gain(self) -> float:
        return float(self.covers.mean() * (1 - self.errors).sum())


@dataclass(eq=False)
class Search:
    values: np.ndarray  # [rows, columns] in random order
    is_class: np.ndarray  # bool [columns]
    units: np.ndarray  # [columns] as in `Design`, and NaN for a column that is no target
    keys: list[int]
    is_determined: np.ndarray  # bool [probes, columns] cells that need no group-by
    share: float  # of all the rows

    def __post_init__(self) -> None:
        self._codes = [_codes(column) for column in np.asfortranarray(self.values).T]
        self._least = 1 + (LEAST_ROWS if self.share > 0.5 else 1)  # rows of a level in the sample
        with np.errstate(all="ignore"):
            scaled = (self.values - np.nan_to_num(np.fmin.reduce(self.values))) / self.units
        self._scaled = np.where(self.is_class, self.values, scaled.clip(max=1e15)).astype(np.float32)

    def designs(self) -> list[Design]:
        repeats = [int((np.bincount(codes + 1)[1:] >= self._least).sum()) for codes in self._codes]
        columns = [each for each in np.argsort(repeats, kind="stable")[::-1].tolist() if repeats[each] > 1]
        singles = [self._candidate((column,)) for column in columns[:_MOST_SOURCES]]
        effort = min(len(self.values) / self.share / _AMPLE_ROWS, 1)
        most_paired = max(round(_MOST_PAIRED * math.sqrt(effort)), _LEAST_PAIRED)
        most_proposed = max(round(_MOST_PROPOSED * effort), _LEAST_PROPOSED)
        # Those that gain alone are paired, and then those with most levels.
        gaining = [sources[0] for sources in self._chosen(singles, most_paired // 2)]
        paired = list(dict.fromkeys([*gaining, *columns]))[:most_paired]
        pairs = [self._candidate(each) for each in itertools.combinations(sorted(paired), 2)]
        best = self._chosen(pairs, math.ceil(_MOST_EXTENDED * effort))
        wider = {tuple(sorted({*pair, column})) for pair in best for column in paired if column not in pair}
        triples = [self._candidate(each) for each in sorted(wider)]
        keys = [(key,) for key in self.keys if repeats[key] > 1]  # whose own gaps they may fill
        chosen = dict.fromkeys([*self._chosen([*singles, *pairs, *triples], most_proposed), *keys])
        designs = map(self._design, chosen)
        return [each for each in (*designs, self._commonest_levels()) if len(each.targets)]

    def _chosen(self, candidates: list[_Candidate], most: int) -> list[tuple[int, ...]]:
        """The sources of the best, greedily, by what each adds to those before it."""
        candidates = [each for each in candidates if each.gain > _LEAST_GAIN]
        left = 1 - self.is_determined.astype(np.float32)  # [probes, columns] of the error
        chosen: list[int] = []
        covers = np.array([each.covers for each in candidates], np.float32)
        errors = np.array([each.errors for each in candidates], np.float32)
        while len(chosen) < min(most, len(candidates)):
            gains = (covers @ left * (1 - errors)).sum(1) / len(left)
            gains[chosen] = 0
            if gains[best := int(gains.argmax())] < _LEAST_GAIN:
                break
            chosen.append(best)
            left[covers[best] > 0] *= np.sqrt(errors[best])
        return [candidates[each].sources for each in chosen]

    def _neighbours(self, sources: tuple[int, ...], most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """At most so many pairs of rows that share a level, and all the rows of the levels that repeat."""
        rows = len(self.values)
        level, seen = np.zeros(rows, np.int64), np.ones(rows, bool)
        for source in sources:
            codes = self._codes[source]
            level = level * (codes.max() + 1) + codes
            seen &= codes >= 0
        bits = rows.bit_length()
        ordered = np.sort(((level << bits) + np.arange(rows))[seen])  # faster than argsort
        level, order = ordered >> bits, ordered & ((1 << bits) - 1)
        sizes = np.diff(np.flatnonzero(np.diff(level, prepend=-1, append=-1)))
        is_ample = np.repeat(sizes >= self._least, sizes)
        firsts = np.flatnonzero(is_ample[1:] & (level[1:] == level[:-1]))
        firsts = firsts[:: len(firsts) // most + 1]
        return order[firsts], order[firsts + 1], order[is_ample]

    def _candidate(self, sources: tuple[int, ...]) -> _Candidate:
        most = np.clip(_NEIGHBOUR_CELLS // len(self.units), _LEAST_NEIGHBOURS, _MOST_NEIGHBOURS)
        first, second, covered = self._neighbours(sources, most)
        covers = np.zeros(min(len(self.values), PROBES), bool)
        covers[covered[covered < PROBES]] = True
        errors = self._errors(self._scaled[first] - self._scaled[second], sources)
        return _Candidate(sources, covers, np.where(errors < _MOST_ERROR, errors, 1))

    def _errors(self, changes: np.ndarray, sources: tuple[int, ...]) -> np.ndarray:
        """[columns] upper bounds, over the model's, from neighbours' `changes` [pairs, columns]."""
        is_seen = changes == changes
        squares = np.where(is_seen, np.minimum(np.abs(changes), 1e6), 0) ** 2
        squares = np.where(self.is_class, squares > 0, squares)
        count = is_seen.sum(0).clip(min=1)
        mean = squares.sum(0) / count
        spread = np.sqrt(((squares**2).sum(0) / count - mean**2).clip(min=0) / count)
        # Made-up pairs with the model's error keep a few pairs that happen to agree from counting.
        margin = _CLEARLY * max(1, math.sqrt(math.log(len(mean)) / math.log(_FEW_COLUMNS)))
        errors = (mean + margin * spread + np.where(self.is_class, 1, 4) * margin**2 / count) / 2
        errors /= np.where(self.is_class, self.units, 1)
        errors[[*sources, *np.flatnonzero(np.isnan(self.units))]] = np.inf
        return errors

    def _design(self, sources: tuple[int, ...]) -> Design:
        """For every column that it may help, once that has been adjusted for its inputs."""
        most = np.clip(_SLOPE_CELLS // len(self.units), _LEAST_NEIGHBOURS, _SLOPE_NEIGHBOURS)
        first, second, _ = self._neighbours(sources, most)
        changes = self._scaled[first] - self._scaled[second]  # [pairs, columns], free of the levels' effects
        errors, varying = self._errors(changes, sources), _most_varying(changes)
        targets = np.sort(errors.argsort(kind="stable")[: min(_MOST_TARGETS, np.isfinite(errors).sum())])

        inputs, classes = self._inputs
        ends = [encode_inputs(self.values[rows][:, inputs].T, classes) for rows in (first, second)]
        differences = np.nan_to_num(ends[0] - ends[1])  # [inputs, pairs]
        limits = np.quantile(np.abs(differences), 0.995, axis=1)
        units = np.where(limits > 0, limits, np.inf)
        differences = (differences / units[:, None]).clip(-1, 1)
        may_use = (inputs != targets[:, None]) & ~self.is_class[targets, None]
        slopes = _slopes(differences, changes[:, targets].T, may_use)
        changes[:, targets] -= (slopes @ differences).T

        slopes *= self.units[targets, None] / units
        design = self._of_columns(sources, targets, inputs, classes, limits, slopes, varying)
        return design.subset(self._errors(changes, sources)[targets] < _MOST_TRIED_ERROR)

    def _commonest_levels(self) -> Design:
        """A key has no other model, so it falls back on a group-by of no columns."""
        keys = np.array([key for key in self.keys if self.units[key] > 0], np.int64)
        none, varying = np.empty(0, np.int64), _most_varying(np.diff(self._scaled[:PROBES], axis=0))
        return self._of_columns((), keys, none, none, np.empty(0), np.empty((len(keys), 0)), varying)

    def _of_columns(self, sources: tuple[int, ...], targets: np.ndarray, *others: np.ndarray) -> Design:
        """`others` are the last fields of a `Design`."""
        own, units = np.array(sources, np.int64), np.nan_to_num(self.units, nan=1)
        return Design(
            own, targets, self.is_class[targets], units[targets], self.is_class[own], units[own], *others
        )

    @cached_property
    def _inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Columns, and their classes: every number, and every common class."""
        found = [(column, -1) for column in np.flatnonzero(~self.is_class)]
        for column in np.flatnonzero(self.is_class):
            labels, counts = np.unique(self.values[:PROBES, column], return_counts=True)
            common = labels[(counts > _LEAST_CLASS_SHARE * counts.sum()) & ~np.isnan(labels)]
            found += [(column, int(label)) for label in common]
        columns, classes = np.array(found, np.int64).reshape(-1, 2).T
        return columns, classes


def _most_varying(changes: np.ndarray) -> np.ndarray:
    """The columns in which neighbours differ most often, from their `changes` [pairs, columns]."""
    return np.sort((-(np.abs(changes) > 0).sum(0)).argsort(kind="stable")[:_VARYING])


def _codes(cells: np.ndarray) -> np.ndarray:
    """From 0 up, and -1 in the gaps."""
    codes, seen = np.full(len(cells), -1), ~np.isnan(cells)
    codes[seen] = np.unique(cells[seen], return_inverse=True)[1]
    return codes


def _slopes(inputs: np.ndarray, targets: np.ndarray, may_use: np.ndarray) -> np.ndarray:
    """[targets, inputs] by forward selection, from two of [..., pairs]. The targets have gaps."""
    slopes, is_seen = np.zeros(may_use.shape), ~np.isnan(targets)
    counts = is_seen.sum(1, keepdims=True).clip(min=1)
    targets = np.nan_to_num(targets).astype(float)
    cross, variance = targets @ inputs.T / counts, (targets**2).sum(1) / counts[:, 0] + 1e-12
    strength = np.abs(cross) * may_use / np.sqrt(variance[:, None] * (inputs**2).sum(1) + 1e-12)
    best = np.sort(np.argsort(-strength.max(0, initial=0), kind="stable")[:_SCREENED_INPUTS])
    covariance = inputs[best] @ inputs[best].T / inputs.shape[1]
    rows = counts / 2 * may_use[:, best]  # neighbouring pairs share a row
    gram, products, squares, sizes = map(torch.from_numpy, (covariance, cross[:, best], variance, rows))
    slopes[:, best] = forward_selection(gram, products, squares, sizes, _MOST_INPUTS, _MARGIN).numpy()
    # The pairs that show a target may vary less in its inputs than the others, so they alone set its slopes.
    for target in np.flatnonzero(slopes.any(1)):
        chosen = np.flatnonzero(slopes[target])
        own = inputs[chosen] * is_seen[target]  # [chosen, pairs]
        slopes[target, chosen] = np.linalg.lstsq(own @ own.T, own @ targets[target], rcond=1e-6)[0]
    return slopes
