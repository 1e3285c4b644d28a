"""A pandas frame's columns to Arrow arrays and back."""

import contextlib
import numbers
from collections.abc import Sequence
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa

from ..schema import Column, Name, label_key
from . import objects
from .arrow_frame import Frame, opaque
from .cells import family, plain


class PandasFrame(Frame):
    container = "pandas"

    def __init__(self, native: Any = None) -> None:
        super().__init__(native)
        self._pd = nw.Implementation.PANDAS.to_native_namespace()
        self._originals: dict[int, dict[Any, Any]] = {}  # by place, the objects that Arrow holds as text

    def take(self, rows: slice | np.ndarray) -> Any:
        return self.native.iloc[rows]

    def dtype(self, place: int) -> str:
        dtype = self._columns[place].dtype
        if isinstance(dtype, self._pd.SparseDtype | self._pd.DatetimeTZDtype):
            return ""  # pandas cannot always read these names back
        return "arrow" if isinstance(dtype, self._pd.ArrowDtype) else str(dtype)

    @cached_property
    def _columns(self) -> list[Any]:
        return [series for _, series in self.native.items()]  # several times as fast as `iloc`

    def floats(self, place: int) -> np.ndarray | None:
        series = self._columns[place]
        return (
            series.to_numpy() if isinstance(series.dtype, np.dtype) and series.dtype == np.float64 else None
        )

    def of_floats(self, place: int, numbers: np.ndarray) -> Any:
        return numbers

    def objects(self, place: int) -> Sequence[Any]:
        cells = self._columns[place].array
        if isinstance(cells, self._pd.Categorical) and isinstance(
            cells.categories.dtype, self._pd.StringDtype
        ):
            cells = cells.categories.array.take(cells.codes, allow_fill=True)  # and not all the categories
        return cells.to_numpy(object)

    def put(self, place: int, rows: np.ndarray, numbers: np.ndarray, column: Column) -> Any:
        series = self._columns[place]
        if np.isnan(numbers).any() or not (column.categories and isinstance(column.categories[0], str)):
            return None
        labels = objects.from_numbers(numbers, column) or []
        if isinstance(series.dtype, self._pd.StringDtype) and column.storage.endswith("string"):
            cells = series.to_numpy(object, copy=True)
            cells[rows] = labels
            return self._pd.array(cells, series.dtype, copy=False)
        if isinstance(series.dtype, self._pd.CategoricalDtype) and len(rows) < len(series):
            codes, categories = series.array.codes.copy(), series.dtype.categories
            with contextlib.suppress(KeyError):  # a label that the column lacks
                if categories.dtype.kind == "O":
                    codes[rows] = [categories.get_loc(label) for label in labels]
                    return self._pd.Categorical.from_codes(codes, dtype=series.dtype, validate=False)
        return None

    def mixes_types(self, place: int) -> bool:
        return place in self._originals and self._columns[place].dtype == np.dtype(object)

    def restore(self, place: int, array: pa.Array, rows: np.ndarray) -> Any:
        pd, series, originals = self._pd, self._columns[place], self._originals.get(place, {})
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
        frame, float64 = self.native.copy(deep=False), np.dtype(np.float64)
        floats = [at for at, values in columns.items() if values.dtype == self._columns[at].dtype == float64]
        for place in columns.keys() - floats:
            values = columns[place]
            frame.isetitem(place, self._series(values, frame.index) if values.dtype == object else values)
        frame = frame.copy()  # shares nothing with the input, and is not fragmented
        if floats:  # all at once, since each call has a fixed cost
            frame.iloc[:, floats] = np.stack([columns[place] for place in floats]).T
        return frame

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
        series = self._columns[place]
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
                return pa.Array.from_pandas(series)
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


def _codes(array: pa.Array) -> np.ndarray:
    return array.indices.cast(pa.int32()).fill_null(-1).to_numpy()
