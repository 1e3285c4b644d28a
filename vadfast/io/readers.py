"""Opens a table in the format that its suffix names."""

from collections.abc import Callable
from pathlib import Path

from .base import TEXT_SUFFIXES, File, suffix_of
from .csv.delimited import DelimitedFile
from .options import ReadOptions
from .parquet import ParquetFile
from .typed import NpyFile


def read(path: Path, options: ReadOptions, show: Callable[[float], None] = lambda share: None) -> File:
    """A path from the command line. Text is checked to its end here, and `show` is told the share done."""
    if path.is_dir() or suffix_of(path) == ".parquet":
        return ParquetFile(path, options)
    if suffix_of(path) == ".npy":
        return NpyFile(path, options)
    try:
        return DelimitedFile(path, options, show)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def read_parquet(path: Path) -> File:
    """A path that was passed to the library."""
    cures = dict.fromkeys(TEXT_SUFFIXES, "read it into a data frame, or use the command `vadfast impute`")
    cures[".npy"] = "pass numpy.load(path, mmap_mode='r')"
    if not path.exists():
        raise FileNotFoundError(
            f"X is taken for the local path of a Parquet file or folder, but there is no {path}"
        )
    if not path.is_dir() and (cure := cures.get(path.suffix.lower())):
        raise ValueError(f"X is the path {path}, but a path must lead to Parquet; {cure}")
    return ParquetFile(path, ReadOptions())
