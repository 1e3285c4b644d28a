"""A few cells as Python objects, to the model's numbers and back.

For a request of a few rows, Arrow's conversions would take longer than the model does. These functions cover
the usual cells, and give None for a column that must go through Arrow, where it gets the same result.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..schema import Column, Label

MOST_ROWS = 256
_MISSING = ("NAType", "NaTType")
_FLOATS = (float, np.floating)
_PLAIN_NUMBERS = (float, int, np.float64, np.float32, np.int64, np.int32)


def is_missing(cell: Any) -> bool:
    return math.isnan(cell) if isinstance(cell, _FLOATS) else cell is None or type(cell).__name__ in _MISSING


def to_number(cell: Any, column: Column) -> float | None:
    """NaN for a gap, and only for that."""
    if type(cell) in _PLAIN_NUMBERS:
        if not abs(cell) < 2**53:  # pandas may have rounded it
            return None if cell == cell else math.nan
        if column.kind in ("number", "integer", "angle"):
            return float(cell)
    if isinstance(cell, Label) and (code := column.code_of.get(cell)) is not None:
        return float(code)
    return math.nan if is_missing(cell) and column.kind != "date" else None


def to_numbers(cells: Iterable[Any], column: Column) -> list[Any] | None:
    code_of = column.code_of  # which has most cells of text, and is far quicker than the general case
    numbers = [
        code_of[cell] if type(cell) is str and cell in code_of else to_number(cell, column) for cell in cells
    ]
    return None if None in numbers else numbers


def from_number(number: float, column: Column) -> Any:
    """None for NaN. It is not for a date."""
    if math.isnan(number):
        return None
    if column.categories:
        return column.categories[int(number)]
    return number if column.has_fractions else int(number)


def from_numbers(numbers: np.ndarray, column: Column) -> list[Any] | None:
    return None if column.kind == "date" else [from_number(each, column) for each in numbers.tolist()]
