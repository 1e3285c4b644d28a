"""Fills and draws under a model's structure.

The ensemble completes the rows first. Some columns are then set: one value for each group, a shift, and the
rules. In each row that this changes, the other gaps are completed anew, given the columns that were set.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from ..data.batches import batch_rows
from ..data.memory import CPU
from ..data.table import Filling, Source
from ..inference.drift import DriftCheck
from ..inference.ensemble import Ensemble
from ..kernels.backends import select
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import normal, uniform
from .layout import Layout
from .nonresponse import acceptance
from .repair import Repair
from .structure import Run, Structure

_RETRIES = 4  # draws of a row that breaks a rule, before its cells are moved instead
_GROUP_ROUNDS = 4
# It completes the flagged rows of a table. In a draw, each call has noise of its own.
Complete = Callable[[Tensor, Tensor], Tensor]
Results = Iterable[tuple[int, Tensor]]


class Completion:
    """For one call. Rows are float64 on the CPU, with the user's columns."""

    def __init__(self, ensemble: Ensemble, structure: Structure) -> None:
        self._ensemble, self._structure, self._checked = ensemble, structure, DriftCheck(ensemble)
        self._repair = Repair(structure.rules, ensemble.transform) if structure.rules else None
        self._broken = torch.zeros(len(structure.rules.rules), dtype=torch.int64)
        self._step = batch_rows(len(ensemble.schema.modelled))

    def mean_filling(self, source: Source) -> Filling:
        ensemble = self._ensemble
        if self._repair or self._structure.links_rows:
            return self._filling(source, lambda values, layout, _: [(0, self.means(values, layout))], 1)
        large = ensemble.amortised is not None
        return Filling(lambda values, _: [(0, ensemble.fill(self._checked(values)))], large_chunks=large)

    def draw_filling(
        self, source: Source, n: int, seed: int, offset: int, shifts: Mapping[int, float]
    ) -> Filling:
        if self._repair or self._structure.links_rows or shifts:
            return self._filling(
                source,
                lambda values, layout, row: self.draws(values, layout, offset + row, n, seed, shifts),
                n,
            )
        draws = self._ensemble.draws
        return Filling(lambda values, row: draws(self._checked(values), range(n), seed, offset + row), n)

    def _filling(
        self, source: Source, results: Callable[[Tensor, Layout | None, int], Results], n: int
    ) -> Filling:
        """`results` takes rows, their layout and the first one's position. It is given whole groups."""
        if not self._structure.links_rows:
            return Filling(lambda values, row: results(self._noted(values), None, row), n, large_chunks=True)
        runs = self._structure.runs(source, copies=n)
        pending = [torch.empty(0, dtype=torch.float64)] * n  # each copy's fills of the gaps not yet asked for
        done = 0

        def cells(values: Tensor, row: int) -> Results:
            nonlocal done
            while done < row + len(values):
                run: Run = next(runs)
                for index, filled in results(self._noted(run.values), run.layout, done):
                    pending[index] = torch.cat([pending[index], filled[run.values.isnan()]])
                done = run.rows.stop
            gaps = values.isnan().cpu()
            for index in range(n):
                fills, pending[index] = pending[index].tensor_split([int(gaps.sum())])
                yield index, values.cpu().masked_scatter(gaps, fills)

        return Filling(cells, n)

    def means(self, values: Tensor, layout: Layout | None, hashes: Tensor | None = None) -> Tensor:
        """`hashes` are those of training rows that these were made from, which are then left out."""
        structure = self._structure
        known = self._structure.known(values, layout)
        context = structure.states.contexts(known, layout)[0] if structure.states and layout else None

        def complete(rows: Tensor, wanted: Tensor, context: Tensor | None = context) -> Tensor:
            rows, extended = rows.clone(), structure.extended(rows, context)
            for part in wanted.nonzero()[:, 0].split(self._step):
                own = None if hashes is None else hashes[part].to(self._ensemble.device)
                rows[part] = structure.own(
                    self._ensemble.fill(extended[part].to(self._ensemble.device), own)
                ).cpu()
            return rows

        filled = complete(known, incomplete := known.isnan().any(1))
        if layout and (states := structure.states) and states.is_smooth:
            alone = complete(known, incomplete, None)
            filled[:, states.features.linear.column[states.smooth]] = states.smoothed(known, layout, alone)
            allowed = self._ensemble.allowed(structure.extended(filled, context).to(self._ensemble.device))
            filled = structure.own(allowed).cpu().where(known.isnan(), known)
        if structure.constant and layout:
            filled, known = self._given(
                self._group_means(filled, layout), filled, known, structure.constant, complete
            )
        return self._ruled(filled, known, values, layout, complete)

    def draws(
        self,
        values: Tensor,
        layout: Layout | None,
        first_row: int,
        n: int,
        seed: int,
        shifts: Mapping[int, float],
        whole: Tensor | None = None,
    ) -> Results:
        """`whole` is as in `Ensemble.draws`. Such rows have gaps that tell nothing, so none is retried."""
        structure, known = self._structure, self._structure.known(values, layout)
        for draw, context, drawn in self._first_draws(known, layout, first_row, n, seed, whole):
            complete = partial(self._drawn, context, draw, seed, first_row, itertools.count(1))
            given = known
            if columns := [*(structure.constant if layout else ()), *shifts]:
                changed = self._shifted(drawn, shifts, Stream(derive_key(seed, "shift", draw), first_row))
                if structure.constant and layout:
                    changed[:, structure.constant] = layout.first_in_group(changed[:, structure.constant])
                drawn, given = self._given(changed, drawn, known, columns, complete)
            if whole is None:
                stream = Stream(derive_key(seed, "acceptance", draw), first_row)
                drawn = self._accepted(drawn, given, values, complete, stream)
            yield draw, self._ruled(drawn, given, values, layout, complete)

    def sample(self, rows: int, seed: int, first_row: int) -> Tensor:
        drawn = self._structure.own(self._ensemble.sample(rows, seed, first_row))
        if not self._repair:
            return drawn
        blank = torch.full(drawn.shape, math.nan, dtype=drawn.dtype)
        complete = partial(self._drawn, None, 0, seed, first_row, itertools.count(1))
        return self._ruled(drawn.cpu(), blank, blank, None, complete)

    def warn_of_broken_rules(self) -> None:
        self._structure.rules.warn_if_broken(self._broken)

    def _noted(self, values: Tensor) -> Tensor:
        """The user's rows, once they have been checked for what deserves a warning."""
        self._checked(self._structure.extended(values := values.cpu()))
        if self._repair:
            self._broken += self._repair.broken(values).sum(0)
        return values

    def _first_draws(
        self, known: Tensor, layout: Layout | None, first_row: int, n: int, seed: int, whole: Tensor | None
    ) -> Iterator[tuple[int, Tensor | None, Tensor]]:
        """Each draw's number, context and rows."""
        structure, device = self._structure, self._ensemble.device
        if not layout:
            rows, whole = (
                each if each is None else structure.extended(each).to(device) for each in (known, whole)
            )
            assert rows is not None
            for draw, drawn in self._ensemble.draws(rows, range(n), seed, first_row, whole):
                yield draw, None, structure.own(drawn).cpu()
            return
        contexts: Iterable[Tensor | None] = [None] * n
        if states := structure.states:
            streams = (Stream(derive_key(seed, "states", draw), first_row) for draw in range(n))
            size, ops = len(states.loadings), select("auto", CPU)
            noise = [normal(ops, stream, len(known), max(size, 1), CPU)[:, :size] for stream in streams]
            contexts = states.contexts(known, layout, torch.stack(noise))
        for draw, context in enumerate(contexts):
            yield (
                draw,
                context,
                self._drawn(context, draw, seed, first_row, iter([0]), known, known.isnan().any(1)),
            )

    def _drawn(
        self,
        context: Tensor | None,
        draw: int,
        seed: int,
        first_row: int,
        retries: Iterator[int],
        rows: Tensor,
        wanted: Tensor,
    ) -> Tensor:
        """Noise is keyed by position, so the rows that are not wanted stay in place, with no gaps."""
        retry, result = next(retries), rows.clone()
        extended = self._structure.extended(rows, context)
        extended = extended.where(wanted[:, None], extended.nan_to_num())
        for start in range(0, len(rows), self._step):
            part = slice(start, start + self._step)
            if wanted[part].any():
                given = extended[part].to(self._ensemble.device)
                [(_, drawn)] = self._ensemble.draws(
                    given, range(draw, draw + 1), seed, first_row + start, retry=retry
                )
                result[part] = self._structure.own(drawn).cpu().where(wanted[part, None], rows[part])
        return result

    def _given(
        self, changed: Tensor, filled: Tensor, known: Tensor, columns: Iterable[int], complete: Complete
    ) -> tuple[Tensor, Tensor]:
        """The rows completed anew where `changed` differs in a gap of these columns, and what was given."""
        columns = list(columns)
        given = known.clone()
        given[:, columns] = changed[:, columns].where(known[:, columns].isnan(), known[:, columns])
        moved = ((given[:, columns] - filled[:, columns]).abs() > 0).any(1)
        anew = complete(given, moved & given.isnan().any(1))
        return anew.where(moved[:, None], filled), given

    def _accepted(
        self, drawn: Tensor, given: Tensor, values: Tensor, complete: Complete, stream: Stream
    ) -> Tensor:
        """Rejection sampling, for a few rounds. The arguments are as for `_ruled`."""
        if not (repair := self._repair):
            return drawn
        gaps, excused, rates = values.isnan(), repair.broken(values), self._structure.unanswered
        chance = acceptance(repair.rules, rates, values) if rates else lambda rows: 1.0
        pending = given[:, repair.rules.columns].isnan().any(1)
        for luck in uniform(select("auto", CPU), stream, len(values), _RETRIES, CPU).T:
            pending &= repair.unlikely(drawn, gaps, excused) | (luck >= chance(drawn))
            drawn = complete(given, pending).where(pending[:, None], drawn)
        return drawn

    def _ruled(
        self,
        filled: Tensor,
        given: Tensor,
        values: Tensor,
        layout: Layout | None,
        complete: Complete,
    ) -> Tensor:
        """`filled` completes `given`, which has the observed `values` and the cells that have been set."""
        if not (repair := self._repair):
            return filled
        gaps, excused = values.isnan(), repair.broken(values)
        columns = repair.rules.columns
        if layout and (constant := sorted({*self._structure.constant} & {*columns})):
            ruled = _repaired_in_groups(repair, filled, values, excused, layout, constant)
        else:
            ruled = repair(filled, gaps, excused)
        given = given.clone()
        given[:, columns] = math.nan
        filled, _ = self._given(ruled, filled, given, columns, complete)
        filled[:, columns] = ruled[:, columns]
        return filled

    def _shifted(self, drawn: Tensor, shifts: Mapping[int, float], stream: Stream) -> Tensor:
        """A whole number is rounded at random, so that it moves by the shift on average."""
        shifted, transform, rules = drawn.clone(), self._ensemble.transform, self._structure.rules
        chances = uniform(select("auto", CPU), stream, len(drawn), 1, CPU)[:, 0]
        for column, amount in shifts.items():
            spacing = float(rules.spacings[column])
            moved = drawn[:, column] + (
                (amount / spacing + chances.double()).floor() * spacing if spacing else amount
            )
            shifted[:, column] = moved.clamp(*transform.bounds[:, column].cpu())
        return shifted

    def _group_means(self, filled: Tensor, layout: Layout) -> Tensor:
        """In the constant columns, each group takes the median of its rows' fills, or the commonest class."""
        filled, members, numeric = filled.clone(), layout.members, len(self._structure.schema.numeric)
        sizes = members.bincount()
        starts = sizes.cumsum(0) - sizes
        for column in self._structure.constant:
            cells = key = filled[:, column]
            if column >= numeric:
                _, which, counts = (members * (1 + int(cells.max())) + cells.long()).unique(
                    return_inverse=True, return_counts=True
                )
                key = -counts[which]
            order = key.argsort(stable=True)
            order = order[members[order].argsort(stable=True)]
            filled[:, column] = cells[order[starts + (sizes // 2) * (column < numeric)]][members]
        return filled


def _repaired_in_groups(
    repair: Repair, filled: Tensor, values: Tensor, excused: Tensor, layout: Layout, constant: list[int]
) -> Tensor:
    """A group keeps the value that one of its rows gives. Otherwise, the row that is moved most decides."""
    gaps, ruled = values.isnan(), filled
    shared = given = layout.first_in_group(repair.rules.determined(values)[:, constant])
    for _ in range(_GROUP_ROUNDS):
        start, held = ruled.where(~ruled.isnan(), filled), torch.zeros_like(gaps)
        held[:, constant] = gaps[:, constant] & ~shared.isnan()
        start[:, constant] = shared.where(held[:, constant], start[:, constant])
        held[:, repair.rules.optional] = False  # these must be free to stay empty
        ruled = repair(start, gaps, excused, held)
        furthest = layout.best_in_group(ruled[:, constant], (ruled - start)[:, constant].abs())
        shared = given.where(~given.isnan(), furthest)
        if not (gaps[:, constant] & ((ruled[:, constant] - shared).abs() > 0)).any():
            break
    return ruled
