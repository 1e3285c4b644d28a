"""The regressions' stage of a fill on a card. `Regressions.blend` defines it."""

import torch
import triton
from torch import Tensor

from ...kernels.torch_ops.cells import INPUTS
from ...kernels.triton import launching
from ...kernels.triton.fill import blending as kernels
from ...kernels.triton.fill.prediction import CELL_WARPS, CELLS
from ...kernels.triton.fill.tables import MOST_REGISTERS
from ...regressions.block import Block
from ...regressions.linear.normal import SPARSE, WIDE
from ...regressions.stage import Regressions
from .chunk import Chunk
from .conditioning import Conditioner
from .predictors import compiled_in, predictors_of

_MOST_PROGRAMS = 8191  # a prime, so that each program meets every feature


class Blending:
    """A wide row that lacks over `most_gaps` cells is left to torch, which goes by its observed ones."""

    def __init__(self, regressions: Regressions, first_classes: Tensor) -> None:
        self._blocks = [_BlockBlending(block, regressions.starts) for block in regressions.blocks]
        widest = max((len(block.features) for block in regressions.blocks), default=0)
        self.most_gaps = int(len(regressions.starts) * (SPARSE if widest >= WIDE else 1))
        self._numeric, self._first_classes = len(regressions.schema.numeric), first_classes
        bases = torch.full_like(regressions.starts, -1)
        for block in regressions.blocks:
            is_class = block.is_own & (block.features.level >= 0)
            column = block.features.column[is_class]
            bases[column] = regressions.starts[column] + block.features.base[is_class]
        self._bases = bases[self._numeric :].clone() if (bases >= 0).any() else None

    def __call__(self, chunk: Chunk, expectation: Tensor) -> None:
        for block in self._blocks:
            block(chunk, expectation)
        if self._bases is not None:
            tensors = chunk.values, self._first_classes, self._bases, expectation
            sizes = chunk.rows, chunk.columns, self._numeric, expectation.shape[1]
            chunk.launch(kernels.complete_classes, *tensors, *sizes)


class _BlockBlending:
    def __init__(self, block: Block, starts: Tensor) -> None:
        self._block, features = block, len(block.features)
        order = torch.arange(features, device=starts.device)
        self._condition = Conditioner(block, order, block.is_own & ~block.features.is_bent)
        self._predictors = predictors_of(block, order, starts, drawing=False)

    def __call__(self, chunk: Chunk, expectation: Tensor) -> None:
        found, features = self._condition(chunk, wants_factor=False), len(self._block.features)
        programs = min(triton.cdiv(chunk.rows, CELLS.value) * features, _MOST_PROGRAMS)
        scratch = expectation.new_empty(programs, 2 * INPUTS, CELLS.value, dtype=torch.float32)
        launching.launch(
            kernels.blend_cells,
            programs,
            CELL_WARPS,
            *(chunk.values, found.x, found.variance, *found.cells, self._predictors, scratch, expectation),
            *(chunk.rows, chunk.columns, features, expectation.shape[1], len(self._block.keys.columns)),
            *compiled_in(self._block),
            num_stages=1,
            maxnreg=MOST_REGISTERS,
        )
