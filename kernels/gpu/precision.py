"""Keeps torch's float32 matrix products in full precision, whatever the caller has set.

With `torch.set_float32_matmul_precision("high")`, a GPU keeps ten bits of each factor. That is too few for
columns with little noise, and a model would depend on a setting that was made for other code.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_BACKENDS: Any = torch.backends  # whose attributes are made at run time
_LIBRARIES = (_BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul)


class _Setting:
    """torch has one for the whole process, so of calls that overlap, the last to end puts it back."""

    def __init__(self) -> None:
        self._lock, self._calls = threading.Lock(), 0
        self._saved: tuple[str, list[str]] | None = None

    def hold(self) -> None:
        with self._lock:
            self._calls += 1
            each = [library.fp32_precision for library in _LIBRARIES]
            if set(each) <= {"none", "ieee"}:
                return
            # torch also has an older, overall setting, and refuses to read it while the two disagree.
            for library in _LIBRARIES:
                library.fp32_precision = "ieee"
            self._saved = torch.get_float32_matmul_precision(), each
            torch.set_float32_matmul_precision("highest")

    def release(self) -> None:
        with self._lock:
            self._calls -= 1
            if self._calls or self._saved is None:
                return
            (overall, each), self._saved = self._saved, None
            torch.set_float32_matmul_precision(overall)
            for library, precision in zip(_LIBRARIES, each, strict=True):
                library.fp32_precision = "none"  # which follows `torch.backends.fp32_precision`
                if library.fp32_precision != precision:
                    library.fp32_precision = precision


_SETTING = _Setting()


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Meanwhile, the caller's other threads get full precision too."""
    _SETTING.hold()
    try:
        yield
    finally:
        _SETTING.release()
