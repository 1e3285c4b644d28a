"""Whether the types that a saved schema records can be made here.

Too many pairs of kind, Arrow type and dtype are valid for a list of them, so each is tried on a few cells.
"""

import importlib.util
import re
from dataclasses import replace

import numpy as np

from ..data.notices import warn
from ..data.schema import MOST_CATEGORIES, Column, Schema
from ..data.table import FRAME_CONTAINERS

# Pairs of an Arrow type and a pandas dtype.
_NUMBERS = {
    (storage, dtype)
    for storage, own in {"double": "float64", "float": "float32", "int64": "int64", "int32": "int32"}.items()
    for dtype in (own, own.title(), "")
}
_TEXTS = {
    (storage, dtype) for storage in ("string", "large_string") for dtype in ("str", "string", "object", "")
}
_FLAGS = {("bool", dtype) for dtype in ("bool", "boolean", "")}
_PLAIN = {("", ""), *_NUMBERS, *_TEXTS, *_FLAGS}
_DICTIONARY = re.compile(r"dictionary<values=(?:large_)?string, indices=(u?int(?:8|16|32)), ordered=[01]>")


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
    pair, types = (column.storage, column.dtype), set(map(type, (*column.categories, *column.levels)))
    if column.kind == "date":
        return False
    if found := _DICTIONARY.fullmatch(column.storage):
        has_room = len({*column.levels, *column.categories}) <= np.iinfo(found[1]).max
        is_distinct = len(set(column.levels)) == len(column.levels)
        return types == {str} and column.dtype in ("category", "") and has_room and is_distinct
    if column.levels or column.kind == "passthrough":
        return not column.levels and pair in _PLAIN
    return pair == ("", "") or pair in (
        _TEXTS if types == {str} else _FLAGS if types == {bool} else () if types else _NUMBERS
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
