"""A Parquet file, or a folder of them, as one table."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from ..data.frames.cells import value_type
from ..data.frames.libraries import open_frame, retyped
from ..data.stream import batch_rows

_BUFFER_BYTES = 1 << 16  # for each column; without a buffer, Arrow reads whole row groups
_BATCH_BYTES = 1 << 25  # bounds a batch of long texts or lists
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class _Piece:
    path: Path
    rows: int
    nbytes: int
    schema: pa.Schema
    partitions: dict[str, str | None]


class Parquet:
    def __init__(self, path: Path) -> None:
        paths = _listing(path) if path.is_dir() else [path]
        if not paths:
            raise ValueError(f"{path}: the folder holds no Parquet file")
        self._pieces: list[_Piece] = []
        for each in paths:
            self._pieces.append(self._piece(each, path))
        self.rows = sum(piece.rows for piece in self._pieces)
        self.schema = self._pieces[0].schema
        if path.is_dir():
            self.schema = _with_partitions(_common_schema(self._pieces), self._pieces)

    def batches(self) -> Iterator[pa.Table]:
        nbytes = sum(piece.nbytes for piece in self._pieces)
        step = min(batch_rows(len(self.schema)), 1 + _BATCH_BYTES * self.rows // max(nbytes, 1))
        held: list[pa.Table] = []
        for piece in self._pieces:
            for table in self._read(piece, step):
                held.append(table)
                if 2 * sum(map(len, held)) >= step:  # small files share a batch
                    yield pa.concat_tables(held)
                    held = []
        if held:
            yield pa.concat_tables(held)

    def _piece(self, path: Path, root: Path) -> _Piece:
        pairs = (folder.partition("=") for folder in path.relative_to(root).parts[:-1])
        partitions = {
            unquote(key): None if value == _NO_PARTITION else unquote(value)
            for key, is_pair, value in pairs
            if is_pair
        }
        with _opened(path) as file:
            about, schema = file.metadata, file.schema_arrow
            nbytes = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
        if self._pieces and schema.equals(self._pieces[-1].schema):
            schema = self._pieces[-1].schema  # a folder may hold very many
        else:
            open_frame(str(path), schema.empty_table())  # refuses repeated names
        return _Piece(path, about.num_rows, nbytes, schema, partitions)

    def _read(self, piece: _Piece, step: int) -> Iterator[pa.Table]:
        rows = 0
        with _opened(piece.path) as file:
            for batch in file.iter_batches(step, use_threads=False) if piece.rows else ():
                rows += len(batch)
                yield pa.table([_column(batch, field, piece) for field in self.schema], schema=self.schema)
        if rows != piece.rows:
            raise ValueError(f"{piece.path}: it is damaged, or has changed since it was opened")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    with path.open("rb") as file:  # Arrow would take a path for an address or a data set
        try:
            yield pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except MemoryError:
            raise
        except (OSError, pa.ArrowException) as error:
            raise ValueError(f"{path}: it is damaged, or is not a .parquet table ({error})") from error


def _listing(folder: Path) -> list[Path]:
    """In the order of the names, with part.2 before part.10."""

    def order(name: str) -> list[str | int]:
        return [int(run) if index % 2 else run for index, run in enumerate(re.split(r"(\d+)", name))]

    paths = []
    for name in sorted(sorted(os.listdir(folder)), key=order):
        if name.startswith(".") or (name.startswith("_") and "=" not in name):
            continue
        paths += _listing(folder / name) if (folder / name).is_dir() else [folder / name]
    return paths


def _column(batch: pa.RecordBatch, field: pa.Field, piece: _Piece) -> pa.Array:
    if piece.schema.get_field_index(field.name) < 0:
        value = pa.scalar(piece.partitions.get(field.name), pa.string())
        return (
            pa.repeat(value.cast(field.type), len(batch))
            if value.is_valid
            else pa.nulls(len(batch), field.type)
        )
    column = batch.column(field.name)
    if column.type != field.type and column.null_count == len(column):
        return pa.nulls(len(batch), field.type)
    try:
        return column.cast(field.type)
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"{piece.path}: column {field.name!r} does not fit {field.type}, the type that the folder's "
            f"files share ({error}); write them all with one type"
        ) from error


def _common_schema(pieces: list[_Piece]) -> pa.Schema:
    """Every column that some file has, in a type that holds the values of all."""
    schemas = list({id(piece.schema): piece.schema for piece in pieces}.values())
    versions: dict[str, list[pa.Field]] = {}
    for schema in schemas:
        for field in schema:
            versions.setdefault(field.name, []).append(field)
    fields = []
    for name, found in versions.items():
        type = found[0].type if len({field.type for field in found}) == 1 else _common_type(name, pieces)
        if pa.types.is_dictionary(type) and len(pieces) > 1:  # the files' categories add up
            type = pa.dictionary(pa.int32(), type.value_type, type.ordered)
        nullable = len(found) < len(schemas) or any(field.nullable for field in found)
        fields.append(found[0].with_type(type).with_nullable(nullable))
    return retyped(schemas[0], fields)


def _common_type(name: str, pieces: list[_Piece]) -> pa.DataType:
    having = [piece for piece in pieces if piece.schema.get_field_index(name) >= 0]
    # A writer has to guess the type of a column that is all gaps.
    types = {piece.schema.field(name).type: piece.path for piece in having if _may_hold_values(piece, name)}
    if not types:
        return having[0].schema.field(name).type
    alike = list(types)
    if len(alike) > 1 and not all(map(pa.types.is_dictionary, alike)):
        alike = [pa.large_string() if pa.types.is_string_view(each) else value_type(each) for each in alike]
    try:
        return pa.unify_schemas(
            [pa.schema({name: each}) for each in alike], promote_options="permissive"
        ).types[0]
    except pa.ArrowException as error:
        found = " and ".join(f"{type} in {path}" for type, path in types.items())
        raise ValueError(f"column {name!r} is {found}; write them all with one type") from error


def _may_hold_values(piece: _Piece, name: str) -> bool:
    with _opened(piece.path) as file:
        batches = file.iter_batches(batch_rows(32), columns=[name], use_threads=False) if piece.rows else ()
        return any(batch.column(name).null_count < len(batch) for batch in batches)


def _with_partitions(schema: pa.Schema, pieces: list[_Piece]) -> pa.Schema:
    """Folders named `key=value` are columns: integers if all are spelled as integers are, else text."""
    for key in dict.fromkeys(key for piece in pieces for key in piece.partitions):
        if key not in schema.names:
            values = {piece.partitions.get(key) for piece in pieces} - {None}
            whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", str(value)) for value in values)
            schema = schema.append(pa.field(key, pa.int64() if whole else pa.string()))
    return schema
