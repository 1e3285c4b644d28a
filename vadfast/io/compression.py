"""Gzip files, and the limit on what any compressed file may expand to."""

import gzip
import zlib
from pathlib import Path
from typing import BinaryIO, cast

# Tables shrink 3 to 30 times. A small file may exceed the ratio, since it can do no harm.
_MOST_RATIO, _HARMLESS_BYTES = 200, 50_000_000
_STEP_BYTES = 1 << 20


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def open_bytes(path: Path) -> BinaryIO:
    return cast(BinaryIO, gzip.open(path)) if is_gzip(path) else path.open("rb")


def expanded_size(path: Path) -> int:
    """How many bytes `open_bytes` gives. A gzip file is checked to its end here, which is quick."""
    if not is_gzip(path):
        return path.stat().st_size
    size = 0
    with path.open("rb") as stored, gzip.open(stored) as file:
        try:
            while step := len(file.read(_STEP_BYTES)):
                size += step
                check_expansion(stored.tell(), size, "unpack it first")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"it is damaged, or is not a gzip file ({error})") from error
    return size


def check_expansion(stored: int, expanded: int, cure: str) -> None:
    if expanded > max(_HARMLESS_BYTES, _MOST_RATIO * stored):
        raise ValueError(
            f"it expands to more than {_HARMLESS_BYTES // 10**6} MB and more than {_MOST_RATIO} times its "
            f"size, which is the limit for a compressed file. If you trust it, {cure}"
        )
