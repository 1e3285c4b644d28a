"""Other values for drawn cells that the rules refuse, as `others` in regressions/sweep.py gives them."""

from typing import NamedTuple

import triton
import triton.language as tl

from .conditioning import read_reading
from .drawing import (
    Draw,
    Sweeping,
    class_terms,
    decoded,
    on_levels,
    read_drawing,
    read_predicted,
    standardised,
)
from .prediction import (
    CELLS,
    Predictors,
    Tile,
    read_blend,
)
from .residuals import Donors, draw_residual
from .rules.state import Domains, ends_of, put_pair
from .rules.truncation import truncated_normal
from .tables import INF, clamp

_CANDIDATES = tl.constexpr(8)  # of each sort, for a number
_LEAST_WEIGHT, _GOLDEN = tl.constexpr(1e-4), tl.constexpr((5**0.5 - 1) / 2)


class Column(NamedTuple):
    """All that goes into other values for cells that the rules refuse."""

    tile: Tile
    block: Predictors
    sweeping: Sweeping
    draw: Draw
    donors: Donors
    first: tl.tensor  # of its features
    linear_std: tl.tensor  # [CELLS], as is the next
    offset: tl.tensor  # uniforms
    donor_depth: tl.tensor
    donor_trees: tl.constexpr
    donor_steps: tl.constexpr


@triton.jit
def offer(
    domains: Domains, ruled: tl.tensor, column: Column, lanes: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """As `choose` needs it."""
    if read_drawing(column.sweeping, column.first, column.tile.features).is_class != 0:
        count = _offer_classes(domains, column, lanes)
    else:
        count = _offer_numbers(domains, ruled, column, lanes)
    return count, lanes


@triton.jit
def _offer_numbers(domains: Domains, ruled: tl.tensor, column: Column, lanes: tl.tensor) -> tl.tensor:
    """Further donors' values, and then the normal's between the bounds. Returns how many."""
    tile, sweeping, feature = column.tile, column.sweeping, column.first
    own, drawing = (
        read_blend(column.block, feature, tile.features),
        read_drawing(sweeping, feature, tile.features),
    )
    reading = read_reading(sweeping.readings, feature, tile.features)
    mean, std, _, _ = read_predicted(column.draw, 0)
    low, high = ends_of(domains, ruled, lanes)
    # A point mass stands for all of the normal that lies beyond it.
    least = tl.where(low <= own.least, -INF, (standardised(low, reading) - mean) / std)
    most = tl.where(high >= own.most, INF, (standardised(high, reading) - mean) / std)

    tree, count = drawing.first_tree.to(tl.int32), tl.zeros((), tl.int32)
    while count < 2 * _CANDIDATES:
        step, weight = (count % _CANDIDATES).to(tl.float64), tl.full((CELLS,), 1.0, tl.float64)
        if count < _CANDIDATES:
            chance = column.offset + step * _GOLDEN
            chance -= tl.floor(chance)
            residual = draw_residual(
                tile.seen,
                column.donors,
                tree,
                column.donor_depth,
                chance,
                column.donor_trees,
                column.donor_steps,
            )
            cell = decoded(mean + std * residual, own, reading)
        else:
            residual = truncated_normal(least, most, (step + column.offset) / _CANDIDATES)
            cell = clamp(decoded(mean + std * residual, own, reading), low, high)
            weight *= _LEAST_WEIGHT
        cell = on_levels(cell, column.draw.limits.furthest * column.linear_std, sweeping, drawing)
        put_pair(domains.candidates, count, cell, weight, lanes)
        count += 1
    return count


@triton.jit
def _offer_classes(domains: Domains, column: Column, lanes: tl.tensor) -> tl.tensor:
    """With the regressions' chances. Returns how many."""
    first, features = column.first, column.tile.features
    drawing = read_drawing(column.sweeping, first, features)
    stop, total = drawing.stop.to(tl.int32), tl.zeros((CELLS,), tl.float64)
    for feature in range(first, stop):
        total += class_terms(column.draw, feature - first, read_blend(column.block, feature, features))[0]
    scale = clamp(total, 1.0, INF)
    for feature in range(first, stop):
        chance = class_terms(column.draw, feature - first, read_blend(column.block, feature, features))[0]
        label = read_drawing(column.sweeping, feature, features).label
        put_pair(domains.candidates, feature - first, label, clamp(chance / scale, _LEAST_WEIGHT, INF), lanes)
    rest = clamp(1 - total / scale, _LEAST_WEIGHT, INF)
    put_pair(domains.candidates, stop - first, drawing.last_label, rest, lanes)
    return stop - first + 1
