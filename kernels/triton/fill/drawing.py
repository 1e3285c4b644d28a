"""Draws CELLS cells of one column, given the earlier cells of their rows, for the kernel of sweep.py."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..cells import INPUTS
from .conditioning import Reading, read_reading
from .prediction import (
    CELLS,
    Blend,
    Predictors,
    Tile,
    View,
    correct,
    input_means,
    on_point_masses,
    read_blend,
    unit_and_share,
    view_of,
)
from .residuals import key_errors
from .tables import INF, asinh, clamp, read_table, sinh

STRIP = tl.constexpr(8)  # features at once
PREDICTED_LINES = tl.constexpr(4)  # of the workspace, for each feature of a column


class Drawing(NamedTuple):
    """By feature."""

    number: tl.tensor  # in the block's own order
    stop: tl.tensor  # of its column's features
    is_class: tl.tensor
    label: tl.tensor  # the cell that its mean is the chance of
    last_label: tl.tensor  # the one that has what its column's features leave
    spread: tl.tensor  # these three are of its donors
    reach: tl.tensor
    first_tree: tl.tensor
    first_level: tl.tensor  # these two are of its rounding
    levels: tl.tensor


class Limits(NamedTuple):
    """One entry, with the constants of the same names in regressions/."""

    latent_noise: tl.tensor
    exact_noise: tl.tensor
    most_factor: tl.tensor
    most_term: tl.tensor
    correction_scale: tl.tensor
    least_chance: tl.tensor
    furthest: tl.tensor
    most_surprise: tl.tensor


class Sweeping(NamedTuple):
    """The tensors that only draws need. A kernel takes them as one argument."""

    readings: tl.tensor  # these three are tables
    drawings: tl.tensor
    limits: tl.tensor
    factors: tl.tensor  # [features, 2, INPUTS] the two features in each product that mends a draw
    mending: tl.tensor  # [features, 2, 3, INPUTS] slopes of the products, the inputs, and the last two terms
    levels: tl.tensor  # [levels, 3] of rounding: the values, and their intervals' lows and highs


class Draw(NamedTuple):
    parameters: tl.tensor  # points to its [features, features + 2]
    seed: tl.tensor
    first_x: tl.tensor  # [CELLS] pointers to the rows' means before any cell was drawn
    predicted: tl.tensor  # [CELLS] pointers to the lines in the workspace
    limits: Limits


_DRAWING = tl.constexpr(len(Drawing._fields))
_MOST_SHIFT = tl.constexpr(8.0)  # as in `CoefficientDraws.shifts`


@triton.jit
def read_drawing(sweeping: Sweeping, feature: tl.tensor, features: tl.tensor) -> Drawing:
    return Drawing(*read_table(sweeping.drawings, feature, features, _DRAWING))


@triton.jit
def encoded(cell: tl.tensor, own: Reading) -> tl.tensor:
    """As `Features.encode_one`."""
    if own.level >= 0:
        cell = (cell == own.level).to(tl.float64)
    return standardised(clamp(cell, own.least_input, own.most_input), own)


@triton.jit
def standardised(cell: tl.tensor, own: Reading) -> tl.tensor:
    if own.bend_scale > 0:
        cell = asinh((cell - own.bend_centre) / own.bend_scale)
    return (cell - own.centre) / own.scale


@triton.jit
def predict(
    tile: Tile,
    block: Predictors,
    sweeping: Sweeping,
    draw: Draw,
    feature: tl.tensor,
    first: tl.tensor,  # of its column's features
    DEPTH: tl.constexpr,
    MOST_KEY_INPUT: tl.constexpr,
) -> None:
    """Stores the feature's mean, std and share under the draw's parameters, and a latent draw's shift."""
    own, view = read_blend(block, feature, tile.features), view_of(tile, block, feature)
    drawing, limits = read_drawing(sweeping, feature, tile.features), draw.limits
    correction, factor = correct(tile, block, feature, own, view, True, DEPTH, MOST_KEY_INPUT)
    unit, share = unit_and_share(view, own)
    ratio = limits.latent_noise / view.std
    factor = tl.exp(own.network * (1 - drawing.is_class) * tl.log(factor.to(tl.float64)))
    mean = view.mean + unit * correction
    std = view.std * tl.where(unit > 0, factor, limits.exact_noise) * drawing.spread

    parameters = draw.parameters + feature * (tile.features + 2)
    shift = tl.zeros((CELLS,), tl.float64) + tl.load(parameters + tile.features)
    for start in range(0, tile.features, STRIP):
        other = start + tl.arange(0, STRIP)[None, :]
        x = tl.load(draw.first_x[:, None] + other, tile.active[:, None] & (other < tile.features), 0.0)
        shift += tl.sum(x * tl.load(parameters + other, other < tile.features, 0.0), 1)
    error = view.std * key_errors(tile, block, feature, draw.seed + drawing.number.to(tl.int64))
    error += std * clamp(shift, -_MOST_SHIFT, _MOST_SHIFT)

    of_own, of_latent = _mending(tile, block, sweeping, feature, view, mean, limits)
    lines = draw.predicted + (feature - first) * (PREDICTED_LINES * CELLS)
    tl.store(lines, mean + view.std * of_own + error)
    tl.store(lines + CELLS, std * tl.load(parameters + tile.features + 1))
    tl.store(lines + 2 * CELLS, share / (1 + ratio * ratio))
    tl.store(lines + 3 * CELLS, of_latent + error)


