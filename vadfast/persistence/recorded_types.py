"""Whether the types that a saved schema records can be made here.

Too many pairs of kind, Arrow type and dtype are valid for a list of them, so each is tried on a few cells.
"""

import importlib.util
from dataclasses import replace

import numpy as np

from ..data.notices import warn
from ..data.schema import MOST_CATEGORIES, Column, Schema
from ..data.table import FRAME_CONTAINERS

# Pairs of an Arrow type and a pandas dtype.
_NUMBERS = {
    (storage, dtype)
    for storage, own in (("double", "float64"), ("float", "float32"), ("int64", "int64"))
    for dtype in (own, "")
}
_TEXTS = {(storage, dtype) for storage in ("string", "large_string") for dtype in ("str", "object", "")}
_PLAIN = {("", ""), *_NUMBERS, *_TEXTS}


def with_usable_types(schema: Schema, container: str) -> Schema:
    """A type only says how to make a column from nothing, so the model can do without one that fails."""
    for column in schema.columns:
        if not _can_hold(container, column):
            raise ValueError(f"the container {container!r} cannot hold column {column.name!r}")
    # The library that the model was fitted on need not be installed where it is used.
    library = (
        container if container in FRAME_CONTAINERS and importlib.util.find_spec(container) else "pyarrow"
    )
    faults: dict[Column, str] = {}  # most columns of a wide table are alike

    def usable(column: Column) -> Column:
        if _is_plain(column):
            return column
        if (unnamed := replace(column, name="")) not in faults:
            faults[unnamed] = _fault(unnamed, library)
        if not faults[unnamed]:
            return column
        message = f"the saved type of column {column.name!r} cannot be made ({faults[unnamed]})"
        if column.kind == "date":  # whose type also says what its numbers mean
            raise ValueError(message)
        warn(f"{message}, so sample gives it a plain one")
        return replace(column, storage="", dtype="", levels=())

    return replace(schema, columns=tuple(map(usable, schema.columns)))


def _is_plain(column: Column) -> bool:
    """Every library can make it. Trying would cost a server the import of that library."""
    if column.kind in ("date", "passthrough") or column.levels:
        return column.kind == "passthrough" and not column.levels and (column.storage, column.dtype) in _PLAIN
    is_text = bool(column.categories) and isinstance(column.categories[0], str)
    is_untyped = not (column.storage or column.dtype)
    return is_untyped or (column.storage, column.dtype) in (
        _TEXTS if is_text else () if column.categories else _NUMBERS
    )


def _can_hold(container: str, column: Column) -> bool:
    if container in FRAME_CONTAINERS:
        return container == "pandas" or isinstance(column.name, str)
    return column.kind != "date" and not any(isinstance(label, str) for label in column.categories)


def _fault(column: Column, library: str) -> str:
    from ..data.frames.libraries import new_frame  # arrays do not wait for Arrow

    schema = Schema((column,), named=True)
    codes = np.arange(min(len(column.categories), MOST_CATEGORIES) or 2, dtype=float)
    try:
        new_frame(codes[:, None].repeat(len(schema.modelled), axis=1), schema, library)
    except Exception as error:  # each library has errors of its own
        return repr(error)
    return ""
