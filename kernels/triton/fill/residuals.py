"""The random parts of a regression's draw, for CELLS cells: donors' residuals, and the errors of keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from .prediction import CELLS, Predictors, Tile, descend, key_level, key_variance
from .tables import clamp, lerp, sinh

_ODDS = tl.constexpr((0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F))  # as in `Keys.errors`
_LEAST_CHANCE = tl.constexpr(1e-6)

# Acklam's rational functions for the normal's quantile, highest power first. They are right to 1e-9.
_MIDDLE_ABOVE = tl.constexpr(
    (
        -39.69683028665376,
        220.9460984245205,
        -275.9285104469687,
        138.3577518672690,
        -30.66479806614716,
        2.506628277459239,
    )
)
_MIDDLE_BELOW = tl.constexpr(
    (-54.47609879822406, 161.5858368580409, -155.6989798598866, 66.80131188771972, -13.28068155288572, 1.0)
)
_TAIL_ABOVE = tl.constexpr(
    (
        -7.784894002430293e-3,
        -0.3223964580411365,
        -2.400758277161838,
        -2.549732539343734,
        4.374664141464968,
        2.938163982698783,
    )
)
_TAIL_BELOW = tl.constexpr(
    (0.0, 7.784695709041462e-3, 0.3224671290700398, 2.445134137142996, 3.754408661907416, 1.0)
)
_TAIL = tl.constexpr(0.02425)


class Donors(NamedTuple):
    """The tensors of regressions/donors.py. A kernel takes them as one argument."""

    splits: tl.tensor  # [trees, nodes], as are the thresholds
    thresholds: tl.tensor
    counts: tl.tensor  # [trees, nodes + 1], as are the starts
    starts: tl.tensor
    residuals: tl.tensor


@triton.jit
def draw_residual(
    seen: tl.tensor,  # as in a `Tile`
    donors: Donors,
    first_tree: tl.tensor,
    depth: tl.tensor,
    chance: tl.tensor,  # float64 [CELLS] uniforms, which pick a tree, a donor, and a place in its step
    TREES: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tensor:
    own, nodes = tl.floor(chance * TREES), (1 << depth) - 1
    tree, chance = first_tree + own.to(tl.int32), chance * TREES - own
    node = tl.zeros((CELLS,), tl.int32)
    for _ in range(depth):
        node = descend(seen, donors.splits + tree * nodes, donors.thresholds + tree * nodes, node)
    leaf = tree * (nodes + 1) + node - nodes
    count = tl.load(donors.counts + leaf).to(tl.float64)
    donor = tl.floor(chance * count)
    step = tl.load(donors.residuals + tl.load(donors.starts + leaf) + donor.to(tl.int32), count > 0, 0)
    residual = sinh((step.to(tl.float64) + (chance * count - donor) - 0.5) / STEPS)
    return tl.where(count > 0, residual, normal_quantile(clamp(chance, _LEAST_CHANCE, 1 - _LEAST_CHANCE)))


@triton.jit
def key_errors(
    tile: Tile,
    block: Predictors,
    feature: tl.tensor,
    salt: tl.tensor,  # the draw's seed, plus the feature's number in its block
) -> tl.tensor:
    """[CELLS] as `Keys.errors`."""
    total = tl.zeros((CELLS,), tl.float64)
    for key in range(tile.keys):
        level, count = key_level(tile, block, feature, key)
        bits = level * tile.features + salt
        for i in tl.static_range(3):
            bits = (bits ^ ((bits >> 31) & 0x1FFFFFFFF)) * _ODDS[i]  # products wrap
        noise = normal_quantile(((bits >> 32).to(tl.float32) + 0.5).to(tl.float64) / 2.0**32 + 0.5)
        between = key_variance(tile, block, feature, key, 1)
        unknown = key_variance(tile, block, feature, key, 2)
        share = count * between / (count * between + key_variance(tile, block, feature, key, 0))
        total += tl.sqrt((1 - share) * lerp(unknown, between, share)).to(tl.float64) * noise
    return total


@triton.jit
def normal_quantile(chance: tl.tensor) -> tl.tensor:
    """In float64."""
    centred, tail = chance - 0.5, tl.minimum(chance, 1 - chance)
    square, root = centred * centred, tl.sqrt(-2 * tl.log(tail))
    middle = centred * polynomial(square, _MIDDLE_ABOVE, 6) / polynomial(square, _MIDDLE_BELOW, 6)
    lower = polynomial(root, _TAIL_ABOVE, 6) / polynomial(root, _TAIL_BELOW, 6)
    return tl.where(tail < _TAIL, tl.where(centred < 0, lower, -lower), middle)


@triton.jit
def polynomial(x: tl.tensor, COEFFICIENTS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    total = tl.zeros_like(x)
    for i in tl.static_range(COUNT):
        total = total * x + COEFFICIENTS[i]
    return total
