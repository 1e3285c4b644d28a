"""`stack`: a table and its draws in the long format that R's mice reads."""

import os
from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
import torch

from ..data.frames import cells
from ..data.frames.arrow_frame import Frame
from ..data.frames.libraries import open_frame
from ..data.notices import warn
from ..data.schema import Name, listed
from ..data.table import is_frame
from .analyses import import_pandas

_KEYS = (".imp", ".id")


def stack(X: Any, tables: Any) -> Any:
    """X and its completed tables, one below another, as R's `mice::as.mids` takes them.

    Args:
        X: The data frame or array that was drawn from, with its gaps.
        tables: The list that `Model.draw` returned for X.

    Returns:
        A frame of X's library with two more columns in front. `.imp` is 0 for X itself, and numbers the
        tables from 1. `.id` numbers the rows of each from 1. A pandas index is repeated for each table.
        Arrays give a pandas frame, whose other columns are `x0`, `x1` and so on.

    Examples:
        >>> import pandas as pd
        >>> import vadfast
        >>> X = pd.DataFrame({"age": [30.0, None]})
        >>> print(vadfast.stack(X, [X.fillna(41.0), X.fillna(35.0)]).to_string(index=False))
         .imp  .id  age
            0    1 30.0
            0    2  NaN
            1    1 30.0
            1    2 41.0
            2    1 30.0
            2    2 35.0
    """
    if is_frame(tables) or isinstance(tables, Mapping | str) or not np.iterable(tables):
        raise TypeError(f"tables must be a list such as Model.draw returns, not a {type(tables).__name__}")
    original, names = _open("X", X)
    if taken := [name for name in _KEYS if name in names]:
        raise ValueError(f"X already has a column named {listed(taken)}, which stack adds; rename or drop it")
    frames = [_matching(original, names, f"tables[{place}]", table) for place, table in enumerate(tables)]
    if not frames:
        raise ValueError("tables is empty; pass the list that Model.draw returns")
    if changed := [name for place, name in enumerate(names) if _differs(original, frames, place)]:
        warn(
            f"the tables differ from X in observed cells of {listed(changed)}, and mice would keep X's "
            "values. If a mask or a code marked those cells as gaps, make them missing in X"
        )
    count, rows = len(frames) + 1, len(original.native)
    keys = (np.repeat(np.arange(count), rows), np.tile(np.arange(1, rows + 1), count))
    parts = [_typed_like(original, frames[0], len(names)), *(each.native for each in frames)]
    return _concatenate(original.container, parts, dict(zip(_KEYS, keys, strict=True)))


def _open(argument: str, table: Any) -> tuple[Frame, list[Name]]:
    if isinstance(table, str | os.PathLike):
        raise TypeError(f"{argument} is a path; read it into a data frame, and draw from that frame")
    if not is_frame(table):
        if isinstance(table, torch.Tensor):
            table = (table.float() if table.dtype == torch.bfloat16 else table).numpy(force=True)
        if np.ndim(table) != 2:
            raise ValueError(f"{argument} must be a data frame or a 2-D array, but it is {np.ndim(table)}-D")
        table = import_pandas("stack of arrays").DataFrame(table).add_prefix("x")
    return open_frame(argument, table)


def _matching(original: Frame, names: list[Name], argument: str, table: Any) -> Frame:
    """The table, if it has X's library, columns and rows."""
    frame, own = _open(argument, table)
    X, cure = original.native, "pass the tables that Model.draw returned for X"
    if own != names:
        raise ValueError(f"{argument} has the columns {listed(own)}, but X has {listed(names)}; {cure}")
    if frame.container != original.container:
        raise TypeError(
            f"{argument} is a {frame.container} frame, but X is a {original.container} one; {cure}"
        )
    if len(frame.native) != len(X):
        raise ValueError(f"{argument} has {len(frame.native):,} rows, but X has {len(X):,}; {cure}")
    if frame.container == "pandas" and not frame.native.index.equals(X.index):
        raise ValueError(f"{argument} has another index than X, so their rows may not match; {cure}")
    return frame


def _differs(original: Frame, frames: list[Frame], place: int) -> bool:
    """Whether any table has another value in an observed cell of that column."""
    column = original.read(place)
    if cells.family(column.type) == "other" or column.null_count == len(column):
        return False
    observed = column.is_valid()
    expected = cells.plain(column).filter(observed)
    try:
        found = (cells.plain(each.read(place)).filter(observed).cast(expected.type) for each in frames)
        return not all(map(expected.equals, found))
    except pa.ArrowException:  # the values do not fit X's type
        return True


def _typed_like(original: Frame, drawn: Frame, columns: int) -> Any:
    """X, with a draw's type for each column whose own could not be joined to that."""
    if original.container == "pandas":  # which can join any two types
        return original.native
    rows, retyped = len(original.native), {}
    for place in range(columns):
        column = original.read(place)
        if column.null_count == rows:  # the model has given it a type
            retyped[place] = drawn.restore(place, drawn.read(place, np.ones(rows, bool)), np.arange(0))
        elif original.container == "pyarrow" and original.native.field(place) != drawn.native.field(place):
            retyped[place] = original.restore(place, column, np.arange(0))  # a dictionary loses its views
    return original.replace(retyped)


def _concatenate(container: str, parts: list[Any], keys: dict[str, np.ndarray]) -> Any:
    """The parts one below another, after the keys. A column takes the widest of its types."""
    if container == "polars":
        pl = nw.Implementation.POLARS.to_native_namespace()
        return pl.DataFrame(keys).hstack(pl.concat(parts, how="vertical_relaxed"))
    if container == "pandas":
        long = import_pandas("stack").concat(parts).copy()  # a fragmented frame would warn of the insertions
        lower_levels = ("",) * (long.columns.nlevels - 1)
        for place, (name, values) in enumerate(keys.items()):
            long.insert(place, (name, *lower_levels) if lower_levels else name, values)
        return long
    long = pa.concat_tables(parts, promote_options="permissive")
    for place, (name, values) in enumerate(keys.items()):
        long = long.add_column(place, name, pa.array(values))
    return long
