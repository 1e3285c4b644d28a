"""Writes a filled file a block at a time, in the format that the suffix names."""

import codecs
import contextlib
import gzip
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import pyarrow as pa

from ..data.frames.cells import family, plain
from ..data.notices import warn
from .base import Block, File
from .compression import is_gzip
from .csv.delimited import DelimitedFile
from .csv.grid import concatenated, quoted
from .excel.sheet import SheetFile
from .excel.writing import FilledWorkbook, NewWorkbook, check_new_workbook
from .formats import READ_ONLY_SUFFIXES, STATISTICAL_SUFFIXES, suffix_of, uncompressed
from .npy import NpyWriter
from .outputs import replacing, saving, sync
from .parquet import ParquetFile
from .parquet_writer import ParquetWriter, Storage
from .readers import format_of
from .statistical.writing import StatisticalWriter, check_statistical
from .strings import TEXT, join

Write = Callable[[Block, pa.Table], object]
_GZIP_LEVEL = 6  # the command gzip's; Python's own 9 is several times slower


def written_suffix(path: Path) -> str:
    if (suffix := suffix_of(path)) in READ_ONLY_SUFFIXES:
        raise ValueError(f"cannot write {path}: a {suffix} file can only be read. SAS imports .dta and .sav")
    return suffix


def check_holds(paths: Sequence[Path], source: File) -> None:
    """Refuses a table that the paths' format cannot hold, and a copy that would replace a fuller original."""
    suffix = written_suffix(paths[0])
    _check_types(suffix, source.typed_schema())
    if suffix in STATISTICAL_SUFFIXES:
        check_statistical(source, suffix)
    elif suffix == ".xlsx" and not isinstance(source, SheetFile):
        check_new_workbook(source)
    if not source.losses:
        return
    lost = ", ".join(source.losses)
    for path in paths:
        if path.exists() and path.samefile(source.path):
            raise ValueError(f"cannot replace {path}, since it would lose its {lost}; name another file")
    if uncompressed(suffix) == uncompressed(format_of(source.path)):
        warn(f"{paths[0]} will lack the {lost} of {source.path}, so keep that file")


def _check_types(suffix: str, schema: pa.Schema) -> None:
    for field in schema:
        if suffix == ".npy" and family(field.type) not in ("number", "boolean"):
            raise ValueError(f"column {field.name!r} is not numbers, so it cannot go in a .npy file")
        if suffix != ".parquet" and family(field.type) == "other":
            raise ValueError(f"column {field.name!r} holds {field.type}, which only a .parquet file can")


@contextlib.contextmanager
def writing(path: Path, source: File, replacements: contextlib.ExitStack | None = None) -> Iterator[Write]:
    """Yields a function of each of the source's blocks and its filled table. Those all have one schema.

    The path must have passed `check_holds`. With `replacements`, the old file stays until that stack ends.
    """
    suffix = written_suffix(path)
    with saving(path), contextlib.ExitStack() as stack:
        temporary = (replacements or stack).enter_context(replacing(path))
        _on_success(stack, lambda: sync(temporary))
        file: BinaryIO = stack.enter_context(temporary.open("w+b"))
        if is_gzip(path):
            file = cast(BinaryIO, stack.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0)))
        if suffix == ".npy":
            write = _npy(file, source, stack)
        elif suffix == ".parquet":
            write = _parquet(file, source, stack)
        elif suffix in STATISTICAL_SUFFIXES:
            file.close()  # pyreadstat opens it by name, and on Windows shares it with no one
            write = _whole(StatisticalWriter(temporary, suffix, source), stack)
        elif suffix == ".xlsx" and isinstance(source, SheetFile):
            write = _whole(FilledWorkbook(file, source), stack)
        elif suffix == ".xlsx":
            write = _whole(NewWorkbook(file, source), stack)
        elif isinstance(source, DelimitedFile) and suffix == suffix_of(source.path):
            write = _spliced_text(file, source, stack)
        else:
            write = _plain_text(file, source, "\t" if suffix == ".tsv" else ",")
        yield saving(path)(write)  # or an error would be put down to another file that is open


def _on_success(stack: contextlib.ExitStack, action: Callable[[], None]) -> None:
    stack.push(lambda error, *_: None if error else action())


def _whole(writer: StatisticalWriter | FilledWorkbook | NewWorkbook, stack: contextlib.ExitStack) -> Write:
    _on_success(stack, writer.finish)
    return writer.write


def _npy(file: BinaryIO, source: File, stack: contextlib.ExitStack) -> Write:
    writer = stack.enter_context(contextlib.closing(NpyWriter(file)))

    def write(block: Block, filled: pa.Table) -> None:
        table = source.values(block, filled)
        _check_types(".npy", table.schema)  # filling may have made a column text
        columns = [plain(column.combine_chunks()) for column in table.columns]
        array = np.column_stack([column.to_numpy(zero_copy_only=False) for column in columns])
        writer.write(array.astype(float) if array.dtype == object else array)

    return write


def _parquet(file: BinaryIO, source: File, stack: contextlib.ExitStack) -> Write:
    writer: ParquetWriter | None = None

    def write(block: Block, filled: pa.Table) -> None:
        nonlocal writer
        table = source.values(block, filled)
        if writer is None:
            writer = ParquetWriter(
                file, table.schema, source.storage if isinstance(source, ParquetFile) else Storage()
            )
            _on_success(stack, writer.check)
            stack.callback(writer.close)
        writer.write(table)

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
