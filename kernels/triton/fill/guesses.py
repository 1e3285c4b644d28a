"""The last kernel, which writes each gap's best guess, or its draw, as a value that its column allows."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..lists import append
from .tables import INF, ROWS, STRIP, clamp, count_in_row, is_finite, own_rows, read_table, rounded


class Allowed(NamedTuple):
    """By numeric column."""

    least: tl.tensor
    most: tl.tensor
    spacing: tl.tensor  # of its values, or 0
    for_zero: tl.tensor  # what takes the place of a 0, or NaN
    is_modelled: tl.tensor  # otherwise a gap may stay


_ALLOWED = tl.constexpr(len(Allowed._fields))


@triton.jit(
    do_not_specialize=[
        "values",
        "expectation",
        "filled",
        "places",
        "count",
        "rows",
        "columns",
        "numeric",
        "width",
        "most_codes",
        "is_drawn",
    ]
)
def write_guesses(
    values: tl.tensor,  # float64 [rows, columns]
    expectation: tl.tensor,  # [rows, width], read only in the gaps
    table: tl.tensor,  # of `Allowed`
    codes: tl.tensor,  # [most_codes, numeric] the only values that a column takes, rising, and then inf
    first_classes: tl.tensor,  # [categoricals + 1] in an expectation
    is_left: tl.tensor,  # [rows]
    filled: tl.tensor,  # as the values
    places: tl.tensor,  # gets the rows that were left out, and those whose guesses are not finite
    count: tl.tensor,
    rows: tl.int64,
    columns: tl.int32,
    numeric: tl.int32,
    width: tl.int32,
    most_codes: tl.int32,
    is_drawn: tl.int32,  # then `expectation` has rows like the values, with a class for each category
) -> None:
    row, exists = own_rows(rows)
    faults = tl.load(is_left + row, exists, 0)
    active = exists & (faults == 0)
    for first in range(0, numeric, STRIP):
        column = first + tl.arange(0, STRIP)[None, :]
        at, inside = row[:, None] * columns + column, active[:, None] & (column < numeric)
        own, cell = read_allowed(table, column, numeric), tl.load(values + at, inside, 0.0)
        mean = tl.load(expectation + row[:, None] * width + column, cell != cell, 0.0)
        is_faulty = (own.is_modelled != 0) & ~is_finite(clamp(mean, own.least, own.most))
        faults += count_in_row((cell != cell) & is_faulty)
        guess = allowed(mean, own, codes, column, numeric, most_codes)
        tl.store(filled + at, tl.where(cell != cell, guess, cell), inside)

    for categorical in range(columns - numeric):
        at = row * columns + numeric + categorical
        code = tl.load(values + at, active, 0.0)
        if is_drawn != 0:
            chosen = tl.load(expectation + at, code != code, 0.0)
        else:
            chosen = _likeliest(expectation + row * width, first_classes + categorical, code != code)
        faults += (chosen != chosen).to(tl.int32)
        tl.store(filled + at, tl.where(code != code, chosen, code), active)
    append(places, count, row, faults > 0)


@triton.jit
def read_allowed(table: tl.tensor, column: tl.tensor, numeric: tl.tensor) -> Allowed:
    return Allowed(*read_table(table, column, numeric, _ALLOWED))


@triton.jit
def allowed(
    x: tl.tensor, own: Allowed, codes: tl.tensor, column: tl.tensor, numeric: tl.tensor, most_codes: tl.tensor
) -> tl.tensor:
    """The nearest values that the columns take."""
    x = clamp(x, own.least, own.most)
    x = tl.where(own.spacing > 0, rounded(x / own.spacing) * own.spacing, x)
    if most_codes > 0:
        x = _nearest_code(x, codes + tl.minimum(column, numeric - 1), numeric, most_codes)
    return tl.where((x == 0) & (own.for_zero == own.for_zero), own.for_zero, x)


@triton.jit
def _likeliest(expectation: tl.tensor, first_class: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    """float64 [ROWS] the first such class, or NaN if any chance is not finite."""
    start = tl.load(first_class).to(tl.int32)
    classes = tl.load(first_class + 1).to(tl.int32) - start
    top = tl.full((ROWS,), -INF, tl.float64)
    likeliest, faults = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, classes, STRIP):
        label = first + tl.arange(0, STRIP)[None, :]
        is_read = is_wanted[:, None] & (label < classes)
        chances = tl.load(expectation[:, None] + start + label, is_read, -INF)
        most = tl.max(chances, 1)
        likeliest = tl.where(
            most > top, tl.min(tl.where(chances == most[:, None], label, classes), 1), likeliest
        )
        top = tl.maximum(top, most)
        faults += count_in_row(is_read & ~is_finite(chances))
    return tl.where(faults > 0, float("nan"), likeliest.to(tl.float64))


@triton.jit
def _nearest_code(x: tl.tensor, codes: tl.tensor, stride: tl.tensor, count: tl.tensor) -> tl.tensor:
    """By bisection of the middles between the codes. Where a column has none, x stays."""
    first = tl.zeros(x.shape, tl.int32)
    while count > 1:
        half = count // 2
        above = codes + (first + half).to(tl.int64) * stride
        first = tl.where(x > (tl.load(above - stride) + tl.load(above)) / 2, first + half, first)
        count -= half
    code = tl.load(codes + first.to(tl.int64) * stride)
    return tl.where(code < INF, code, x)
