"""Opens a table in the format that its suffix names."""

from collections.abc import Callable
from pathlib import Path

from ..data.notices import terms
from .base import File
from .compression import is_gzip
from .csv.delimited import DelimitedFile
from .excel.sheet import SheetFile
from .formats import STATISTICAL_SUFFIXES, TEXT_SUFFIXES, suffix_of
from .options import ReadOptions
from .parquet import ParquetFile
from .statistical.reading import StatisticalFile
from .typed import NpyFile

_SIGNATURES = {
    b"\x1f\x8b": "compressed with gzip. Add .gz to its name",
    b"PK\3\4": "a zip archive or a workbook. Unpack it, or end its name in .xlsx",
    b"PAR1\x15": "Parquet. End its name in .parquet",
}


def read(path: Path, options: ReadOptions, show: Callable[[float], None] = lambda share: None) -> File:
    """All but Parquet and .npy are checked to their end here, and `show` is told the share done."""
    suffix = format_of(path)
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
        is_plain_text = suffix in TEXT_SUFFIXES and not is_gzip(path) and path.is_file()
        if is_plain_text and (found := _binary_format(path)):
            raise ValueError(f"{path}: it is not text, but {found}") from error
        raise ValueError(f"{path}: {error}{terms().flags_hint * (' --' in str(error))}") from error


def _binary_format(path: Path) -> str | None:
    """Of a file that has the name of a text file. No --encoding would help with it."""
    with path.open("rb") as file:
        start = file.read(8)
    return next((found for signature, found in _SIGNATURES.items() if start.startswith(signature)), None)


def format_of(path: Path) -> str:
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
