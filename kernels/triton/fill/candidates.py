"""The vote on a gap in one of a group-by's own sources, which lookups/candidates.py defines."""

from typing import NamedTuple

import triton
import triton.language as tl

from .levels import TILE, GroupBy, Rows, hash_sources, read_cell, read_hash, search, shift
from .tables import INF, clamp

_TARGET_STRIP, _LEVEL_STRIP = tl.constexpr(16), tl.constexpr(32)  # of the product that screens the levels
_MOST_Z, _MOST_ERROR = tl.constexpr(1e3), tl.constexpr(1e9)


class Source(NamedTuple):
    """Sizes, and starts in the pool. Candidates are in the order of `hashes`."""

    place: tl.int64  # among the group-by's sources
    is_class: tl.int64
    screened: tl.int64  # how many candidates, if there is no other source, and otherwise 0
    hashes: tl.int64  # [levels] of the other sources, rising
    order: tl.int64  # [levels] each candidate's level
    cells: tl.int64  # [levels] the source's value in each level
    log_sizes: tl.int64  # [levels]
    means: tl.int64  # [levels + 1, targets], as are the variances; the last are those of the whole table
    variances: tl.int64
    varies: tl.int64  # [levels, targets] whether the level's cells differ
    scales: tl.int64  # [targets], if any are screened
    coefficients: tl.int64  # [3, targets, screened] of z², z and 1, likewise
    grades: tl.int64  # how many
    least_errors: tl.int64  # [grades], as are the odds
    odds: tl.int64


