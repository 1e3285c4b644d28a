"""A fitted group-by, and what all of a model's say of rows in the user's units.

A level whose cells all agree can be *exact*: it fills a gap before the rest of the model sees the row. Any
other level casts a vote, which is averaged with the model's own prediction. The model's vote has odds of 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.schema import Schema
from .candidates import Candidates
from .levels import (
    CONSTANT_GRADES,
    GRADE_COUNTS,
    GRADE_ERRORS,
    GRADES,
    Design,
    Levels,
    encode_inputs,
    hash_sources,
)

ROUNDS = 2  # since a cell that one group-by fills can be a source of another


class Votes(NamedTuple):
    """On one column."""

    rows: np.ndarray
    values: np.ndarray
    grades: np.ndarray


@dataclass(frozen=True, eq=False)
class Lookup:
    design: Design
    levels: Levels
    is_exact: np.ndarray  # bool [targets, GRADES]
    odds: np.ndarray  # [targets + sources, GRADES]

    @property
    def is_constant(self) -> np.ndarray:
        """bool [targets] of which a single cell gives its level's value."""
        return self.is_exact[:, 0]

    @cached_property
    def candidates(self) -> list[Candidates]:
        return [Candidates(self.design, self.levels, source) for source in range(len(self.design.sources))]

    @cached_property
    def _grades(self) -> np.ndarray:
        """[targets, levels]."""
        design, counts, variances = self.design, self.levels.counts, self.levels.variances
        error = self.levels.errors() / np.where(design.is_class, design.units, 1)[:, None]
        grades = np.where(
            variances > 0,
            CONSTANT_GRADES + np.digitize(error, GRADE_ERRORS),
            np.digitize(counts, GRADE_COUNTS),
        )
        return np.where(counts > 0, grades, GRADES - 1).astype(np.uint8)

    @cached_property
    def _exact_values(self) -> np.ndarray:
        """[levels, targets], and NaN where the level is not exact."""
        is_exact = np.take_along_axis(self.is_exact, self._grades, axis=1)
        return np.where(is_exact, self.levels.values, np.nan).T.copy()

    def _find(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have a gap in a target and belong to a level, and those levels."""
        targets, known = self.design.targets, self.levels.hashes
        rows, hashes = hash_sources(values, self.design.sources)
        cells = values[:, targets][rows]
        wanted = np.flatnonzero(np.isnan(cells.sum(1)))
        level = np.searchsorted(known, hashes[wanted]).clip(max=len(known) - 1)
        is_found = known[level] == hashes[wanted]
        wanted, level = wanted[is_found], level[is_found]
        if self.is_exact.any():  # a row that contradicts its level shares the sources' values by chance
            agrees = ~(np.abs(cells[wanted] - self._exact_values[level]) > 0).any(1)
            wanted, level = wanted[agrees], level[agrees]
        return rows[wanted], level

    def fill(self, values: np.ndarray) -> None:
        if self.is_exact.any():
            rows, level = self._find(values)
            places = rows[:, None], self.design.targets
            cells = values[places]
            values[places] = np.where(np.isnan(cells), self._exact_values[level], cells)

    def votes(self, values: np.ndarray) -> Iterator[Votes]:
        """On the gaps of each target in turn."""
        design, (rows, level) = self.design, self._find(values)
        inputs = encode_inputs(values[rows[:, None], design.inputs].T, design.classes)
        shifts = design.shifts(inputs, self.levels.centres[:, level])
        for target, column in enumerate(design.targets):
            gaps = np.flatnonzero(np.isnan(values[rows, column]))
            grades = self._grades[target, level[gaps]]
            shift = shifts[target, gaps] * (grades >= CONSTANT_GRADES)
            yield Votes(rows[gaps], self.levels.values[target, level[gaps]] + shift, grades)

    def source_votes(self, values: np.ndarray, source: int) -> Votes:
        is_class, unit = self.design.source_is_class[source], self.design.source_units[source]
        rows, cells, errors = self.candidates[source].predict(values, is_class)
        grades = np.digitize(errors / unit / (1 if is_class else unit), GRADE_ERRORS)
        return Votes(rows, cells, CONSTANT_GRADES + grades)

    def cast(self, values: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """The votes that count: a column, and the rows, values and odds of each."""
        size, is_used = len(self.design.targets), self.odds.max(1) > 0
        each = dict(enumerate(self.votes(values))) if is_used[:size].any() else {}
        each |= {
            size + source: self.source_votes(values, source)
            for source in np.flatnonzero(is_used[size:]).tolist()
        }
        for place, votes in each.items():
            counted = np.flatnonzero(odds := self.odds[place, votes.grades])
            yield self.design.columns[place], votes.rows[counted], votes.values[counted], odds[counted]


@dataclass(frozen=True, eq=False)
class Lookups:
    each: tuple[Lookup, ...] = ()

    @property
    def columns(self) -> set[int]:
        """Those that they help to fill."""
        exact = (each.design.targets[each.is_exact.any(1)] for each in self.each)
        voted = (np.array(each.design.columns)[each.odds.any(1)] for each in self.each)
        return {column for columns in (*exact, *voted) for column in columns.tolist()}

    def fill(self, values: Tensor) -> Tensor:
        """float64 rows, with the gaps filled that exact levels determine."""
        if not any(lookup.is_exact.any() for lookup in self.each):
            return values
        cells = np.array(values.cpu().numpy(), order="F")
        for lookup in self.each * ROUNDS:
            lookup.fill(cells)
        return torch.from_numpy(np.ascontiguousarray(cells)).to(values.device)

    def blend(
        self, values: Tensor, expectation: Tensor, starts: Tensor, ends: Tensor, schema: Schema
    ) -> None:
        """Adds the votes to the `expectation` of the rows, in which each column begins at its `starts`.

        A key has one place there, which gets the class with most votes. A number's votes stay within the
        `ends` [2, columns] of its training range, since a slope within levels says nothing beyond them.
        """
        if not any(lookup.odds.any() for lookup in self.each):
            return
        cells = np.asfortranarray(values.cpu().numpy())
        means, firsts = expectation.cpu().numpy(), starts.tolist()
        by_column: dict[int, list[Any]] = {}
        for lookup in self.each:
            for column, *votes in lookup.cast(cells):
                by_column.setdefault(column, []).append(votes)
        for column, parts in by_column.items():
            rows, voted, odds = map(np.concatenate, zip(*parts, strict=True))
            if column in schema.keys:
                pairs, pair = np.unique((rows << 32) + voted.astype(np.int64), return_inverse=True)
                rising = pairs[np.bincount(pair, odds).argsort(kind="stable")]
                means[rising >> 32, column] = rising & 0xFFFFFFFF  # a row's last is its best
            elif column < len(schema.numeric):
                voted = voted.clip(*ends[:, column].tolist())
                total = 1 + np.bincount(rows, odds, len(cells))
                means[:, column] += (
                    np.bincount(rows, odds * (voted - means[rows, column]), len(cells)) / total
                )
            else:  # only the likeliest class is taken from these, so they need not add up to 1
                np.add.at(means, (rows, firsts[column] + voted.astype(np.int64)), odds)
        expectation.copy_(torch.from_numpy(means))
