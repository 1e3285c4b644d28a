"""The regressions' stage of a fill on a card. `Regressions.blend` defines it."""

import itertools

import torch
import triton
from torch import Tensor

from ...data.schema import LEAST_ROWS
from ...kernels.torch_ops.cells import INPUTS
from ...kernels.triton import launching
from ...kernels.triton.fill import regressions as kernels
from ...kernels.triton.fill.tables import table_of
from ...kernels.triton.lists import RowList
from ...kernels.triton.ops import CONDITION_CELLS, condition_tiling
from ...regressions.block import _MOST_WEIGHT, Block
from ...regressions.keys import _MOST_INPUT
from ...regressions.linear.normal import _SPARSE, _WIDE
from ...regressions.stage import Regressions
from .chunk import Chunk

_CONDITION_WARPS = 1 << 15  # in a launch, which is several times what a card holds
_BLEND_PROGRAMS = 4099  # a prime, so that each program meets every feature


class RegressionStage:
    """Attributes:
    lists: How many it makes for a chunk.
    """

    def __init__(self, regressions: Regressions, first_classes: Tensor) -> None:
        self._blocks = [_BlockStage(block, regressions.starts) for block in regressions.blocks]
        self.lists = sum(block.lists for block in self._blocks)
        self._numeric, self._first_classes = len(regressions.schema.numeric), first_classes
        bases = torch.full_like(regressions.starts, -1)
        for block in regressions.blocks:
            is_class = block.is_own & (block.features.level >= 0)
            column = block.features.column[is_class]
            bases[column] = regressions.starts[column] + block.features.base[is_class]
        self._bases = bases[self._numeric :].clone() if (bases >= 0).any() else None

    def run(self, chunk: Chunk) -> None:
        for block in self._blocks:
            block.run(chunk)
        if self._bases is not None:
            tensors = chunk.values, self._first_classes, self._bases, chunk.expectation
            sizes = chunk.rows, chunk.columns, self._numeric, chunk.expectation.shape[1]
            chunk.launch(kernels.complete_classes, *tensors, *sizes)


class _BlockStage:
    def __init__(self, block: Block, starts: Tensor) -> None:
        self._features = features = len(block.features)
        # A wide row that is mostly empty is quicker by its observed cells, which only torch can do.
        self._most_gaps = int(_SPARSE * features) if features >= _WIDE else features
        sides = (kernels.FEWEST_GAPS.value * 4**group for group in itertools.count())
        self._sides = [next(sides)]  # the most gaps in each group of rows
        while self._sides[-1] < self._most_gaps:
            self._sides.append(next(sides))
        self.lists = features + len(self._sides)

        self._reading, self._precision = _reading(block), block.normal.precision
        forest, keys = block.forest, block.keys
        constants = (
            *(_blend(block, starts), block.normal.mean, block.inputs, block.networks.weights),
            *(*forest.splits, forest.leaves),
            *(keys.columns, keys.starts, keys.effects, keys.counts, keys.variances, keys.slopes),
        )
        self._constants = [each.contiguous() for each in constants]
        self._depth = forest.splits.inputs.shape[1].bit_length()
        self._keys = len(keys.columns)

    def run(self, chunk: Chunk) -> None:
        values, rows, features = chunk.values, chunk.rows, self._features
        x, variance = values.new_empty(rows, features), values.new_empty(rows, features)
        gaps, gap_counts = x.new_empty(x.shape, dtype=torch.int16), x.new_empty(rows, dtype=torch.int32)
        cells, groups = chunk.new_lists(features), chunk.new_lists(len(self._sides))
        chunk.launch(
            kernels.encode_features,
            *(values, self._reading, x, variance, gaps, gap_counts, chunk.is_left, *cells, *groups),
            *(rows, chunk.columns, features, len(self._sides), self._most_gaps),
        )
        for group, side in enumerate(self._sides):
            alike = RowList(groups.places[group], groups.length[group:])
            self._condition(x, variance, gaps, gap_counts, alike, side)

        programs = min(triton.cdiv(rows, kernels.CELLS.value) * features, _BLEND_PROGRAMS)
        scratch = x.new_empty(programs, 2 * INPUTS, kernels.CELLS.value, dtype=torch.float32)
        launching.launch(
            kernels.blend_cells,
            programs,
            kernels.CELL_WARPS,
            *(values, x, variance, *cells, *self._constants, scratch, chunk.expectation),
            *(rows, chunk.columns, features, chunk.expectation.shape[1], self._keys),
            *(self._depth, _MOST_INPUT, LEAST_ROWS),
            num_stages=1,
        )

    def _condition(
        self, x: Tensor, variance: Tensor, gaps: Tensor, gap_counts: Tensor, alike: RowList, side: int
    ) -> None:
        (tile, lines, warps), size = condition_tiling(side), min(side, self._most_gaps)
        most = min(_CONDITION_WARPS // warps, CONDITION_CELLS // (tile * size * size))
        programs = min(triton.cdiv(len(x), tile), max(most, 1))
        launching.launch(
            kernels.condition_rows,
            programs,
            warps,
            *(self._precision, x, variance, gaps, gap_counts, *alike),
            *(x.new_empty(programs, tile, size, size), self._features, size, tile, lines, side),
        )


def _reading(block: Block) -> Tensor:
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
        is_filled=block.is_own & ~features.is_bent,
    )
    return table_of(table)


def _blend(block: Block, starts: Tensor) -> Tensor:
    features, weights = block.features, block.weights
    latent = weights.latent.clamp(max=_MOST_WEIGHT)
    table = kernels.Blend(
        place=starts[features.column] + features.level.clamp(min=0),
        shrinkage=weights.shrinkage,
        network=weights.network,
        trees=weights.trees,
        latent_odds=latent / (1 - latent),
        usual_std=weights.usual_std,
        exact_std=weights.exact_std,
        most_std=weights.most_std,
        least_linear=weights.linear_range[0],
        most_linear=weights.linear_range[1],
        centre=features.centre,
        scale=features.scale,
        least_support=features.support[0],
        most_support=features.support[1],
        least=features.limits[0],
        most=features.limits[1],
        first_tree=block.forest.starts[:-1],
        stop_tree=block.forest.starts[1:],
    )
    return table_of(table)
