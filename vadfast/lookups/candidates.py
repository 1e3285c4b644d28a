"""Predicts a gap in one of a group-by's own sources, by naive Bayes.

The candidates are the levels that share the row's other sources. Each is as likely as it is large, and as
the row's cells are like its own. So a storm's name and its place give its year.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..kernels.interrupts import stop_if_asked
from .levels import Design, Levels, encode_inputs, hash_sources

MOST_CANDIDATES, _MOST_SCREENED = 64, 32_768  # for a row; the largest levels are taken
NEAREST = 8  # candidates, where the group-by has no other source to narrow them down
_CELLS_AT_ONCE, _SCORES_AT_ONCE = 1 << 17, 1 << 20
FREEDOM = 4.0  # of Student's t, since a level's variance rests on few cells
_LEAST_VARIANCE, LEAST_CHANCE = 1e-4, 0.01


@dataclass(frozen=True, eq=False)
class Candidates:
    design: Design
    levels: Levels
    source: int  # its place among the sources

    @cached_property
    def _others(self) -> np.ndarray:
        return np.delete(np.arange(len(self.design.sources)), self.source)

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """The levels in order of their other sources' hash, the largest first, and those hashes."""
        hashes = hash_sources(self.levels.cells.T, self._others)[1]
        order = np.lexsort((-self.levels.counts.max(0), hashes))
        return order, hashes[order]

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """[targets, levels + 1] means and variances. The last are those of the whole table.

        So are those of a level that has too few cells.
        """
        levels, units = self.levels, self.design.units[:, None]
        weights = levels.counts / levels.counts.sum(1, keepdims=True).clip(min=1)
        mean = (weights * levels.values).sum(1, keepdims=True)
        total = (weights * (((levels.values - mean) / units) ** 2 + levels.variances)).sum(1, keepdims=True)
        vague = np.where(self.design.is_class[:, None], 0.5, total)
        means = np.hstack([np.where(levels.counts > 0, levels.values, mean), mean])
        variances = np.hstack([np.where(levels.counts > 0, levels.errors(), vague), vague])
        return means, variances.clip(min=_LEAST_VARIANCE)

    @property
    def are_few(self) -> bool:
        """Whether a usual row can weigh all of its candidates."""
        counts = np.unique(self._index[1], return_counts=True)[1]
        return bool(counts @ counts / counts.sum() <= MOST_CANDIDATES / 2)

    @cached_property
    def _normals(self) -> tuple[np.ndarray, np.ndarray]:
        """Each target's scale, and [3 targets, screened] the log density's coefficients of z², z and 1.

        A class counts as a number where all of a level's cells agree.
        """
        (means, variances), design, screened = self._moments, self.design, self._index[0][:_MOST_SCREENED]
        scale = np.sqrt(variances[:, -1:]) * np.where(design.is_class, 1, design.units)[:, None]
        mean = (means[:, screened] - means[:, -1:]) / scale
        variance = (variances[:, screened] / variances[:, -1:]).clip(min=LEAST_CHANCE)
        precision = 1 / variance
        agrees = (self.levels.counts > 0) & (self.levels.variances == 0)  # [targets, levels]
        precision[design.is_class] *= agrees[design.is_class][:, screened]
        terms = [-precision, 2 * precision * mean, -precision * mean**2 - np.log(variance)]
        return scale[:, 0], np.concatenate(terms).astype(np.float32)

    def _nearest(self, values: np.ndarray) -> np.ndarray:
        """[rows, NEAREST] the likeliest levels under plain normals, by one product of matrices."""
        scale, coefficients = self._normals
        z = ((values[:, self.design.targets] - self._moments[0][:, -1]) / scale).clip(-1e3, 1e3)
        terms = np.nan_to_num(np.hstack([z**2, z, 0 * z + 1])).astype(np.float32)
        nearest = np.empty((len(values), min(NEAREST, coefficients.shape[1])), np.int64)
        for first in range(0, len(values), step := _SCORES_AT_ONCE // coefficients.shape[1]):
            stop_if_asked()
            scores = terms[first : first + step] @ coefficients
            for place in range(nearest.shape[1]):  # several times as fast as a partition
                best = nearest[first : first + step, place] = scores.argmax(1)
                scores[np.arange(len(scores)), best] = -np.inf
        return self._index[0][nearest]

    def _of_rows(self, values: np.ndarray) -> tuple[np.ndarray, ...]:
        """The rows that have candidates, a list of levels, and where each row's start in it, and how many."""
        sources, (order, known) = self.design.sources, self._index
        gaps = np.flatnonzero(np.isnan(values[:, sources[self.source]]))
        if len(sources) == 1:
            nearest = self._nearest(values[gaps])
            count = nearest.shape[1]
            return gaps, nearest.ravel(), count * np.arange(len(gaps)), np.full(len(gaps), count)
        rows, hashes = hash_sources(values[gaps], sources[self._others])
        firsts = np.searchsorted(known, hashes)
        counts = (np.searchsorted(known, hashes, "right") - firsts).clip(max=MOST_CANDIDATES)
        return gaps[rows][counts > 0], order, firsts[counts > 0], counts[counts > 0]

    def predict(self, values: np.ndarray, is_class: bool) -> tuple[np.ndarray, ...]:
        """The rows that it can, their means or likeliest classes, and the errors that it expects of those."""
        rows, order, firsts, counts = self._of_rows(values)
        work = counts.cumsum() * len(self.design.targets) // _CELLS_AT_ONCE
        found, is_like = np.empty((2, len(rows))), np.empty(len(rows), bool)
        for part in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(work)) + 1) if len(rows) else ():
            stop_if_asked()
            starts, row = counts[part].cumsum() - counts[part], np.arange(len(part)).repeat(counts[part])
            level = order[np.arange(len(row)) + (firsts[part] - starts)[row]]
            scores, of_none = self._log_posteriors(values[rows[part]], row, level)
            best = np.maximum.reduceat(scores, starts)
            weights, is_like[part] = np.exp(scores - best[row]), best >= of_none  # the best has a weight of 1
            total, cells = np.add.reduceat(weights, starts), self.levels.cells[self.source, level]
            if is_class:
                found[:, part] = np.maximum.reduceat(np.where(weights == 1, cells, 0), starts), 1 - 1 / total
            else:
                mean = np.add.reduceat(weights * cells, starts) / total
                found[:, part] = mean, np.add.reduceat(weights * (cells - mean[row]) ** 2, starts) / total
        return rows[is_like], *found[:, is_like]

    def _log_posteriors(
        self, values: np.ndarray, row: np.ndarray, level: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """[pairs] of a row and a level, and [rows] of a level that training did not have, with one row."""
        design, levels, (means, variances) = self.design, self.levels, self._moments
        targets, inputs = values.T[design.targets], encode_inputs(values.T[design.inputs], design.classes)
        shifts = design.shifts(inputs[:, row], levels.centres[:, level]) * (levels.variances[:, level] > 0)
        scores = self._log_likelihoods(targets[:, row] - means[:, level] - shifts, variances[:, level])
        of_none = self._log_likelihoods(targets - means[:, -1:], variances[:, -1:])
        return scores + np.log(levels.counts[:, level].max(0)), of_none

    def _log_likelihoods(self, errors: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Summed over the targets, which are on the first axis."""
        squares = (errors / self.design.units[:, None]).clip(-1e9, 1e9) ** 2
        scores = -(np.log(variances) + (FREEDOM + 1) * np.log1p(squares / (FREEDOM * variances))) / 2
        if (classes := self.design.is_class).any():
            miss = variances[classes].clip(LEAST_CHANCE, 1 - LEAST_CHANCE)
            scores[classes] = np.log(np.where(errors[classes] == 0, 1 - miss, miss / 2))
        return np.where(np.isnan(errors), 0, scores).sum(0)
