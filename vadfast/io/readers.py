"""Opens a table in the format that its suffix names."""

from collections.abc import Callable
from pathlib import Path

from ..data.notices import terms
from .base import File
from .csv.delimited import DelimitedFile
from .excel.sheet import SheetFile
from .formats import STATISTICAL_SUFFIXES, suffix_of
from .options import ReadOptions
from .parquet import ParquetFile
from .statistical.reading import StatisticalFile
from .typed import NpyFile


def read(path: Path, options: ReadOptions, show: Callable[[float], None] = lambda share: None) -> File:
    """All but Parquet and .npy are checked to their end here, and `show` is told the share done."""
    suffix = _format_of(path)
    if options.sheet is not None and suffix != ".xlsx":
        raise ValueError(f"{path}: --sheet is for an .xlsx file")
    if suffix == ".parquet":
        return ParquetFile(path, options)
    if suffix == ".npy":
        return NpyFile(path, options)
    try:
        if suffix in STATISTICAL_SUFFIXES:
            return StatisticalFile(path, options)
        return (SheetFile if suffix == ".xlsx" else DelimitedFile)(path, options, show)
    except ValueError as error:
        raise ValueError(f"{path}: {error}{terms().flags_hint * (' --' in str(error))}") from error


def _format_of(path: Path) -> str:
    """Parquet files go by many names, such as part-0, data.pq and data.parquet.gz."""
    if path.is_dir():
        return ".parquet"
    try:
        return suffix_of(path)
    except ValueError:
        if path.is_file():
            with path.open("rb") as file:
                if file.read(4) == b"PAR1":
                    return ".parquet"
        raise
