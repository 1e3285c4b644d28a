"""Parquet and .npy files, whose cells have types already."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.frames.cells import family
from ..data.stream import batch_rows
from .base import File, Part
from .options import Options
from .parquet import Parquet
from .strings import TEXT, among, without


class TypedFile(File):
    """Its values are null where `--na` marks a gap."""

    def __init__(self, path: Path, options: Options) -> None:
        self.path, self._options = path, options
        is_array = path.suffix.lower() == ".npy" and not path.is_dir()
        self._stored = _Array(path, options) if is_array else Parquet(path)
        self.rows, self.schema = self._stored.rows, self._gapped(self._stored.schema.empty_table()).schema

    def parts(self) -> Iterator[Part]:
        return (Part(self._gapped(batch), batch) for batch in self._stored.batches())

    def values(self, part: Part, filled: pa.Table) -> pa.Table:
        """A gap that was not filled gets its marker back."""
        columns = [
            pc.coalesce(new, old.cast(new.type))
            if new.null_count and gapped.null_count > old.null_count
            else new
            for new, gapped, old in zip(
                filled.columns, part.table.columns, part.original.columns, strict=True
            )
        ]
        fields = [
            field.with_type(type)
            for field, type in zip(self._stored.schema, filled.schema.types, strict=True)
        ]
        return pa.table(columns, schema=pa.schema(fields, filled.schema.metadata))

    def _gapped(self, batch: pa.Table) -> pa.Table:
        if not self._options.na:
            return batch
        columns = [_with_gaps(column, self._options) for column in batch.columns]
        return pa.table(columns, batch.column_names, metadata=batch.schema.metadata)


class _Array:
    def __init__(self, path: Path, options: Options) -> None:
        self._path = path
        array = self._mapped()
        self.rows, self._dtype = len(array), array.dtype.newbyteorder("=")
        self.schema = pa.schema(
            (name, pa.from_numpy_dtype(self._dtype)) for name in options.names(array.shape[1])
        )

    def batches(self) -> Iterator[pa.Table]:
        step = batch_rows(len(self.schema))
        for start in range(0, self.rows, step):
            # Mapped anew each time, since the pages that a mapping has touched count as the process's memory.
            columns = np.array(self._mapped()[start : start + step].T, self._dtype, order="C")
            yield pa.table(list(columns), schema=self.schema)

    def _mapped(self) -> np.ndarray:
        try:
            array = np.lib.format.open_memmap(self._path, "r")
            if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf" or array.itemsize > 8:
                raise ValueError("it must hold one array of real numbers, [rows, columns]")
        except (ValueError, TypeError, EOFError) as error:
            raise ValueError(f"{self._path}: it is damaged, or is not a .npy table ({error})") from error
        return array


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
