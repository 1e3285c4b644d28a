"""A few cells as Python objects, to the model's numbers and back.

For a request of a few rows, Arrow's conversions would take longer than the model does. These functions cover
the usual cells, and give None for a column that must go through Arrow, where it gets the same result.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..schema import Column, Label

MOST_ROWS = 64
_MISSING = ("NAType", "NaTType")
_PLAIN_NUMBERS = (float, int, np.float64, np.float32, np.int64, np.int32)


def is_missing(cell: Any) -> bool:
    return math.isnan(cell) if isinstance(cell, float) else cell is None or type(cell).__name__ in _MISSING


def to_numbers(cells: Iterable[Any], column: Column) -> list[float] | None:
    """With NaN in the gaps, and only there."""
    numbers = []
    for cell in cells:
        if is_missing(cell):
            numbers.append(math.nan)
        elif type(cell) in _PLAIN_NUMBERS and not abs(cell) < 2**53:  # pandas may have rounded it
            return None
        elif isinstance(cell, Label) and cell in column.code_of:
            numbers.append(float(column.code_of[cell]))
        elif column.kind in ("number", "integer", "angle") and type(cell) in _PLAIN_NUMBERS:
            numbers.append(float(cell))
        else:
            return None
    return numbers


def from_numbers(numbers: np.ndarray, column: Column) -> list[Any] | None:
    """With None for NaN."""
    if column.kind == "date":
        return None
    of_code = column.categories.__getitem__ if column.categories else int
    return [
        None if math.isnan(each) else each if column.has_fractions else of_code(int(each))
        for each in numbers.tolist()
    ]
