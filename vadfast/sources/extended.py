"""A training table with further columns, which X itself does not have."""

import numpy as np
from torch import Tensor

from ..data.arrays import Array
from ..data.schema import Schema
from ..data.table import Table
from .array import ArrayTable


class ExtendedTable(ArrayTable):
    """`values` are as `read` gives them. Results come in the library of the `original` table."""

    def __init__(self, values: Tensor, schema: Schema, original: Table) -> None:
        super().__init__(values)
        self.schema, self.container, self.positions = schema, original.container, original.positions
        self._rows, self._original = values, original

    def read(self, rows: slice | np.ndarray, columns: slice = slice(None)) -> Tensor:
        return self._rows[rows][:, columns].clone()

    def like(self, result: Tensor) -> Array:
        return self._original.like(result)
