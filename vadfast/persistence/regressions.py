"""Blocks to named tensors and back. docs/format.md describes them."""

from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.torch_ops.trees import Splits
from ..regressions.block import Block
from .migrations import Arrays
from .tensors import to_tensor


def tensors_of(part: Any, prefix: str = "") -> dict[str, Tensor]:
    """Every tensor in a record of records, by its dotted name."""
    if isinstance(part, Tensor):
        return {prefix[:-1]: part}
    each = (tensors_of(getattr(part, name), f"{prefix}{name}.") for name in _field_types(type(part)))
    return {name: tensor for tensors in each for name, tensor in tensors.items()}


def read_block(arrays: Arrays, device: torch.device) -> Block:
    def read(kind: Any, prefix: str) -> Any:
        if kind is Tensor:
            return to_tensor(arrays[prefix[:-1]], device)
        return kind(*(read(each, f"{prefix}{name}.") for name, each in _field_types(kind).items()))

    return read(Block, "")


def _field_types(kind: Any) -> dict[str, Any]:
    return (
        {f.name: f.type for f in fields(kind)}
        if is_dataclass(kind)
        else dict.fromkeys(Splits._fields, Tensor)
    )
