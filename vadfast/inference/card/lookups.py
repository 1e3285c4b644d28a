"""The group-bys' two stages of a fill on a card. `Lookups.fill` and `Lookups.blend` define them."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
from numpy.typing import ArrayLike
from torch import Tensor

from ...kernels.triton import launching
from ...kernels.triton.fill import levels, votes
from ...kernels.triton.fill.candidates import Source
from ...kernels.triton.fill.levels import TILE, TILE_WARPS, GroupBy
from ...kernels.triton.fill.votes import Ballot, Voter
from ...lookups.candidates import FREEDOM, LEAST_CHANCE, MOST_CANDIDATES, NEAREST
from ...lookups.levels import CONSTANT_GRADES, GRADE_ERRORS
from ...lookups.lookup import ROUNDS, Lookup, Lookups
from ...regressions.stage import Regressions
from .chunk import Chunk

_VOTE_PROGRAMS = 2048  # several times what a card holds


class _Pool:
    """Arrays laid end to end, in float64."""

    def __init__(self) -> None:
        self._parts, self._size = [np.empty(0)], 0

    def add(self, array: ArrayLike) -> int:
        """Where it starts."""
        self._parts.append(np.asarray(array, np.float64).ravel())
        self._size += len(self._parts[-1])
        return self._size - len(self._parts[-1])

    def to(self, device: torch.device) -> Tensor:
        return torch.from_numpy(np.concatenate(self._parts)).to(device)


class LookupStages:
    """The group-bys' tables.

    Attributes:
        is_empty: Whether the model has no group-by.
        voted: The columns that any of them votes on.
    """

    def __init__(self, lookups: Lookups, regressions: Regressions) -> None:
        pool, device = _Pool(), regressions.device
        group_bys = [_group_by(lookup, pool) for lookup in lookups.each]
        exact = [record for record, each in zip(group_bys, lookups.each, strict=True) if each.is_exact.any()]
        self._turns = _records(exact * ROUNDS, device)

        # A place is among a group-by's columns.
        places = [
            (index, place)
            for index, lookup in enumerate(lookups.each)
            for place in np.flatnonzero(lookup.odds.any(1)).tolist()
        ]
        columns = np.array([lookups.each[index].design.columns[place] for index, place in places], np.int64)
        slots = columns.argsort(kind="stable").argsort().tolist()
        sources: list[Source] = []
        voters = []
        for (index, place), slot in zip(places, slots, strict=True):
            lookup, targets = lookups.each[index], group_bys[index].targets
            if place < targets:
                voters.append(Voter(index, slot, -1, place, *_target_arrays(lookup, place, pool)))
            else:
                voters.append(Voter(index, slot, len(sources), -1, 0, 0, 0))
                sources.append(_source(lookup, place - targets, pool))
        ballots = _ballots(np.sort(columns), regressions, pool)

        self.is_empty, self.voted = not lookups.each, set(columns.tolist())
        self._pool = pool.to(device)
        self._records = [_records(each, device) for each in (group_bys, sources, voters, ballots)]
        self._voters, self._ballots = len(voters), len(ballots)
        self._scratch_lines = 2 * len(voters) + max((each.targets for each in group_bys), default=0)

    def fill(self, values: Tensor) -> Tensor:
        """Contiguous rows, with the gaps filled that exact levels determine."""
        if not len(self._turns):
            return values.contiguous()
        known = values.clone(memory_format=torch.contiguous_format)
        arguments = self._pool, self._turns, *known.shape, len(self._turns)
        launching.launch(
            levels.fill_exact, triton.cdiv(len(known), TILE.value), TILE_WARPS, known, *arguments
        )
        return known

    def vote(self, chunk: Chunk, expectation: Tensor) -> None:
        if not self._voters:
            return
        programs = min(triton.cdiv(chunk.rows, TILE.value), _VOTE_PROGRAMS)
        scratch = chunk.values.new_empty(programs, self._scratch_lines, TILE.value)
        launching.launch(
            votes.add_votes,
            programs,
            TILE_WARPS,
            *(chunk.values, chunk.is_left, self._pool, *self._records, scratch, expectation),
            *(chunk.rows, chunk.columns, expectation.shape[1]),
            *(self._voters, self._ballots, self._scratch_lines),
            *(MOST_CANDIDATES, NEAREST, FREEDOM, LEAST_CHANCE),
            num_stages=1,
        )


def _records(records: Sequence[tuple[int, ...]], device: torch.device) -> Tensor:
    return torch.tensor(records, dtype=torch.int64, device=device)


def _group_by(lookup: Lookup, pool: _Pool) -> GroupBy:
    design = lookup.design
    return GroupBy(
        sources=len(design.sources),
        targets=len(design.targets),
        inputs=len(design.inputs),
        levels=len(lookup.levels.hashes),
        source_columns=pool.add(design.sources),
        target_columns=pool.add(design.targets),
        is_class=pool.add(design.is_class),
        units=pool.add(design.units),
        input_columns=pool.add(design.inputs),
        input_classes=pool.add(design.classes),
        limits=pool.add(design.limits),
        slopes=pool.add(design.slopes),
        hashes=pool.add(lookup.levels.hashes.view(np.float64)),
        centres=pool.add(lookup.levels.centres.T),
        exact_values=pool.add(lookup._exact_values),
    )


def _target_arrays(lookup: Lookup, target: int, pool: _Pool) -> tuple[int, int, int]:
    """The last three fields of a `Voter`."""
    grades = lookup._grades[target]
    values = pool.add(lookup.levels.values[target])
    return values, pool.add(grades >= CONSTANT_GRADES), pool.add(lookup.odds[target, grades])


def _source(lookup: Lookup, place: int, pool: _Pool) -> Source:
    design, candidates = lookup.design, lookup.candidates[place]
    (order, hashes), (means, variances) = candidates._index, candidates._moments
    scales, coefficients = (
        candidates._normals if len(design.sources) == 1 else (np.empty(0), np.empty((0, 0)))
    )
    is_class, unit = design.source_is_class[place], design.source_units[place]
    least_errors = np.append(-np.inf, np.array(GRADE_ERRORS) * (unit if is_class else unit**2))
    return Source(
        place=place,
        is_class=int(is_class),
        screened=coefficients.shape[1],
        hashes=pool.add(hashes.view(np.float64)),
        order=pool.add(order),
        cells=pool.add(lookup.levels.cells[place]),
        log_sizes=pool.add(np.log(lookup.levels.counts.max(0))),
        means=pool.add(means.T),
        variances=pool.add(variances.T),
        varies=pool.add(lookup.levels.variances.T > 0),
        scales=pool.add(scales),
        coefficients=pool.add(coefficients),
        grades=len(least_errors),
        least_errors=pool.add(least_errors),
        odds=pool.add(lookup.odds[len(design.targets) + place, CONSTANT_GRADES:]),
    )


def _ballots(columns: np.ndarray, regressions: Regressions, pool: _Pool) -> list[Ballot]:
    """`columns` are those of the slots, in rising order."""
    schema, starts, ends = regressions.schema, regressions.starts.tolist(), regressions.ends.T.tolist()
    ballots = []
    for column in np.unique(columns).tolist():
        kind = votes.NUMBER if column < len(schema.numeric) else votes.CATEGORY
        kind = votes.KEY if column in schema.keys else kind
        first, stop = np.searchsorted(columns, [column, column + 1]).tolist()
        ballots.append(Ballot(kind.value, starts[column], first, stop, pool.add(ends[column])))
    return ballots
