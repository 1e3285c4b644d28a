"""Rows that are completed together, and the steps that fills and draws share.

Rows are float64 on the CPU, with the user's columns.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from ..data.batches import batch_rows
from ..inference.ensemble import Ensemble
from ..kernels.philox import derive_key
from ..model.bank import no_hashes
from ..rules.solver import CellLimits, Problem, Solver
from ..rules.truncation import Truncation
from . import monotone
from .layout import Layout
from .states.chains import Paths
from .structure import Structure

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
        ensemble: Ensemble,
        structure: Structure,
        solver: Solver,
        values: Tensor,
        layout: Layout | None = None,
        first_row: int = 0,
        detection_limits: CellLimits | None = None,
        waived: np.ndarray | None = None,
    ) -> None:
        self.ensemble, self.structure, self.layout, self.first_row = ensemble, structure, layout, first_row
        self.detection_limits, self._step = detection_limits or {}, batch_rows(len(ensemble.schema.modelled))
        known = structure.known(values, layout)
        levels = zip(layout.outer, structure.constant, strict=False) if layout else ()
        self.constant = [(level, list(columns)) for level, columns in levels if columns]
        if layout:
            # A value that another row gives counts as observed, unless this row may not have been asked.
            shared = sorted({*structure.constant_columns} - {*structure.rules.optional})
            values = values.index_copy(1, torch.tensor(shared, dtype=torch.int64), known[:, shared])
        problem = Problem(solver, values.numpy(), self.detection_limits, waived=waived)
        self.problem = problem = monotone.limited(problem, layout, structure.monotone) if layout else problem
        for level, columns in self.constant:
            problem.give(known.numpy())
            problem.share(columns, level.members.numpy())
        known = known.where(~known.isnan(), torch.from_numpy(problem.known))
        if ensemble.lookups.each:
            problem.give((known := ensemble.lookups.fill(known)).numpy())
            known = known.where(~known.isnan(), torch.from_numpy(problem.known))
        self.known, self.unmet = known, np.zeros_like(problem.excused)
        self.out_of_order = np.zeros(len(known), bool)

    def freed(self, columns: set[int]) -> "Chunk":
        """Without the found ranges of these columns, whose gaps the user holds to be unlike their cells."""
        waived, structure = self.problem.found_ranges(columns), self.structure
        directions = tuple(each for each in structure.monotone if each[0] not in columns)
        if not waived.any() and directions == structure.monotone:
            return self
        rows = torch.from_numpy(self.problem.values), self.layout, self.first_row, self.detection_limits
        freed = Chunk(
            self.ensemble, replace(structure, monotone=directions), self.problem.solver, *rows, waived
        )
        freed.unmet, freed.out_of_order = self.unmet, self.out_of_order
        return freed

    @property
    def constant_columns(self) -> list[int]:
        return [column for _, columns in self.constant for column in columns]

    @cached_property
    def is_stated(self) -> Tensor:
        """bool [columns] whose rules or limits the ensemble has not learned from the training rows."""
        flags = torch.zeros(self.known.shape[1], dtype=torch.bool)
        flags[[*self.structure.rules.columns, *self.detection_limits]] = True
        return flags

    @cached_property
    def is_censored(self) -> Tensor:
        """bool [rows, columns] the gaps that lie beyond a detection limit."""
        flags = torch.zeros_like(self.known, dtype=torch.bool)
        for column, ends in self.detection_limits.items():
            flags[:, column] = torch.from_numpy(np.isfinite(ends).any(0))
        return flags

    @cached_property
    def paths(self) -> dict[int, Paths]:
        """By column, those of the lasting categories that have gaps."""
        known, layout, paths = self.known, self.layout, {}
        for chain in self.structure.chains:
            if layout and known[:, chain.column].isnan().any():

                def chances(
                    rows: np.ndarray, column: int = chain.column, values: np.ndarray = chain.values
                ) -> np.ndarray:
                    return class_chances(self.ensemble, self.structure, known[rows], None, column, values)

                paths[chain.column] = Paths(chain, known.numpy(), layout, chances)
        return paths

    def filled(self, context: Tensor | None, hashes: Tensor | None, rows: Tensor, wanted: Tensor) -> Tensor:
        device, structure = self.ensemble.device, self.structure
        rows, extended = rows.clone(), structure.extended(rows, context)
        for part in wanted.nonzero()[:, 0].split(self._step) if wanted.any() else ():
            own = None if hashes is None else hashes[part].to(device)
            rows[part] = structure.own(self.ensemble.fill(extended[part].to(device), own)).cpu()
        return rows

    def drawn(
        self,
        given: Tensor,
        context: Tensor | None,
        draws: range,
        seed: int,
        rates: tuple[float, ...],
        whole: Tensor | None = None,
        retry: int = 0,
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each draw's number and rows, and the cells that had to be moved. `rates` are of nonresponse."""
        ensemble, structure = self.ensemble, self.structure
        extended, key = structure.extended(given, context), derive_key(seed, "retry", retry)

        def of_part(rows: slice) -> Iterator[tuple[int, Tensor, Tensor]]:
            truncation = Truncation(
                self.problem, given.numpy(), rows, structure.places, rates, key, self.first_row
            )
            own = None if whole is None else structure.extended(whole[rows]).to(ensemble.device)
            values, first = extended[rows].to(ensemble.device), self.first_row + rows.start
            for draw, drawn in ensemble.draws(values, draws, seed, first, own, retry, truncation.of_draws):
                yield draw, structure.own(drawn).cpu(), torch.from_numpy(truncation.moved(draw))

        parts = [of_part(slice(start, start + self._step)) for start in range(0, len(given), self._step)]
        for each in zip(*parts, strict=True):
            numbers, drawn, moved = zip(*each, strict=True)
            yield numbers[0], torch.cat(drawn), torch.cat(moved)

    def redrawn(
        self,
        context: Tensor | None,
        draw: int,
        seed: int,
        rates: tuple[float, ...],
        rows: Tensor,
        wanted: Tensor,
    ) -> Tensor:
        """With new noise. That is keyed by position, so the rows that are not wanted stay, with no gaps."""
        if not wanted.any():
            return rows
        given = rows.where(wanted[:, None], rows.nan_to_num())
        [(_, drawn, _)] = self.drawn(given, context, range(draw, draw + 1), seed, rates, retry=1)
        return drawn.where(wanted[:, None], rows)

    def allowed(self, rows: Tensor, known: Tensor) -> Tensor:
        """The rows with each gap of `known` at a value that its column can have."""
        extended = self.structure.extended(rows, rows.new_zeros(len(rows), self.structure.context_columns))
        allowed = self.ensemble.allowed(extended.to(self.ensemble.device, copy=True))
        return self.structure.own(allowed).cpu().where(known.isnan(), known)

    def solved(self, raw: Tensor, context: Tensor | None, is_draw: bool, held: Sequence[int] = ()) -> Tensor:
        """The columns that are `held` move last, as do those that are constant in a group."""
        held, chances = [*held, *self.constant_columns], partial(self._chances, context)
        return torch.from_numpy(self.problem.solved(raw.numpy(), chances, is_draw, held))

    def _chances(self, context: Tensor | None, column: int, rows: np.ndarray) -> np.ndarray:
        own = None if context is None else context[rows]
        return class_chances(self.ensemble, self.structure, self.known[rows], own, column).T

    def finished(self, raw: Tensor, context: Tensor | None, is_draw: bool) -> Tensor:
        """Under the rules, with gaps where a question was not asked. What cannot be met is counted."""
        raw = self.settled(raw, context, is_draw)
        self.unmet |= self.problem.unmet(raw.numpy())
        if self.layout:
            self.out_of_order |= monotone.breaks(
                raw.numpy(), self.problem, self.layout, self.structure.monotone
            )
        return self.applied(raw)

    def settled(self, raw: Tensor, context: Tensor | None, is_draw: bool) -> Tensor:
        """Under the rules, and still raw."""
        raw = self._with_constant_formulas(self._solved_in_groups(raw, context, is_draw), context, is_draw)
        if not (self.layout and (directions := self.structure.monotone)):
            return raw
        chances = partial(self._chances, context)
        held = [*(column for column, _ in directions), *self.constant_columns]
        solve = partial(Problem.solved, chances=chances, is_draw=is_draw, held=held)
        return torch.from_numpy(monotone.in_order(raw.numpy(), self.problem, self.layout, directions, solve))

    def _solved_in_groups(self, raw: Tensor, context: Tensor | None, is_draw: bool) -> Tensor:
        """Where rules move a group's constant cell in some of its rows, the row moved most decides."""
        solved = self.solved(raw, context, is_draw)
        for _ in range(_GROUP_ROUNDS if self.constant else 0):
            moves, raw = (solved - raw).abs(), solved.clone()
            if not (moves[:, self.constant_columns] > 0).any():
                break
            for level, columns in self.constant:
                furthest = level.best_in_group(solved[:, columns], moves[:, columns])
                raw[:, columns] = furthest.where(self.known[:, columns].isnan(), solved[:, columns])
            solved = self.solved(raw, context, is_draw)
        return solved

    def _with_constant_formulas(self, raw: Tensor, context: Tensor | None, is_draw: bool) -> Tensor:
        """A derived column that is constant, such as a year of birth, takes its first row's value."""
        derived, values = {*self.structure.rules.targets("derived")}, torch.from_numpy(self.problem.values)
        for level, columns in self.constant:
            if values[:, own := sorted(derived.intersection(columns))].isnan().any():
                values, raw = values.clone(), raw.clone()
                shared = level.first_in_group(self.applied(raw)[:, own])
                values[:, own] = raw[:, own] = shared.where(values[:, own].isnan(), values[:, own])
                problem = replace(self.problem, values=values.numpy())
                chances = partial(self._chances, context)
                raw = torch.from_numpy(problem.solved(raw.numpy(), chances, is_draw, self.constant_columns))
        return raw

    def applied(self, raw: Tensor) -> Tensor:
        return torch.from_numpy(self.structure.rules.applied(raw.numpy(), ~self.problem.observed))


