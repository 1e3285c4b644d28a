"""Writes a filled file a part at a time, in the format that the suffix names."""

import codecs
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..data.frames.cells import family, plain
from .base import File, Part
from .csv.delimited import DelimitedFile
from .csv.grid import concatenated, dressed
from .npy import NpyWriter
from .outputs import new_file, saving
from .strings import TEXT, join

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".npy")

Write = Callable[[Part, pa.Table], object]


def suffix_of(path: Path) -> str:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path}: the name must end in one of {', '.join(_SUFFIXES)}")
    return path.suffix.lower()


def check_holds(path: Path, source: File) -> None:
    """Whether the format can hold the columns' types."""
    _check_types(source.schema, suffix_of(path))


def _check_types(schema: pa.Schema, suffix: str) -> None:
    for field in schema:
        if suffix == ".npy" and family(field.type) not in ("number", "boolean"):
            raise ValueError(f"column {field.name!r} is not numbers, so it cannot go in a .npy file")
        if suffix in TEXT_SUFFIXES and family(field.type) == "other":
            raise ValueError(f"column {field.name!r} holds {field.type}, which only a .parquet file can")


@contextlib.contextmanager
def writing(path: Path, source: File) -> Iterator[Write]:
    """Yields a function of each of the source's parts and its filled table. Those all have one schema."""
    check_holds(path, source)
    suffix = suffix_of(path)
    with new_file(path) as file, contextlib.ExitStack() as stack:
        if suffix == ".npy":
            put = _npy(file, source, stack)
        elif suffix == ".parquet":
            put = _parquet(file, source, stack)
        elif isinstance(source, DelimitedFile) and suffix == suffix_of(source.path):
            put = _as_typed(file, source, stack)
        else:
            put = _plain_text(file, source, "\t" if suffix == ".tsv" else ",")

        def write(part: Part, filled: pa.Table) -> None:
            with saving(path):  # or the error would be put down to another file that is open
                put(part, filled)

        yield write


def _npy(file: BinaryIO, source: File, stack: contextlib.ExitStack) -> Write:
    writer = stack.enter_context(contextlib.closing(NpyWriter(file)))

    def write(part: Part, filled: pa.Table) -> None:
        table = source.values(part, filled)
        _check_types(table.schema, ".npy")  # filling may have made a column text
        columns = [plain(column.combine_chunks()) for column in table.columns]
        array = np.column_stack([column.to_numpy(zero_copy_only=False) for column in columns])
        writer.write(array.astype(float) if array.dtype == object else array)

    return write


def _parquet(file: BinaryIO, source: File, stack: contextlib.ExitStack) -> Write:
    writer = None

    def write(part: Part, filled: pa.Table) -> None:
        nonlocal writer
        table = source.values(part, filled)
        if writer is None:
            # Filled floats seldom repeat, and looking for repeats would be most of the cost of writing.
            repeating = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
            writer = stack.enter_context(pq.ParquetWriter(file, table.schema, use_dictionary=repeating))
        if len(table):
            writer.write_table(table)

    return write


def _as_typed(file: BinaryIO, source: DelimitedFile, stack: contextlib.ExitStack) -> Write:
    encode = codecs.getincrementalencoder(source.encoding)().encode
    file.write(encode(source.title))
    stack.callback(lambda: file.write(encode("", True)))
    return lambda part, filled: file.write(encode(source.text(part, filled)))


def _plain_text(file: BinaryIO, source: File, delimiter: str) -> Write:
    def write_rows(columns: list[pa.Array]) -> None:
        cells = (dressed(column.fill_null(""), delimiter) for column in columns)
        file.write(concatenated(join(join(*cells, separator=delimiter), "\n")))

    write_rows([pa.array([name], TEXT) for name in source.schema.names])
    return lambda part, filled: write_rows(
        [column.cast(TEXT).combine_chunks() for column in source.cells(part, filled).columns]
    )
