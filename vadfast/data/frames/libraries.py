"""Frames' columns to Arrow arrays and back: all that differs between pandas, Polars and Arrow."""

import json
import numbers
from collections import Counter
from collections.abc import Sequence
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..schema import Column, Name, Schema, label_key, listed, plain_name
from . import objects
from .cells import blank, family, new, plain


class Frame:
    """An Arrow table, and the base of the other two. `native` is None where there is only a frame to make."""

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

    def objects(self) -> Sequence[Any]:
        """Each column's cells as Python objects, or None where its type might make them mislead."""
        plain_types = (family(type) in ("number", "text", "boolean") for type in self.native.schema.types)
        return [
            each.to_pylist() if is_plain else None
            for each, is_plain in zip(self.native.columns, plain_types, strict=True)
        ]

    def put(self, place: int, rows: np.ndarray, numbers: np.ndarray, column: Column) -> Any:
        """What `restore` would give for the model's `numbers` in these rows, if there is a quicker way."""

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
        return pa.Table.from_arrays(arrays, schema=retyped(self.native.schema, fields))

    def build(self, columns: dict[Name, Any]) -> Any:
        return pa.table(columns)

    def _to_arrow(self, place: int, hidden: np.ndarray | None) -> Any:
        return self.native.column(place)


class PolarsFrame(Frame):
    container = "polars"

    def take(self, rows: slice | np.ndarray) -> Any:
        return self.native[rows]

    def objects(self) -> Sequence[Any]:
        return [None if each.dtype.is_temporal() else each.to_list() for each in self.native.get_columns()]

    def restore(self, place: int, array: pa.Array, rows: np.ndarray) -> Any:
        return self._series(array, self.native.to_series(place).dtype)

    def make(self, array: pa.Array, column: Column) -> Any:
        return self._series(array, None)

    def replace(self, columns: dict[int, Any]) -> Any:
        names = self.native.columns
        return self.native.with_columns([series.alias(names[place]) for place, series in columns.items()])

    def build(self, columns: dict[Name, Any]) -> Any:
        return nw.Implementation.POLARS.to_native_namespace().DataFrame(columns)

    def _to_arrow(self, place: int, hidden: np.ndarray | None) -> Any:
        series = nw.from_native(self.native.to_series(place), series_only=True)
        foreign = series.dtype.is_nested() or series.dtype in (nw.Object, nw.Int128, nw.UInt128)
        return opaque(len(series)) if foreign else series.to_arrow()

    def _series(self, array: pa.Array, dtype: Any) -> Any:
        pl = nw.Implementation.POLARS.to_native_namespace()
        if not pa.types.is_dictionary(array.type) or family(array.type) != "text":
            return pl.Series(plain(array))
        levels = pl.Series(array.dictionary)
        dtype = pl.Enum(levels) if array.type.ordered else dtype or pl.Categorical
        return levels.cast(dtype).gather(pl.Series(array.indices))


