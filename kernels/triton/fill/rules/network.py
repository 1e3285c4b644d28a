"""The found rules as the kernels take them, and the values that each of their columns can have.

A kernel has a row in each of its CELLS lanes, and all the lanes are at the same column or rule. A column is
counted among those that the rules read, in the order of `Solver.free`.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..prediction import CELLS
from ..tables import INF, clamp, rounded

MOST_POWER = tl.constexpr(308)  # of ten, in float64
_LOG_10 = tl.constexpr(math.log(10))
_NARROW, _INSIDE = tl.constexpr(1e-8), tl.constexpr(1e-7)  # as in vadfast/rules


class Network(NamedTuple):
    """A kernel takes the tensors as one argument. Each `starts` has where the lists after it begin."""

    sizes: tl.tensor  # [3] of the columns, the rules and the twins
    places: tl.tensor  # [columns] in a row
    columns: tl.tensor  # [places] the inverse, or -1
    axes: tl.tensor  # [columns, 4] low, high, spread and spacing
    level_starts: tl.tensor  # [columns + 1]
    levels: tl.tensor
    reader_starts: tl.tensor  # [columns + 1]
    readers: tl.tensor  # the rules that read a column
    constant_starts: tl.tensor  # [columns + 1]
    constants: tl.tensor  # the finite ones of those rules, rising
    term_starts: tl.tensor  # [rules + 1]
    terms: tl.tensor  # a rule's columns
    signs: tl.tensor
    limits: tl.tensor  # [rules, 2] of a sum
    clause_starts: tl.tensor  # [rules + 1]; a sum has no clauses
    source_lows: tl.tensor
    source_highs: tl.tensor
    target_lows: tl.tensor
    target_highs: tl.tensor
    excludes: tl.tensor  # [rules], as is the next
    repeats: tl.tensor
    twins: tl.tensor  # [twins, 2] in turn, the second rule gives way if the first has
    powers: tl.tensor  # of ten, from -MOST_POWER to MOST_POWER


class Axis(NamedTuple):
    low: tl.tensor
    high: tl.tensor
    spread: tl.tensor
    spacing: tl.tensor
    levels: tl.tensor  # points to them
    level_count: tl.tensor


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def span(starts: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(starts + index), tl.load(starts + index + 1)


@triton.jit
def count_below(rising: tl.tensor, count: tl.tensor, x: tl.tensor, OR_EQUAL: tl.constexpr) -> tl.tensor:
    """[CELLS] by bisection. None is below NaN."""
    found = tl.zeros((CELLS,), tl.int32)
    while count > 0:
        half = (count + 1) // 2
        probe = tl.load(rising + found + half - 1)
        found += tl.where(probe <= x if OR_EQUAL else probe < x, half, 0)
        count -= half
    return found


@triton.jit
def axis_of(network: Network, column: tl.tensor) -> Axis:
    own = network.axes + 4 * column
    first, stop = span(network.level_starts, column)
    return Axis(
        tl.load(own),
        tl.load(own + 1),
        tl.load(own + 2),
        tl.load(own + 3),
        network.levels + first,
        stop - first,
    )


@triton.jit
def inward(axis: Axis, low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """To the first and last of its values in an interval."""
    if axis.level_count > 0:
        low, high = _levels_within(axis, low, high)
    elif axis.spacing > 0:
        low, high = low / axis.spacing, high / axis.spacing
        one = tl.full((CELLS,), 1.0, tl.float64)
        low = tl.ceil(low * tl.where(low > 0, one - 1e-13, one + 1e-13)) * axis.spacing + 0.0
        high = tl.floor(high * tl.where(high > 0, one + 1e-13, one - 1e-13)) * axis.spacing + 0.0
    return low, high


@triton.jit
def _levels_within(axis: Axis, low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = count_below(axis.levels, axis.level_count, low, False)
    last = count_below(axis.levels, axis.level_count, high, True) - 1
    return tl.load(axis.levels + first, first < axis.level_count, INF), tl.load(
        axis.levels + last, last >= 0, -INF
    )


@triton.jit
def nearest(axis: Axis, x: tl.tensor) -> tl.tensor:
    if axis.level_count > 0:
        above, below = _levels_within(axis, x, x)
        x = tl.where((above + below) / 2 < x, above, below) + x * 0  # NaN stays
    else:
        x = clamp(x, axis.low, axis.high)
        if axis.spacing > 0:
            x = rounded(x / axis.spacing) * axis.spacing
    return x


@triton.jit
def only_value(network: Network, axis: Axis, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """NaN where an interval has room for several. A narrow one gives a short decimal, as 4.5 or 0."""
    width = high - low
    is_narrow = (width > 0) & (width <= axis.spread * _NARROW)
    power = tl.ceil(1 - tl.log(tl.where(is_narrow, width, 1.0)) / _LOG_10).to(tl.int32)
    scale = tl.load(network.powers + clamp(power, -MOST_POWER, MOST_POWER) + MOST_POWER)
    short = clamp(rounded((low / 2 + high / 2) * scale) / scale, low, high)
    short = tl.where((low <= 0) & (high >= 0), 0.0, short)
    return tl.where(width == 0, low, tl.where(is_narrow, short, float("nan")))


@triton.jit
def inside(axis: Axis, x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The nearest values within the intervals."""
    is_discrete = (axis.spacing > 0) | (axis.level_count > 0)
    margin = tl.where(is_discrete, 0.0, tl.minimum((high - low) / 2, axis.spread * _INSIDE))
    return tl.where(x < low, low + margin, tl.where(x > high, high - margin, x))


@triton.jit
def step_of(axis: Axis) -> tl.tensor:
    """The least move that is worth a trial."""
    return tl.where(axis.spacing > 0, axis.spacing, axis.spread * _INSIDE)
