"""The formats of tables, by suffix, and the libraries that some of them need."""

import importlib
from pathlib import Path
from typing import Any

from .compression import is_gzip

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
STATISTICAL_SUFFIXES = (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")
READ_ONLY_SUFFIXES = (".sas7bdat", ".xpt")
_SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".npy", ".xlsx", *STATISTICAL_SUFFIXES)


def suffix_of(path: Path) -> str:
    """That of the format, so .csv for a .csv.gz file."""
    suffix = (path.with_suffix("") if is_gzip(path) else path).suffix.lower()
    if suffix not in (TEXT_SUFFIXES if is_gzip(path) else _SUFFIXES):
        raise ValueError(
            f"{path}: the name must end in one of {', '.join(_SUFFIXES)}; a text file's may add .gz"
        )
    return suffix


def uncompressed(suffix: str) -> str:
    """A .zsav file is a .sav file whose rows are compressed with zlib."""
    return ".sav" if suffix == ".zsav" else suffix


def numbered(path: Path, number: str) -> Path:
    """out.csv.gz becomes out-01.csv.gz."""
    end = -len(suffix_of(path) + ".gz" * is_gzip(path))
    return path.with_name(f"{path.name[:end]}-{number}{path.name[end:]}")


def library(name: str, suffix: str) -> Any:
    """Imports one of the extra `all`."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f'a {suffix} file needs {name}. Install it with pip install ".[all]" in vadfast\'s folder'
        ) from error
