"""A model's file: safetensors with a format version and a checksum. docs/format.md describes it."""

import hashlib
import json
import os

import numpy as np
import safetensors
import safetensors.numpy

from ..io.outputs import replacing
from .arrays import reading
from .migrations import FORMAT_VERSION, Arrays, Info, check_not_newer, migrated

_READABLE = [str(version) for version in range(1, FORMAT_VERSION + 1)]
_VERSION_KEY = "vadfast_format_version"
# Two billion weights. Writing or reading a file takes two to three times its size in memory.
MOST_BYTES = 8 << 30


def write(path: str | os.PathLike[str], arrays: Arrays, info: Info) -> None:
    # The header's entries have no fixed order, so with only one there, equal models are equal files.
    arrays = {**arrays, "info": np.frombuffer(json.dumps(info).encode(), np.uint8)}
    _check_room(sum(array.nbytes for array in arrays.values()))
    data = safetensors.numpy.save(
        {**arrays, "sha256": _checksum(arrays)}, {_VERSION_KEY: str(FORMAT_VERSION)}
    )
    _check_room(len(data))  # the header counts too
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def read(path: str | os.PathLike[str]) -> tuple[Arrays, Info]:
    """In today's format, whatever the file's."""
    with open(path, "rb") as opened:  # so that a missing or unreadable file gets Python's own error
        size = os.fstat(opened.fileno()).st_size
    if size > MOST_BYTES:
        raise ValueError(
            f"{path} {_too_large('has', size)}, so vadfast did not write it. "
            "Check that the path is the model's, and not the data's"
        )
    try:
        # A mapped file would count twice in the process's memory until it is closed.
        with safetensors.safe_open(os.fspath(path), "np", backend="pread") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY, "")
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names} if version in _READABLE else {}
    except (safetensors.SafetensorError, OSError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or is not a vadfast model ({error})") from error
    if version.isdecimal():
        check_not_newer(float(version), path)
    if "info" not in arrays or "sha256" not in arrays:
        raise ValueError(f"{path} is damaged, or is not a vadfast model")
    if not np.array_equal(arrays.pop("sha256"), _checksum(arrays)):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    try:
        info = json.loads(arrays.pop("info").tobytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its info is not JSON ({error})") from error
    if not isinstance(info, dict):
        raise ValueError(f"{path} is damaged: its info is not a JSON object")
    with reading():
        return migrated(arrays, info, int(version))


def unpickled(arrays: Arrays, info: Info, version: int | None) -> tuple[Arrays, Info]:
    """As `read`, for what a pickle holds."""
    check_not_newer(version or 0, "the pickle")
    return migrated(arrays, info, version)


def _check_room(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(
            f"the model's file {_too_large('would have', size)}. Fit with fewer members or a smaller decoder"
        )


def _too_large(verb: str, size: int) -> str:
    return f"{verb} {size:,} bytes, over the limit of {MOST_BYTES:,} ({MOST_BYTES / 2**30:g} GiB) for a model"


def _checksum(arrays: Arrays) -> np.ndarray:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(np.ascontiguousarray(array).data)
    return np.frombuffer(digest.digest(), np.uint8)