@triton.jit
def read_predicted(draw: Draw, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """What `predict` stored for one of the column's features."""
    lines = draw.predicted + index * (PREDICTED_LINES * CELLS)
    return tl.load(lines), tl.load(lines + CELLS), tl.load(lines + 2 * CELLS), tl.load(lines + 3 * CELLS)


@triton.jit
def _mending(
    tile: Tile,
    block: Predictors,
    sweeping: Sweeping,
    feature: tl.tensor,
    view: View,
    mean: tl.tensor,
    limits: Limits,
) -> tl.tuple:
    """[CELLS] `terms_of` times the slopes, for the regressions' draw and for the latent model's."""
    place, products = tl.arange(0, INPUTS)[None, :], tl.full((CELLS, INPUTS), 1.0, tl.float32)
    most_factor, most_term = limits.most_factor.to(tl.float32), limits.most_term.to(tl.float32)
    for side in tl.static_range(2):
        means = input_means(tile, block, tl.load(sweeping.factors + (2 * feature + side) * INPUTS + place))
        is_spare = means == view.mean.to(tl.float32)[:, None]
        products *= tl.where(is_spare, 0.0, clamp(means, -most_factor, most_factor))
    products, inputs = clamp(products, -most_term, most_term), clamp(view.means, -most_term, most_term)
    added = clamp(limits.correction_scale * (mean - view.mean), -limits.most_term, limits.most_term)

    sums: tl.tuple = ()
    for which in tl.static_range(2):
        slopes = sweeping.mending + (2 * feature + which) * (3 * INPUTS)
        terms = products * tl.load(slopes + place) + inputs * tl.load(slopes + INPUTS + place)
        sums += (tl.sum(terms, 1) + added * tl.load(slopes + 2 * INPUTS) + tl.load(slopes + 2 * INPUTS + 1),)
    return sums


@triton.jit
def draw_number(
    tile: Tile,
    block: Predictors,
    sweeping: Sweeping,
    draw: Draw,
    feature: tl.tensor,
    latent: tl.tensor,
    residual: tl.tensor,
    mixing: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """[CELLS] in the user's units, whether each is the latent model's, and the std that limits rounding."""
    own, drawing = read_blend(block, feature, tile.features), read_drawing(sweeping, feature, tile.features)
    reading = read_reading(sweeping.readings, feature, tile.features)
    mean, std, share, mending = read_predicted(draw, 0)
    latent = encoded(latent, reading) + mending
    is_latent = (mixing < share) & (tl.abs(latent - mean) <= drawing.reach * std)
    drawn = tl.where(is_latent, latent, mean + std * residual)

    linear_std = view_of(tile, block, feature).std * own.scale
    if reading.bend_scale > 0:
        bent = drawn * own.scale + own.centre
        linear_std *= 0.5 * (tl.exp(bent) + tl.exp(-bent)) * reading.bend_scale
    cell = on_levels(decoded(drawn, own, reading), draw.limits.furthest * linear_std, sweeping, drawing)
    return cell, is_latent, linear_std


@triton.jit
def decoded(x: tl.tensor, own: Blend, reading: Reading) -> tl.tensor:
    """As `Features.decode`."""
    cell = x * own.scale + own.centre
    if reading.bend_scale > 0:
        cell = clamp(
            sinh(cell) * reading.bend_scale + reading.bend_centre, reading.least_input, reading.most_input
        )
    return on_point_masses(x, cell, own)


@triton.jit
def on_levels(cell: tl.tensor, reach: tl.tensor, sweeping: Sweeping, drawing: Drawing) -> tl.tensor:
    if drawing.levels > 0:
        levels = sweeping.levels + 3 * drawing.first_level.to(tl.int64)
        cell = _rounded(cell, reach, levels, drawing.levels.to(tl.int32))
    return cell


@triton.jit
def _rounded(cell: tl.tensor, reach: tl.tensor, levels: tl.tensor, count: tl.tensor) -> tl.tensor:
    """As `Rounding`. One bisection finds the cell's interval, and another the nearest level."""
    own, near = tl.zeros((CELLS,), tl.int32), tl.zeros((CELLS,), tl.int32)
    while count > 1:
        half = count // 2
        own = tl.where(tl.load(levels + 3 * (own + half) + 1) <= cell, own + half, own)
        above = levels + 3 * (near + half)
        near = tl.where((tl.load(above - 3) + tl.load(above)) / 2 < cell, near + half, near)
        count -= half
    value, nearest = tl.load(levels + 3 * own), tl.load(levels + 3 * near)
    is_inside = (tl.load(levels + 3 * own + 1) <= cell) & (cell <= tl.load(levels + 3 * own + 2))
    result = tl.where(is_inside & (tl.abs(nearest - cell) < 2 * reach), nearest, cell)
    return tl.where(is_inside & (tl.abs(value - cell) < reach), value, result)


@triton.jit
def draw_class(
    tile: Tile,
    block: Predictors,
    sweeping: Sweeping,
    draw: Draw,
    first: tl.tensor,
    latent: tl.tensor,
    chance: tl.tensor,
    mixing: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """As the first two of `draw_number`. Each pass over the classes takes sums that the next one needs."""
    column = read_drawing(sweeping, first, tile.features)
    stop, zeros = column.stop.to(tl.int32), tl.zeros((CELLS,), tl.float64)
    total, shares, shifts, gains, latent_chance, latent_shift = zeros, zeros, zeros, zeros, zeros, zeros
    is_last = zeros == 0  # whether the latent model drew the last class
    for feature in range(first, stop):
        own, share, shift = class_terms(draw, feature - first, read_blend(block, feature, tile.features))
        total, shares, shifts = total + own, shares + share, shifts + shift
        gains += clamp(shift, 0.0, INF)
        is_drawn = latent == read_drawing(sweeping, feature, tile.features).label
        latent_chance = tl.where(is_drawn, own, latent_chance)
        latent_shift = tl.where(is_drawn, shift, latent_shift)
        is_last &= ~is_drawn

    # As `mend_classes`: a class that has too many draws gives some up to those that have too few.
    is_latent, scale = mixing < shares / (stop - first), clamp(total, 1.0, INF)
    gains = clamp(gains + clamp(-shifts, 0.0, INF), 1e-30, INF)
    latent_chance = tl.where(is_last, 1 - total / scale, latent_chance / scale)
    latent_shift = tl.where(is_last, -shifts, latent_shift)
    before = clamp(latent_chance - latent_shift, draw.limits.least_chance, INF)
    leaves = clamp(clamp(-latent_shift, 0.0, INF) / before, 0.0, 1.0)
    leaves = tl.where(is_last & (latent != column.last_label), 0.0, leaves)

    drawn, passed, is_open = zeros + column.last_label, zeros, zeros == 0
    for feature in range(first, stop):
        own, _, shift = class_terms(draw, feature - first, read_blend(block, feature, tile.features))
        label = read_drawing(sweeping, feature, tile.features).label
        mended = tl.where(latent == label, 1 - leaves, 0.0) + leaves * clamp(shift, 0.0, INF) / gains
        passed += tl.where(is_latent, mended, own / scale)
        drawn = tl.where(is_open & ~(passed < chance), label, drawn)
        is_open &= passed < chance
    return drawn, is_latent & (drawn == latent)


@triton.jit
def class_terms(draw: Draw, index: tl.tensor, own: Blend) -> tuple[tl.tensor, ...]:
    """[CELLS] a class's chance, the latent model's share, and the shift of the latent model's chance."""
    mean, _, share, mending = read_predicted(draw, index)
    span = own.most_support - own.least_support
    return clamp((mean - own.least_support) / span, 0.0, 1.0), share, mending / span
