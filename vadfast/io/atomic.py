"""Writes a file so that the old one stays whole until the new one is."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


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
