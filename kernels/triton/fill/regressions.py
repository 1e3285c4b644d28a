"""The kernels of one block's regressions: its features, the normal given each row, and the blend."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..cells import INPUTS, seen_by_trees
from ..condition import Gaps, eliminate
from ..lists import append, listed
from ..networks import UNITS, add_inputs, later_layers
from .tables import INF, ROWS, STRIP, asinh, clamp, count_in_row, lerp, own_rows, read_table

CELLS, CELL_WARPS = tl.constexpr(128), 4  # in a tile of `blend_cells`, one to a thread
FEWEST_GAPS = tl.constexpr(4)  # the most in the first group of rows; each later one allows four times as many
_TREES_AT_ONCE = tl.constexpr(4)  # so that a thread has several loads on their way
_LEAST_STD = tl.constexpr(1e-12)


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


class Blend(NamedTuple):
    """By feature. Most are those of `Weights` and `Features`."""

    place: tl.tensor  # in an expectation
    shrinkage: tl.tensor
    network: tl.tensor
    trees: tl.tensor
    latent_odds: tl.tensor
    usual_std: tl.tensor
    exact_std: tl.tensor
    most_std: tl.tensor
    least_linear: tl.tensor
    most_linear: tl.tensor
    centre: tl.tensor
    scale: tl.tensor
    least_support: tl.tensor
    most_support: tl.tensor
    least: tl.tensor
    most: tl.tensor
    first_tree: tl.tensor
    stop_tree: tl.tensor


_READING, _BLEND = tl.constexpr(len(Reading._fields)), tl.constexpr(len(Blend._fields))


@triton.jit(
    do_not_specialize=[
        *("values", "cell_counts", "group_counts", "rows", "columns", "features", "groups", "most_gaps")
    ]
)
def encode_features(
    values: tl.tensor,  # float64 [rows, columns]
    table: tl.tensor,  # of `Reading`
    x: tl.tensor,  # float64 [rows, features] less the normal's mean
    variance: tl.tensor,  # as x; it is set to 0
    gaps: tl.tensor,  # int16 [rows, features] each row's features that are gaps, rising
    gap_counts: tl.tensor,  # int32 [rows]
    is_left: tl.tensor,  # [rows] set where a row has over `most_gaps`
    cell_places: tl.tensor,  # [features, rows] a list for each feature, of the rows in which to predict it
    cell_counts: tl.tensor,
    group_places: tl.tensor,  # [groups, rows] lists of those rows by their number of gaps
    group_counts: tl.tensor,
    rows: tl.int64,
    columns: tl.int32,
    features: tl.int32,
    groups: tl.int32,
    most_gaps: tl.int32,
) -> None:
    row, active = own_rows(rows)
    active &= tl.load(is_left + row, active, 0) == 0
    passed, predicted = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, features, STRIP):
        feature = first + tl.arange(0, STRIP)[None, :]
        origin, exists = row[:, None] * features, active[:, None] & (feature < features)
        own = Reading(*read_table(table, feature, features, _READING))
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

    tl.store(gap_counts + row, passed, active)
    tl.debug_barrier()  # other threads may still be reading the flags
    tl.store(is_left + row, 1, (predicted > 0) & (passed > most_gaps))
    ungrouped = (predicted > 0) & (passed <= most_gaps)
    for group in range(groups):
        belongs = ungrouped & (passed <= (FEWEST_GAPS << (2 * group)))
        append(group_places + group * rows.to(tl.int64), group_counts + group, row, belongs)
        ungrouped &= ~belongs


@triton.jit(do_not_specialize=["places", "count", "features", "size"])
def condition_rows(
    precision: tl.tensor,  # [features, features]
    x: tl.tensor,  # the next four are from `encode_features`; x's gaps get their means
    variance: tl.tensor,
    gaps: tl.tensor,
    gap_counts: tl.tensor,
    places: tl.tensor,  # of rows with at most `size` gaps
    count: tl.tensor,
    scratch: tl.tensor,  # [programs, TILE, size, size]
    features: tl.int32,
    size: tl.int32,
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
        eliminate(precision, x, own, x, variance, square, square, features, size, 0, LINES, SIDE)
        tl.debug_barrier()  # the next tile reuses the scratch
        tile += tl.num_programs(0)


@triton.jit(do_not_specialize=["values", "cell_counts", "rows", "columns", "features", "width", "keys"])
def blend_cells(
    values: tl.tensor,  # [rows, columns]
    x: tl.tensor,  # [rows, features] from `condition_rows`, as is the next
    variance: tl.tensor,
    cell_places: tl.tensor,
    cell_counts: tl.tensor,
    table: tl.tensor,  # of `Blend`
    normal_mean: tl.tensor,  # [features]
    inputs: tl.tensor,  # [features, INPUTS]
    networks: tl.tensor,  # [features, weights]
    splits: tl.tensor,  # [trees, nodes], as are the thresholds
    thresholds: tl.tensor,
    leaves: tl.tensor,  # [trees, nodes + 1]
    key_columns: tl.tensor,  # these six are the fields of `Keys`
    key_starts: tl.tensor,
    effects: tl.tensor,
    level_counts: tl.tensor,
    key_variances: tl.tensor,
    key_slopes: tl.tensor,
    scratch: tl.tensor,  # [programs, 2 * INPUTS, CELLS]
    expectation: tl.tensor,  # [rows, width] the latent model's, which becomes the whole model's in the gaps
    rows: tl.int64,
    columns: tl.int32,
    features: tl.int32,
    width: tl.int32,
    keys: tl.int32,
    DEPTH: tl.constexpr,
    MOST_KEY_INPUT: tl.constexpr,
    LEAST_ROWS: tl.constexpr,
) -> None:
    """`Block.means`, for CELLS cells of one feature at a time.

    The programs take the features in turn, so those that run together read nearly the same rows.
    """
    place, job = tl.arange(0, INPUTS), tl.program_id(0).to(tl.int64)
    seen = scratch + job * (2 * INPUTS * CELLS) + tl.arange(0, CELLS)
    while job < tl.cdiv(rows, CELLS) * features:
        feature, tile = job % features, job // features
        if tile * CELLS < tl.load(cell_counts + feature):
            row, active = listed(cell_places + feature * rows, cell_counts + feature, tile, CELLS)
            own, origin = Blend(*read_table(table, feature, features, _BLEND)), row * features
            mean = tl.load(x + origin + feature, active, 0.0) + tl.load(normal_mean + feature)
            std = tl.sqrt(tl.load(variance + origin + feature, active, 1.0))
            std = tl.where(std < _LEAST_STD, _LEAST_STD, std)

            chosen = tl.load(inputs + feature * INPUTS + place)[None, :]  # [1, INPUTS]
            means = tl.load(x + origin[:, None] + chosen, active[:, None], 0.0) + tl.load(
                normal_mean + chosen
            )
            means, stds = means.to(tl.float32), _stds(variance, origin, chosen, active)

            correction = tl.zeros((CELLS,), tl.float64)
            for key in range(keys):
                code = tl.load(values + row * columns + tl.load(key_columns + key), active, float("nan"))
                level = tl.load(key_starts + key) + 1 + tl.where(code == code, code, -1.0).to(tl.int64)
                slopes = tl.load(key_slopes + (key * features + feature) * INPUTS + place)[None, :]
                line = tl.sum(slopes * clamp(means, -MOST_KEY_INPUT, MOST_KEY_INPUT), 1)
                within = tl.load(key_variances + feature * keys + key)
                between = tl.load(key_variances + (features + feature) * keys + key)
                behind = tl.load(level_counts + level * features + feature)
                signal = tl.where(behind >= LEAST_ROWS, behind * between, 0.0)
                effect = tl.load(effects + level * features + feature) + signal / (signal + within) * line
                correction += effect.to(tl.float64)
            if own.network > 0:
                layers = networks + feature * ((2 * INPUTS + UNITS + 4) * UNITS + 2)
                total = add_inputs(tl.zeros((CELLS, UNITS), tl.float32), means, stds, layers, place, INPUTS)
                shift = tl.reshape(later_layers(total, layers, INPUTS)[0], (CELLS,))
                correction += own.network * shift.to(tl.float64)
            if (own.trees > 0) & (own.first_tree < own.stop_tree):
                mirrored = tl.load(inputs + feature * INPUTS + INPUTS - 1 - place)[None, :]
                mirrored_stds = _stds(variance, origin, mirrored, active)
                plain, moved = seen_by_trees(means, stds, mean.to(tl.float32)[:, None], mirrored_stds)
                tl.debug_barrier()  # other threads may still be walking the last tile's trees
                tl.store(seen[:, None] + place[None, :] * CELLS, plain)
                tl.store(seen[:, None] + (INPUTS + place[None, :]) * CELLS, moved)
                tl.debug_barrier()
                first, stop = own.first_tree.to(tl.int32), own.stop_tree.to(tl.int32)
                summed = _sum_leaves(seen, splits, thresholds, leaves, first, stop, DEPTH)
                correction += own.trees * summed.to(tl.float64)

            at = expectation + row * width + own.place.to(tl.int32)
            latent = tl.load(at, tl.where(active, own.latent_odds, 0.0) > 0, float("nan"))
            tl.store(at, _blended(mean, std, correction, latent, tl.load(normal_mean + feature), own), active)
        job += tl.num_programs(0)


@triton.jit
def _stds(variance: tl.tensor, origin: tl.tensor, chosen: tl.tensor, active: tl.tensor) -> tl.tensor:
    """float32 [CELLS, INPUTS]"""
    return tl.sqrt(tl.load(variance + origin[:, None] + chosen, active[:, None], 0.0)).to(tl.float32)


@triton.jit
def _sum_leaves(
    seen: tl.tensor,  # [CELLS] pointers to each cell's first input; its others are CELLS apart
    splits: tl.tensor,
    thresholds: tl.tensor,
    leaves: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[CELLS] in the order of the trees."""
    NODES: tl.constexpr = 2**DEPTH - 1
    total = tl.zeros((CELLS,), tl.float32)
    for start in range(first, stop, _TREES_AT_ONCE):
        for i in tl.static_range(_TREES_AT_ONCE):
            tree, node = tl.minimum(start + i, stop - 1), tl.zeros((CELLS,), tl.int32)
            for _ in tl.static_range(DEPTH):
                value = tl.load(seen + tl.load(splits + tree * NODES + node).to(tl.int32) * CELLS)
                node = 2 * node + 1 + (value > tl.load(thresholds + tree * NODES + node)).to(tl.int32)
            total += tl.where(start + i < stop, tl.load(leaves + tree * (NODES + 1) + node - NODES), 0.0)
    return total


