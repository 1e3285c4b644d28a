"""A model's file: safetensors with a format version and a checksum. docs/format.md describes it."""

import hashlib
import json
import os
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..data.atomic import replacing

FORMAT_VERSION = 3
_READABLE = [str(version) for version in range(1, FORMAT_VERSION + 1)]
_VERSION_KEY = "vadfast_format_version"

Arrays = dict[str, np.ndarray]


def write(path: str | os.PathLike[str], arrays: Arrays, info: dict[str, Any]) -> None:
    # The header's entries have no fixed order, so with only one there, equal models are equal files.
    arrays = {**arrays, "info": np.frombuffer(json.dumps(info).encode(), np.uint8)}
    data = safetensors.numpy.save(
        {**arrays, "sha256": _checksum(arrays)}, {_VERSION_KEY: str(FORMAT_VERSION)}
    )
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def read(path: str | os.PathLike[str]) -> tuple[Arrays, dict[str, Any]]:
    open(path, "rb").close()  # so that a missing or unreadable file gets Python's own error
    try:
        with safetensors.safe_open(os.fspath(path), "np") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY, "")
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names} if version in _READABLE else {}
    except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or is not a vadfast model ({error})") from error
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than {FORMAT_VERSION}; upgrade vadfast to open it"
        )
    if "info" not in arrays or "sha256" not in arrays:
        raise ValueError(f"{path} is damaged, or is not a vadfast model")
    if not np.array_equal(arrays.pop("sha256"), _checksum(arrays)):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    return arrays, json.loads(arrays.pop("info").tobytes())


def _checksum(arrays: Arrays) -> np.ndarray:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}\n".encode() + array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)
