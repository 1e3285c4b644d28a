"""Writes a filled file a block at a time, in the format that the suffix names."""

import codecs
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..data.frames.cells import family, plain
from .base import TEXT_SUFFIXES, Block, File, suffix_of
from .csv.delimited import DelimitedFile
from .csv.grid import concatenated, quoted
from .npy import NpyWriter
from .outputs import new_file, saving
from .strings import TEXT, join

Write = Callable[[Block, pa.Table], object]


def check_holds(suffix: str, schema: pa.Schema) -> None:
    """Refuses a column whose type the format cannot hold."""
    for field in schema:
        if suffix == ".npy" and family(field.type) not in ("number", "boolean"):
            raise ValueError(f"column {field.name!r} is not numbers, so it cannot go in a .npy file")
        if suffix in TEXT_SUFFIXES and family(field.type) == "other":
            raise ValueError(f"column {field.name!r} holds {field.type}, which only a .parquet file can")


@contextlib.contextmanager
def writing(path: Path, source: File) -> Iterator[Write]:
    """Yields a function of each of the source's blocks and its filled table. Those all have one schema."""
    suffix = suffix_of(path)
    check_holds(suffix, source.schema)
    with new_file(path) as file, contextlib.ExitStack() as stack:
        if suffix == ".npy":
            write = _npy(file, source, stack)
        elif suffix == ".parquet":
            write = _parquet(file, source, stack)
        elif isinstance(source, DelimitedFile) and suffix == suffix_of(source.path):
            write = _spliced_text(file, source, stack)
        else:
            write = _plain_text(file, source, "\t" if suffix == ".tsv" else ",")
        yield saving(path)(write)  # or an error would be put down to another file that is open


def _npy(file: BinaryIO, source: File, stack: contextlib.ExitStack) -> Write:
    writer = stack.enter_context(contextlib.closing(NpyWriter(file)))

    def write(block: Block, filled: pa.Table) -> None:
        table = source.values(block, filled)
        check_holds(".npy", table.schema)  # filling may have made a column text
        columns = [plain(column.combine_chunks()) for column in table.columns]
        array = np.column_stack([column.to_numpy(zero_copy_only=False) for column in columns])
        writer.write(array.astype(float) if array.dtype == object else array)

    return write


def _parquet(file: BinaryIO, source: File, stack: contextlib.ExitStack) -> Write:
    writer = None

    def write(block: Block, filled: pa.Table) -> None:
        nonlocal writer
        table = source.values(block, filled)
        if writer is None:
            # Filled floats seldom repeat, and looking for repeats would be most of the cost of writing.
            repeating = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
            writer = stack.enter_context(pq.ParquetWriter(file, table.schema, use_dictionary=repeating))
        if len(table):
            writer.write_table(table)

    return write


def _spliced_text(file: BinaryIO, source: DelimitedFile, stack: contextlib.ExitStack) -> Write:
    encode = codecs.getincrementalencoder(source.encoding)().encode
    file.write(encode(source.layout.title))
    stack.callback(lambda: file.write(encode("", True)))
    return lambda block, filled: file.write(encode(source.text(block, filled)))


def _plain_text(file: BinaryIO, source: File, delimiter: str) -> Write:
    def write_rows(columns: list[pa.Array]) -> None:
        cells = (quoted(column.fill_null(""), delimiter) for column in columns)
        file.write(concatenated(join(join(*cells, separator=delimiter), "\n")))

    write_rows([pa.array([name], TEXT) for name in source.schema.names])
    return lambda block, filled: write_rows(
        [column.cast(TEXT).combine_chunks() for column in source.cells(block, filled).columns]
    )
