"""What the stages on a card pass on to each other."""

import torch
import triton
from torch import Tensor

from ...kernels.triton import launching
from ...kernels.triton.fill.tables import MOST_REGISTERS, ROWS, WARPS
from ...kernels.triton.lists import RowList

_LENGTHS_AT_ONCE = 256  # so that one launch empties all the lists of a usual fill


class Chunk:
    """Rows in the user's units.

    Attributes:
        is_left: int32 [rows] that the kernels leave to torch. The first stage sets it.
    """

    def __init__(self, values: Tensor, is_left: Tensor | None = None) -> None:
        self.values, (self.rows, self.columns) = values, values.shape
        self.is_left = values.new_empty(self.rows, dtype=torch.int32) if is_left is None else is_left
        self._zeros = values.new_empty(0, dtype=torch.int32)

    def part(self, rows: slice) -> "Chunk":
        return Chunk(self.values[rows], self.is_left[rows])

    def new_lists(self, count: int) -> RowList:
        """Empty ones, with places [count, rows] and lengths [count]."""
        if len(self._zeros) < count:
            self._zeros = self._zeros.new_zeros(count + _LENGTHS_AT_ONCE)
        lengths, self._zeros = self._zeros[:count], self._zeros[count:]
        return RowList(lengths.new_empty(count, self.rows), lengths)

    def launch(self, kernel: object, first: Tensor, *others: object) -> None:
        """With a program for each tile of the rows."""
        launching.launch(
            kernel, triton.cdiv(self.rows, ROWS.value), WARPS, first, *others, maxnreg=MOST_REGISTERS
        )
