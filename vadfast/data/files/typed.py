"""Parquet and .npy files, whose cells have types already."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..cells import family, plain
from .delimited import plain_text
from .options import Options
from .strings import TEXT, among, without


class TypedFile:
    """`table` has the file's values, null where `--na` marks a gap."""

    def __init__(self, path: Path, options: Options) -> None:
        with path.open("rb") as file:  # Arrow would take a path for an address or a data set
            try:
                is_array = path.suffix.lower() == ".npy"
                self._read = _columns(np.load(file), options) if is_array else pq.ParquetFile(file).read()
            except (ValueError, TypeError, EOFError, OSError, pa.ArrowException) as error:
                raise ValueError(f"it is damaged, or is not a {path.suffix} table ({error})") from error
        columns = [_with_gaps(column, options) if options.na else column for column in self._read.columns]
        self.table = _like(self._read, columns)

    def values(self, filled: pa.Table) -> pa.Table:
        """A gap that was not filled gets its marker back."""
        columns = [
            pc.coalesce(new, old.cast(new.type))
            if new.null_count and gapped.null_count > old.null_count
            else new
            for new, gapped, old in zip(filled.columns, self.table.columns, self._read.columns, strict=True)
        ]
        return _like(self._read, columns).replace_schema_metadata(filled.schema.metadata)

    def text(self, filled: pa.Table, suffix: str) -> bytes:
        return plain_text(self.values(filled), suffix)


def as_array(table: pa.Table) -> np.ndarray:
    for field in table.schema:
        if family(field.type) not in ("number", "boolean"):
            raise ValueError(f"column {field.name!r} is not numbers, so it cannot go in a .npy file")
    columns = [plain(column.combine_chunks()) for column in table.columns]
    array = np.column_stack([column.to_numpy(zero_copy_only=False) for column in columns])
    return array.astype(float) if array.dtype == object else array


def _columns(array: np.ndarray, options: Options) -> pa.Table:
    if (
        not isinstance(array, np.ndarray)
        or array.ndim != 2
        or not array.size
        or array.dtype.kind not in "biuf"
    ):
        raise ValueError("it must hold one array of real numbers, [rows, columns]")
    columns = array.T.astype(array.dtype.newbyteorder("="), order="C")
    return pa.table(list(columns), options.names(len(columns)))


def _with_gaps(column: pa.ChunkedArray, options: Options) -> pa.ChunkedArray:
    if pa.types.is_string_view(column.type):  # few of Arrow's functions take it
        column = column.cast(TEXT)
    kind = family(column.type)
    if kind == "number":
        # Rounded as the column's cells were, or -99.9 would never equal a float32.
        dtype = column.type.to_pandas_dtype() if pa.types.is_floating(column.type) else float
        with np.errstate(over="ignore"):
            markers = np.array(options.na_numbers(), dtype).astype(float)
        return without(column, among(column.cast(pa.float64(), safe=False), markers))
    return column if kind == "other" else without(column, among(column.cast(TEXT), options.na))


def _like(table: pa.Table, columns: list[pa.ChunkedArray]) -> pa.Table:
    """Other cells under the same names and metadata."""
    fields = [
        field.with_type(column.type).with_nullable(field.nullable or column.null_count > 0)
        for field, column in zip(table.schema, columns, strict=True)
    ]
    return pa.table(columns, schema=pa.schema(fields, table.schema.metadata))
