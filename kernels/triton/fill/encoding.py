"""The first kernels of a fill: rows in the model's units, and what the encoder and the bank see of them."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..lists import append, listed
from .tables import INF, ROWS, STRIP, asinh, clamp, count_in_row, is_finite, own_rows, read_table

# What a feature takes from its cell. All but the last two are 0 in a gap.
VALUE, SQUARE, IS_EXACT, EQUALS_LOW, CLAMPED, IS_GAP, ONE = map(tl.constexpr, range(7))


class Encoding(NamedTuple):
    """By column. Up to `clip` they are those of `Transform`, and leave a class as it is."""

    centre: tl.tensor
    scale: tl.tensor  # NaN where the model sees only gaps
    curved: tl.tensor
    gain: tl.tensor
    offset: tl.tensor
    low_mass: tl.tensor
    high_mass: tl.tensor
    clip: tl.tensor
    needs_latent: tl.tensor  # whether a gap takes anything from the latent model


class Feature(NamedTuple):
    kind: tl.tensor
    column: tl.tensor
    low: tl.tensor
    high: tl.tensor


_ENCODING, _FEATURE = tl.constexpr(len(Encoding._fields)), tl.constexpr(len(Feature._fields))


@triton.jit(do_not_specialize=["values", "count", "rows", "columns", "numeric", "most_gaps"])
def encode_rows(
    values: tl.tensor,  # float64 [rows, columns]
    table: tl.tensor,  # of `Encoding`
    x: tl.tensor,  # float32 [rows, columns]
    tallies: tl.tensor,  # float32 [rows, 2] of the cells of x that are observed, and of the exact numbers
    is_left: tl.tensor,  # int32 [rows] set where a row has over `most_gaps`
    places: tl.tensor,  # gets the other rows that need the latent model
    count: tl.tensor,
    rows: tl.int64,
    columns: tl.int32,
    numeric: tl.int32,
    most_gaps: tl.int32,
) -> None:
    row, active = own_rows(rows)
    zeros = tl.zeros((ROWS,), tl.int32)
    gaps, latent_gaps, observed, exact = zeros, zeros, zeros, zeros
    for first in range(0, columns, STRIP):
        column = first + tl.arange(0, STRIP)[None, :]
        at, exists = row[:, None] * columns + column, active[:, None] & (column < columns)
        own = Encoding(*read_table(table, column, columns, _ENCODING))
        cell = tl.load(values + at, exists, float("nan"))
        ratio = (cell - own.centre) / own.scale
        y = tl.where(own.curved != 0, asinh(ratio), ratio) * own.gain + own.offset
        y = clamp(y, -own.clip, own.clip).to(tl.float32)
        y = tl.where(cell >= own.high_mass, INF, tl.where(cell <= own.low_mass, -INF, y))
        tl.store(x + at, y, exists)

        is_gap = exists & (cell != cell)
        gaps += count_in_row(is_gap)
        latent_gaps += count_in_row(is_gap & (own.needs_latent != 0))
        observed += count_in_row(y == y)
        exact += count_in_row(is_finite(y) & (column < numeric))
    tl.store(tallies + 2 * row, observed.to(tl.float32), active)
    tl.store(tallies + 2 * row + 1, exact.to(tl.float32), active)
    left = gaps > most_gaps
    tl.store(is_left + row, left.to(tl.int32), active)
    append(places, count, row, (latent_gaps > 0) & ~left)


@triton.jit(do_not_specialize=["count", "columns", "size"])
def row_features(
    x: tl.tensor,  # [rows, columns]
    table: tl.tensor,  # of `Feature`
    places: tl.tensor,
    count: tl.tensor,
    features: tl.tensor,  # [rows, size]
    columns: tl.int32,
    size: tl.int32,
) -> None:
    if tl.program_id(0) * ROWS >= tl.load(count):
        return
    row, active = listed(places, count, tl.program_id(0), ROWS)
    for first in range(0, size, STRIP):
        feature = first + tl.arange(0, STRIP)[None, :]
        own = Feature(*read_table(table, feature, size, _FEATURE))
        kind, low, high = own.kind.to(tl.int32), own.low.to(tl.float32), own.high.to(tl.float32)
        cell = tl.load(x + row[:, None] * columns + own.column.to(tl.int32), active[:, None], float("nan"))
        value = tl.where(is_finite(cell), cell, 0.0)
        result = tl.where(kind == SQUARE, value * value, value)
        result = tl.where(kind == IS_EXACT, is_finite(cell).to(tl.float32), result)
        result = tl.where(kind == EQUALS_LOW, (cell == low).to(tl.float32), result)
        result = tl.where((kind == CLAMPED) & (cell == cell), clamp(cell, low, high), result)
        result = tl.where(kind == IS_GAP, (cell != cell).to(tl.float32), result)
        result = tl.where(kind == ONE, 1.0, result)
        tl.store(features + row[:, None] * size + feature, result, active[:, None] & (feature < size))