class PandasFrame(Frame):
    container = "pandas"

    def __init__(self, native: Any = None) -> None:
        super().__init__(native)
        self._pd = nw.Implementation.PANDAS.to_native_namespace()
        self._originals: dict[int, dict[Any, Any]] = {}  # by place, the objects that Arrow holds as text

    def take(self, rows: slice | np.ndarray) -> Any:
        return self.native.iloc[rows]

    def dtype(self, place: int) -> str:
        dtype = self.native.iloc[:, place].dtype
        if isinstance(dtype, self._pd.SparseDtype | self._pd.DatetimeTZDtype):
            return ""  # pandas cannot always read these names back
        return "arrow" if isinstance(dtype, self._pd.ArrowDtype) else str(dtype)

    def objects(self) -> Sequence[Any]:
        return list(self._cells.T)

    @cached_property
    def _cells(self) -> np.ndarray:
        # pandas gathers one row several times as fast as it converts a frame.
        return (
            self.native.iloc[0].to_numpy(object)[None]
            if len(self.native) == 1
            else self.native.to_numpy(object)
        )

    @cached_property
    def _dtypes(self) -> list[Any]:
        return self.native.dtypes.tolist()

    def put(self, place: int, rows: np.ndarray, numbers: np.ndarray, column: Column) -> Any:
        if np.isnan(numbers).any():
            return None
        dtype, cells = self._dtypes[place], self._cells[:, place].copy()
        if column.kind in ("number", "integer") and dtype == np.float64 and column.storage == "double":
            cells[rows] = numbers
            return cells.astype(dtype)
        if not (column.categories and isinstance(column.categories[0], str)):
            return None
        if isinstance(dtype, self._pd.StringDtype) and column.storage.endswith("string"):
            cells[rows] = objects.from_numbers(numbers, column)
            return self._pd.array(cells, dtype, copy=False)
        return None

    def restore(self, place: int, array: pa.Array, rows: np.ndarray) -> Any:
        pd, series, originals = self._pd, self.native.iloc[:, place], self._originals.get(place, {})
        dtype = series.dtype
        if dtype == np.dtype(object):
            values = series.to_numpy(copy=True)
            values[rows] = [originals.get(each, each) for each in array.take(rows).to_pylist()]
            return values
        if isinstance(dtype, pd.CategoricalDtype) and pa.types.is_dictionary(array.type):
            if len(array.dictionary) > len(dtype.categories):
                levels = [originals.get(each, each) for each in array.dictionary.to_pylist()]
                dtype = pd.CategoricalDtype(levels, dtype.ordered)
            return pd.Categorical.from_codes(_codes(array), dtype=dtype)
        if isinstance(dtype, pd.SparseDtype):
            return pd.arrays.SparseArray(array.to_numpy(zero_copy_only=False), fill_value=dtype.fill_value)
        return self._convert(array, "arrow" if isinstance(dtype, pd.ArrowDtype) else dtype)

    def make(self, array: pa.Array, column: Column) -> Any:
        if column.dtype == "object":
            return np.array(plain(array).to_pylist(), object)
        if pa.types.is_dictionary(array.type) and column.dtype != "arrow":
            levels = self._pd.Index(array.dictionary.to_pandas())
            return self._pd.Categorical.from_codes(_codes(array), levels, array.type.ordered)
        return self._convert(array, column.dtype) if column.dtype else array.to_pandas().array.copy()

    def replace(self, columns: dict[int, Any]) -> Any:
        frame = self.native.copy(deep=False)
        for place, values in columns.items():
            frame.isetitem(place, self._series(values, frame.index) if values.dtype == object else values)
        return frame.copy()  # shares nothing with the input, and is not fragmented

    def build(self, columns: dict[Name, Any]) -> Any:
        return self._pd.DataFrame({name: self._series(values, None) for name, values in columns.items()})

    def to_polars(self) -> Any:
        pl, columns = nw.Implementation.POLARS.to_native_namespace(), {}
        for name, series in self.native.items():
            series = self._dense(series)
            try:
                columns[name] = pl.from_pandas(series)
            except (pa.ArrowException, OverflowError):  # such as complex numbers, or text among numbers
                values = series.astype(object).where(series.notna(), None)
                columns[name] = pl.Series(values.tolist(), dtype=pl.Object)
        return pl.DataFrame(columns)

    def _dense(self, series: Any) -> Any:
        if not isinstance(series.dtype, self._pd.SparseDtype):
            return series
        # `to_dense` would cast a gap among integers or booleans to one of them.
        gappy = series.dtype.subtype.kind in "iub" and series.isna().any()
        return self._series(series.to_numpy(object), series.index) if gappy else series.sparse.to_dense()

    def _series(self, values: Any, index: Any) -> Any:
        return self._pd.Series(values, index, dtype=values.dtype)  # or pandas would guess at objects' type

    def _convert(self, array: pa.Array, dtype: Any) -> Any:
        if isinstance(dtype, str) and dtype == "arrow":
            return self._pd.arrays.ArrowExtensionArray(array)
        if pa.types.is_null(array.type):
            return np.full(len(array), None)
        dtype = self._pd.api.types.pandas_dtype(dtype)
        if dtype.kind in "iufb" and not isinstance(dtype, np.dtype):
            if family(array.type) == "text":
                dtype = self._pd.StringDtype()
            elif pa.types.is_float64(array.type):
                dtype = self._pd.Float64Dtype()
        if hasattr(dtype, "__from_arrow__") and not isinstance(dtype, self._pd.CategoricalDtype):
            return dtype.__from_arrow__(array).copy()
        return array.to_numpy(zero_copy_only=False, writable=True)

    def _to_arrow(self, place: int, hidden: np.ndarray | None) -> Any:
        series = self.native.iloc[:, place]
        if not isinstance(series.dtype, self._pd.CategoricalDtype):
            return self._values(place, series, hidden)
        categories, codes = series.cat.categories.to_series(), series.cat.codes.to_numpy()
        levels = self._values(place, categories, None)
        if family(levels.type) == "other":  # such as the intervals that `cut` makes
            levels = self._as_text(place, categories.to_numpy(object))
        levels = levels.combine_chunks() if isinstance(levels, pa.ChunkedArray) else levels
        indices = pa.array(codes, mask=codes < 0)
        return pa.DictionaryArray.from_arrays(indices, levels, ordered=series.cat.ordered)

    def _values(self, place: int, series: Any, hidden: np.ndarray | None) -> Any:
        series = self._dense(series)
        if series.dtype != np.dtype(object):
            try:
                return nw.from_native(series, series_only=True).to_arrow()
            except pa.ArrowException:
                return opaque(len(series))
        return self._objects(place, series, hidden)

    def _objects(self, place: int, series: Any, hidden: np.ndarray | None) -> Any:
        """Arrow goes by the first object's type, so a mixture of types is settled here."""
        gaps, values = series.isna().to_numpy(), series.to_numpy(copy=True)
        values[gaps if hidden is None else gaps | hidden] = None
        types = set(map(type, values)) - {type(None)}
        try:
            if len(types) <= 1 or all(issubclass(each, str) for each in types):
                array = pa.array(values)
                if pa.types.is_decimal128(array.type):  # objects have no precision to keep to
                    return array.cast(pa.decimal128(38, array.type.scale))
                if family(array.type) != "other":
                    return array
            elif all(issubclass(each, bool | np.bool_) for each in types):
                return pa.array(values, pa.bool_())
            elif all(issubclass(each, numbers.Integral) for each in types):
                return pa.array([None if each is None else int(each) for each in values])
            elif all(issubclass(each, date | np.datetime64) for each in types):
                return pa.array(self._pd.to_datetime(values))
            elif all(issubclass(each, timedelta) for each in types):
                return pa.array(self._pd.to_timedelta(values))
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            pass
        if all(issubclass(each, numbers.Real | Decimal) for each in types):
            return pa.array(values.astype(np.float64))
        if all(issubclass(each, str | numbers.Real | np.bool_ | Decimal | date | Enum) for each in types):
            return self._as_text(place, values)
        return opaque(len(values))

    def _as_text(self, place: int, values: np.ndarray) -> pa.Array:
        text = [None if each is None else label_key(each) for each in values]
        self._originals[place] = dict(zip(text, values, strict=True))
        return pa.array(text, pa.string())


