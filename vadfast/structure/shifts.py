"""The `shift` argument of `draw`."""

import math
import numbers
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import numpy as np
from torch import Tensor

from ..data.memory import CPU
from ..data.schema import NUMERIC
from ..inference.ensemble import Ensemble
from ..kernels.backends import select
from ..kernels.philox import Stream
from ..kernels.randomness import uniform
from ..rules.rules import Rules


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


def shifted(drawn: Tensor, shifts: Mapping[int, float], ensemble: Ensemble, stream: Stream) -> Tensor:
    """A whole number is rounded at random, so that it moves by the shift on average."""
    schema, moved = ensemble.schema, drawn.clone()
    chances = uniform(select("auto", CPU), stream, len(drawn), 1, CPU)[:, 0].double()
    for index, amount in shifts.items():
        column = schema.column_at(index)
        if column.period:
            turn = math.tau * amount / column.period
            rotation = [[math.cos(turn), math.sin(turn)], [-math.sin(turn), math.cos(turn)]]
            moved[:, index : index + 2] = drawn[:, index : index + 2] @ drawn.new_tensor(rotation)
            continue
        step = (amount / column.spacing + chances).floor() * column.spacing if column.spacing else amount
        moved[:, index] = (drawn[:, index] + step).clamp(*ensemble.transform.bounds[:, index].cpu())
    return moved
