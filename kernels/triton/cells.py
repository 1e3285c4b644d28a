"""The Triton kernels of `gather_inputs` and `tree_inputs`, which torch_ops/cells.py defines."""

import triton
import triton.language as tl

from ..torch_ops import cells as defined
from .pointwise import _clamp

INPUTS, MOST_INPUT, GAP_OFFSET = map(tl.constexpr, (defined.INPUTS, defined.MOST_INPUT, defined.GAP_OFFSET))


@triton.jit(do_not_specialize=["values", "inputs", "rows", "features", "cells", "width"])
def gather_inputs(
    values: tl.tensor,  # [table rows, width]
    inputs: tl.tensor,  # [width, INPUTS]
    rows: tl.tensor,  # [cells]
    features: tl.tensor,  # [cells]
    result: tl.tensor,  # [cells, INPUTS]
    cells: tl.int64,
    width: tl.int64,
    CELLS: tl.constexpr,
) -> None:
    cell, place = (
        tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)[:, None],
        tl.arange(0, INPUTS)[None, :],
    )
    exists = cell < cells
    chosen = tl.load(inputs + tl.load(features + cell, exists, 0) * INPUTS + place)
    value = tl.load(values + tl.load(rows + cell, exists, 0) * width + chosen, exists)
    tl.store(result + cell * INPUTS + place, value, exists)


@triton.jit(do_not_specialize=["cells", "flagged"], do_not_specialize_on_alignment=["means", "stds"])
def tree_inputs(
    means: tl.tensor,  # [cells, INPUTS]
    stds: tl.tensor,
    result: tl.tensor,  # [INPUTS, cells], or with twice as many lines if flagged
    cells: tl.int64,
    flagged: tl.int32,
    CELLS: tl.constexpr,
) -> None:
    cell, place = (
        tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)[:, None],
        tl.arange(0, INPUTS)[None, :],
    )
    exists, first = cell < cells, cell * INPUTS
    mean, std = tl.load(means + first + place, exists, 0.0), tl.load(stds + first + place, exists, 0.0)
    own_mean = tl.load(means + first, exists, 0.0)
    mirrored_std = tl.load(stds + first + INPUTS - 1 - place, exists, 0.0)
    plain, moved = seen_by_trees(mean, std, own_mean, mirrored_std)
    own = result + place * cells.to(tl.int64) + cell
    tl.store(own, plain, exists)
    tl.store(own + cells.to(tl.int64) * INPUTS, moved, exists & (flagged != 0))


@triton.jit
def seen_by_trees(
    mean: tl.tensor,  # [cells, INPUTS], as is `std`
    std: tl.tensor,
    own_mean: tl.tensor,  # [cells, 1] of the first input
    mirrored_std: tl.tensor,  # `std` with its inputs in reverse order
) -> tuple[tl.tensor, tl.tensor]:
    """The plain inputs and the flagged ones, rounded to half precision."""
    place = tl.arange(0, INPUTS)[None, :]
    takes_std = ((mean == own_mean) & (place > 0)) | (place == INPUTS - 1)
    plain = _clamp(tl.where(takes_std, mirrored_std, mean), MOST_INPUT)
    moved = _clamp(mean, GAP_OFFSET / 2) + tl.where(std > 0.0, GAP_OFFSET, 0.0)
    return plain.to(tl.float16).to(tl.float32), moved.to(tl.float16).to(tl.float32)
