"""A file's named arrays. The kernels trust shapes, so every one is checked on the way in."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .migrations import Arrays

_NARROWER = {np.dtype(np.float64): np.float32, np.dtype(np.float32): np.float16}
_LEAST_NARROWED = 1024  # cells
_HALF_EXPONENT = 0x7C00
# Of the arrays that may be narrowed: a member's and a block's, and then a group-by's.
NARROWED = ("bank.z", "networks.weights", "forest.leaves", "splits.thresholds", "keys.effects", "keys.counts")
_NARROWED_LEVELS = ("cells", "values", "counts", "variances", "centres", "centre_counts")


class ModuleError(ValueError):
    """The file is sound, but the module passed with it does not suit it."""


def narrowed(array: np.ndarray) -> np.ndarray:
    """A large array of floats in half as many bytes, if that loses nothing."""
    if array.dtype not in _NARROWER or array.size < _LEAST_NARROWED:
        return array
    with np.errstate(over="ignore", under="ignore"):
        narrow = array.astype(_NARROWER[array.dtype])
    return narrow if np.array_equal(narrow, array, equal_nan=True) else array


def is_finite(array: np.ndarray) -> bool:
    if array.dtype == np.float16:  # on which NumPy's own test is slow
        return bool(((array.view(np.uint16) & _HALF_EXPONENT) != _HALF_EXPONENT).all())
    return bool(np.isfinite(array).all())


@dataclass(frozen=True)
class Checker:
    arrays: Arrays

    def __call__(self, name: str, dtype: type, *shape: int, endless: bool = False) -> np.ndarray:
        """An array as it is stored, if it has the type and shape that are asked for."""
        array, wanted = self.arrays[name], np.dtype(dtype)
        may_be_narrow = name.endswith(NARROWED) or name in _NARROWED_LEVELS
        if (
            array.dtype not in (wanted, _NARROWER.get(wanted, wanted) if may_be_narrow else wanted)
            or array.shape != shape
        ):
            raise ValueError(f"{name} is {array.dtype} {array.shape}, where {wanted} {shape} belongs")
        if dtype is np.float32 and not endless and not is_finite(array):
            raise ValueError(f"{name} is not finite")
        return array


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Whatever fails on a file's contents means that it is damaged."""
    try:
        yield
    except ModuleError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"the saved model is damaged: {error!r}") from error
