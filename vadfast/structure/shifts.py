"""Reads the `shift` argument of `draw`."""

import math
import numbers
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import numpy as np

from ..data.schema import NUMERIC
from .rules import Rules


def read_shifts(shift: Any, rules: Rules) -> dict[int, float]:
    """By place in a row, and without those that are 0."""
    if not isinstance(shift, Mapping | None):
        raise TypeError(
            f"shift must be a dict from columns to amounts, such as {{'income': -5000}}, not {shift!r}"
        )
    schema, shifts = rules.schema, {}
    for name, amount in (shift or {}).items():
        column = schema.columns[place := schema.place(name, "shift")]
        if column.kind not in NUMERIC:
            raise ValueError(
                f"shift names column {name!r}, whose kind is {column.kind!r}; only numbers, integers and "
                "dates can be shifted"
            )
        if (index := schema.modelled.index(place)) in rules.targets("derived"):
            raise ValueError(
                f"shift names column {name!r}, which is derived; shift a column that it is derived from"
            )
        if column.kind == "date" and isinstance(amount, timedelta | np.timedelta64):
            amount = amount / (
                timedelta(seconds=1) if isinstance(amount, timedelta) else np.timedelta64(1, "s")
            )
        if (
            isinstance(amount, bool | np.timedelta64)
            or not isinstance(amount, numbers.Real)
            or not math.isfinite(amount)
        ):
            raise ValueError(
                f"shift of column {name!r} must be a finite number, or for a date a timedelta, not {amount!r}"
            )
        if amount:
            shifts[index] = float(amount)
    return shifts