@triton.jit
def source_vote(
    rows: Rows,  # of which only those with a gap in the source are active
    group_by: GroupBy,
    source: Source,
    scratch: tl.tensor,  # float64 [targets, TILE]
    MOST_CANDIDATES: tl.constexpr,
    NEAREST: tl.constexpr,
    FREEDOM: tl.constexpr,
    LEAST_CHANCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[TILE] values and their odds. The softmax over the candidates is taken online."""
    pool, place = rows.pool, tl.arange(0, NEAREST)[None, :]
    hashed, is_open = hash_sources(rows, group_by, source.place)
    first = search(pool + source.hashes, group_by.levels, hashed)
    nearest, most = tl.zeros((TILE, NEAREST), tl.int32), tl.full((), MOST_CANDIDATES, tl.int64)
    if source.screened > 0:
        nearest = _nearest(rows, group_by, source, scratch, NEAREST)
        most = tl.minimum(source.screened, NEAREST)

    zeros = tl.zeros((TILE,), tl.float64)
    best, likeliest, total, mean, squares = zeros - INF, zeros, zeros, zeros, zeros
    turn = tl.zeros((), tl.int64)
    while (turn < most) & (tl.max(is_open.to(tl.int32)) > 0):
        screened = tl.sum(tl.where(place == turn, nearest, 0), 1)
        candidate = tl.where(source.screened > 0, screened, first + turn)
        is_open &= candidate < group_by.levels
        candidate = tl.where(is_open, candidate, 0)
        is_open &= read_hash(pool + source.hashes + candidate) == hashed
        level = tl.load(pool + source.order + candidate).to(tl.int64)
        score = _log_likelihood(
            Rows(rows.cells, is_open, pool), group_by, source, level, FREEDOM, LEAST_CHANCE
        )
        score = tl.where(is_open, score + tl.load(pool + source.log_sizes + level), -INF)
        cell = tl.load(pool + source.cells + level)
        likeliest = tl.where(
            is_open & ((score > best) | ((score == best) & (cell > likeliest))), cell, likeliest
        )

        # West's (1979) weighted mean and squares, with the weights taken against the best score so far.
        higher = tl.maximum(best, score)
        base = tl.where(higher > -INF, higher, 0.0)
        kept, weight = tl.exp(best - base), tl.exp(score - base)
        best, total = higher, total * kept + weight
        step = cell - mean
        mean += weight / tl.maximum(total, 1.0) * step
        squares = squares * kept + weight * step * (cell - mean)
        turn += 1

    unknown = tl.zeros((TILE,), tl.int64) + group_by.levels
    is_like = (total > 0) & (best >= _log_likelihood(rows, group_by, source, unknown, FREEDOM, LEAST_CHANCE))
    error = tl.where(source.is_class != 0, total - 1, squares) / tl.maximum(total, 1.0)
    odds = zeros
    for grade in range(source.grades):
        is_reached = is_like & (error >= tl.load(pool + source.least_errors + grade))
        odds = tl.where(is_reached, tl.load(pool + source.odds + grade), odds)
    return tl.where(source.is_class != 0, likeliest, mean), odds


@triton.jit
def _log_likelihood(
    rows: Rows,
    group_by: GroupBy,
    source: Source,
    level: tl.tensor,  # [TILE], where one beyond the last stands for the whole table
    FREEDOM: tl.constexpr,
    LEAST_CHANCE: tl.constexpr,
) -> tl.tensor:
    """[TILE] of the rows' targets."""
    pool, total = rows.pool, tl.zeros((TILE,), tl.float64)
    for target in range(group_by.targets):
        at, cell = level * group_by.targets + target, read_cell(rows, group_by.target_columns, target)
        is_shifted = tl.load(pool + source.varies + at, (cell == cell) & (level < group_by.levels), 0.0) != 0
        error = cell - tl.load(pool + source.means + at)
        error -= shift(Rows(rows.cells, is_shifted, pool), group_by, level, target)
        variance = tl.load(pool + source.variances + at)
        if tl.load(pool + group_by.is_class + target) != 0:
            miss = clamp(variance, LEAST_CHANCE, 1 - LEAST_CHANCE)
            score = tl.log(tl.where(error == 0, 1 - miss, miss / 2))
        else:
            ratio = clamp(error / tl.load(pool + group_by.units + target), -_MOST_ERROR, _MOST_ERROR)
            score = -(tl.log(variance) + (FREEDOM + 1) * tl.log(1 + ratio * ratio / (FREEDOM * variance))) / 2
        total += tl.where(error == error, score, 0.0)
    return total


@triton.jit
def _nearest(
    rows: Rows, group_by: GroupBy, source: Source, scratch: tl.tensor, NEAREST: tl.constexpr
) -> tl.tensor:
    """[TILE, NEAREST] the likeliest candidates under plain normals. Of equals, the first are taken."""
    pool, lane = rows.pool, tl.arange(0, TILE)
    tl.debug_barrier()  # other threads may still be reading the scratch
    for target in range(group_by.targets):
        centre = tl.load(pool + source.means + group_by.levels * group_by.targets + target)
        z = (read_cell(rows, group_by.target_columns, target) - centre) / tl.load(
            pool + source.scales + target
        )
        tl.store(scratch + target * TILE + lane, clamp(z, -_MOST_Z, _MOST_Z))
    tl.debug_barrier()

    # A candidate takes the place of the last in rank, so the others need not move.
    place, offset = tl.arange(0, NEAREST)[None, :], tl.arange(0, _LEVEL_STRIP)[None, :]
    kept, kept_scores = tl.zeros((TILE, NEAREST), tl.int32), tl.full((TILE, NEAREST), -INF, tl.float32)
    rank = tl.broadcast_to(place, (TILE, NEAREST))
    for first in range(0, source.screened.to(tl.int32), _LEVEL_STRIP):
        scores = _screen(rows, group_by, source, scratch, first + offset)
        top = tl.max(scores, 1, keep_dims=True)
        enters = top > tl.min(kept_scores, 1, keep_dims=True)
        while tl.max(enters.to(tl.int32)) > 0:
            which = tl.min(tl.where(scores == top, offset, _LEVEL_STRIP), 1, keep_dims=True)
            is_replaced = enters & (rank == NEAREST - 1)
            ahead = tl.sum((kept_scores >= top).to(tl.int32), 1, keep_dims=True)
            rank = tl.where(is_replaced, ahead, rank + (enters & (rank >= ahead)).to(tl.int32))
            kept = tl.where(is_replaced, first + which, kept)
            kept_scores = tl.where(is_replaced, top, kept_scores)
            scores = tl.where(offset == which, -INF, scores)
            top = tl.max(scores, 1, keep_dims=True)
            enters = top > tl.min(kept_scores, 1, keep_dims=True)

    ordered = kept
    for i in range(NEAREST):
        ordered = tl.where(place == i, tl.sum(tl.where(rank == i, kept, 0), 1, keep_dims=True), ordered)
    return ordered


@triton.jit
def _screen(
    rows: Rows, group_by: GroupBy, source: Source, scratch: tl.tensor, candidate: tl.tensor
) -> tl.tensor:
    """float32 [TILE, candidates] scores, which are -inf beyond the last candidate and in idle rows."""
    scores, plane = tl.zeros((TILE, _LEVEL_STRIP), tl.float32), group_by.targets * source.screened
    for first in range(0, group_by.targets, _TARGET_STRIP):
        target = first + tl.arange(0, _TARGET_STRIP)
        exists = target < group_by.targets
        z = tl.load(
            scratch + target[None, :] * TILE + tl.arange(0, TILE)[:, None], exists[None, :], float("nan")
        )
        is_seen, z = (z == z).to(tl.float32), tl.where(z == z, z, 0.0).to(tl.float32)
        at = rows.pool + source.coefficients + target[:, None] * source.screened + candidate
        inside = exists[:, None] & (candidate < source.screened)
        scores = tl.dot(z * z, tl.load(at, inside, 0.0).to(tl.float32), scores, input_precision="ieee")
        scores = tl.dot(z, tl.load(at + plane, inside, 0.0).to(tl.float32), scores, input_precision="ieee")
        scores = tl.dot(
            is_seen, tl.load(at + 2 * plane, inside, 0.0).to(tl.float32), scores, input_precision="ieee"
        )
    return tl.where(rows.active[:, None] & (candidate < source.screened), scores, -INF)
