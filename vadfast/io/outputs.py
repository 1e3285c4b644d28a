"""Checks where a result is to go, and writes it so that the old file stays whole until the new one is."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path


def check_outputs(paths: Sequence[Path], source: Path | None = None) -> None:
    """To be called before any slow work. No path may lie inside `source`, the folder that is read."""
    for path in paths:
        with saving(path):
            target = _target(path)
            if source and source.resolve() in target.parents:
                raise ValueError(f"cannot write {path}: it would become a part of {source}; put it elsewhere")
            tempfile.TemporaryFile(dir=target.parent).close()
            if target.exists():
                target.open("r+b").close()  # fails if it is read-only or, on Windows, open in Excel


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], prefix: str = ".vadfast-") -> Iterator[Path]:
    """Yields a path in a hidden folder beside `path`. Its file takes that place if the block ends well."""
    with saving(path):
        target = _target(path)
        with tempfile.TemporaryDirectory(
            prefix=prefix, dir=target.parent, ignore_cleanup_errors=True
        ) as folder:
            yield (temporary := Path(folder, "new"))
            sync(temporary)
            if target.exists():
                shutil.copymode(target, temporary)
            os.replace(temporary, target)


def sync(path: Path) -> None:
    """Some file systems report a full disk only now."""
    with path.open("r+b") as file:  # Windows syncs only a file that is open for writing
        os.fsync(file.fileno())


@contextlib.contextmanager
def saving(path: str | os.PathLike[str]) -> Iterator[None]:
    """Names `path` in an error. The system's own message names no file, or the temporary one."""
    try:
        yield
    except (OSError, UnicodeEncodeError) as error:
        if str(error).startswith("cannot write"):  # it is about another output, which is open too
            raise
        cause = getattr(error, "strerror", None) or error
        hint = ". Is it read-only, or open in a program?" if isinstance(error, PermissionError) else ""
        kind = type(error) if isinstance(error, OSError) else OSError
        named = kind(f"cannot write {path}: {cause}{hint}")
        named.errno = getattr(error, "errno", None)
        raise named from error


def _target(path: str | os.PathLike[str]) -> Path:
    """Where the links lead. Anything but a file is refused, as a rename would destroy it."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {Path(path).parent}")
    if target.is_dir():
        raise IsADirectoryError("it is a folder; name a file")
    # The link of an open descriptor, such as /dev/stdout, can lead to something that has no name.
    if (os.path.exists(path) or os.path.lexists(target)) and not target.is_file():
        what = "a loop of links" if target.is_symlink() else "a pipe, a socket or a device"
        raise ValueError(f"cannot write {path}: it is {what}; name a file")
    return target
