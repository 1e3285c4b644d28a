"""Makes the table that `Model.sample` returns."""

from typing import Any

import numpy as np
import torch

from ..data.schema import Schema
from ..data.table import FRAME_CONTAINERS, Filling
from .array import ArrayTable


def new_rows(rows: int, schema: Schema, container: str, device: torch.device, filling: Filling) -> Any:
    """A table in one of CONTAINERS, made by filling one that is all gaps."""
    if container in FRAME_CONTAINERS:
        from ..data.frames.libraries import new_frame

        numbers = new_rows(rows, Schema.of_numbers(len(schema.modelled)), "numpy.float64", device, filling)
        return new_frame(numbers, schema, container)
    (library, dtype), shape = container.split("."), (rows, len(schema.columns))
    # The gaps take no memory until they are copied.
    if library == "numpy":
        blank = ArrayTable(np.broadcast_to(np.full((), np.nan, dtype), shape))
    else:
        blank = ArrayTable(torch.tensor(np.nan).to(device, getattr(torch, dtype)).expand(shape))
    return next(blank.under(schema).filled(filling))
