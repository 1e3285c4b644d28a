"""Files whose cells have types already, and of those the .npy file."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.batches import batch_rows
from ..data.frames.cells import TEMPORAL, family, value_type
from .base import Block, File, replaced_limits
from .options import ReadOptions
from .strings import TEXT, among, without


class TypedFile(File):
    """Its values are the stored ones, but null where `--na` marks a gap."""

    def __init__(self, path: Path, options: ReadOptions, rows: int, stored_schema: pa.Schema) -> None:
        self.path, self.rows, self._options, self._stored_schema = path, rows, options, stored_schema
        self.schema = self._gapped(stored_schema.empty_table()).schema

    def blocks(self) -> Iterator[Block]:
        return (Block(self._gapped(batch), batch) for batch in self._stored_batches())

    def values(self, block: Block, filled: pa.Table) -> pa.Table:
        """A gap that was not filled gets its marker back, and so does a detection limit."""
        fields, columns = [], []
        for place, field in enumerate(self._stored_schema):
            new, old = filled[place], block.original[place]
            has_markers = new.null_count and (
                block.table[place].null_count > old.null_count or replaced_limits(old, new).true_count
            )
            fields.append(field.with_type(new.type))
            columns.append(pc.coalesce(new, old.cast(new.type)) if has_markers else new)
        return pa.table(columns, schema=pa.schema(fields, filled.schema.metadata))

    def markers(self, place: int) -> pa.Array:
        type = value_type(self.schema.types[place])
        if family(type) not in TEMPORAL:
            return pa.array(self._options.na_numbers(), pa.float64())
        found = []
        for marker in self._options.na:
            with contextlib.suppress(pa.ArrowException):
                found.append(pa.scalar(marker).cast(type))
        return pa.array(found, type)

    @abstractmethod
    def _stored_batches(self) -> Iterator[pa.Table]: ...

    def _gapped(self, batch: pa.Table) -> pa.Table:
        if not self._options.na:
            return batch
        columns = [_with_gaps(column, self._options) for column in batch.columns]
        return pa.table(columns, batch.column_names, metadata=batch.schema.metadata)


class NpyFile(TypedFile):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        array = _mapped(path)
        self._dtype = array.dtype.newbyteorder("=")
        fields = [(name, pa.from_numpy_dtype(self._dtype)) for name in options.names(array.shape[1])]
        super().__init__(path, options, len(array), pa.schema(fields))

    def _stored_batches(self) -> Iterator[pa.Table]:
        step = batch_rows(len(self.schema))
        for start in range(0, self.rows, step):
            # Mapped anew each time, since the pages that a mapping has touched count as the process's memory.
            columns = np.array(_mapped(self.path)[start : start + step].T, self._dtype, order="C")
            yield pa.table(list(columns), schema=self._stored_schema)


def _mapped(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, "r")
        if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf" or array.itemsize > 8:
            raise ValueError("it must hold one array of real numbers, [rows, columns]")
    except (ValueError, TypeError, EOFError) as error:
        raise ValueError(f"{path}: it is damaged, or is not a .npy table ({error})") from error
    return array


def _with_gaps(column: pa.ChunkedArray, options: ReadOptions) -> pa.ChunkedArray:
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
