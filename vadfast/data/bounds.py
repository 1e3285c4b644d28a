"""Reads the `bounds` argument."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .schema import NUMERIC, Column, Schema


def read_bounds(bounds: Any, schema: Schema) -> np.ndarray:
    """[2, numeric columns], with NaN where the user said nothing."""
    result = np.full((2, len(schema.columns)), np.nan)
    if isinstance(bounds, Mapping):
        for name, pair in bounds.items():
            place = schema.place(name, "bounds")
            column = schema.columns[place]
            if column.kind not in NUMERIC:
                raise ValueError(
                    f"bounds names column {name!r}, whose kind is {column.kind!r}; "
                    "only numbers, integers and dates have bounds"
                )
            if column.period:
                raise ValueError(
                    f"bounds names column {name!r}, which wraps around; make it a number with kinds="
                )
            _set(result, place, _seconds(pair, column) if column.kind == "date" else pair)
    elif bounds is not None:
        _set(result, slice(None), bounds)
        result[:, [column.kind in ("date", "key", "angle") for column in schema.columns]] = np.nan
    for place in schema.numeric:
        column, (low, high) = schema.columns[place], result[:, place]
        if spacing := column.spacing:  # inward, so that rounding cannot leave them
            result[:, place] = np.ceil(low / spacing) * spacing, np.floor(high / spacing) * spacing
        if result[0, place] > result[1, place] or low == np.inf or high == -np.inf:
            raise ValueError(f"bounds of column {column.name!r} leave no value: low {low}, high {high}")
    return result[:, schema.numeric]


def _set(result: np.ndarray, places: int | slice, pair: Any) -> None:
    try:
        low, high = pair
        if isinstance(low, tuple | list) or isinstance(high, tuple | list):
            raise TypeError("with two columns, a pair for each would read as lows and highs")
        result[0, places], result[1, places] = np.array(low, float), np.array(high, float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "bounds must be (low, high) or {column: (low, high)}, "
            f"where each is a number, a NumPy array or None; got {pair!r}"
        ) from error


def _seconds(pair: Any, column: Column) -> tuple[float, float]:
    import pyarrow as pa  # only frames have dates, and arrays should not pay for the import

    from .frames.cells import to_numbers

    try:
        ends = (pa.array(np.array([end]) if isinstance(end, np.generic) else [end]) for end in pair)
        low, high = (to_numbers(end, column, column.name, range(1))[0] for end in ends)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"bounds of column {column.name!r} must be (low, high), where each is None or "
            f"a date, time or duration as the column holds; got {pair!r}"
        ) from error
    return low, high
