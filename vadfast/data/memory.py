"""How much memory there is, and arrays that may be larger."""

import contextlib
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

# psutil reports the host's memory, even inside a container.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ROOMY = 0.5  # the share of memory that a job's large arrays may take before they go elsewhere
_SURELY_FITS = 1 << 16  # asking the system would be a twentieth of the time that a hundred rows take
_ZEROS_BYTES = 1 << 24
_DISK_CURE = "Set TMPDIR to a folder on a larger disk"


def memory_of(device: Any = "cpu") -> int:
    """In bytes. It is all the memory, free or not, so that a job gets the same answer each time."""
    if str(device) != "cpu":
        return sys.modules["torch"].cuda.get_device_properties(device).total_memory
    import psutil  # a small job does not wait for it

    limits = [path.read_bytes().strip() for path in map(Path, _CONTAINER_LIMITS) if os.access(path, os.R_OK)]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def is_roomy(nbytes: int, device: Any = "cpu") -> bool:
    return nbytes <= _SURELY_FITS or nbytes <= _ROOMY * memory_of(device)


def check_fits(nbytes: int, what: str, cure: str, device: Any = "cpu") -> None:
    if nbytes > _SURELY_FITS and nbytes > (there := memory_of(device)):
        where = "this machine" if str(device) == "cpu" else f"the GPU {device}"
        raise MemoryError(f"{what} needs {_size(nbytes)} of memory, and {where} has {_size(there)}. {cure}")


@contextlib.contextmanager
def in_temporary_folder(what: str) -> Iterator[None]:
    """Around the writing of a temporary file. The system's own error names neither the folder nor a cure."""
    try:
        yield
    except OSError as error:
        # `tempdir` stays None if no folder took tempfile's trial write. Its error then lists them.
        folder = tempfile.tempdir or "any temporary folder, as all are full or read-only"
        named = OSError(f"cannot keep {what} in {folder}: {error.strerror or error}. {_DISK_CURE}")
        named.errno = error.errno
        raise named from error


def check_disk(nbytes: int) -> None:
    with in_temporary_folder(f"{_size(nbytes)} of arrays"):
        folder = tempfile.gettempdir()
        free = shutil.disk_usage(folder).free
    if nbytes > free:
        raise MemoryError(
            f"this job needs {_size(nbytes)} beyond memory, and {folder} has {_size(free)} free. {_DISK_CURE}"
        )


def mapped_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array that is mapped from a file with no name, so the file goes when the array does."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    check_disk(nbytes)
    with in_temporary_folder(f"{_size(nbytes)} of arrays"), tempfile.TemporaryFile() as file:
        # A disk that fills under a mapped file kills the process, so every block is claimed now.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, nbytes)
        else:  # macOS and Windows
            for start in range(0, nbytes, _ZEROS_BYTES):
                file.write(bytes(min(_ZEROS_BYTES, nbytes - start)))
            file.flush()
        return np.memmap(file, dtype, "w+", shape=shape)


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e8 else f"{nbytes / 1e6:,.1f} MB"
