"""The kernels that give one block's features of each row, and the normal of its gaps given the rest."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..condition import Gaps, eliminate
from ..lists import append, listed
from .tables import ROWS, STRIP, asinh, clamp, count_in_row, own_rows, read_table

FEWEST_GAPS = tl.constexpr(4)  # the most in the first group of rows; each later one allows four times as many


class Reading(NamedTuple):
    """By feature. Most are those of `Features`."""

    column: tl.tensor
    level: tl.tensor
    least_credible: tl.tensor
    most_credible: tl.tensor
    least_input: tl.tensor
    most_input: tl.tensor
    bend_centre: tl.tensor
    bend_scale: tl.tensor
    centre: tl.tensor
    scale: tl.tensor
    normal_mean: tl.tensor
    is_filled: tl.tensor  # whether this block predicts it


_READING = tl.constexpr(len(Reading._fields))


@triton.jit
def read_reading(table: tl.tensor, feature: tl.tensor, features: tl.tensor) -> Reading:
    return Reading(*read_table(table, feature, features, _READING))


@triton.jit(
    do_not_specialize=[
        *(
            "values",
            "is_left",
            "cell_counts",
            "group_counts",
            "rows",
            "columns",
            "features",
            "groups",
        )
    ]
)
def encode_features(
    values: tl.tensor,  # float64 [rows, columns]
    table: tl.tensor,  # of `Reading`
    x: tl.tensor,  # float64 [rows, features] less the normal's mean
    variance: tl.tensor,  # as x; it is set to 0
    gaps: tl.tensor,  # int16 [rows, features] each row's features that are gaps, rising
    gap_counts: tl.tensor,  # int32 [rows], or 0 where there is nothing to predict
    is_left: tl.tensor,  # [rows]
    cell_places: tl.tensor,  # [features, rows] a list for each feature, of the rows in which to predict it
    cell_counts: tl.tensor,
    group_places: tl.tensor,  # [groups, rows] lists of those rows by their number of gaps
    group_counts: tl.tensor,
    rows: tl.int64,
    columns: tl.int32,
    features: tl.int32,
    groups: tl.int32,
) -> None:
    row, active = own_rows(rows)
    active &= tl.load(is_left + row, active, 0) == 0
    passed, predicted = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, features, STRIP):
        feature = first + tl.arange(0, STRIP)[None, :]
        origin, exists = row[:, None] * features, active[:, None] & (feature < features)
        own = read_reading(table, feature, features)
        given = tl.load(values + row[:, None] * columns + own.column.to(tl.int32), exists, 0.0)
        cell = tl.where((own.level < 0) | (given != given), given, (given == own.level).to(tl.float64))
        cell = tl.where((cell < own.least_credible) | (cell > own.most_credible), float("nan"), cell)
        cell = clamp(cell, own.least_input, own.most_input)
        if tl.max(own.bend_scale) > 0:
            cell = tl.where(own.bend_scale > 0, asinh((cell - own.bend_centre) / own.bend_scale), cell)
        tl.store(x + origin + feature, (cell - own.centre) / own.scale - own.normal_mean, exists)
        tl.store(variance + origin + feature, 0.0, exists)

        is_gap = exists & (cell != cell)
        slot = passed[:, None] + tl.cumsum(is_gap.to(tl.int32), 1) - 1
        tl.store(gaps + origin + slot, feature.to(tl.int16), is_gap)
        passed += count_in_row(is_gap)

        is_wanted = exists & (given != given) & (own.is_filled != 0)
        added = tl.sum(is_wanted.to(tl.int32), 0, keep_dims=True)
        before = tl.atomic_add(cell_counts + feature, added, added > 0, sem="relaxed")
        slot = before + tl.cumsum(is_wanted.to(tl.int32), 0) - 1
        tl.store(cell_places + feature * rows.to(tl.int64) + slot, row[:, None].to(tl.int32), is_wanted)
        predicted += count_in_row(is_wanted)

    tl.store(gap_counts + row, tl.where(predicted > 0, passed, 0), active)
    ungrouped = predicted > 0
    for group in range(groups):
        belongs = ungrouped & (passed <= (FEWEST_GAPS << (2 * group)))
        append(group_places + group * rows.to(tl.int64), group_counts + group, row, belongs)
        ungrouped &= ~belongs


@triton.jit(do_not_specialize=["places", "count", "features", "size", "wants_factor"])
def condition_rows(
    precision: tl.tensor,  # [features, features]
    x: tl.tensor,  # the next four are from `encode_features`; x's gaps get their means
    variance: tl.tensor,
    gaps: tl.tensor,
    gap_counts: tl.tensor,
    places: tl.tensor,  # of rows with at most `size` gaps
    count: tl.tensor,
    scratch: tl.tensor,  # [programs, TILE, size, size]
    factor: tl.tensor,  # [rows, features, features] of zeros, with a line for each gap in turn
    features: tl.int32,
    size: tl.int32,
    wants_factor: tl.int32,
    TILE: tl.constexpr,
    LINES: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """`condition` for a list of rows, of which the programs take TILE in turn."""
    slot = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None, None]
    square, tile = scratch + slot * size * size, tl.program_id(0)
    while tile * TILE < tl.load(count):
        row, active = listed(places, count, tile, TILE)
        row, active = row[:, None, None], active[:, None, None]
        number = tl.load(gap_counts + row, active, 0)
        own = Gaps(active, row * features, number, gaps + row * features + number - 1, 0 * number)
        last_line = factor + (row * features + number - 1) * features
        eliminate(
            precision, x, own, x, variance, square, last_line, features, size, wants_factor, LINES, SIDE
        )
        tl.debug_barrier()  # the next tile reuses the scratch
        tile += tl.num_programs(0)
