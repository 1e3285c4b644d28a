"""The kernels that blend a block's regressions into the rows' expectations, as `blend_block` defines."""

import triton
import triton.language as tl

from ..cells import INPUTS
from ..lists import listed
from .prediction import CELLS, Predictors, Tile, correct, on_point_masses, read_blend, unit_and_share, view_of
from .tables import ROWS, STRIP, clamp, lerp, own_rows


@triton.jit(do_not_specialize=["values", "cell_counts", "rows", "columns", "features", "width", "keys"])
def blend_cells(
    values: tl.tensor,  # [rows, columns]
    x: tl.tensor,  # [rows, features] from `condition_rows`, as is the next
    variance: tl.tensor,
    cell_places: tl.tensor,
    cell_counts: tl.tensor,
    block: Predictors,
    scratch: tl.tensor,  # [programs, 2 * INPUTS, CELLS]
    expectation: tl.tensor,  # [rows, width] the latent model's, which becomes the whole model's in the gaps
    rows: tl.int64,
    columns: tl.int32,
    features: tl.int32,
    width: tl.int32,
    keys: tl.int32,
    DEPTH: tl.constexpr,
    MOST_KEY_INPUT: tl.constexpr,
) -> None:
    """The programs take the features in turn, so those that run together read nearly the same rows."""
    job = tl.program_id(0).to(tl.int64)
    seen = scratch + job * (2 * INPUTS * CELLS) + tl.arange(0, CELLS)
    while job < tl.cdiv(rows, CELLS) * features:
        feature, number = job % features, job // features
        if number * CELLS < tl.load(cell_counts + feature):
            row, active = listed(cell_places + feature * rows, cell_counts + feature, number, CELLS)
            origin = row * features
            tile = Tile(values + row * columns, x + origin, variance + origin, active, seen, features, keys)
            own, view = read_blend(block, feature, features), view_of(tile, block, feature)
            correction, _ = correct(tile, block, feature, own, view, False, DEPTH, MOST_KEY_INPUT)
            unit, share = unit_and_share(view, own)
            shrinkage = own.shrinkage * clamp(unit * unit, 0.0, 1.0)
            linear = lerp(view.mean, tl.load(block.normal_mean + feature), shrinkage)
            predicted = clamp(linear + unit * correction, own.least_support, own.most_support)

            # Where the latent model has no weight, its mean was not computed.
            at = expectation + row * width + own.place.to(tl.int32)
            latent = tl.load(at, active & (share > 0), float("nan"))
            blend = lerp(predicted, tl.where(latent == latent, (latent - own.centre) / own.scale, 0.0), share)
            tl.store(at, on_point_masses(blend, blend * own.scale + own.centre, own), active)
        job += tl.num_programs(0)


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
    """In a gap, a category's commonest class has what the others leave."""
    row, active = own_rows(rows)
    for categorical in range(columns - numeric):
        code = tl.load(values + row * columns + numeric + categorical, active, 0.0)
        base = tl.load(bases + categorical)
        is_wanted = (code != code) & (base >= 0)
        start, stop = tl.load(first_classes + categorical), tl.load(first_classes + categorical + 1)
        others = tl.zeros((ROWS, STRIP), tl.float64)
        for first in range(start.to(tl.int32), stop.to(tl.int32), STRIP):
            place = first + tl.arange(0, STRIP)[None, :]
            is_other = is_wanted[:, None] & (place < stop) & (place != base)
            others += tl.load(expectation + row[:, None] * width + place, is_other, 0.0)
        tl.store(expectation + row * width + base, 1 - tl.sum(others, 1), is_wanted)
