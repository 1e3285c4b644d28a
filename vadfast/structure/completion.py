"""Gives a source's rows to the model in chunks of whole groups, and counts the rules that they break."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from ..data.limits import Limits
from ..data.notices import terms, warn
from ..data.table import Filling, Source
from ..inference.drift import DriftCheck
from ..inference.ensemble import Ensemble
from ..rules.solver import CellLimits, Solver
from .chunk import Chunk
from .departures import Departure
from .draws import draws, sampled
from .layout import Layout
from .means import means
from .structure import Run, Structure

Results = Iterable[tuple[int, Tensor]]


class Completion:
    """For one call."""

    def __init__(self, ensemble: Ensemble, structure: Structure, solver: Solver) -> None:
        self._ensemble, self._structure, self._solver = ensemble, structure, solver
        self._checked = DriftCheck(ensemble)
        # [2, constraints] the rows whose observed cells break each, and those whose fills do
        self._broken = np.zeros((2, len(solver.rules.rules) + len(solver.found)), int)
        self._out_of_order = 0  # rows

    def chunk(
        self,
        values: Tensor,
        layout: Layout | None = None,
        first_row: int = 0,
        limits: CellLimits | None = None,
    ) -> Chunk:
        return Chunk(self._ensemble, self._structure, self._solver, values, layout, first_row, limits)

    def mean_filling(self, source: Source) -> Filling:
        ensemble, limits = self._ensemble, source.limits()
        large = ensemble.amortised is not None
        if self._solver or self._structure.links_rows or len(limits.rows):
            filling = self._filling(source, limits, lambda chunk: [(0, means(chunk))], 1)
            return filling._replace(large_chunks=large and not self._structure.links_rows)
        return Filling(lambda values, _: [(0, ensemble.fill(self._checked(values)))], large_chunks=large)

    def draw_filling(self, source: Source, n: int, seed: int, offset: int, departure: Departure) -> Filling:
        limits, structure, plain = source.limits(), self._structure, self._ensemble.draws
        if self._solver or structure.links_rows or structure.analysis or len(limits.rows) or departure:
            filling = self._filling(source, limits, lambda chunk: draws(chunk, n, seed, departure), n, offset)
            # Each draw of a chunk may need a second pass, whose cost is mostly fixed.
            return filling._replace(large_chunks=not structure.links_rows)
        return Filling(lambda values, row: plain(self._checked(values), range(n), seed, offset + row), n)

    def sample(self, rows: int, seed: int, first_row: int) -> Tensor:
        drawn = self._structure.own(self._ensemble.sample(rows, seed, first_row))
        if not self._solver:
            return drawn
        chunk = self.chunk(torch.full_like(drawn := drawn.cpu(), math.nan), first_row=first_row)
        drawn = sampled(chunk, drawn, seed)
        self._broken[1] += chunk.unmet.sum(1)
        return drawn

    def warn_of_broken_rules(self) -> None:
        self._solver.warn(*self._broken)
        if self._out_of_order:
            warn(
                f"in {self._out_of_order:,} of the rows of {terms().table}, the other rules leave a fill out "
                "of order in a column that was found never to fall, or never to rise"
            )

    def _filling(
        self, source: Source, limits: Limits, results: Callable[[Chunk], Results], n: int, offset: int = 0
    ) -> Filling:
        def of_rows(values: Tensor, row: int, layout: Layout | None = None) -> Results:
            self._checked(self._structure.extended(values := values.cpu()))
            chunk = self.chunk(values, layout, offset + row, limits.by_column(row, len(values)))
            yield from results(chunk)
            self._broken += np.stack([chunk.problem.excused, chunk.unmet]).sum(2)
            self._out_of_order += int(chunk.out_of_order.sum())

        if not self._structure.links_rows:
            return Filling(of_rows, n, on_host=True)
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
