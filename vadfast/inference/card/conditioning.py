"""Launches the kernels that give one block's normal of each row's gaps. `Block.cells` defines them."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ...kernels.triton import launching
from ...kernels.triton.fill import conditioning as kernels
from ...kernels.triton.fill.tables import table_of
from ...kernels.triton.lists import RowList
from ...kernels.triton.ops import CONDITION_CELLS, condition_tiling
from ...regressions.block import Block
from .chunk import Chunk

_WARPS_AT_ONCE = 1 << 15  # in a launch, which is several times what a card holds


class Conditioned(NamedTuple):
    """As the kernels describe them."""

    x: Tensor
    variance: Tensor
    factor: Tensor  # has no rows unless it was asked for
    gaps: Tensor
    gap_counts: Tensor
    cells: RowList  # for each feature


class Conditioner:
    """For the block's features in some `order`.

    Attributes:
        readings: The table of `Reading`.
    """

    def __init__(self, block: Block, order: Tensor, is_filled: Tensor) -> None:
        self.readings = _readings(block, is_filled)[:, order].contiguous()
        self._precision = block.normal.precision[order[:, None], order].contiguous()
        self._sides = [kernels.FEWEST_GAPS.value]  # the most gaps in each group
        while self._sides[-1] < len(order):
            self._sides.append(4 * self._sides[-1])

    def __call__(self, chunk: Chunk, wants_factor: bool) -> Conditioned:
        values, rows, features = chunk.values, chunk.rows, len(self._precision)
        found = Conditioned(
            x=values.new_empty(rows, features),
            variance=values.new_empty(rows, features),
            factor=values.new_zeros(rows, features, features) if wants_factor else values.new_empty(0),
            gaps=values.new_empty(rows, features, dtype=torch.int16),
            gap_counts=values.new_empty(rows, dtype=torch.int32),
            cells=chunk.new_lists(features),
        )
        groups = chunk.new_lists(len(self._sides))
        chunk.launch(
            kernels.encode_features,
            *(values, self.readings, found.x, found.variance, found.gaps, found.gap_counts, chunk.is_left),
            *(*found.cells, *groups, rows, chunk.columns, features, len(self._sides)),
        )
        for group, side in enumerate(self._sides):
            (tile, lines, warps), size = condition_tiling(side), min(side, features)
            most = min(_WARPS_AT_ONCE // warps, CONDITION_CELLS // (tile * size * size))
            programs = min(triton.cdiv(rows, tile), max(most, 1))
            launching.launch(
                kernels.condition_rows,
                programs,
                warps,
                *(self._precision, found.x, found.variance, found.gaps, found.gap_counts),
                *(*groups.take(group), values.new_empty(programs, tile, size, size)),
                *(found.factor, features, size, int(wants_factor), tile, lines, side),
            )
        return found


def _readings(block: Block, is_filled: Tensor) -> Tensor:
    features = block.features
    table = kernels.Reading(
        column=features.column,
        level=features.level,
        least_credible=features.credible[0],
        most_credible=features.credible[1],
        least_input=features.clip[0],
        most_input=features.clip[1],
        bend_centre=features.bend[0],
        bend_scale=features.bend[1],
        centre=features.centre,
        scale=features.scale,
        normal_mean=block.normal.mean,
        is_filled=is_filled,
    )
    return table_of(table)
