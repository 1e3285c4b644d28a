"""NumPy arrays and torch tensors alike, without importing torch. Whoever has a tensor has done that."""

import sys
from types import ModuleType
from typing import Any

import numpy as np

Array = Any  # a NumPy array, or a tensor if X is one


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def library_of(array: Array) -> ModuleType:
    """For the functions that have one name and meaning in both."""
    return sys.modules["torch"] if is_tensor(array) else np


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def placed_as(values: Array, other: Array) -> Array:
    """In the `other`'s library, and on its device."""
    if is_tensor(other):
        return library_of(other).as_tensor(values, device=other.device)
    return to_numpy(values)


def copy_as(array: Array, dtype: str) -> Array:
    """Contiguous, in its own library."""
    if not is_tensor(array):
        return np.array(array, dtype, order="C")
    torch = library_of(array)
    return array.to(getattr(torch, dtype), copy=True, memory_format=torch.contiguous_format)
