"""Checks where a result is to go, and writes it so that the old file stays whole until the new one is."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO


class WriteError(OSError):
    """Names its file already."""


def check_outputs(paths: Sequence[Path], source: Path | None = None) -> None:
    """To be called before any slow work. No path may lie inside `source`, the folder that is read."""
    for path in paths:
        target = path.resolve()
        if not target.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        if target.exists() and not target.is_file():
            raise ValueError(f"cannot write {path}: it is a folder or a device; name a file")
        if not os.access(target.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: its folder is read-only")
        if source and source.resolve() in target.parents:
            raise ValueError(f"cannot write {path}: it would become a part of {source}; put it elsewhere")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], name: str | None = None) -> Iterator[Path]:
    """Yields an empty file beside `path`, which takes its place if the block ends well.

    With a `name` for it, one that a killed process left behind is overwritten.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}")
    temporary = target.with_name(name or f".vadfast-{uuid.uuid4().hex}")
    temporary.unlink(missing_ok=True)
    try:
        with temporary.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, temporary)
            yield temporary
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def saving(path: Path) -> Iterator[None]:
    """Names `path` in an error. The system's own message names no file, or the temporary one."""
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
