"""An Arrow table's columns, and the methods that frames of the other libraries replace."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..schema import Column, Name
from .cells import family

_ENUM_LENGTH = re.compile(rb"(\d+);")  # before each label


class Frame:
    """An Arrow table, and the base of the others. `native` is None where there is only a frame to make."""

    container = "pyarrow"

    def __init__(self, native: Any = None) -> None:
        self.native = native

    def read(self, place: int, hidden: np.ndarray | None = None) -> pa.Array:
        """A column whose gaps and `hidden` cells are null, and nothing else is."""
        array = self._to_arrow(place, hidden)
        if family(array.type) == "other":
            return array
        parts = [
            _without_nan(part) for part in getattr(array, "chunks", [array]) or [pa.nulls(0, array.type)]
        ]
        if pa.types.is_string(array.type) and len(parts) > 1 and array.nbytes >= 2**31:
            parts = [part.cast(pa.large_string()) for part in parts]
        return _hide(parts[0] if len(parts) == 1 else pa.concat_arrays(parts), hidden)

    def take(self, rows: slice | np.ndarray) -> Any:
        if isinstance(rows, slice):
            return self.native[rows]
        # Arrow cannot take from a view.
        own = self.native.schema
        plain_types = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
        fields = [each.with_type(plain_types.get(str(each.type), each.type)) for each in own]
        if fields == list(own):
            return self.native.take(rows)
        return self.native.cast(pa.schema(fields)).take(rows).cast(own)

    def dtype(self, place: int) -> str:
        """What `make` must know of a column besides its Arrow type."""
        return ""

    def is_index(self, name: Name) -> bool:
        """Whether pandas wrote the column from its index, and would read it as that again."""
        return self.container == "pyarrow" and name in self._index_names

    @cached_property
    def _index_names(self) -> list[Any]:
        return (self.native.schema.pandas_metadata or {}).get("index_columns", [])

    def floats(self, place: int) -> np.ndarray | None:
        """A plain column of float64, with NaN in its gaps, or None for any other. It must not be changed."""
        column = self.native.column(place)
        return column.to_numpy() if column.type == pa.float64() else None

    def of_floats(self, place: int, numbers: np.ndarray) -> Any:
        """What `restore` would give for such a column, with no gap left."""
        return self.restore(place, pa.array(numbers), np.arange(0))

    def objects(self, place: int) -> Sequence[Any] | None:
        """A column's cells as Python objects, or None if its type might make them mislead."""
        column = self.native.column(place)
        return column.to_pylist() if family(column.type) in ("number", "text", "boolean") else None

    def put(self, place: int, rows: np.ndarray, numbers: np.ndarray, column: Column) -> Any:
        """What `restore` would give for the model's `numbers` in these rows, if there is a quicker way."""

    def mixes_types(self, place: int) -> bool:
        """Whether a column that Arrow holds as text has other objects too, and can take more."""
        return False

    def restore(self, place: int, array: pa.Array, rows: np.ndarray) -> Any:
        """What `read` gave, since filled in `rows`, as a column like the one that it came from."""
        own = self.native.field(place).type
        return array.cast(own) if pa.types.is_string_view(own) else array

    def make(self, array: pa.Array, column: Column) -> Any:
        """A column like the one that the model was fitted on."""
        return array

    def replace(self, columns: dict[int, Any]) -> Any:
        fields, arrays = list(self.native.schema), self.native.columns
        for place, array in columns.items():
            nullable = fields[place].nullable or array.null_count > 0
            fields[place], arrays[place] = fields[place].with_type(array.type).with_nullable(nullable), array
            if pa.types.is_dictionary(array.type):
                parts = getattr(array, "chunks", [array])
                labels = (label for part in parts for label in part.dictionary.to_pylist())
                fields[place] = admitting(fields[place], labels)
        return pa.Table.from_arrays(arrays, schema=retyped(self.native.schema, fields))

    def build(self, columns: dict[Name, Any]) -> Any:
        return pa.table(columns)

    def _to_arrow(self, place: int, hidden: np.ndarray | None) -> Any:
        return self.native.column(place)


def admitting(field: pa.Field, labels: Iterable[Any]) -> pa.Field:
    """Polars notes an Enum's labels in its field, and reads any other as null. So a short list is dropped."""
    notes = field.metadata or {}
    for key in [key for key in notes if key.startswith(b"_PL_ENUM_VALUES")]:
        listed, text, at = set(), notes[key], 0
        while found := _ENUM_LENGTH.match(text, at):
            at = found.end() + int(found[1])
            listed.add(text[found.end() : at])
        if not listed >= {str(label).encode() for label in labels}:
            return field.with_metadata({name: note for name, note in notes.items() if name != key})
    return field


def retyped(schema: pa.Schema, fields: list[pa.Field]) -> pa.Schema:
    """With `schema`'s metadata, less the notes by which pandas would force a changed type back."""
    old = dict(zip(schema.names, schema.types, strict=True))
    changed = {field.name for field in fields if field.type != old.get(field.name)}
    if not changed or not (notes := schema.pandas_metadata):
        return pa.schema(fields, schema.metadata)
    for column in notes["columns"]:
        if column.get("field_name") in changed:
            column.update(pandas_type="object", numpy_type="object", metadata=None)
    return pa.schema(fields, schema.metadata | {b"pandas": json.dumps(notes).encode()})


def _without_nan(array: pa.Array) -> pa.Array:
    """Makes null the only mark of a gap: Arrow also has NaN, and nulls among a dictionary's values."""
    if pa.types.is_dictionary(array.type):
        levels, indices = _without_nan(array.dictionary), array.indices
        if levels.null_count:
            kept = levels.drop_null()
            levels, indices = kept, pc.index_in(levels, kept).cast(indices.type).take(indices)
        return pa.DictionaryArray.from_arrays(indices, levels, ordered=array.type.ordered)
    if pa.types.is_floating(array.type):
        nan = np.isnan(array.to_numpy(zero_copy_only=False))
        return _hide(array, nan) if np.count_nonzero(nan) > array.null_count else array
    # Few of Arrow's functions take a view.
    return array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array


def _hide(array: pa.Array, hidden: np.ndarray | None) -> pa.Array:
    if hidden is None or not hidden.any():
        return array
    return array.take(pa.array(np.arange(len(array)), mask=hidden))


def opaque(rows: int) -> pa.Array:
    """Stands for a column that Arrow cannot hold: one of no family."""
    return pa.StructArray.from_buffers(pa.struct([]), rows, [None], children=[])
