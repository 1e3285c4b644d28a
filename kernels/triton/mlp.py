"""A tile's passes through the MLP. `work` is its workspace, which plan.py lays out.

Whatever one thread stores there, another may read, so each layer ends with a barrier.
"""

import triton
import triton.language as tl

from .plan import LANES, Shape, read_layer

BLOCK, DEPTH = tl.constexpr(64), tl.constexpr(32)  # a product's columns at once, and its terms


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
            out = _product(lanes + layer.source * LANES, True, LANES, matrix, exists, 1, layer.inputs, None)
            out += tl.load(weights + layer.bias + unit, exists, 0.0)
            at = lanes + (layer.target + unit) * LANES
            if index == shape.layers - 1:
                tl.store(at, out, exists)
            else:
                # Either activation is out x gate, which keeps NaN.
                gate = tl.where(shape.silu != 0, 1.0 / (1.0 + tl.exp(-out)), tl.where(out > 0.0, 1.0, 0.0))
                tl.store(at - shape.slopes * LANES, out * gate, exists)
                tl.store(at, gate + out * gate * (1.0 - gate), exists)
        tl.debug_barrier()


@triton.jit
def backward(work: tl.tensor, weights: tl.tensor, plan: tl.tensor, shape: Shape) -> None:
    """From the outputs' gradients to those of every layer's, and of z, which must start at 0."""
    lanes = work + tl.arange(0, LANES)[:, None]
    for done in range(shape.layers):
        layer = read_layer(plan, shape.layers - 1 - done)
        for start in range(0, layer.inputs, BLOCK):
            unit = start + tl.arange(0, BLOCK)[None, :]
            exists = unit < layer.inputs
            after, matrix = lanes + layer.target * LANES, weights + layer.matrix + unit
            pulled = _product(after, True, LANES, matrix, exists, layer.inputs, layer.outputs, None)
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
                block = _product(after, exists, 1, before, feeds, 1, LANES, say)
                _add(total + layer.matrix + unit * layer.inputs + source, block, exists & feeds, begun)


@triton.jit
def _add(at: tl.tensor, value: tl.tensor, exists: tl.tensor, begun: tl.tensor) -> None:
    tl.store(at, tl.load(at, exists & begun, 0.0) + value, exists)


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
) -> tl.tensor:
    """[m, n] on tensor cores, with each factor split in two.

    tf32 alone rounds a mean by about 1e-3 of its terms, which is a tenth of the least noise allowed.
    """
    total = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    for start in range(0, terms, DEPTH):
        term = start + tl.arange(0, DEPTH)
        a = tl.load(left + term[None, :] * left_stride, (term[None, :] < terms) & left_exists, 0.0)
        b = tl.load(right + term[:, None] * right_stride, (term[:, None] < terms) & right_exists, 0.0)
        if factors is not None:
            a *= tl.load(factors + term[None, :])
        total = tl.dot(a, b, total, input_precision="tf32x3")
    return total
