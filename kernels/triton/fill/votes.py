"""The kernel that adds the group-bys' votes to the rows' expectations, as `Lookups.blend` defines."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..plan import read
from .candidates import Source, source_vote
from .levels import TILE, Rows, find_level, read_cell, read_group_by, shift
from .tables import clamp

NUMBER, CATEGORY, KEY = map(tl.constexpr, range(3))


class Voter(NamedTuple):
    """One group-by, on one column. Those of a group-by follow each other."""

    group_by: tl.int64
    slot: tl.int64  # of its votes, where those on a column follow each other
    source: tl.int64  # its record, or -1 if the column is a target, which the other fields describe
    target: tl.int64
    guesses: tl.int64  # [levels] in the pool, as are the next two
    is_shifted: tl.int64
    odds: tl.int64


class Ballot(NamedTuple):
    """A column that gets votes."""

    kind: tl.int64
    place: tl.int64  # in an expectation
    first_slot: tl.int64
    stop_slot: tl.int64
    ends: tl.int64  # [2] in the pool, of the training range


_VOTER, _SOURCE, _BALLOT = (tl.constexpr(len(each._fields)) for each in (Voter, Source, Ballot))


@triton.jit(do_not_specialize=["rows", "columns", "width", "voter_count", "ballot_count", "scratch_lines"])
def add_votes(
    values: tl.tensor,  # float64 [rows, columns]
    is_left: tl.tensor,  # [rows] that get no votes
    pool: tl.tensor,
    group_bys: tl.tensor,  # these four are records
    sources: tl.tensor,
    voters: tl.tensor,
    ballots: tl.tensor,
    scratch: tl.tensor,  # [programs, scratch_lines, TILE] each slot's values and odds, then spare lines
    expectation: tl.tensor,  # [rows, width]
    rows: tl.int64,
    columns: tl.int32,
    width: tl.int32,
    voter_count: tl.int32,
    ballot_count: tl.int32,
    scratch_lines: tl.int32,
    MOST_CANDIDATES: tl.constexpr,
    NEAREST: tl.constexpr,
    FREEDOM: tl.constexpr,
    LEAST_CHANCE: tl.constexpr,
) -> None:
    """The programs take the tiles in turn."""
    tile = tl.program_id(0).to(tl.int64)
    own_scratch = scratch + tile * scratch_lines * TILE
    votes, spare = own_scratch + tl.arange(0, TILE), own_scratch + 2 * voter_count * TILE
    while tile * TILE < rows:
        row = tile * TILE + tl.arange(0, TILE)
        own = Rows(values + row * columns, tl.load(is_left + row, row < rows, 1) == 0, pool)
        level, is_found, searched = tl.zeros((TILE,), tl.int64), own.active, tl.full((), -1, tl.int64)
        for index in range(voter_count):
            voter = Voter(*read(voters + index * _VOTER, _VOTER, tl.int64))
            group_by = read_group_by(group_bys, voter.group_by)
            value, odds = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
            if voter.source < 0:
                if voter.group_by != searched:
                    level, is_found = find_level(own, group_by)
                    searched = voter.group_by
                cell = read_cell(own, group_by.target_columns, voter.target)
                odds = tl.load(pool + voter.odds + level, is_found & (cell != cell), 0.0)
                is_shifted = tl.load(pool + voter.is_shifted + level, odds != 0, 0.0) != 0
                value = tl.load(pool + voter.guesses + level)
                value += shift(Rows(own.cells, is_shifted, pool), group_by, level, voter.target)
            else:
                source = Source(*read(sources + voter.source * _SOURCE, _SOURCE, tl.int64))
                cell = read_cell(own, group_by.source_columns, source.place)
                lacking = Rows(own.cells, own.active & (cell != cell), pool)
                if tl.max(lacking.active.to(tl.int32)) > 0:
                    value, odds = source_vote(
                        lacking, group_by, source, spare, MOST_CANDIDATES, NEAREST, FREEDOM, LEAST_CHANCE
                    )
            tl.store(votes + 2 * voter.slot * TILE, value)
            tl.store(votes + (2 * voter.slot + 1) * TILE, odds)

        tl.debug_barrier()
        for index in range(ballot_count):
            ballot = Ballot(*read(ballots + index * _BALLOT, _BALLOT, tl.int64))
            at = expectation + row * width + ballot.place
            if ballot.kind == NUMBER:
                _average(at, votes, ballot, pool)
            elif ballot.kind == CATEGORY:
                _add_to_classes(at, votes, ballot)
            else:
                _elect(at, votes, ballot)
        tl.debug_barrier()  # the next tile reuses the scratch
        tile += tl.num_programs(0)


@triton.jit
def _vote(votes: tl.tensor, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[TILE] values and odds."""
    return tl.load(votes + 2 * slot * TILE), tl.load(votes + (2 * slot + 1) * TILE)


@triton.jit
def _average(at: tl.tensor, votes: tl.tensor, ballot: Ballot, pool: tl.tensor) -> None:
    """The model's own mean has odds of 1."""
    least, most = tl.load(pool + ballot.ends), tl.load(pool + ballot.ends + 1)
    total = tl.zeros((TILE,), tl.float64)
    for slot in range(ballot.first_slot, ballot.stop_slot):
        total += _vote(votes, slot)[1]
    mean, pull = tl.load(at, total > 0, 0.0), tl.zeros((TILE,), tl.float64)
    for slot in range(ballot.first_slot, ballot.stop_slot):
        value, odds = _vote(votes, slot)
        pull += tl.where(odds > 0, odds * (clamp(value, least, most) - mean), 0.0)
    tl.store(at, mean + pull / (1 + total), total > 0)


@triton.jit
def _add_to_classes(at: tl.tensor, votes: tl.tensor, ballot: Ballot) -> None:
    for slot in range(ballot.first_slot, ballot.stop_slot):
        value, odds = _vote(votes, slot)
        chance = at + tl.where(odds > 0, value, 0.0).to(tl.int32)
        tl.store(chance, tl.load(chance, odds > 0, 0.0) + odds, odds > 0)
        tl.debug_barrier()  # the next vote may be for the same class


@triton.jit
def _elect(at: tl.tensor, votes: tl.tensor, ballot: Ballot) -> None:
    """A key gets the class with most votes, and of equals the last."""
    winner, most = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    for slot in range(ballot.first_slot, ballot.stop_slot):
        value, total = _vote(votes, slot)[0], tl.zeros((TILE,), tl.float64)
        for other in range(ballot.first_slot, ballot.stop_slot):
            other_value, odds = _vote(votes, other)
            total += tl.where(other_value == value, odds, 0.0)
        wins = (total > most) | ((total == most) & (value > winner))
        winner, most = tl.where(wins, value, winner), tl.where(wins, total, most)
    tl.store(at, winner, most > 0)
