"""Checks where a result is to go, and writes it so that the old file stays whole until the new one is."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from ..data.temporary import removed_afterwards

_LOCKS_OPEN_FILES = os.name == "nt"


class WriteError(OSError):
    """Names its file already."""


class _NotFoundError(WriteError, FileNotFoundError):
    pass


class _FolderError(WriteError, IsADirectoryError):
    pass


class _DeniedError(WriteError, PermissionError):
    pass


# Callers catch Python's own classes.
_NAMED: dict[type, type[WriteError]] = {
    FileNotFoundError: _NotFoundError,
    IsADirectoryError: _FolderError,
    PermissionError: _DeniedError,
}


def check_outputs(paths: Sequence[Path], source: Path | None = None) -> None:
    """To be called before any slow work. No path may lie inside `source`, the folder that is read."""
    for path in paths:
        target = _target(path)
        if not target.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        if target.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder; name a file")
        if not os.access(target.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: its folder is read-only")
        if source and source.resolve() in target.parents:
            raise ValueError(f"cannot write {path}: it would become a part of {source}; put it elsewhere")
        with saving(path):
            _check_free(target)


def _target(path: Path) -> Path:
    """Where the links lead. A pipe or a device is refused, as a rename would destroy it."""
    target = Path(os.path.realpath(path))
    # The link of an open descriptor, such as /dev/stdout, can lead to something that has no name.
    if (os.path.exists(path) or os.path.lexists(target)) and not (target.is_file() or target.is_dir()):
        what = "a loop of links" if target.is_symlink() else "a pipe, a socket or a device"
        raise ValueError(f"cannot write {path}: it is {what}; name a file")
    return target


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], name: str | None = None) -> Iterator[Path]:
    """Yields an empty file beside `path`, which takes its place if the block ends well. Errors name `path`.

    With a `name` for it, one that a killed process left behind is overwritten.
    """
    with saving(Path(path)):
        target = _target(Path(path))
        if not target.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, f"there is no folder {target.parent}")
        if target.is_dir():
            raise IsADirectoryError(errno.EISDIR, "it is a folder; name a file")
        _check_free(target)
        temporary = target.with_name(name or f".vadfast-{uuid.uuid4().hex}")
        temporary.unlink(missing_ok=True)
        with removed_afterwards(temporary):
            temporary.touch(exist_ok=False)  # not kept open, since on Windows a library may want it alone
            if target.is_file():
                shutil.copymode(target, temporary)
            yield temporary
            with temporary.open("r+b") as file:  # Windows syncs only a file that is open for writing
                os.fsync(file.fileno())
            with _holder_blamed():
                temporary.replace(target)


def _check_free(target: Path) -> None:
    """Windows cannot replace a file that is read-only, or that a program such as Excel has open."""
    if _LOCKS_OPEN_FILES and target.is_file():
        with _holder_blamed():
            target.open("r+b").close()


@contextlib.contextmanager
def _holder_blamed() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        if not _LOCKS_OPEN_FILES:
            raise
        cause = "it is read-only, open in a program, or mapped by an array; close it, or name another file"
        raise PermissionError(error.errno, cause) from error


@contextlib.contextmanager
def saving(path: Path) -> Iterator[None]:
    """Names `path` in an error. The system's own message names no file, or the temporary one."""
    try:
        yield
    except WriteError:
        raise
    except (OSError, UnicodeEncodeError) as error:
        cause = getattr(error, "strerror", None) or error
        named = _NAMED.get(type(error), WriteError)(f"cannot write {path}: {cause}")
        named.errno = getattr(error, "errno", None)
        raise named from error


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """It takes the place of `path` if the block ends well."""
    with replacing(path) as temporary, temporary.open("r+b") as file:
        yield file
