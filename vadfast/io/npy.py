"""Writes a .npy file some rows at a time."""

from typing import BinaryIO

import numpy as np

from ..data.batches import batch_rows

_HEADER_BYTES = 128  # NumPy pads that of any matrix of plain numbers to this


class NpyWriter:
    """The file's dtype is the one that holds all the rows. `file` is open for reading too."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._rows, self._columns = file, 0, 0
        self._dtype = np.dtype(bool)

    def write(self, rows: np.ndarray) -> None:
        dtype = np.result_type(self._dtype, rows.dtype) if self._rows else rows.dtype
        if dtype != self._dtype:
            self._widen(dtype)
        self._columns = rows.shape[1]
        self._put(self._rows, np.ascontiguousarray(rows, dtype))
        self._rows += len(rows)

    def close(self) -> None:
        self._file.seek(0)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._rows, self._columns)}
        np.lib.format.write_array_header_1_0(self._file, header)

    def _widen(self, dtype: np.dtype) -> None:
        """In place and from the end, so that no row is overwritten before it is read."""
        step, row_bytes = batch_rows(self._columns), self._columns * self._dtype.itemsize
        for start in reversed(range(0, self._rows, step)):
            self._file.seek(_HEADER_BYTES + start * row_bytes)
            stored = self._file.read(min(step, self._rows - start) * row_bytes)
            self._put(start, np.frombuffer(stored, self._dtype).astype(dtype))
        self._dtype = dtype

    def _put(self, row: int, cells: np.ndarray) -> None:
        self._file.seek(_HEADER_BYTES + row * self._columns * cells.itemsize)
        self._file.write(cells.tobytes())
