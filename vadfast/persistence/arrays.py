"""Tensors to named arrays and back. The kernels trust shapes, so every one is checked on the way in."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor, nn

from ..data.transform import Transform
from .migrations import Arrays

_TRANSFORM_FIELDS = [field.name for field in fields(Transform)]
_PAIRS = ("reach", "censored", "bounds", "is_natural")  # the transform's [2, columns] fields
_NARROWER = {np.dtype(np.float64): np.float32, np.dtype(np.float32): np.float16}
_LEAST_NARROWED = 1024  # cells


class ModuleError(ValueError):
    """The file is sound, but the module passed with it does not suit it."""


def to_arrays(tensors: dict[str, Tensor], prefix: str = "") -> Arrays:
    return {prefix + name: np.array(value.cpu().numpy(), order="C") for name, value in tensors.items()}


def narrowed(array: np.ndarray) -> np.ndarray:
    """A large array of floats in half as many bytes, if that loses nothing. `Reader` widens it again."""
    if array.dtype not in _NARROWER or array.size < _LEAST_NARROWED:
        return array
    with np.errstate(over="ignore", under="ignore"):
        narrow = array.astype(_NARROWER[array.dtype])
    return narrow if np.array_equal(narrow, array, equal_nan=True) else array


def transform_arrays(transform: Transform) -> Arrays:
    return to_arrays({name: getattr(transform, name) for name in _TRANSFORM_FIELDS}, "transform.")


@dataclass(frozen=True)
class Reader:
    arrays: Arrays
    device: torch.device

    def __call__(self, name: str, dtype: type, *shape: int, endless: bool = False) -> Tensor:
        """An array as a tensor, if it has the type and shape that are asked for."""
        array, wanted = self.arrays[name], np.dtype(dtype)
        if wanted in _NARROWER and array.dtype == _NARROWER[wanted]:
            array = array.astype(wanted)
        if array.dtype != wanted or array.shape != shape:
            raise ValueError(f"{name} is {array.dtype} {array.shape}, where {wanted} {shape} belongs")
        if dtype is np.float32 and not endless and not np.isfinite(array).all():
            raise ValueError(f"{name} is not finite")
        return torch.tensor(array, device=self.device)

    def transform(self, columns: int) -> Transform:
        shapes = {name: (2, columns) if name in _PAIRS else (columns,) for name in _TRANSFORM_FIELDS}
        return Transform(*(self(f"transform.{name}", np.float64, *shape) for name, shape in shapes.items()))

    def module(self, module: nn.Module, prefix: str, argument: str) -> nn.Module:
        """A copy of a user's module, with the saved weights."""
        module, keys = copy.deepcopy(module).float(), [key for key in self.arrays if key.startswith(prefix)]
        try:
            module.load_state_dict({key.removeprefix(prefix): torch.tensor(self.arrays[key]) for key in keys})
        except RuntimeError as error:
            raise ModuleError(
                f"{argument} is not like the one that the model was fitted with: {error}"
            ) from error
        return module


def check_module(name: str, module: object, was_given: bool) -> None:
    """A file needs an instance of a user's module if, and only if, one was given to `fit`."""
    if was_given and module is None:
        raise ModuleError(f"this model was fitted with a {name} of your own; pass an instance as {name}=")
    if not was_given and module is not None:
        raise ModuleError(f"this model has the built-in {name}; leave {name}= out")
    if not isinstance(module, nn.Module | None):
        raise ModuleError(f"{name} must be an instance of torch.nn.Module, not {module!r}")


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Whatever fails on a file's contents means that it is damaged."""
    try:
        yield
    except ModuleError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"the saved model is damaged: {error!r}") from error
