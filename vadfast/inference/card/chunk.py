"""What the stages of a fill on a card pass on to each other."""

import torch
import triton
from torch import Tensor

from ...kernels.triton import launching
from ...kernels.triton.fill.tables import ROWS, WARPS
from ...kernels.triton.lists import RowList


class Chunk:
    """Rows in the user's units, of which the stages may make so many `lists`.

    Attributes:
        expectation: float64 [rows, width], which is set only as far as the gaps need it.
        is_left: int32 [rows] that the kernels leave to torch. The first stage sets it.
    """

    def __init__(self, values: Tensor, width: int, lists: int) -> None:
        self.values, (self.rows, self.columns) = values, values.shape
        self.expectation = values.new_empty(self.rows, width)
        self.is_left = values.new_empty(self.rows, dtype=torch.int32)
        self._lengths = values.new_zeros(lists, dtype=torch.int32)  # one launch empties them all

    def new_lists(self, count: int) -> RowList:
        """Empty ones, with places [count, rows] and lengths [count]."""
        lengths, self._lengths = self._lengths.split([count, len(self._lengths) - count])
        return RowList(lengths.new_empty(count, self.rows), lengths)

    def launch(self, kernel: object, first: Tensor, *others: object) -> None:
        """With a program for each tile of the rows."""
        launching.launch(kernel, triton.cdiv(self.rows, ROWS.value), WARPS, first, *others)