@triton.jit
def _blended(
    mean: tl.tensor,  # [CELLS] the normal's, as is the std
    std: tl.tensor,
    correction: tl.tensor,  # in stds
    latent: tl.tensor,  # the latent model's mean in the user's units, or NaN where it has no weight
    normal_mean: tl.tensor,
    own: Blend,
) -> tl.tensor:
    """In the user's units."""
    unit = tl.where(std > own.exact_std, tl.minimum(std, own.most_std), 0.0)
    linear = lerp(mean, normal_mean, own.shrinkage * clamp(unit * unit, 0.0, 1.0))
    predicted = clamp(linear + unit * correction, own.least_support, own.most_support)

    sureness = clamp(std / own.usual_std, -INF, 1.0)
    odds = own.latent_odds * sureness * sureness
    beyond = (mean - clamp(mean, own.least_linear, own.most_linear)) / std
    share = odds / (1 + odds) * tl.exp(-beyond * beyond) * unit / std
    latent = tl.where(latent == latent, (latent - own.centre) / own.scale, 0.0)
    blend = lerp(predicted, latent, share)

    # A point mass must be hit exactly.
    cell = tl.where(blend >= own.most_support, own.most, blend * own.scale + own.centre)
    return tl.where(blend <= own.least_support, own.least, cell)


@triton.jit(do_not_specialize=["values", "rows", "columns", "numeric", "width"])
def complete_classes(
    values: tl.tensor,  # [rows, columns]
    first_classes: tl.tensor,  # [categoricals + 1] in an expectation
    bases: tl.tensor,  # [categoricals] the place there of the class that has no feature, or -1
    expectation: tl.tensor,  # [rows, width]
    rows: tl.int64,
    columns: tl.int32,
    numeric: tl.int32,
    width: tl.int32,
) -> None:
    """In a gap, a category's commonest class has what the others leave. There are at most STRIP classes."""
    row, active = own_rows(rows)
    for categorical in range(columns - numeric):
        code, base = (
            tl.load(values + row * columns + numeric + categorical, active, 0.0),
            tl.load(bases + categorical),
        )
        is_wanted = (code != code) & (base >= 0)
        place = tl.load(first_classes + categorical) + tl.arange(0, STRIP)[None, :]
        is_other = (place < tl.load(first_classes + categorical + 1)) & (place != base)
        others = tl.load(expectation + row[:, None] * width + place, is_wanted[:, None] & is_other, 0.0)
        tl.store(expectation + row * width + base, 1 - tl.sum(others, 1), is_wanted)
