"""Rows that are completed together, and the steps that fills and draws share.

Rows are float64 arrays, with the user's columns.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ..data.arrays import Array
from ..kernels.philox import Stream, derive_key
from ..rules.solver import CellLimits, Problem
from . import monotone
from .imputer import Draws, Imputer
from .layout import Layout
from .states.chains import Paths
from .structure import Structure, with_gaps_from

_GROUP_ROUNDS = 4


class Chunk:
    """It holds whole groups.

    Attributes:
        known: The rows with the gaps filled that leave no doubt.
        constant: Each level of groups, with the columns that never vary within it.
        unmet: bool [constraints, rows], where any of the fills or draws has broken a rule.
        out_of_order: bool [rows], likewise for the columns that never fall or never rise.
    """

    def __init__(
        self,
        imputer: Imputer,
        structure: Structure,
        values: np.ndarray,
        layout: Layout | None = None,
        first_row: int = 0,
        detection_limits: CellLimits | None = None,
        waived: np.ndarray | None = None,
    ) -> None:
        self.imputer, self.structure, self.layout, self.first_row = imputer, structure, layout, first_row
        self.detection_limits = detection_limits or {}
        known = structure.known(values, layout)
        levels = zip(layout.outer, structure.constant, strict=False) if layout else ()
        self.constant = [(level, list(columns)) for level, columns in levels if columns]
        if layout:
            # A value that another row gives counts as observed, unless this row may not have been asked.
            values, shared = (
                values.copy(),
                sorted({*structure.constant_columns} - {*structure.rules.optional}),
            )
            values[:, shared] = known[:, shared]
        problem = Problem(imputer.solver, values, self.detection_limits, waived=waived)
        self.problem = problem = monotone.limited(problem, layout, structure.monotone) if layout else problem
        for level, columns in self.constant:
            problem.give(known)
            problem.share(columns, level.members)
        known = with_gaps_from(known, problem.known)
        if imputer.has_lookups:
            problem.give(known := imputer.looked_up(known))
            known = with_gaps_from(known, problem.known)
        self.known, self.unmet = known, np.zeros_like(problem.excused)
        self.out_of_order = np.zeros(len(known), bool)

    def freed(self, columns: set[int]) -> "Chunk":
        """Without the found ranges of these columns, whose gaps the user holds to be unlike their cells."""
        waived, structure = self.problem.found_ranges(columns), self.structure
        directions = tuple(each for each in structure.monotone if each[0] not in columns)
        if not waived.any() and directions == structure.monotone:
            return self
        rows = self.problem.values, self.layout, self.first_row, self.detection_limits
        freed = Chunk(self.imputer, replace(structure, monotone=directions), *rows, waived)
        freed.unmet, freed.out_of_order = self.unmet, self.out_of_order
        return freed

    @property
    def constant_columns(self) -> list[int]:
        return [column for _, columns in self.constant for column in columns]

    @cached_property
    def is_stated(self) -> np.ndarray:
        """bool [columns] whose rules or limits the ensemble has not learned from the training rows."""
        flags = np.zeros(self.known.shape[1], bool)
        flags[[*self.structure.rules.columns, *self.detection_limits]] = True
        return flags

    @cached_property
    def is_censored(self) -> np.ndarray:
        """bool [rows, columns] the gaps that lie beyond a detection limit."""
        flags = np.zeros(self.known.shape, bool)
        for column, ends in self.detection_limits.items():
            flags[:, column] = np.isfinite(ends).any(0)
        return flags

    @cached_property
    def paths(self) -> dict[int, Paths]:
        """By column, those of the lasting categories that have gaps."""
        known, layout, paths = self.known, self.layout, {}
        for chain in self.structure.chains:
            if layout and np.isnan(known[:, chain.column]).any():

                def chances(
                    rows: np.ndarray, column: int = chain.column, values: np.ndarray = chain.values
                ) -> np.ndarray:
                    return class_chances(self.imputer, self.structure, known[rows], None, column, values)

                paths[chain.column] = Paths(chain, known, layout, chances)
        return paths

    def noise(self, seed: int, purpose: str, draw: int, size: int, is_uniform: bool = True) -> np.ndarray:
        """float64 [rows, size], keyed by the rows' positions."""
        stream = Stream(derive_key(seed, purpose, draw), self.first_row)
        return self.imputer.noise(stream, len(self.known), size, is_uniform).astype(np.float64)

    def filled(
        self, context: np.ndarray | None, hashes: Array | None, rows: np.ndarray, wanted: np.ndarray
    ) -> np.ndarray:
        rows = rows.copy()
        if len(part := np.flatnonzero(wanted)):
            extended, own = (
                self.structure.extended(rows, context)[part],
                None if hashes is None else hashes[part],
            )
            rows[part] = self.structure.own(self.imputer.fill(extended, own))
        return rows

    def drawn(
        self,
        given: np.ndarray,
        context: np.ndarray | None,
        numbers: range,
        seed: int,
        rates: tuple[float, ...],
        whole: np.ndarray | None = None,
        retry: int = 0,
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each draw's number and rows, and the cells that had to be moved. `rates` are of nonresponse."""
        structure, draws = self.structure, Draws(numbers, seed, self.first_row, retry)
        given, whole = (
            structure.extended(given, context),
            None if whole is None else structure.extended(whole),
        )
        for number, drawn, moved in self.imputer.draw_within(self.problem, rates, given, draws, whole):
            yield number, structure.own(drawn), moved

    def redrawn(
        self,
        context: np.ndarray | None,
        draw: int,
        seed: int,
        rates: tuple[float, ...],
        rows: np.ndarray,
        wanted: np.ndarray,
    ) -> np.ndarray:
        """With new noise. That is keyed by position, so the rows that are not wanted stay, with no gaps."""
        if not wanted.any():
            return rows
        given = np.where(wanted[:, None], rows, np.nan_to_num(rows))
        [(_, drawn, _)] = self.drawn(given, context, range(draw, draw + 1), seed, rates, retry=1)
        return np.where(wanted[:, None], drawn, rows)

    def allowed(self, rows: np.ndarray, known: np.ndarray) -> np.ndarray:
        """The rows with each gap of `known` at a value that its column can have."""
        extended = self.structure.extended(rows, np.zeros((len(rows), self.structure.context_columns)))
        return with_gaps_from(known, self.structure.own(self.imputer.allowed(extended)))

    def solved(
        self, raw: np.ndarray, context: np.ndarray | None, is_draw: bool, held: Sequence[int] = ()
    ) -> np.ndarray:
        """The columns that are `held` move last, as do those that are constant in a group."""
        return self.problem.solved(
            raw, partial(self._chances, context), is_draw, [*held, *self.constant_columns]
        )

    def _chances(self, context: np.ndarray | None, column: int, rows: np.ndarray) -> np.ndarray:
        own = None if context is None else context[rows]
        return class_chances(self.imputer, self.structure, self.known[rows], own, column).T

    def finished(self, raw: np.ndarray, context: np.ndarray | None, is_draw: bool) -> np.ndarray:
        """Under the rules, with gaps where a question was not asked. What cannot be met is counted."""
        raw = self.settled(raw, context, is_draw)
        self.unmet |= self.problem.unmet(raw)
        if self.layout:
            self.out_of_order |= monotone.breaks(raw, self.problem, self.layout, self.structure.monotone)
        return self.applied(raw)

    def settled(self, raw: np.ndarray, context: np.ndarray | None, is_draw: bool) -> np.ndarray:
        """Under the rules, and still raw."""
        raw = self._with_constant_formulas(self._solved_in_groups(raw, context, is_draw), context, is_draw)
        if not (self.layout and (directions := self.structure.monotone)):
            return raw
        chances = partial(self._chances, context)
        held = [*(column for column, _ in directions), *self.constant_columns]
        solve = partial(Problem.solved, chances=chances, is_draw=is_draw, held=held)
        return monotone.in_order(raw, self.problem, self.layout, directions, solve)

    def _solved_in_groups(self, raw: np.ndarray, context: np.ndarray | None, is_draw: bool) -> np.ndarray:
        """Where rules move a group's constant cell in some of its rows, the row moved most decides."""
        solved = self.solved(raw, context, is_draw)
        for _ in range(_GROUP_ROUNDS if self.constant else 0):
            moves, raw = np.abs(solved - raw), solved.copy()
            if not (moves[:, self.constant_columns] > 0).any():
                break
            for level, columns in self.constant:
                furthest = level.best_in_group(solved[:, columns], moves[:, columns])
                raw[:, columns] = np.where(np.isnan(self.known[:, columns]), furthest, solved[:, columns])
            solved = self.solved(raw, context, is_draw)
        return solved

    def _with_constant_formulas(
        self, raw: np.ndarray, context: np.ndarray | None, is_draw: bool
    ) -> np.ndarray:
        """A derived column that is constant, such as a year of birth, takes its first row's value."""
        derived, values = {*self.structure.rules.targets("derived")}, self.problem.values
        for level, columns in self.constant:
            if np.isnan(values[:, own := sorted(derived.intersection(columns))]).any():
                values, raw = values.copy(), raw.copy()
                shared = level.first_in_group(self.applied(raw)[:, own])
                values[:, own] = raw[:, own] = with_gaps_from(values[:, own], shared)
                problem = replace(self.problem, values=values)
                raw = problem.solved(raw, partial(self._chances, context), is_draw, self.constant_columns)
        return raw

    def applied(self, raw: np.ndarray) -> np.ndarray:
        return self.structure.rules.applied(raw, ~self.problem.observed)


def class_chances(
    imputer: Imputer,
    structure: Structure,
    rows: np.ndarray,
    context: np.ndarray | None,
    column: int,
    classes: np.ndarray | None = None,
) -> np.ndarray:
    """[rows, classes] given the other cells. A number with two values needs those as its `classes`."""
    found = imputer.expectation(structure.extended(rows, context), structure.places[column])
    if structure.schema.column_at(column).categories or classes is None:
        return found[:, slice(None) if classes is None else classes.astype(int)]
    share = ((found - classes[0]) / (classes[1] - classes[0])).clip(0, 1)
    return np.hstack([1 - share, share])


def completed_anew(
    known: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    is_set: np.ndarray,
    complete: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """`after`, with the other gaps completed anew in each row where a cell that `is_set` has changed."""
    is_set = is_set & np.isnan(known) & ~np.isnan(after)
    if not is_set.any():
        return after
    given = np.where(is_set, after, known)
    wanted = (is_set & (after != before)).any(1) & np.isnan(given).any(1)
    return complete(np.where(wanted[:, None], given, after), wanted)
