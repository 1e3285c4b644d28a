"""Opens whatever a user passes as X.

The modules for frames and files are imported only when one arrives, so that arrays do not wait for Arrow.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..data.schema import Schema
from ..data.table import FRAME_CONTAINERS, Filling, Source, check_shape, is_frame
from .array import ArrayTable


def open_source(
    X: Any, mask: Any = None, *, kinds: Any = None, schema: Schema | None = None, allow_empty: bool = False
) -> Source:
    """X with its form checked. `allow_empty` lets a frame have no rows.

    A text file has no types, so it is parsed as the model's `schema` says, or else as the user's `kinds` do.
    """
    source: Source
    if isinstance(X, str | os.PathLike):  # or a File, which the command line has opened with its own options
        from .file import FileSource, opened

        if mask is not None:
            raise ValueError("mask cannot go with a path; in the file, make the gaps null or NaN")
        source = FileSource(opened(X, kinds, schema))
    elif isinstance(X, Mapping) or (isinstance(X, list | tuple) and X and isinstance(X[0], Mapping)):
        from ..data.frames.records import Records
        from .frame import FrameTable

        if mask is not None:
            raise ValueError("mask cannot go with dicts; leave a gap's key out, or make it None")
        single = isinstance(X, Mapping)
        source = FrameTable(Records([X] if isinstance(X, Mapping) else X, schema, single))
    elif is_frame(X) or is_frame(mask):
        from .frame import FrameTable, mask_array

        source = FrameTable(X, mask) if is_frame(X) else ArrayTable(X, mask_array(mask))
    else:
        source = ArrayTable(X, mask)
    if source.rows or not (allow_empty and is_frame(X)):
        check_shape((source.rows, len(source.names)))
    return source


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
    return next(blank.under(schema).filled(filling._replace(worker=device)))
