"""The parts of `Block.predict` that fills and draws share, for CELLS cells of one feature."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..cells import INPUTS, seen_by_trees
from ..networks import UNITS, add_inputs, later_layers
from .tables import INF, clamp, read_table

CELLS, CELL_WARPS = tl.constexpr(128), 4  # in a tile, one to a thread
_TREES_AT_ONCE = tl.constexpr(4)  # so that a thread has several loads on their way
_LEAST_VARIANCE = tl.constexpr(1e-24)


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


class Predictors(NamedTuple):
    """A block's tensors. A kernel takes them as one argument."""

    blends: tl.tensor  # a table of `Blend`
    normal_mean: tl.tensor  # [features]
    inputs: tl.tensor  # [features, INPUTS]
    networks: tl.tensor  # [features, weights]
    splits: tl.tensor  # [trees, nodes], as are the thresholds
    thresholds: tl.tensor
    leaves: tl.tensor  # [trees, nodes + 1]
    key_columns: tl.tensor  # these seven are the fields of `Keys`
    key_starts: tl.tensor
    level_means: tl.tensor
    effects: tl.tensor
    level_counts: tl.tensor
    key_variances: tl.tensor
    key_slopes: tl.tensor


class Tile(NamedTuple):
    """The first three are [CELLS] pointers to the cells' rows."""

    cells: tl.tensor  # in the user's units
    x: tl.tensor  # the normal's means, less its own mean
    variance: tl.tensor
    active: tl.tensor
    seen: tl.tensor  # [CELLS] pointers to scratch for what the trees see, with the inputs CELLS apart
    features: tl.tensor  # how many, as are the keys
    keys: tl.tensor


class View(NamedTuple):
    """As `Cells` in regressions/cells.py."""

    mean: tl.tensor
    std: tl.tensor
    means: tl.tensor
    stds: tl.tensor


_BLEND = tl.constexpr(len(Blend._fields))


@triton.jit
def read_blend(block: Predictors, feature: tl.tensor, features: tl.tensor) -> Blend:
    return Blend(*read_table(block.blends, feature, features, _BLEND))


@triton.jit
def view_of(tile: Tile, block: Predictors, feature: tl.tensor) -> View:
    mean = tl.load(tile.x + feature, tile.active, 0.0) + tl.load(block.normal_mean + feature)
    std = tl.sqrt(clamp(tl.load(tile.variance + feature, tile.active, 1.0), _LEAST_VARIANCE, INF))
    chosen = tl.load(block.inputs + feature * INPUTS + tl.arange(0, INPUTS))[None, :]
    return View(mean, std, input_means(tile, block, chosen), _input_stds(tile, chosen))


@triton.jit
def input_means(tile: Tile, block: Predictors, chosen: tl.tensor) -> tl.tensor:
    """float32 [CELLS, INPUTS] of the `chosen` features [1, INPUTS]."""
    centred = tl.load(tile.x[:, None] + chosen, tile.active[:, None], 0.0)
    return (centred + tl.load(block.normal_mean + chosen)).to(tl.float32)


@triton.jit
def _input_stds(tile: Tile, chosen: tl.tensor) -> tl.tensor:
    variance = tl.load(tile.variance[:, None] + chosen, tile.active[:, None], 0.0)
    return tl.sqrt_rn(clamp(variance, 0.0, INF).to(tl.float32))


