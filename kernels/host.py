"""Arithmetic on NumPy arrays, for code that must run without torch."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from .native import conditional
from .native.conditional import HostConditional

if TYPE_CHECKING:
    from .torch_ops.conditional import Extra

_SERIAL_WORK = 1 << 18  # multiply-adds; OpenBLAS keeps a product of no more on the calling thread
_LEAST_ROWS, _MOST_ROWS = 16, 256  # of a block


def condition(precision: np.ndarray, x: np.ndarray, extra: "Extra" = None) -> HostConditional:
    """As `Ops.condition`."""
    precision, x = np.ascontiguousarray(precision), np.ascontiguousarray(x)
    try:
        from .native import builds
    except ImportError:  # the native module was not built, so the whole model runs in torch
        from .torch_ops.conditional import condition_arrays

        return condition_arrays(precision, x, extra)
    call = functools.partial(builds.call, instruction_set=builds.chosen_instruction_set())
    return conditional.condition(call, precision, x, extra)


def product(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`rows @ matrix`, in blocks too small to wake BLAS's threads, unless the matrix is large.

    Those spin long after a product, which takes cores from the native kernels. A limit on them would hold for
    the whole process.
    """
    size = min(_SERIAL_WORK // max(matrix.size, 1), _MOST_ROWS)
    if not _LEAST_ROWS <= size < len(rows):
        return rows @ matrix
    blocks = len(rows) // size
    stop, (inputs, outputs) = blocks * size, matrix.shape
    result = np.empty((len(rows), outputs))
    whole = result[:stop].reshape(blocks, size, outputs)
    np.matmul(rows[:stop].reshape(blocks, size, inputs), matrix, out=whole)
    np.matmul(rows[stop:], matrix, out=result[stop:])
    return result
