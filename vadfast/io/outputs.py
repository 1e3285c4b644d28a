"""Checks where results are to go, and names the file when writing it fails."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from .atomic import replacing


class WriteError(OSError):
    """Names its file already."""


def check_outputs(paths: Sequence[Path | None], spared: Sequence[Path | None] = ()) -> None:
    """Before any slow work. `spared` are files of another sort, which a slip must not overwrite."""
    for path in filter(None, paths):
        target = path.resolve()
        if not target.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        if target.exists() and not target.is_file():
            raise ValueError(f"cannot write {path}: it is a folder or a device; name a file")
        if not os.access(target.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: its folder is read-only")
        if target in [other.resolve() for other in spared if other]:
            raise ValueError(f"cannot write {path}: the command uses that file for something else")


def check_outside(paths: Sequence[Path | None], source: Path) -> None:
    for path in filter(None, paths):
        if source.resolve() in path.resolve().parents:
            raise ValueError(f"cannot write {path}: it would become a part of {source}; put it elsewhere")


@contextlib.contextmanager
def saving(path: Path) -> Iterator[None]:
    """The system's own error names no file, or the temporary one."""
    try:
        yield
    except WriteError:
        raise
    except (OSError, UnicodeEncodeError) as error:
        named = WriteError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}")
        named.errno = getattr(error, "errno", None)
        raise named from error


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """It takes the place of `path` if the block ends well."""
    with saving(path), replacing(path) as temporary, temporary.open("r+b") as file:
        yield file
