"""Users' files to Arrow tables, and filled tables back to files like them, a part at a time."""

from collections.abc import Callable
from pathlib import Path

from .base import File, Part
from .csv.delimited import DelimitedFile
from .options import Options
from .typed import TypedFile
from .writing import TEXT_SUFFIXES, check_holds, suffix_of, writing

__all__ = ["File", "Options", "Part", "check_holds", "read", "read_parquet", "suffix_of", "writing"]


def read(path: Path, options: Options, show: Callable[[float], None] = lambda share: None) -> File:
    """Text is checked to its end here, and `show` is told the share that has been."""
    if path.is_dir() or suffix_of(path) not in TEXT_SUFFIXES:
        return TypedFile(path, options)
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
    return TypedFile(path, Options())
