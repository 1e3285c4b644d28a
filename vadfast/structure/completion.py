"""Fills and draws under a model's rules, groups and time.

The rules fill the gaps that they determine, and the ensemble completes the rows. Some cells are then set:
one value for each group, a shift, and what a rule or a detection limit has moved. In each row that this
changes, the other gaps are completed anew, given those cells.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..data.batches import batch_rows
from ..data.limits import Limits
from ..data.memory import CPU
from ..data.table import Filling, Source
from ..inference.drift import DriftCheck
from ..inference.ensemble import Ensemble
from ..kernels.backends import select
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import normal
from ..model.bank import no_hashes
from ..rules.solver import CellLimits, Problem, Solver
from ..rules.truncation import Truncation
from . import monotone
from .layout import Layout
from .shifts import shifted
from .structure import Run, Structure

Results = Iterable[tuple[int, Tensor]]


@dataclass(frozen=True, eq=False)
class Chunk:
    """Rows that are completed together. They are float64 on the CPU, with the user's columns."""

    problem: Problem
    known: Tensor  # with the gaps filled that leave no doubt
    layout: Layout | None
    first_row: int
    detection_limits: CellLimits
    ever_unmet: np.ndarray  # bool [constraints, rows] in any of their fills or draws


class Completion:
    """For one call."""

    def __init__(self, ensemble: Ensemble, structure: Structure, solver: Solver) -> None:
        self._ensemble, self._structure, self._solver = ensemble, structure, solver
        self._checked, self._step = DriftCheck(ensemble), batch_rows(len(ensemble.schema.modelled))
        # [2, constraints] the rows whose observed cells break each, and those whose fills do
        self._broken = np.zeros((2, len(solver.rules.rules) + len(solver.found)), int)

    def mean_filling(self, source: Source) -> Filling:
        ensemble, limits = self._ensemble, source.limits()
        large = ensemble.amortised is not None
        if self._solver or self._structure.links_rows or len(limits.rows):
            filling = self._filling(source, limits, lambda chunk: [(0, self.means(chunk))], 1)
            return filling._replace(large_chunks=large and not self._structure.links_rows)
        return Filling(lambda values, _: [(0, ensemble.fill(self._checked(values)))], large_chunks=large)

    def draw_filling(
        self, source: Source, n: int, seed: int, offset: int, shifts: Mapping[int, float]
    ) -> Filling:
        limits, draws = source.limits(), self._ensemble.draws
        if self._solver or self._structure.links_rows or len(limits.rows) or shifts:
            return self._filling(source, limits, lambda chunk: self.draws(chunk, n, seed, shifts), n, offset)
        return Filling(lambda values, row: draws(self._checked(values), range(n), seed, offset + row), n)

    def _filling(
        self, source: Source, limits: Limits, results: Callable[[Chunk], Results], n: int, offset: int = 0
    ) -> Filling:
        """`results` is given whole groups."""

        def of_rows(values: Tensor, row: int, layout: Layout | None = None) -> Results:
            self._checked(self._structure.extended(values := values.cpu()))
            chunk = self.chunk(values, layout, offset + row, limits.by_column(row, len(values)))
            yield from results(chunk)
            self._broken += np.stack([chunk.problem.excused, chunk.ever_unmet]).sum(2)

        if not self._structure.links_rows:
            return Filling(of_rows, n)
        runs = self._structure.runs(source, copies=n)
        pending = [torch.empty(0, dtype=torch.float64)] * n  # each copy's fills of the gaps not yet asked for
        done = 0

        def cells(values: Tensor, row: int) -> Results:
            nonlocal done
            while done < row + len(values):
                run: Run = next(runs)
                for index, filled in of_rows(run.values, done, run.layout):
                    pending[index] = torch.cat([pending[index], filled[run.values.isnan()]])
                done = run.rows.stop
            gaps = values.isnan().cpu()
            for index in range(n):
                fills, pending[index] = pending[index].tensor_split([int(gaps.sum())])
                yield index, values.cpu().masked_scatter(gaps, fills)

        return Filling(cells, n)

    def chunk(
        self,
        values: Tensor,
        layout: Layout | None = None,
        first_row: int = 0,
        limits: CellLimits | None = None,
    ) -> Chunk:
        structure, limits = self._structure, limits or {}
        known, all_limits = structure.known(values, layout), dict(limits)
        if layout:
            # A value that another row gives counts as observed, unless this row may not have been asked.
            shared = sorted({*structure.constant} - {*structure.rules.optional})
            values = values.index_copy(1, torch.tensor(shared, dtype=torch.int64), known[:, shared])
            for direction in structure.monotone:
                all_limits.setdefault(
                    direction[0], monotone.limits_between(values.numpy(), layout, direction)
                )
        problem = Problem(self._solver, values.numpy(), all_limits)
        if layout and structure.constant:
            problem.give(known.numpy())
            problem.share(structure.constant, layout.members.numpy())
        known = known.where(~known.isnan(), torch.from_numpy(problem.known))
        if self._ensemble.lookups.each:
            problem.give((known := self._ensemble.lookups.fill(known)).numpy())
            known = known.where(~known.isnan(), torch.from_numpy(problem.known))
        return Chunk(problem, known, layout, first_row, limits, np.zeros_like(problem.excused))

    def means(self, chunk: Chunk, hashes: Tensor | None = None) -> Tensor:
        """`hashes` are those of training rows that these were made from, which are then left out."""
        structure, layout, known = self._structure, chunk.layout, chunk.known
        context = structure.states.contexts(known, layout)[0] if structure.states and layout else None
        complete = partial(self._filled, context, hashes)
        known = self._with_censored_means(chunk, context)
        filled = complete(known, incomplete := known.isnan().any(1))
        if layout and (states := structure.states) and states.is_smooth:
            alone = self._filled(None, hashes, known, incomplete)
            filled[:, states.features.linear.column[states.smooth]] = states.smoothed(known, layout, alone)
            allowed = self._ensemble.allowed(structure.extended(filled, context).to(self._ensemble.device))
            filled = structure.own(allowed).cpu().where(known.isnan(), known)
        solved = self._solved(chunk, filled, context, is_draw=False)
        is_set = (solved != filled) & self._is_stated(chunk)
        if structure.constant and layout:
            solved = layout.typical_in_group(solved, structure.constant, len(structure.schema.numeric))
            is_set[:, structure.constant] = True
        solved = _given(known, filled, solved, is_set, complete)
        return self._finished(chunk, solved, context, is_draw=False)

    def draws(
        self, chunk: Chunk, n: int, seed: int, shifts: Mapping[int, float], whole: Tensor | None = None
    ) -> Results:
        """`whole` is as in `Ensemble.draws`. Such rows' gaps tell nothing of whether they were asked."""
        structure, layout = self._structure, chunk.layout
        changed = [*(structure.constant if layout else ()), *shifts]
        changed += [column + 1 for column in shifts if column in structure.schema.cosines]
        for draw, context, drawn, is_set in self._first_draws(chunk, n, seed, whole):
            if (is_stated := self._is_stated(chunk)).any():
                first, drawn = drawn, self._solved(chunk, drawn, context, is_draw=True)
                is_set |= (drawn - first).abs() > 0
            is_set &= is_stated
            if structure.rules.optional:
                is_set &= ~self._applied(chunk, drawn).isnan()
            stream = Stream(derive_key(seed, "shift", draw), chunk.first_row)
            wanted = shifted(drawn, shifts, self._ensemble, stream) if shifts else drawn.clone()
            for column in shifts.keys() & chunk.problem.free:
                wanted[:, column].clamp_(*torch.from_numpy(chunk.problem.domains.ends[column]))
            if structure.constant and layout:
                wanted[:, structure.constant] = layout.first_in_group(wanted[:, structure.constant])
            before = drawn.masked_fill(is_set, math.inf)  # so that a cell which was moved counts as changed
            is_set[:, changed] = True
            complete = partial(self._redrawn, chunk, context, draw, seed)
            drawn = _given(chunk.known, before, wanted, is_set, complete)
            yield draw, self._finished(chunk, drawn, context, is_draw=True)

    def sample(self, rows: int, seed: int, first_row: int) -> Tensor:
        """A row that breaks a rule is drawn anew, as a row of gaps would be."""
        drawn = self._structure.own(self._ensemble.sample(rows, seed, first_row))
        if not self._solver:
            return drawn
        drawn = drawn.cpu()
        chunk = self.chunk(torch.full_like(drawn, math.nan), first_row=first_row)
        is_broken = torch.from_numpy(chunk.problem.unmet(drawn.numpy(), allows_rounding=False).any(0))
        drawn = self._redrawn(
            chunk, None, 0, seed, chunk.known.where(is_broken[:, None], drawn), is_broken, ()
        )
        drawn[:, self._structure.schema.keys] = math.nan
        drawn = self._finished(chunk, drawn, None, is_draw=True)
        self._broken[1] += chunk.ever_unmet.sum(1)
        return drawn

    def warn_of_broken_rules(self) -> None:
        self._solver.warn(*self._broken)

    def _first_draws(
        self, chunk: Chunk, n: int, seed: int, whole: Tensor | None
    ) -> Iterator[tuple[int, Tensor | None, Tensor, Tensor]]:
        """Each draw's number, context and rows, and the cells that had to be moved."""
        structure, known, layout = self._structure, chunk.known, chunk.layout
        rates = structure.unanswered if whole is None else ()
        if not (layout and (states := structure.states)):
            for draw, drawn, moved in self._drawn(chunk, known, None, range(n), seed, rates, whole):
                yield draw, None, drawn, moved
            return
        streams = (Stream(derive_key(seed, "states", draw), chunk.first_row) for draw in range(n))
        size, ops = len(states.loadings), select("auto", CPU)
        noise = [normal(ops, stream, len(known), max(size, 1), CPU)[:, :size] for stream in streams]
        for draw, context in enumerate(states.contexts(known, layout, torch.stack(noise))):
            [(_, drawn, moved)] = self._drawn(chunk, known, context, range(draw, draw + 1), seed, rates)
            yield draw, context, drawn, moved

    def _drawn(
        self,
        chunk: Chunk,
        given: Tensor,
        context: Tensor | None,
        draws: range,
        seed: int,
        rates: tuple[float, ...],
        whole: Tensor | None = None,
        retry: int = 0,
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each draw's number and rows, and the cells that had to be moved."""
        ensemble, structure = self._ensemble, self._structure
        extended = structure.extended(given, context)
        key = derive_key(seed, "retry", retry)

        def of_part(rows: slice) -> Iterator[tuple[int, Tensor, Tensor]]:
            truncation = Truncation(
                chunk.problem, given.numpy(), rows, structure.places, rates, key, chunk.first_row
            )
            own = None if whole is None else structure.extended(whole[rows]).to(ensemble.device)
            values, first = extended[rows].to(ensemble.device), chunk.first_row + rows.start
            for draw, drawn in ensemble.draws(values, draws, seed, first, own, retry, truncation.of_draws):
                yield draw, structure.own(drawn).cpu(), torch.from_numpy(truncation.moved(draw))

        parts = [of_part(slice(start, start + self._step)) for start in range(0, len(given), self._step)]
        for each in zip(*parts, strict=True):
            numbers, drawn, moved = zip(*each, strict=True)
            yield numbers[0], torch.cat(drawn), torch.cat(moved)

    def _redrawn(
        self,
        chunk: Chunk,
        context: Tensor | None,
        draw: int,
        seed: int,
        rows: Tensor,
        wanted: Tensor,
        rates: tuple[float, ...] | None = None,
    ) -> Tensor:
        """With new noise. That is keyed by position, so the rows that are not wanted stay, with no gaps."""
        if not wanted.any():
            return rows
        given = rows.where(wanted[:, None], rows.nan_to_num())
        rates = self._structure.unanswered if rates is None else rates
        [(_, drawn, _)] = self._drawn(chunk, given, context, range(draw, draw + 1), seed, rates, retry=1)
        return drawn.where(wanted[:, None], rows)

    def _filled(self, context: Tensor | None, hashes: Tensor | None, rows: Tensor, wanted: Tensor) -> Tensor:
        device, structure = self._ensemble.device, self._structure
        rows, extended = rows.clone(), structure.extended(rows, context)
        for part in wanted.nonzero()[:, 0].split(self._step) if wanted.any() else ():
            own = None if hashes is None else hashes[part].to(device)
            rows[part] = structure.own(self._ensemble.fill(extended[part].to(device), own)).cpu()
        return rows

    def _with_censored_means(self, chunk: Chunk, context: Tensor | None) -> Tensor:
        """The known rows, with the mean that each cell beyond a detection limit has within its interval."""
        known, ensemble = chunk.known.clone(), self._ensemble
        for column, ends in chunk.detection_limits.items():
            rows = (torch.from_numpy(np.isfinite(ends).any(0)) & known[:, column].isnan()).nonzero()[:, 0]
            low, high = torch.from_numpy(chunk.problem.domains.ends[column])[:, rows].to(ensemble.device)
            values = self._structure.extended(known, context)[rows].to(ensemble.device)
            means = ensemble.regressions.truncated_means(values, column, low, high).cpu()
            known[rows, column] = torch.from_numpy(
                chunk.problem.domains.network.axes[column].nearest(means.numpy())
            )
        return known

    def _is_stated(self, chunk: Chunk) -> Tensor:
        """bool [columns] whose rules or limits the ensemble has not learned from the training rows."""
        flags = torch.zeros(chunk.known.shape[1], dtype=torch.bool)
        flags[[*self._structure.rules.columns, *chunk.detection_limits]] = True
        return flags

    def _solved(
        self, chunk: Chunk, raw: Tensor, context: Tensor | None, is_draw: bool, held: Sequence[int] = ()
    ) -> Tensor:
        """The columns that are `held` move last, as do those that are constant in a group."""
        ensemble, structure = self._ensemble, self._structure

        def chances(column: int, rows: np.ndarray) -> np.ndarray:
            values = structure.extended(chunk.known, context)[rows].to(ensemble.device)
            values[:, place := structure.places[column]] = math.nan
            start, count = (
                int(ensemble.regressions.starts[place]),
                len(structure.schema.column_at(column).categories),
            )
            return ensemble.expectation(values, no_hashes(values))[:, start : start + count].T.cpu().numpy()

        held = [*held, *(structure.constant if chunk.layout else ())]
        return torch.from_numpy(chunk.problem.solved(raw.numpy(), chances, is_draw, held))

    def _finished(self, chunk: Chunk, raw: Tensor, context: Tensor | None, is_draw: bool) -> Tensor:
        """Under the rules, with gaps where a question was not asked. What cannot be met is counted."""
        raw, problem = self._solved(chunk, raw, context, is_draw), chunk.problem
        if chunk.layout and (directions := self._structure.monotone):
            for direction in directions:
                cells = monotone.sorted_runs(raw.numpy(), problem.values, chunk.layout, direction)
                raw[:, direction[0]] = torch.from_numpy(cells)
            raw = self._solved(chunk, raw, context, is_draw, [column for column, _ in directions])
        chunk.ever_unmet[:] |= problem.unmet(raw.numpy())
        return self._applied(chunk, raw)

    def _applied(self, chunk: Chunk, raw: Tensor) -> Tensor:
        return torch.from_numpy(self._structure.rules.applied(raw.numpy(), ~chunk.problem.observed))


def _given(
    known: Tensor, before: Tensor, after: Tensor, is_set: Tensor, complete: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """`after`, with the other gaps completed anew in each row where a cell that `is_set` has changed."""
    is_set = is_set & known.isnan() & ~after.isnan()
    if not is_set.any():
        return after
    given = after.where(is_set, known)
    wanted = (is_set & (after != before)).any(1) & given.isnan().any(1)
    return complete(given.where(wanted[:, None], after), wanted)
