"""A Parquet file, or a folder of them, as one table.

`pyarrow.dataset` would not do. It holds a whole row group in memory, reads part.10 before part.2, takes
`zip=01234` for the number 1234, and cannot give an empty column of floats another file's type.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from ..data.batches import batch_rows
from ..data.frames.arrow_frame import retyped
from ..data.frames.cells import value_type
from ..data.frames.libraries import open_frame
from .options import ReadOptions
from .parquet_writer import Storage, logical_types, lost_types
from .typed import TypedFile

_BUFFER_BYTES = 1 << 16  # for each column; without a buffer, Arrow reads whole row groups
_BATCH_BYTES = 1 << 25  # bounds a batch of long texts or lists
# How writers name the folder of the rows whose key is missing. Among words, the second set could be words.
_NO_VALUE = {"__HIVE_DEFAULT_PARTITION__", "NULL", "null", "<NA>", "NaT", ""}
_NO_NUMBER = {"NA", "NaN", "nan", "None"}
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}

Partition = dict[str, str | None]  # the values of a file's folders that are named key=value


class ParquetFile(TypedFile):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._files = _with_gaps({each: _partition(each.relative_to(path)) for each in _listing(path)})
        if not self._files:
            raise ValueError(f"{path}: the folder holds no Parquet file")
        self._rows, nbytes, schemas, types = dict[Path, int](), 0, list[pa.Schema](), set[str]()
        self._int96_unit = _int96_unit(list(self._files))
        for each in self._files:
            with _opened(each, self._int96_unit) as file:
                about, schema = file.metadata, file.schema_arrow
                if not any(self._rows.values()):
                    first = about
                types |= logical_types(about.schema)
                nbytes += sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
            self._rows[each] = about.num_rows
            if schema not in schemas[-1:]:  # a folder may hold very many files
                open_frame(str(each), schema.empty_table())  # refuses repeated names
                schemas.append(schema)
        self.storage, self.losses = Storage.of(first, types), lost_types(types)
        keys = {key: value for key, value in (first.metadata or {}).items() if key != b"ARROW:schema"}
        schemas[0] = schemas[0].with_metadata(keys | (schemas[0].metadata or {}))
        stored = _common_schema(schemas, self._files, self._int96_unit)
        super().__init__(path, options, sum(self._rows.values()), stored)
        self._step = min(batch_rows(len(self.schema)), 1 + _BATCH_BYTES * self.rows // max(nbytes, 1))

    def _stored_batches(self) -> Iterator[pa.Table]:
        held: list[pa.Table] = []
        for table in (table for path, rows in self._rows.items() if rows for table in self._read(path)):
            held.append(table)
            if 2 * sum(map(len, held)) >= self._step:  # small files share a batch
                yield pa.concat_tables(held)
                held = []
        if held:
            yield pa.concat_tables(held)

    def _read(self, path: Path) -> Iterator[pa.Table]:
        rows = 0
        with _opened(path, self._int96_unit) as file:
            for batch in file.iter_batches(self._step, use_threads=False):
                rows += len(batch)
                columns = [self._column(batch, field, path) for field in self._stored_schema]
                yield pa.table(columns, schema=self._stored_schema)
        if rows != self._rows[path]:
            raise ValueError(f"{path}: it is damaged, or has changed since it was opened")

    def _column(self, batch: pa.RecordBatch, field: pa.Field, path: Path) -> pa.Array:
        if batch.schema.get_field_index(field.name) >= 0:
            column = batch.column(field.name)
        else:
            column = pa.repeat(pa.scalar(self._files[path].get(field.name), pa.string()), len(batch))
        if column.type != field.type and column.null_count == len(column):
            return pa.nulls(len(batch), field.type)
        try:
            return column.cast(field.type)
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"{path}: column {field.name!r} does not fit {field.type}, the type that the folder's "
                f"files share ({error}); write them all with one type"
            ) from error


@contextlib.contextmanager
def _opened(path: Path, int96_unit: str) -> Iterator[pq.ParquetFile]:
    with path.open("rb") as file:  # Arrow would take a path for an address or a data set
        try:
            yield pq.ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit
            )
        except MemoryError:
            raise
        except (OSError, pa.ArrowException) as error:
            raise ValueError(f"{path}: it is damaged, or is not a .parquet table ({error})") from error


def _int96_unit(paths: list[Path]) -> str:
    """The unit that changes none of the timestamps that Spark, Hive or Impala stored in 96 bits.

    In 64 bits, microseconds drop three digits, and nanoseconds wrap around outside the years 1677 to 2262.
    """
    needs_ns = needs_us = None
    for path in paths:
        with _opened(path, "us") as coarse:
            leaves = [leaf.path for leaf in coarse.schema if leaf.physical_type == "INT96"]
            if not leaves:
                continue
            with _opened(path, "ns") as fine:
                batches = (each.iter_batches(columns=leaves, use_threads=False) for each in (coarse, fine))
                for us, ns in zip(*batches, strict=True):
                    for name in us.schema.names:
                        if not us[name].cast(ns[name].type, safe=False).equals(ns[name]):  # both wrap alike
                            needs_ns = name
                        try:
                            us[name].cast(ns[name].type)
                        except pa.ArrowInvalid:
                            needs_us = name
        if needs_ns and needs_us:
            raise ValueError(
                f"{path}: column {needs_ns!r} has nanoseconds, and {needs_us!r} a date outside the years "
                "1677 to 2262. No one unit holds both, so write the timestamps in microseconds"
            )
    return "ns" if needs_ns else "us"


def _listing(path: Path) -> list[Path]:
    """The files at or below a path, in the order of their names, with part.2 before part.10."""

    def order(name: str) -> list[str | int]:
        return [int(run) if index % 2 else run for index, run in enumerate(re.split(r"(\d+)", name))]

    if not path.is_dir():
        return [path]
    if log := next((name for name in _TABLE_LOGS if (path / name).exists()), None):
        raise ValueError(
            f"{path}: it is a {_TABLE_LOGS[log]} table, whose files can hold deleted and replaced rows; "
            "export it as plain Parquet, or pass its own reader's Arrow stream"
        )
    names = sorted(name for name in os.listdir(path) if not re.match(r"\.|_[^=]*$", name))  # _key=1 counts
    return [file for name in sorted(names, key=order) for file in _listing(path / name)]


def _partition(path: Path) -> Partition:
    pairs = (folder.split("=", 1) for folder in path.parent.parts if "=" in folder)
    return {unquote(key): unquote(value) for key, value in pairs}


def _with_gaps(files: dict[Path, Partition]) -> dict[Path, Partition]:
    pairs = {(key, value or "") for partition in files.values() for key, value in partition.items()}
    worded = {
        key for key, value in pairs if value not in _NO_VALUE | _NO_NUMBER and not re.match(r"-?\d", value)
    }
    gaps = {
        pair for pair in pairs if pair[1] in _NO_VALUE or (pair[1] in _NO_NUMBER and pair[0] not in worded)
    }
    return {
        path: {key: None if (key, value) in gaps else value for key, value in partition.items()}
        for path, partition in files.items()
    }


def _common_schema(schemas: list[pa.Schema], files: dict[Path, Partition], unit: str) -> pa.Schema:
    """Every column that some file has, in a type that holds the values of all, and then the partitions."""
    versions: dict[str, list[pa.Field]] = {}
    for schema in schemas:
        for field in schema:
            versions.setdefault(field.name, []).append(field)
    fields = []
    for name, found in versions.items():
        type = found[0].type
        if any(field.type != type for field in found):
            type = _common_type(name, list(files), unit) or type
        if pa.types.is_dictionary(type) and len(files) > 1:  # the files' categories add up
            type = pa.dictionary(pa.int32(), type.value_type, type.ordered)
        nullable = len(found) < len(schemas) or any(field.nullable for field in found)
        fields.append(found[0].with_type(type).with_nullable(nullable))
    schema = retyped(schemas[0], fields)
    for key in dict.fromkeys(key for partition in files.values() for key in partition if key not in versions):
        values = {partition.get(key) for partition in files.values()} - {None}
        whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", str(value)) for value in values)
        schema = schema.append(pa.field(key, pa.int64() if whole else pa.string()))
    return schema


def _common_type(name: str, paths: list[Path], unit: str) -> pa.DataType | None:
    """Only the files that have values in the column count, since a writer has to guess the type of gaps."""
    types = {type: path for path in paths if (type := _type_of_values(name, path, unit)) is not None}
    alike = list(types)
    if len(alike) > 1 and not all(map(pa.types.is_dictionary, alike)):
        alike = [pa.large_string() if pa.types.is_string_view(each) else value_type(each) for each in alike]
    try:
        schemas = [pa.schema({name: each}) for each in alike]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0] if schemas else None
    except pa.ArrowException as error:
        found = " and ".join(f"{type} in {path}" for type, path in types.items())
        raise ValueError(f"column {name!r} is {found}; write them all with one type") from error


def _type_of_values(name: str, path: Path, unit: str) -> pa.DataType | None:
    with _opened(path, unit) as file:
        present = file.metadata.num_rows and name in file.schema_arrow.names
        batches = file.iter_batches(batch_rows(32), columns=[name], use_threads=False) if present else ()
        return next((batch[name].type for batch in batches if batch[name].null_count < len(batch)), None)
