"""A tile's passes through the MLP. `work` is its workspace, which plan.py lays out.

Whatever one thread stores there, another may read, so each layer ends with a barrier.
"""

import triton
import triton.language as tl

from .maths import exp, reciprocal
from .plan import LANES, Shape, read_layer
from .products import has_bfloat16, precise_product, product, split

BLOCK, DEPTH = tl.constexpr(64), tl.constexpr(32)  # a product's columns at once, and its terms
WARPS = 4  # given 8, Triton moves a product's sums between two layouts for every block of terms


@triton.jit
def forward(work: tl.tensor, weights: tl.tensor, plan: tl.tensor, shape: Shape) -> None:
    """From z to the outputs, leaving each hidden unit's value and slope."""
    lanes = work + tl.arange(0, LANES)[:, None]
    for index in range(shape.layers):
        layer = read_layer(plan, index)
        for start in range(0, layer.outputs, BLOCK):
            unit = start + tl.arange(0, BLOCK)[None, :]
            exists = unit < layer.outputs
            matrix = weights + layer.matrix + unit * layer.inputs
            out = _product(
                lanes + layer.source * LANES, True, LANES, matrix, exists, 1, layer.inputs, None, True
            )
            out += tl.load(weights + layer.bias + unit, exists, 0.0)
            at = lanes + (layer.target + unit) * LANES
            if index == shape.layers - 1:
                tl.store(at, out, exists)
            else:
                value, slope = activate(out, shape.silu)
                tl.store(at - shape.slopes * LANES, value, exists)
                tl.store(at, slope, exists)
        tl.debug_barrier()


@triton.jit
def push_tangent(
    work: tl.tensor,
    tangents: tl.tensor,  # [LANES, 1] pointers to a run like that of the values, in which z's is set
    results: tl.tensor,  # likewise for the means and the logits, which are `stride` features apart
    stride: tl.tensor,
    weights: tl.tensor,
    plan: tl.tensor,
    shape: Shape,
) -> None:
    """Forward-mode differentiation, by the slopes that `forward` left."""
    lanes = work + tl.arange(0, LANES)[:, None]
    for index in range(shape.layers):
        layer, is_last = read_layer(plan, index), index == shape.layers - 1
        outputs = tl.where(is_last, shape.raw_stds - shape.means, layer.outputs)
        for start in range(0, outputs, BLOCK):
            unit = start + tl.arange(0, BLOCK)[None, :]
            exists = unit < outputs
            before, matrix = tangents + layer.source * LANES, weights + layer.matrix + unit * layer.inputs
            out = _product(before, True, LANES, matrix, exists, 1, layer.inputs, None, True)
            if is_last:
                tl.store(results + unit * stride * LANES, out, exists)
            else:
                slope = tl.load(lanes + (layer.target + unit) * LANES, exists, 0.0)
                tl.store(tangents + (layer.target - shape.slopes + unit) * LANES, out * slope, exists)
        tl.debug_barrier()


@triton.jit
def activate(out: tl.tensor, silu: tl.tensor) -> tl.tuple:
    """The value and the slope. Either activation is out x gate, which keeps NaN."""
    if silu != 0:
        gate = reciprocal(1.0 + exp(-out))
        value, slope = out * gate, gate + out * gate * (1.0 - gate)
    else:
        slope = tl.where(out > 0.0, 1.0, 0.0)
        value = out * slope
    return value, slope


@triton.jit
def backward(work: tl.tensor, weights: tl.tensor, plan: tl.tensor, shape: Shape) -> None:
    """From the outputs' gradients to those of every layer's, and onto that of z, which must be set."""
    lanes = work + tl.arange(0, LANES)[:, None]
    for done in range(shape.layers):
        layer = read_layer(plan, shape.layers - 1 - done)
        for start in range(0, layer.inputs, BLOCK):
            unit = start + tl.arange(0, BLOCK)[None, :]
            exists = unit < layer.inputs
            after, matrix = lanes + layer.target * LANES, weights + layer.matrix + unit
            pulled = _product(after, True, LANES, matrix, exists, layer.inputs, layer.outputs, None, False)
            at = lanes + (shape.slopes + layer.source + unit) * LANES
            held = tl.load(at, exists, 0.0)  # a slope; or for z, what has come through the skip
            tl.store(at, tl.where(layer.source + unit < shape.z, held * pulled, held + pulled), exists)
        tl.debug_barrier()


@triton.jit
def add_weight_gradient(
    work: tl.tensor,
    say: tl.tensor,  # points to [LANES] factors on the pairs' gradients
    total: tl.tensor,  # points to this program's [weights] sums
    begun: tl.tensor,  # whether those hold anything yet
    plan: tl.tensor,
    shape: Shape,
) -> None:
    lane = tl.arange(0, LANES)[None, :]
    for index in range(shape.layers):
        layer = read_layer(plan, index)
        for first in range(0, layer.biases, BLOCK):
            unit = first + tl.arange(0, BLOCK)[:, None]
            after, exists = work + (layer.target + unit) * LANES, unit < layer.biases
            summed = tl.sum(tl.load(after + lane, exists, 0.0) * tl.load(say + lane), 1, keep_dims=True)
            _add(total + layer.bias + unit, summed, exists, begun)
            exists = unit < layer.outputs
            for start in range(0, tl.where(first < layer.outputs, layer.inputs, 0), BLOCK):
                source = start + tl.arange(0, BLOCK)[None, :]
                before, feeds = work + (layer.source + source) * LANES, source < layer.inputs
                block = _product(after, exists, 1, before, feeds, 1, LANES, say, False)
                _add(total + layer.matrix + unit * layer.inputs + source, block, exists & feeds, begun)


@triton.jit
def _add(at: tl.tensor, value: tl.tensor, exists: tl.tensor, begun: tl.tensor) -> None:
    """An atomic addition waits for no load, which saves 8% of a step.

    Its order is still fixed: the sums are this program's own, and a barrier lies between two tiles.
    """
    if begun:
        tl.atomic_add(at, value, exists, sem="relaxed", scope="cta")
    else:
        tl.store(at, value, exists)


@triton.jit
def _product(
    left: tl.tensor,  # [m, 1] pointers to each row's first term
    left_exists: tl.tensor,
    left_stride: tl.tensor,
    right: tl.tensor,  # [1, n] likewise for each column
    right_exists: tl.tensor,
    right_stride: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,  # points to one for each term, or None
    PRECISE: tl.constexpr,
) -> tl.tensor:
    """[m, n]. The forward pass is PRECISE, since a likelihood magnifies the rounding of its outputs."""
    total = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    for start in range(0, terms, DEPTH):
        term = start + tl.arange(0, DEPTH)
        a = tl.load(left + term[None, :] * left_stride, (term[None, :] < terms) & left_exists, 0.0)
        b = tl.load(right + term[:, None] * right_stride, (term[:, None] < terms) & right_exists, 0.0)
        if factors is not None:
            a *= tl.load(factors + term[None, :])
        if PRECISE or not has_bfloat16():
            total = precise_product(a, b, total)
        else:
            total = product(split(a), split(b), total)
    return total