@triton.jit
def correct(
    tile: Tile,
    block: Predictors,
    feature: tl.tensor,
    own: Blend,
    view: View,
    ALWAYS_SHOWS: tl.constexpr,  # whether to fill `tile.seen` even if the feature has no trees
    DEPTH: tl.constexpr,
    MOST_KEY_INPUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[CELLS] what the keys, the network and the trees add, in stds, and the network's factor on the std."""
    place = tl.arange(0, INPUTS)
    correction, factor = tl.zeros((CELLS,), tl.float64), tl.full((CELLS,), 1.0, tl.float32)
    for key in range(tile.keys):
        level, count = key_level(tile, block, feature, key)
        chosen = tl.load(block.inputs + feature * INPUTS + place)[None, :]
        means = tl.load(block.level_means + level[:, None] * tile.features + chosen)
        slopes = block.key_slopes + (key * tile.features + feature) * 2 * INPUTS + place[None, :]
        terms = tl.load(slopes) * clamp(view.means, -MOST_KEY_INPUT, MOST_KEY_INPUT)
        terms += tl.load(slopes + INPUTS) * view.stds * means
        line = tl.where(count > 0, tl.sum(terms, 1), 0.0)
        correction += (tl.load(block.effects + level * tile.features + feature) + line).to(tl.float64)

    if own.network > 0:
        layers = block.networks + feature * ((2 * INPUTS + UNITS + 4) * UNITS + 2)
        total = add_inputs(tl.zeros((CELLS, UNITS), tl.float32), view.means, view.stds, layers, place, INPUTS)
        shifts, factors = later_layers(total, layers, INPUTS)
        correction += own.network * tl.reshape(shifts, (CELLS,)).to(tl.float64)
        factor = tl.reshape(factors, (CELLS,))

    first, stop = own.first_tree.to(tl.int32), own.stop_tree.to(tl.int32)
    if (first < stop) | ALWAYS_SHOWS:
        mirrored = tl.load(block.inputs + feature * INPUTS + INPUTS - 1 - place)[None, :]
        own_mean = view.mean.to(tl.float32)[:, None]
        plain, moved = seen_by_trees(view.means, view.stds, own_mean, _input_stds(tile, mirrored))
        tl.debug_barrier()  # other threads may still be walking the last trees
        tl.store(tile.seen[:, None] + place[None, :] * CELLS, plain)
        tl.store(tile.seen[:, None] + (INPUTS + place[None, :]) * CELLS, moved)
        tl.debug_barrier()
        correction += own.trees * _sum_leaves(tile.seen, block, first, stop, DEPTH).to(tl.float64)
    return correction, factor


@triton.jit
def key_level(
    tile: Tile, block: Predictors, feature: tl.tensor, key: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """[CELLS] the rows' levels of one key, and the cells behind their effects."""
    code = tl.load(tile.cells + tl.load(block.key_columns + key), tile.active, float("nan"))
    level = tl.load(block.key_starts + key) + 1 + tl.where(code == code, code, -1.0).to(tl.int64)
    return level, tl.load(block.level_counts + level * tile.features + feature)


@triton.jit
def key_variance(
    tile: Tile, block: Predictors, feature: tl.tensor, key: tl.tensor, WHICH: tl.constexpr
) -> tl.tensor:
    """Within levels, between them, or of an unknown level."""
    return tl.load(block.key_variances + (WHICH * tile.features + feature) * tile.keys + key)


@triton.jit
def _sum_leaves(
    seen: tl.tensor, block: Predictors, first: tl.tensor, stop: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """[CELLS] in the order of the trees."""
    NODES: tl.constexpr = 2**DEPTH - 1
    total = tl.zeros((CELLS,), tl.float32)
    for start in range(first, stop, _TREES_AT_ONCE):
        nodes: tl.tuple = ()
        for _ in tl.static_range(_TREES_AT_ONCE):
            nodes += (tl.zeros((CELLS,), tl.int32),)
        for _ in tl.static_range(DEPTH):
            # The compiler keeps the order of the loads, so all the trees take each step together.
            at: tl.tuple = ()
            for i in tl.static_range(_TREES_AT_ONCE):
                at += (tl.minimum(start + i, stop - 1) * NODES + nodes[i],)
            splits = [tl.load(block.splits + each).to(tl.int32) for each in at]
            thresholds = [tl.load(block.thresholds + each) for each in at]
            values = [tl.load(seen + each * CELLS) for each in splits]
            children: tl.tuple = ()
            for i in tl.static_range(_TREES_AT_ONCE):
                children += (2 * nodes[i] + 1 + (values[i] > thresholds[i]).to(tl.int32),)
            nodes = children
        for i in tl.static_range(_TREES_AT_ONCE):
            leaf = tl.load(block.leaves + tl.minimum(start + i, stop - 1) * (NODES + 1) + nodes[i] - NODES)
            total += tl.where(start + i < stop, leaf, 0.0)
    return total


@triton.jit
def descend(seen: tl.tensor, splits: tl.tensor, thresholds: tl.tensor, node: tl.tensor) -> tl.tensor:
    """[CELLS] the child of its `node` that each cell goes to."""
    value = tl.load(seen + tl.load(splits + node).to(tl.int32) * CELLS)
    return 2 * node + 1 + (value > tl.load(thresholds + node)).to(tl.int32)


@triton.jit
def unit_and_share(view: View, own: Blend) -> tuple[tl.tensor, tl.tensor]:
    """[CELLS] the std in which a correction counts, and the latent model's share."""
    unit = tl.where(view.std > own.exact_std, tl.minimum(view.std, own.most_std), 0.0)
    sureness = clamp(view.std / own.usual_std, -INF, 1.0)
    odds = own.latent_odds * sureness * sureness
    beyond = (view.mean - clamp(view.mean, own.least_linear, own.most_linear)) / view.std
    return unit, odds / (1 + odds) * tl.exp(-beyond * beyond) * unit / view.std


@triton.jit
def on_point_masses(x: tl.tensor, cell: tl.tensor, own: Blend) -> tl.tensor:
    """`cell` is the standardised x in the user's units, where a point mass must be hit exactly."""
    return tl.where(x <= own.least_support, own.least, tl.where(x >= own.most_support, own.most, cell))
