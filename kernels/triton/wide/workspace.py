"""What a round of Gauss-Newton steps adds to the workspace of plan.py. Each lane is a row."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..likelihood import STRIP
from ..plan import LANES, Shape


class Runs(NamedTuple):
    """[LANES, 1] pointers to where each starts. `located` counts the means and the logits."""

    z: tl.tensor  # these four are among the plan's own
    gradient: tl.tensor
    outputs: tl.tensor
    raw_stds: tl.tensor
    best: tl.tensor  # [latents], as are the next two
    direction: tl.tensor
    along: tl.tensor  # W times the gradient
    held: tl.tensor  # [columns] the raw stds at the round's start
    tangents: tl.tensor  # of each hidden layer's values and of z, by one latent
    square: tl.tensor  # [latents, latents] J' C J, which the elimination overwrites
    inverse_root: tl.tensor  # [latents, latents] W, such that W' W = inverse(I + J' C J)
    jacobian: tl.tensor  # [located, latents]


def round_features(shape: Shape) -> int:
    """Of the whole workspace."""
    located, latents = shape.raw_stds - shape.means, shape.latents
    return shape.features + shape.columns + shape.slopes + (3 + 2 * latents + located) * latents


@triton.jit
def runs_of(work: tl.tensor, shape: Shape) -> Runs:
    lanes, vector = work + tl.arange(0, LANES)[:, None], shape.latents * LANES
    best = lanes + shape.features * LANES
    held = best + 3 * vector
    tangents = held + shape.columns * LANES
    square = tangents + shape.slopes * LANES
    return Runs(
        lanes + shape.z * LANES,
        lanes + (shape.slopes + shape.z) * LANES,
        lanes + shape.means * LANES,
        lanes + shape.raw_stds * LANES,
        best,
        best + vector,
        best + 2 * vector,
        held,
        tangents,
        square,
        square + shape.latents * vector,
        square + 2 * shape.latents * vector,
    )


@triton.jit
def copy(
    source: tl.tensor,  # [LANES, 1] pointers, as is the target
    source_stride: tl.constexpr,  # LANES in the workspace, and 1 in a row of a table
    target: tl.tensor,
    target_stride: tl.constexpr,
    count: tl.tensor,
    is_read: tl.tensor,  # the other lanes give zeros
    is_written: tl.tensor,
) -> None:
    for first in range(0, count, STRIP):
        index = first + tl.arange(0, STRIP)[None, :]
        values = tl.load(source + index * source_stride, (index < count) & is_read, 0.0)
        tl.store(target + index * target_stride, values, (index < count) & is_written)


@triton.jit
def clear(target: tl.tensor, count: tl.tensor) -> None:
    for first in range(0, count, STRIP):
        index = first + tl.arange(0, STRIP)[None, :]
        tl.store(target + index * LANES, 0.0, index < count)
