"""Tensors and modules to named arrays and back."""

import copy
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor, nn

from ..data.host_transform import PAIRS
from ..data.transform import Transform
from .arrays import Checker, ModuleError
from .migrations import Arrays

_TRANSFORM_FIELDS = [field.name for field in fields(Transform)]


def to_arrays(tensors: dict[str, Tensor], prefix: str = "") -> Arrays:
    return {prefix + name: np.array(value.cpu().numpy(), order="C") for name, value in tensors.items()}


def to_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy. Halves are widened again."""
    return torch.tensor(array, dtype=torch.float32 if array.dtype == np.float16 else None, device=device)


def transform_arrays(transform: Transform) -> Arrays:
    return to_arrays({name: getattr(transform, name) for name in _TRANSFORM_FIELDS}, "transform.")


@dataclass(frozen=True)
class Reader:
    arrays: Arrays
    device: torch.device

    def __call__(self, name: str, dtype: type, *shape: int, endless: bool = False) -> Tensor:
        """As `Checker`."""
        return to_tensor(Checker(self.arrays)(name, dtype, *shape, endless=endless), self.device)

    def transform(self, columns: int) -> Transform:
        shapes = {name: (2, columns) if name in PAIRS else (columns,) for name in _TRANSFORM_FIELDS}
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
