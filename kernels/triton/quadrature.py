"""The Triton kernel of `curve_means`, which torch_ops/quadrature.py defines."""

import math

import triton
import triton.language as tl

from ..torch_ops import quadrature
from .maths import exp

NODES, WEIGHTS = (tl.constexpr(each) for each in zip(*quadrature.RULE, strict=True))
WIDEST, INF = tl.constexpr(quadrature.WIDEST), tl.constexpr(math.inf)
_ROOT_2, _ROOT_2PI = tl.constexpr(math.sqrt(2)), tl.constexpr(math.sqrt(2 * math.pi))
_NODE_COUNT = tl.constexpr(len(quadrature.RULE))


@triton.jit(do_not_specialize=["curves", "means", "stds", "cells", "columns"])
def curve_means(
    curves: tl.tensor,  # [7, 2, columns]
    means: tl.tensor,  # [rows, columns], as are the next two
    stds: tl.tensor,
    result: tl.tensor,
    cells: tl.int64,
    columns: tl.int64,
    CELLS: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * CELLS
    cell, width = first + tl.arange(0, CELLS), columns.to(tl.int32)
    own = curves + ((first % columns).to(tl.int32) + tl.arange(0, CELLS)) % width
    mean, std = tl.load(means + cell, cell < cells, 0.0), tl.load(stds + cell, cell < cells, 1.0)
    tl.store(result + cell, curve_mean(own, width, mean, std), cell < cells)


@triton.jit
def curve_mean(own: tl.tensor, width: tl.tensor, mean: tl.tensor, std: tl.tensor) -> tl.tensor:
    """`own` points to each cell's column in the curves, which have `width` columns."""
    offset, gain = _pair(own, 0, width)
    spread, furthest, reach = _pair(own, 1, width), _pair(own, 2, width), _pair(own, 3, width)
    ends, kinks, slopes = _pair(own, 4, width), _pair(own, 5, width), _pair(own, 6, width)

    kink = tl.where(tl.abs(kinks[0]) < INF, kinks[0], kinks[1])
    is_too_wide = (tl.abs(kink) < INF) & (std > WIDEST)
    mean = tl.where(is_too_wide, kink + (mean - kink) * (WIDEST / std), mean)
    std = tl.where(is_too_wide, WIDEST, std)
    widest = tl.minimum(mean, spread[0]), tl.maximum(mean, spread[1])
    total = tl.zeros(mean.shape, tl.float32)
    for i in tl.static_range(_NODE_COUNT):
        u = (_clamp(_clamp(mean + NODES[i] * std, widest), furthest) - offset) / gain
        inner = _clamp(u, reach)
        sinh, cosh = _hyperbolic(inner)
        total += WEIGHTS[i] * _clamp(sinh + cosh * (u - inner), ends)

    # The rule is poor at a kink, but its error on a plain hinge is known exactly.
    for side in tl.static_range(2):
        distance = tl.minimum(tl.abs(mean - kinks[side]) / tl.maximum(std, 1e-9), 12.0)
        error = (1 - 2 * side) * slopes[side] * std * _hinge_error(distance)
        total += tl.where(tl.abs(kinks[side]) < INF, error, 0.0)
    return total


@triton.jit
def _pair(own: tl.tensor, FIELD: tl.constexpr, columns: tl.tensor) -> tl.tuple:
    return tl.load(own + 2 * FIELD * columns), tl.load(own + (2 * FIELD + 1) * columns)


@triton.jit
def _clamp(x: tl.tensor, ends: tl.tuple) -> tl.tensor:
    return tl.where(x < ends[0], ends[0], tl.where(x > ends[1], ends[1], x))  # NaN stays


@triton.jit
def _hyperbolic(x: tl.tensor) -> tl.tuple:
    """sinh and cosh. Near 0 the first takes its series, where the difference would cancel."""
    grown, shrunk, square = 0.5 * exp(x), 0.5 * exp(-x), x * x
    series = x * (1.0 + square * (1.0 / 6 + square * (1.0 / 120 + square * (1.0 / 5040))))
    return tl.where(square < 0.25, series, grown - shrunk), grown + shrunk


@triton.jit
def _hinge_error(t: tl.tensor) -> tl.tensor:
    """E max(eps - t, 0), less the quadrature's value for it."""
    error = exp(-0.5 * t * t) / _ROOT_2PI - 0.5 * t * (1.0 - tl.erf(t / _ROOT_2))
    for i in tl.static_range(_NODE_COUNT):
        error -= WEIGHTS[i] * tl.maximum(NODES[i] - t, 0.0)
    return error
