"""A Polars frame's columns to Arrow arrays and back."""

from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa

from ..schema import Column, Name
from .arrow_frame import Frame, opaque
from .cells import family, plain


class PolarsFrame(Frame):
    container = "polars"

    def take(self, rows: slice | np.ndarray) -> Any:
        return self.native[rows]

    def floats(self, place: int) -> np.ndarray | None:
        series = self.native.to_series(place)
        return series.to_numpy() if str(series.dtype) == "Float64" else None

    def objects(self, place: int) -> Sequence[Any] | None:
        series = self.native.to_series(place)
        return None if series.dtype.is_temporal() or _is_foreign(series) else series.to_list()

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
        series = self.native.to_series(place)
        return opaque(len(series)) if _is_foreign(series) else series.to_arrow()

    def _series(self, array: pa.Array, dtype: Any) -> Any:
        pl = nw.Implementation.POLARS.to_native_namespace()
        if not pa.types.is_dictionary(array.type) or family(array.type) != "text":
            return pl.Series(plain(array))
        levels = pl.Series(array.dictionary)
        dtype = pl.Enum(levels) if array.type.ordered else dtype or pl.Categorical
        return levels.cast(dtype).gather(pl.Series(array.indices))


def _is_foreign(series: Any) -> bool:
    """Arrow has no plain type for it."""
    dtype = nw.from_native(series, series_only=True).dtype
    return dtype.is_nested() or dtype in (nw.Object, nw.Int128, nw.UInt128)