FRAMES = {each.container: each for each in (PandasFrame, PolarsFrame, Frame)}


def open_frame(argument: str, data: Any) -> tuple[Frame, list[Name]]:
    """A user's frame and its columns' names."""
    tests = nw.dependencies
    found = (tests.is_pandas_dataframe(data), tests.is_polars_dataframe(data), tests.is_pyarrow_table(data))
    if tests.is_dask_dataframe(data):
        raise TypeError(
            f"{argument} is a Dask frame. Fit on {argument}.sample(frac=...).compute(), and fill it with "
            f"{argument}.map_partitions(model.impute, meta={argument})"
        )
    if not any(found):
        cure = f"{argument}.collect()" if hasattr(type(data), "collect") else f"pyarrow.table({argument})"
        raise TypeError(
            f"{argument} is a {type(data).__name__}; pass a pandas or Polars DataFrame or an Arrow Table, "
            f"such as {cure}"
        )
    names = [plain_name(name) for name in (data.column_names if found[2] else data.columns)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{argument} has more than one column named {listed(repeated)}; rename or drop them")
    return list(FRAMES.values())[found.index(True)](data), names


def new_frame(values: np.ndarray, schema: Schema, container: str) -> Any:
    """`[rows, modelled]` values as a frame like the one that the model was fitted on."""
    frame, modelled, columns = FRAMES[container](), dict(zip(schema.modelled, values.T, strict=True)), {}
    for place, column in enumerate(schema.columns):
        array = new(modelled[place], column) if place in modelled else blank(len(values), column)
        columns[column.name] = frame.make(array, column)
    return frame.build(columns)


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


def _codes(array: pa.Array) -> np.ndarray:
    return array.indices.cast(pa.int32()).fill_null(-1).to_numpy()
