"""Gives a source's rows to the model in chunks of whole groups, and counts the rules that they break."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from ..data.arrays import Array, to_numpy
from ..data.limits import Limits
from ..data.notices import terms, warn
from ..data.schema import Name, listed
from ..data.table import Filling, Source
from ..inference.drift import DriftCheck
from ..rules.solver import CellLimits
from .chunk import Chunk
from .departures import Departure
from .draws import draws, sampled
from .imputer import Draws, Imputer
from .layout import Layout
from .markers import Avoidance
from .means import means
from .structure import Run, Structure

Results = Iterable[tuple[int, Array]]


class Completion:
    """For one call. Rows that stand alone go to the imputer whole, and any others as a `Chunk`."""

    def __init__(self, imputer: Imputer, structure: Structure, warns_of_drift: bool) -> None:
        self._imputer, self._structure, self._solver = imputer, structure, imputer.solver
        self.checked = DriftCheck(imputer.transform, imputer.schema, warns_of_drift)
        # [2, constraints] the rows whose observed cells break each, and those whose fills do
        self._broken = np.zeros((2, len(self._solver.rules.rules) + len(self._solver.found)), int)
        self._out_of_order = 0  # rows
        self._on_markers: set[Name] = set()  # the columns in which the rules hold a fill on one

    def chunk(
        self,
        values: np.ndarray,
        layout: Layout | None = None,
        first_row: int = 0,
        limits: CellLimits | None = None,
    ) -> Chunk:
        return Chunk(self._imputer, self._structure, values, layout, first_row, limits)

    def mean_filling(self, source: Source, columns: frozenset[Name] | None) -> Filling:
        imputer, limits = self._imputer, source.limits()
        if not self._stands_alone(limits):
            return self._filling(source, limits, lambda chunk: [(0, means(chunk))], 1)._replace(
                columns=columns
            )
        asked = self._needed_for(columns)

        def complete(values: Array) -> Results:
            return [(0, imputer.complete_means(values, asked, self._broken))]

        def cells(values: Array, _: int) -> Results:
            return self.checked.around(imputer.placed(values), complete)

        return Filling(cells, imputer.chunk_rows(1, on_host=False), columns=columns)

    def draw_filling(self, source: Source, n: int, seed: int, offset: int, departure: Departure) -> Filling:
        imputer, limits = self._imputer, source.limits()
        if not self._stands_alone(limits) or self._structure.analysis or departure:
            return self._filling(source, limits, lambda chunk: draws(chunk, n, seed, departure), n, offset)

        def cells(values: Array, row: int) -> Results:
            which = Draws(range(n), seed, offset + row)
            complete = partial(imputer.complete_draws, draws=which, broken=self._broken)
            return self.checked.around(imputer.placed(values), complete)

        return Filling(cells, imputer.chunk_rows(n, on_host=False), n)

    def off_markers(self, source: Source, filling: Filling) -> Filling:
        """The same, but with no fill that the source's file would read back as a gap."""
        if filling.every_cell or not (markers := source.markers()):
            return filling
        avoidance, limits = (
            Avoidance(markers, self._imputer, self._structure, self._on_markers),
            source.limits(),
        )

        def cells(values: Array, row: int) -> Results:
            ends = limits.by_column(row, len(values))
            for index, filled in filling.cells(values, row):
                yield index, avoidance.applied(to_numpy(values), to_numpy(filled), ends)

        return filling._replace(cells=cells)

    def sample(self, drawn: Array, seed: int, first_row: int) -> Array:
        """The ensemble's new rows, under the rules."""
        if not self._solver:
            return drawn
        chunk = self.chunk(np.full(drawn.shape, np.nan), first_row=first_row)
        drawn = sampled(chunk, to_numpy(drawn), seed)
        self._broken[1] += chunk.unmet.sum(1)
        return drawn

    def warn_of_broken_rules(self) -> None:
        if self._broken.any():
            self._solver.warn(*self._broken)
        if self._on_markers:
            warn(
                f"the rules leave some fills of {listed(sorted(self._on_markers, key=str))} no value but a "
                "marker of --na. Those are no gaps, so read the output without that marker"
            )
        if self._out_of_order:
            warn(
                f"in {self._out_of_order:,} of the rows of {terms().table}, the other rules leave a fill out "
                "of order in a column that was found never to fall, or never to rise"
            )

    def _stands_alone(self, limits: Limits) -> bool:
        return self._imputer.is_whole and not (self._structure.links_rows or len(limits.rows))

    def _needed_for(self, columns: frozenset[Name] | None) -> np.ndarray:
        """bool [columns]: those, and any whose fills the rules could pass on to them."""
        schema = self._structure.schema
        if columns is None:
            return np.ones(len(schema.modelled), bool)
        needed = np.array([column.name in columns for column in schema.row_columns])
        needed[self._solver.columns] = bool(self._solver.rules) or needed[self._solver.columns].any()
        return needed

    def _filling(
        self, source: Source, limits: Limits, results: Callable[[Chunk], Results], n: int, offset: int = 0
    ) -> Filling:
        def of_rows(values: Array, row: int, layout: Layout | None = None) -> Results:
            self.checked(self._structure.extended(values := np.ascontiguousarray(to_numpy(values))))
            chunk = self.chunk(values, layout, offset + row, limits.by_column(row, len(values)))
            yield from results(chunk)
            self._broken += np.stack([chunk.problem.excused, chunk.unmet]).sum(2)
            self._out_of_order += int(chunk.out_of_order.sum())

        chunk_rows = self._imputer.chunk_rows(n, on_host=True)
        if not self._structure.links_rows:
            return Filling(of_rows, chunk_rows, n)
        runs = self._structure.runs(source, copies=n)
        pending = [np.empty(0)] * n  # each copy's fills of the gaps not yet asked for
        done = 0

        def cells(values: Array, row: int) -> Results:
            nonlocal done
            while done < row + len(values):
                run: Run = next(runs)
                for index, filled in of_rows(run.values, done, run.layout):
                    pending[index] = np.concatenate([pending[index], filled[np.isnan(run.values)]])
                done = run.rows.stop
            gaps = np.isnan(values := to_numpy(values))
            for index in range(n):
                filled = values.copy()
                filled[gaps], pending[index] = np.split(pending[index], [gaps.sum()])
                yield index, filled

        return Filling(cells, chunk_rows, n)
