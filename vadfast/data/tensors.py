"""A table's rows as tensors, for training and whatever else runs in torch."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .memory import is_roomy, mapped_zeros
from .table import Chunks, Table

CPU = torch.device("cpu")
TensorChunks = Iterator[tuple[slice, Tensor]]


def read_tensor(table: Table, rows: slice | np.ndarray, columns: slice = slice(None)) -> Tensor:
    """As `Table.read`."""
    return torch.as_tensor(table.read(rows, columns), device=table.device)


def as_tensors(chunks: Chunks) -> TensorChunks:
    for rows, values in chunks:
        yield rows, torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def large_zeros(
    shape: tuple[int, ...], device: torch.device | str, dtype: type = np.float32, on_disk: bool = False
) -> Tensor:
    """On the CPU, a tensor that would crowd memory is mapped from a temporary file."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if torch.device(device) != CPU:
        return torch.zeros(shape, dtype=getattr(torch, np.dtype(dtype).name), device=device)
    if not nbytes or (not on_disk and is_roomy(nbytes)):
        # NumPy asks the system for huge pages, which spares a page walk for each gathered row.
        return torch.from_numpy(np.zeros(shape, dtype))
    return torch.from_numpy(mapped_zeros(shape, dtype))
