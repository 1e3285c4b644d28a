"""An estimator's options and classes as JSON values, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from .interface import Model


def to_json(value: Any) -> Any:
    """Containers are tagged, so that tuples and integer keys survive. A module or a model is only marked."""
    if isinstance(value, Mapping):
        return {"dict": [[to_json(key), to_json(each)] for key, each in value.items()]}
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": [to_json(each) for each in value]}
    if isinstance(value, np.ndarray):
        plain = value.astype(np.int64) if value.dtype.kind in "mM" else value
        return {"array": [value.dtype.str, to_json(plain.tolist())]}
    if isinstance(value, nn.Module | Model):
        return {"given": None}
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, str | int | float | None) else str(value)


def from_json(value: Any, given: object = None) -> Any:
    """`given` takes the place of a module or a model."""
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "dict":
        return {from_json(key): from_json(each, given) for key, each in content}
    if kind == "array":
        name, values = content
        if (dtype := np.dtype(name)).kind not in "biufmMOU":
            raise ValueError(f"an array has the type {name!r}")
        # A text type's width could ask for any amount of memory, so the text itself sets it.
        return np.array(from_json(values), str if dtype.kind == "U" else dtype)
    if kind == "given":
        return given
    return {"tuple": tuple, "list": list}[kind](from_json(each) for each in content)
