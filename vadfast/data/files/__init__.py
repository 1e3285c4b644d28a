"""Users' files to Arrow tables, and filled tables back to files like them."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..atomic import replacing
from .delimited import DelimitedFile, plain_text
from .options import Options
from .typed import TypedFile, as_array

__all__ = ["File", "Options", "check_holds", "read", "suffix_of", "write"]

File = DelimitedFile | TypedFile
_TEXT, _TYPED = (".csv", ".tsv", ".txt"), (".parquet", ".npy")


def suffix_of(path: Path) -> str:
    if path.suffix.lower() not in _TEXT + _TYPED:
        raise ValueError(f"{path}: the name must end in one of {', '.join(_TEXT + _TYPED)}")
    return path.suffix.lower()


def read(path: Path, options: Options) -> File:
    reader = DelimitedFile if suffix_of(path) in _TEXT else TypedFile
    try:
        return reader(path, options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def check_holds(path: Path, source: File) -> None:
    """Raises now what `write` would raise about the columns' types after a long fit."""
    no_rows = source.table.slice(0, 0)
    if suffix_of(path) == ".npy":
        as_array(no_rows)
    elif suffix_of(path) in _TEXT and isinstance(source, TypedFile):
        plain_text(no_rows, suffix_of(path))


def write(path: Path, source: File, filled: pa.Table) -> None:
    """`source` with the gaps that `filled` has values for, in the format that the suffix names."""
    suffix = suffix_of(path)
    with replacing(path) as temporary, temporary.open("wb") as file:
        if suffix in _TEXT:
            file.write(source.text(filled, suffix))
        elif suffix == ".npy":
            np.save(file, as_array(source.values(filled)))
        else:
            pq.write_table(source.values(filled), file)
