"""The Triton kernel of `condition`, which conditional.py defines.

A row's gaps are numbered last first. With P[m, m] = G G' in that order, row k of W = inverse(G) is gap k's
column of the factor of C. So the variance is the sum of W's squared rows, and the mean is -W' W P[m, o] x[o].
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Gaps(NamedTuple):
    """Of a tile's rows. Each is [ROWS, 1, 1]."""

    active: tl.tensor
    origin: tl.tensor  # where the row starts in x
    number: tl.tensor  # of its gaps
    last: tl.tensor  # points to the last of a rising list, which has each gap's feature plus the `offset`
    offset: tl.tensor


@triton.jit(
    do_not_specialize=["chosen", "features", "size", "wants_factor"],
    do_not_specialize_on_alignment=["precision", "x", "rows"],
)
def condition(
    precision: tl.tensor,  # [features, features]
    x: tl.tensor,  # [table rows, features]
    cells: tl.tensor,  # [gaps] each gap's offset in x, ascending
    counts: tl.tensor,  # [table rows] of gaps
    ends: tl.tensor,  # [table rows] the gaps up to the end of each row
    mean: tl.tensor,  # as x; only the gaps are written
    variance: tl.tensor,  # likewise
    rows: tl.tensor,  # [chosen] those to do, each with at most `size` gaps
    scratch: tl.tensor,  # [chosen, size, size]
    factor: tl.tensor,  # [any, features] of zeros
    factor_ends: tl.tensor,  # [chosen] where each row's part of `factor` ends
    chosen: tl.int64,
    features: tl.int64,
    size: tl.int64,  # at most SIDE
    wants_factor: tl.int32,
    ROWS: tl.constexpr,
    STRIP: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    active = slot < chosen
    row = tl.load(rows + slot, active, 0)
    count, last = tl.load(counts + row, active, 0).to(tl.int32), tl.load(ends + row, active, 0) - 1
    gaps = Gaps(active, row * features, count, cells + last, row * features)
    last_line = factor + (tl.load(factor_ends + slot, active, 0) - 1) * features
    square = scratch + slot * size * size
    eliminate(
        precision, x, gaps, mean, variance, square, last_line, features, size, wants_factor, STRIP, SIDE
    )


@triton.jit
def eliminate(
    precision: tl.tensor,
    x: tl.tensor,
    gaps: Gaps,
    mean: tl.tensor,  # may be x itself
    variance: tl.tensor,
    square: tl.tensor,  # [ROWS, 1, 1] pointers to each row's [size, size] of scratch
    last_line: tl.tensor,  # [ROWS, 1, 1] pointers to the line of the factor for each row's last gap
    features: tl.tensor,
    size: tl.tensor,
    wants_factor: tl.tensor,
    STRIP: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Gaussian elimination of [P[m, m] | I], for ROWS rows at once. Every value is [ROWS, STRIP, SIDE] or 1s.

    Both halves share one square: what is left of P[m, m] on and above the diagonal, and what has become of I
    below it. Step k reads line k, which is final, and changes only later lines. So it needs one barrier.
    """
    ROWS: tl.constexpr = square.shape[0]
    strip, j = tl.arange(0, STRIP)[None, :, None], tl.arange(0, SIDE)[None, None, :]
    active, origin, count = gaps.active, gaps.origin, gaps.number
    most, is_gap = tl.max(count), j < count
    column = tl.load(gaps.last - j, is_gap, 0) - gaps.offset

    # pull = P[m, o] x[o]
    terms = tl.zeros((ROWS, STRIP, SIDE), tl.float64)
    start = tl.zeros((), tl.int64)
    while start < features:
        feature = start + strip
        exists = active & (feature < features)
        value = tl.load(x + origin + feature, exists, 0.0)
        weight = tl.load(precision + feature * features + column, exists & is_gap, 0.0)
        terms += weight * tl.where(value == value, value, 0.0)
        start += STRIP
    pull = tl.sum(terms, 1, keep_dims=True)

    first = tl.zeros((), tl.int32)
    while first < most:
        i = first + strip
        upper = is_gap & (j >= i)
        line = tl.load(gaps.last - i, i < count, 0) - gaps.offset
        tl.store(square + i * size + j, tl.load(precision + line * features + column, upper, 0.0), upper)
        first += STRIP

    centre, spread = tl.zeros((ROWS, 1, SIDE), tl.float64), tl.zeros((ROWS, 1, SIDE), tl.float64)
    k = tl.zeros((), tl.int32)
    while k < most:
        tl.debug_barrier()  # other threads wrote line k
        live, final = k < count, square + k * size
        reciprocal = 1.0 / tl.load(final + k, live, 1.0)
        pivot_line = tl.where(j == k, 1.0, tl.load(final + j, live & is_gap, 0.0))
        done = live & (j <= k)
        w = tl.where(done, pivot_line * tl.sqrt(reciprocal), 0.0)  # row k of W
        centre -= w * tl.sum(w * pull, 2, keep_dims=True)
        spread += w * w
        tl.store(last_line - k * features + column, w, done & (wants_factor != 0))

        first = k + 1
        while first < most:
            i = first + strip
            later = i < count
            at, upper = square + i * size + j, is_gap & (j >= i)
            ratio = tl.load(final + i, later, 0.0) * reciprocal
            before = tl.load(at, upper | (later & (j < k)), 0.0)  # column k of I starts at 0
            tl.store(at, before - ratio * pivot_line, upper | (later & done))
            first += STRIP
        k += 1

    tl.store(mean + origin + column, centre, is_gap)
    tl.store(variance + origin + column, spread, is_gap)
