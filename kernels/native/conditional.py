"""The C++ kernel of `condition`, on NumPy arrays. kernels/torch_ops/conditional.py defines the op."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..interrupts import pieces
from ..thread_count import native_threads

if TYPE_CHECKING:
    from ..torch_ops.conditional import Extra

HostConditional = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # as `Conditional`

# The multiply-adds that pay for starting a thread.
_WORK_PER_THREAD = 1 << 20


class _AsTensor:
    """What the bindings ask of a tensor (csrc/common/bindings.h)."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.itemsize = array, array.itemsize

    def is_contiguous(self) -> bool:
        return self._array.flags.c_contiguous

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def size(self, axis: int) -> int:
        return self._array.shape[axis]


def condition(
    call: Callable[..., None], precision: np.ndarray, x: np.ndarray, extra: "Extra"
) -> HostConditional:
    """`call` is as `CpuOps.call`."""
    (rows, features), counts = x.shape, np.isnan(x).sum(1)
    most = int(counts.max(initial=0))
    work = most**3 + (most + 1) * features
    threads = max(1, min(native_threads(), rows // 8, rows * work // _WORK_PER_THREAD))
    mean, variance = np.empty(x.shape), np.empty(x.shape)
    upper = np.zeros((threads, features, features)) if extra == "covariance" else None
    factor = np.zeros((counts.sum(), features)) if extra == "factor" else None
    by_row = {"x": x, "ends": counts.cumsum(), "mean": mean, "variance": variance}
    shared = {"precision": precision, "covariance": upper, "factor": factor}
    for part in pieces(rows, 4 * work / threads, 8 * threads):
        arrays = shared | {name: each[part] for name, each in by_row.items()}
        tensors = {name: None if each is None else _AsTensor(each) for name, each in arrays.items()}
        call("condition", threads=threads, most_gaps=most, **tensors)
    if upper is None:
        return mean, variance, factor
    total = upper.sum(0)
    return mean, variance, total + np.triu(total, 1).T
