"""Blocks to named tensors and back. docs/format.md describes them."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.schema import Schema
from ..kernels.torch_ops.networks import network_size
from ..regressions.block import Block
from ..regressions.features import MOST_FEATURES
from ..regressions.residuals import MOST_DONORS
from .arrays import Reader

_RANGES = ("features.credible", "features.clip", "features.limits")


def block_tensors(block: Block) -> dict[str, Tensor]:
    parts = {part.name: getattr(block, part.name) for part in fields(Block)}
    return {f"{name}.{f.name}": getattr(part, f.name) for name, part in parts.items() for f in fields(part)}


def stored_tensors(block: Block) -> dict[str, Tensor]:
    """The pools' donors are stored one pool after another, without their padding."""
    tensors, residuals = block_tensors(block), block.residuals
    donors = tensors.pop("residuals.donors").transpose(0, 1)[
        :, _are_donors(residuals.counts, residuals.donors.shape[2])
    ]
    return tensors | {"residuals.predictions": donors[:2], "residuals.values": donors[2]}


def _are_donors(counts: Tensor, most: int) -> Tensor:
    return torch.arange(most, device=counts.device) < counts[:, None]


def _padded_donors(take: Reader, prefix: str, pools: int, most: int) -> Tensor:
    if not 1 <= most <= MOST_DONORS:
        raise ValueError(f"a block has {most} donors in a pool")
    real = _are_donors(take(f"{prefix}residuals.counts", np.int64, pools), most)
    count, donors = int(real.sum()), torch.zeros(pools, 3, most, dtype=torch.float64, device=real.device)
    donors.transpose(0, 1)[:2, real] = take(f"{prefix}residuals.predictions", np.float64, 2, count)
    donors[:, 2][real] = take(f"{prefix}residuals.values", np.float64, count)
    return donors


def block_sizes(block: Block) -> dict[str, int]:
    return {
        "features": len(block.features),
        "inputs": block.networks.inputs.shape[1],
        "pools": len(block.residuals.donors),
        "donors": block.residuals.donors.shape[2],
        "neighbours": len(block.neighbours.x),
    }


def read_block(take: Reader, prefix: str, sizes: dict[str, int], schema: Schema) -> Block:
    size, inputs, rows = sizes["features"], sizes["inputs"], sizes["neighbours"]
    if not (1 <= size <= MOST_FEATURES and inputs >= 1 and sizes["pools"] <= 2 * size):
        raise ValueError(f"a block has {size} features, {inputs} inputs and {sizes['pools']} pools")
    # Any other array is float64 [features].
    layouts: dict[str, tuple[Any, ...]] = {
        **dict.fromkeys(("features.column", "features.level", "features.base"), (np.int64, size)),
        **dict.fromkeys(("residuals.counts", "residuals.ties"), (np.int64, sizes["pools"])),
        **dict.fromkeys((*_RANGES, "choices.linear_range"), (np.float64, 2, size)),
        **dict.fromkeys(("normal.covariance", "observed.mean"), (np.float64, size, size)),
        **dict.fromkeys(
            ("normal.rows", "normal.ridge", "choices.ridge", "neighbours.threshold"), (np.float64,)
        ),
        "networks.inputs": (np.int64, size, inputs),
        "networks.weights": (np.float32, size, network_size(inputs)),
        "neighbours.x": (np.float64, rows, size),
        "neighbours.hashes": (np.int32, rows),
    }

    def read(name: str) -> Tensor:
        if name == "residuals.donors":
            return _padded_donors(take, prefix, sizes["pools"], sizes["donors"])
        return take(prefix + name, *layouts.get(name, (np.float64, size)))

    def part(name: str, kind: Any) -> Any:
        return kind(*(read(f"{name}.{field.name}") for field in fields(kind)))

    block = Block(*(part(field.name, field.type) for field in fields(Block)))
    _check_numbers(block)
    _check_places(block, schema)
    return block


def _check_numbers(block: Block) -> None:
    for name, values in block_tensors(block).items():
        allowed = values.isfinite()
        if name in _RANGES:
            allowed |= values.isinf()
        if not (allowed | (values.isnan() & (name == "neighbours.x"))).all():
            raise ValueError(f"a block's {name} is not finite")
    normal = block.normal
    empty = (block.features.scale <= 0).any() or normal.rows <= 0
    if empty or (normal.counts < 0).any() or block.choices.ridge < 0:
        raise ValueError("a block has a scale, count or ridge that is out of range")
    if torch.linalg.cholesky_ex(block.normal.covariance).info:
        raise ValueError("a block's covariance is not positive definite")


def _check_places(block: Block, schema: Schema) -> None:
    features, residuals = block.features, block.residuals
    classes = [0] * len(schema.numeric) + list(schema.classes)
    columns, levels, bases = (each.tolist() for each in (features.column, features.level, features.base))
    for span in features.spans:
        column, base = columns[span.start], bases[span.start]
        if not 0 <= column < len(classes) or columns.count(column) != span.stop - span.start:
            raise ValueError("a block names no column, or names one twice")
        wanted = list(range(classes[column])) if classes[column] else [-1, -1]
        if sorted([*levels[span], base]) != wanted or set(bases[span]) != {base}:
            raise ValueError("a block's features do not match its columns' categories")
    inputs, counts = block.networks.inputs, residuals.counts
    if not ((inputs >= 0) & (inputs < len(features))).all():
        raise ValueError("a network's input names no feature")
    pools = len(features) + residuals.split.count_nonzero()
    if pools != len(counts) or not ((counts >= 1) & (counts <= residuals.donors.shape[2])).all():
        raise ValueError("a block counts donors that it does not have")
