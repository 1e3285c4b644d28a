"""The kernels for rows that have a gap, and a cell beyond the training range.

Such a row takes a slot. Its copy, with gaps in place of those cells, goes through the same stages as the
chunk's own rows. The slots' order varies from run to run, and no row's result depends on it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .conditioning import read_reading
from .guesses import allowed, read_allowed
from .tables import ROWS, STRIP, clamp, count_in_row, lerp, own_rows, read_table

SOURCES, TRUST_WARPS = tl.constexpr(64), 1  # features at once
_MOST_EXCESS, _LEAST_DOUBT = tl.constexpr(1e9), tl.constexpr(1e-9)


class Span(NamedTuple):
    """By column that the block fills."""

    column: tl.tensor
    first: tl.tensor  # of its features
    stop: tl.tensor  # before any bent copy


class Limits(NamedTuple):
    """As in regressions/extrapolation.py."""

    most_bend: tl.tensor
    contradiction: tl.tensor
    sureness: tl.tensor
    exact_variance: tl.tensor  # below it, a relation holds ever further out


_SPAN, _LIMITS = tl.constexpr(len(Span._fields)), tl.constexpr(len(Limits._fields))


@triton.jit(do_not_specialize=["known", "count", "rows", "slots", "columns"])
def copy_unfamiliar(
    known: tl.tensor,  # float64 [rows, columns]
    ends: tl.tensor,  # [2, columns] of the training range
    values: tl.tensor,  # [rows + 2 * slots, columns] gets the rows, the copies, and the copies' originals
    origins: tl.tensor,  # int64 [rows + slots] gets the place among the known rows of each of the first two
    trust: tl.tensor,  # [slots, columns], which it sets to 1
    count: tl.tensor,  # of the rows that want a slot, even if there are too few
    rows: tl.int64,
    slots: tl.int64,
    columns: tl.int32,
) -> None:
    row, active = own_rows(rows)
    gaps, outside = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, columns, STRIP):
        column = first + tl.arange(0, STRIP)[None, :]
        at, exists = row[:, None] * columns + column, active[:, None] & (column < columns)
        cell = tl.load(known + at, exists, float("nan"))
        tl.store(values + at, cell, exists)
        gaps += count_in_row(exists & (cell != cell))
        outside += count_in_row(_is_outside(cell, ends, column, columns))
    tl.store(origins + row, row, active)

    wanted = ((gaps > 0) & (outside > 0)).to(tl.int32)
    if tl.sum(wanted) > 0:
        slot = tl.atomic_add(count, tl.sum(wanted), sem="relaxed").to(tl.int64) + tl.cumsum(wanted, 0) - 1
        has_slot = (wanted != 0) & (slot < slots)
        tl.store(origins + rows + slot, row, has_slot)
        for first in range(0, columns, STRIP):
            column = first + tl.arange(0, STRIP)[None, :]
            at, exists = slot[:, None] * columns + column, has_slot[:, None] & (column < columns)
            cell = tl.load(known + row[:, None] * columns + column, exists, 0.0)
            hidden = tl.where(_is_outside(cell, ends, column, columns), float("nan"), cell)
            tl.store(values + rows * columns + at, hidden, exists)
            tl.store(values + (rows + slots) * columns + at, cell, exists)
            tl.store(trust + at, 1.0, exists)


@triton.jit
def _is_outside(cell: tl.tensor, ends: tl.tensor, column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    low, high = read_table(ends, column, columns, 2)
    return (cell < low) | (cell > high)


@triton.jit(do_not_specialize=["values", "count", "slots", "columns", "features", "span_count"])
def find_trust(
    values: tl.tensor,  # [2 * slots, columns] the copies, and then their originals
    x: tl.tensor,  # [2 * slots, features] from `condition_rows`, as is the next
    variance: tl.tensor,
    readings: tl.tensor,
    ends: tl.tensor,  # [2, features]
    weights: tl.tensor,  # [features, 4, features] for each gap's feature, the `PairWeights` of every source
    spans: tl.tensor,  # of `Span`
    constants: tl.tensor,  # of `Limits`
    trust: tl.tensor,  # [slots, columns], which it sets in the originals' gaps
    count: tl.tensor,
    slots: tl.int64,
    columns: tl.int32,
    features: tl.int32,
    span_count: tl.int32,
) -> None:
    """As `Extrapolation.trust`, with a program for each slot."""
    slot = tl.program_id(0).to(tl.int64)
    if slot >= tl.load(count):
        return
    limits = Limits(*read_table(constants, 0, 1, _LIMITS))
    cells, copy, original = values + (slots + slot) * columns, slot * features, (slots + slot) * features
    for index in range(span_count):
        span = Span(*read_table(spans, index, span_count, _SPAN))
        cell = tl.load(cells + span.column.to(tl.int32))
        if cell != cell:
            gain, error = tl.zeros((SOURCES,), tl.float64), tl.zeros((SOURCES,), tl.float64)
            for first in range(0, features, SOURCES):
                source = first + tl.arange(0, SOURCES)
                inside = source < features
                own_x = tl.load(x + original + source, inside, 0.0)
                miss = own_x - tl.load(x + copy + source, inside, 0.0)
                doubt = tl.load(variance + copy + source, inside, 1.0)
                reach, bend, excess, surprise = _terms(
                    cells, readings, ends, source, features, miss, doubt, limits
                )
                for feature in range(span.first.to(tl.int32), span.stop.to(tl.int32)):
                    pair = read_table(weights + feature * 4 * features, source, features, 4)
                    inexact = clamp(tl.load(variance + original + feature) / limits.exact_variance, 0.0, 1.0)
                    inexact *= inexact
                    gain += reach * pair[0]
                    error += (bend * pair[1] + excess * pair[2]) * (inexact * inexact) + surprise * pair[3]
            share = tl.sum(gain) / tl.maximum(tl.sum(gain + error), 1e-30)
            tl.store(trust + slot * columns + span.column.to(tl.int32), share)


@triton.jit
def _terms(
    cells: tl.tensor,
    readings: tl.tensor,
    ends: tl.tensor,
    source: tl.tensor,
    features: tl.tensor,
    miss: tl.tensor,  # of each cell from what the familiar ones expect of it
    doubt: tl.tensor,  # the variance of that
    limits: Limits,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """[SOURCES] what each of the `PairWeights` multiplies. All are 0 within the training range."""
    own = read_reading(readings, source, features)
    low, high = read_table(ends, source, features, 2)
    cell = tl.load(cells + own.column.to(tl.int32))
    is_outside = (source < features) & ((cell < low) | (cell > high))
    end = clamp(cell, low, high)
    excess = tl.where(is_outside, clamp((cell - end) / own.scale, -_MOST_EXCESS, _MOST_EXCESS), 0.0)
    edge = tl.where(is_outside, (end - own.centre) / own.scale - own.normal_mean, 0.0)
    bend = excess * clamp(2 * edge + excess, -limits.most_bend, limits.most_bend)

    is_read = is_outside & (cell >= own.least_credible) & (cell <= own.most_credible)
    doubt = clamp(doubt, _LEAST_DOUBT, 1.0)
    miss = tl.maximum(tl.where(is_read, tl.abs(miss), 0.0) - limits.contradiction * tl.sqrt(doubt), 0.0)
    surprise = miss * miss * tl.exp(limits.sureness * tl.log(1 - doubt)) / doubt
    return (edge + excess) * (edge + excess), bend * bend, excess * excess, surprise


@triton.jit(
    do_not_specialize=[
        *("filled", "chances", "count", "rows", "slots", "columns", "numeric", "most_codes", "is_drawn")
    ]
)
def fall_back(
    filled: tl.tensor,  # [rows + slots, columns] from `write_guesses`
    values: tl.tensor,  # these three are from `copy_unfamiliar`
    origins: tl.tensor,
    trust: tl.tensor,
    chances: tl.tensor,  # [rows + slots] uniforms, read only if it `is_drawn`
    table: tl.tensor,  # these two are as for `write_guesses`
    codes: tl.tensor,
    is_left: tl.tensor,
    count: tl.tensor,
    rows: tl.int64,
    slots: tl.int64,
    columns: tl.int32,
    numeric: tl.int32,
    most_codes: tl.int32,
    is_drawn: tl.int32,
    AMPLE_TRUST: tl.constexpr,
) -> None:
    """Moves each original's fills towards its copy's. In a draw, a cell stays by the chance of its trust."""
    if tl.program_id(0) * ROWS >= tl.load(count):
        return
    slot, active = own_rows(tl.minimum(tl.load(count).to(tl.int64), slots))
    row = tl.load(origins + rows + slot, active, 0)
    active &= (tl.load(is_left + row, active, 1) == 0) & (tl.load(is_left + rows + slot, active, 1) == 0)
    doubtful = tl.zeros((ROWS,), tl.int32)
    for first in range(0, columns, STRIP):
        column = first + tl.arange(0, STRIP)[None, :]
        exists = active[:, None] & (column < columns)
        doubtful += count_in_row(tl.load(trust + slot[:, None] * columns + column, exists, 1.0) < AMPLE_TRUST)

    chance = tl.load(chances + rows + slot, active & (is_drawn != 0), 0.5)[:, None]
    for first in range(0, columns, STRIP):
        column = first + tl.arange(0, STRIP)[None, :]
        at, copy_at = row[:, None] * columns + column, (rows + slot[:, None]) * columns + column
        cell = tl.load(values + at, (doubtful[:, None] > 0) & (column < columns), 0.0)
        is_gap, is_number = cell != cell, column < numeric
        weight = tl.load(trust + slot[:, None] * columns + column, is_gap, 1.0)
        # A class is one or the other.
        weight = tl.where(is_number & (is_drawn == 0), weight, (chance < weight).to(tl.float64))
        own = tl.load(filled + at, is_gap, 0.0)
        blend = lerp(tl.load(filled + copy_at, is_gap, 0.0), own, weight)
        if first < numeric:
            blend = tl.where(
                is_number,
                allowed(blend, read_allowed(table, column, numeric), codes, column, numeric, most_codes),
                blend,
            )
        tl.debug_barrier()  # other threads may still be reading these cells
        tl.store(filled + at, blend, is_gap & (weight < 1))
