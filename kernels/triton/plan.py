"""What the tile kernels are told, in device memory: the call, the decoder's shape and a tile's layout.

No size or option is compiled in. So one binary serves every model, and one captured graph every batch.

A tile is LANES pairs of a row and a sample. Its program has a workspace of [features, LANES], with these
runs of features:

    each hidden layer's values, then z     so the last layer reads its skip as more inputs
    the same again                         activations' slopes, which the backward pass turns into gradients
    means, logits, raw stds                which the likelihood turns into gradients
    eps, eps²
    three single features                  for sums over a row; the weights; each pair's say in the decoder
    running sums                           of the outputs, eps and eps², for `weigh_samples` alone
"""

from itertools import accumulate
from typing import NamedTuple

import triton
import triton.language as tl

from ..decoder import Mlp

LANES = tl.constexpr(64)
FIXED, COLUMN, CELL = map(tl.constexpr, range(3))
NOISES = ("fixed", "column", "cell")


class Call(NamedTuple):
    # Each kernel of a step reads one of these two and writes the other, so its programs cannot race.
    next_batch: tl.int64
    this_batch: tl.int64
    rows: tl.int64
    batch_size: tl.int64
    key: tl.int64
    first_row: tl.int64
    row_stride: tl.int64
    decoder_steps: tl.int64  # before this call


class Shape(NamedTuple):
    samples: tl.int32
    row_lanes: tl.int32  # how many of a row's samples lie side by side
    visits: tl.int32  # steps that a tile takes before it is left
    trains: tl.int32
    weighted: tl.int32
    latents: tl.int32
    columns: tl.int32
    categoricals: tl.int32
    noise: tl.int32
    silu: tl.int32
    layers: tl.int32
    weights: tl.int32
    # Where runs start in the workspace.
    z: tl.int32
    slopes: tl.int32
    means: tl.int32
    raw_stds: tl.int32
    eps: tl.int32
    singles: tl.int32
    features: tl.int32


class Layer(NamedTuple):
    source: tl.int32  # where its inputs start in the workspace
    inputs: tl.int32
    target: tl.int32  # where its outputs' slopes or gradients start
    outputs: tl.int32
    matrix: tl.int32  # where these start among the weights
    bias: tl.int32
    biases: tl.int32  # the columns' own raw stds follow the last bias, and count with it


_CALL, _SHAPE, _LAYER = (tl.constexpr(len(part._fields)) for part in (Call, Shape, Layer))


def shape_of(decoder: Mlp, samples: int) -> Shape:
    """For one step that leaves the decoder alone."""
    z, latents = sum(decoder.hidden), decoder.latent_dim
    means = 2 * (z + latents)
    raw_stds = means + decoder.columns + decoder.logits
    eps = raw_stds + decoder.columns
    singles = eps + 2 * latents
    return Shape(
        *(samples, samples, 1, False, False, latents, decoder.columns, len(decoder.classes)),
        *(NOISES.index(decoder.noise), decoder.activation == "silu", len(decoder.hidden) + 1),
        *(decoder.size(), z, z + latents, means, raw_stds, eps, singles, singles + 3),
    )


def write_plan(call: Call, shape: Shape, decoder: Mlp) -> list[int]:
    """The call, the shape, each layer, then where each categorical column's logits start, and their end."""
    plan, starts, matrix = [*call, *shape], [0, *accumulate(decoder.hidden)], 0
    for i, (outputs, inputs) in enumerate(decoder.shapes()):
        last, bias = i == len(decoder.hidden), matrix + outputs * inputs
        source, target = starts[i - 1] if i else shape.z, shape.means if last else shape.slopes + starts[i]
        plan += Layer(
            source, inputs, target, outputs, matrix, bias, shape.weights - bias if last else outputs
        )
        matrix = bias + outputs
    return [*plan, *accumulate(decoder.classes, initial=shape.means + decoder.columns)]


@triton.jit
def read_call(plan: tl.tensor) -> Call:
    return Call(*read(plan, _CALL, tl.int64))


@triton.jit
def read_shape(plan: tl.tensor) -> Shape:
    return Shape(*read(plan + _CALL, _SHAPE, tl.int32))


@triton.jit
def read_layer(plan: tl.tensor, layer: tl.tensor) -> Layer:
    return Layer(*read(plan + _CALL + _SHAPE + layer * _LAYER, _LAYER, tl.int32))


@triton.jit
def read_logits(plan: tl.tensor, shape: Shape, categorical: tl.tensor) -> tuple[tl.tensor, ...]:
    """Where a categorical column's logits start and end in the workspace."""
    return read(plan + _CALL + _SHAPE + shape.layers * _LAYER + categorical, 2, tl.int32)


@triton.jit
def read(first: tl.tensor, COUNT: tl.constexpr, TYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    values = (tl.load(first).to(TYPE),)
    for i in tl.static_range(1, COUNT):
        values += (tl.load(first + i).to(TYPE),)  # type: ignore[assignment]
    return values