def class_chances(
    ensemble: Ensemble,
    structure: Structure,
    rows: Tensor,
    context: Tensor | None,
    column: int,
    classes: np.ndarray | None = None,
) -> np.ndarray:
    """[rows, classes] given the other cells. A number with two values needs those as its `classes`."""
    values, place = structure.extended(rows, context).to(ensemble.device, copy=True), structure.places[column]
    values[:, place] = math.nan
    start, count = int(ensemble.regressions.starts[place]), len(structure.schema.column_at(column).categories)
    parts = values.split(batch_rows(values.shape[1]))
    found = torch.cat(
        [ensemble.expectation(each, no_hashes(each))[:, start : start + max(count, 1)] for each in parts]
    )
    if count or classes is None:
        return found.cpu().numpy()[:, slice(None) if classes is None else classes.astype(int)]
    share = ((found.cpu().numpy() - classes[0]) / (classes[1] - classes[0])).clip(0, 1)
    return np.hstack([1 - share, share])


def completed_anew(
    known: Tensor, before: Tensor, after: Tensor, is_set: Tensor, complete: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """`after`, with the other gaps completed anew in each row where a cell that `is_set` has changed."""
    is_set = is_set & known.isnan() & ~after.isnan()
    if not is_set.any():
        return after
    given = after.where(is_set, known)
    wanted = (is_set & (after != before)).any(1) & given.isnan().any(1)
    return complete(given.where(wanted[:, None], after), wanted)
