"""A working copy that may be larger than memory."""

import contextlib
import io
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import IO, Any

from ..data.memory import in_temporary_folder

_SPOOL_BYTES = 1 << 25


class Spool:
    """A list that is written once, and moves to a temporary file when it grows large."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115, as it lives as long as the list
        self._starts: list[int] = []
        self._reading = threading.Lock()
        weakref.finalize(self, _close, self._file)

    def append(self, item: Any) -> int:
        """Returns where it is kept, for `at`."""
        with in_temporary_folder("a working copy of the table"):
            self._starts.append(self._file.seek(0, io.SEEK_END))
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        return self._starts[-1]

    def at(self, start: int) -> Any:
        with self._reading:
            self._file.seek(start)
            return pickle.load(self._file)

    def __iter__(self) -> Iterator[Any]:
        return map(self.at, self._starts)


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # on a full disk, it fails again to write what `append` could not
        file.close()
