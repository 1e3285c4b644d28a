"""Blocks to named tensors and back. docs/format.md describes them."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.schema import Schema
from ..kernels.torch_ops.cells import INPUTS
from ..kernels.torch_ops.networks import network_size
from ..kernels.torch_ops.trees import Splits
from ..regressions import donors, trees
from ..regressions.block import Block
from ..regressions.features import Features
from ..regressions.keys import keys_of
from ..regressions.mending import TERMS
from ..regressions.partners import MOST_FEATURES
from .arrays import Reader

_ENDLESS = ("credible", "clip", "limits", "thresholds", "most_std", "linear_range", "ends")  # or infinite


def tensors_of(part: Any, prefix: str = "") -> dict[str, Tensor]:
    """Every tensor in a record of records, by its dotted name."""
    if isinstance(part, Tensor):
        return {prefix[:-1]: part}
    each = (tensors_of(getattr(part, name), f"{prefix}{name}.") for name in _field_types(type(part)))
    return {name: tensor for tensors in each for name, tensor in tensors.items()}


def read_features(take: Reader, prefix: str) -> Features:
    return _read(take, Features, prefix, _feature_layouts(len(take.arrays[f"{prefix}column"])), "")


def read_block(take: Reader, prefix: str, schema: Schema) -> Block:
    def length(name: str, axis: int = 0) -> int:
        return take.arrays[prefix + name].shape[axis]

    size, count, nodes = length("is_own"), length("forest.leaves"), length("donors.splits.inputs", 1)
    if not (1 <= size <= MOST_FEATURES and nodes < 2**donors.MOST_DEPTH and (nodes + 1).bit_count() == 1):
        raise ValueError(f"a block has {size} features, and {nodes} nodes in a tree")
    keys, leaves = keys_of(schema, size, take.device), 2**trees.DEPTH
    by_level, donor_trees = (np.float32, *keys.effects.shape), length("donors.counts")
    layouts: dict[str, tuple[Any, ...]] = {
        **{f"features.{name}": layout for name, layout in _feature_layouts(size).items()},
        "": (np.float64, size),  # of any other array
        **dict.fromkeys(("is_own", "is_drawn"), (np.bool_, size)),
        **dict.fromkeys(("turn", "rounding.counts", "donors.firsts"), (np.int64, size)),
        **dict.fromkeys(("normal.covariance", "observed.mean"), (np.float64, size, size)),
        **dict.fromkeys(("normal.rows", "normal.ridge"), (np.float64,)),
        **dict.fromkeys(("keys.columns", "keys.starts"), (np.int64, len(keys.columns))),
        **dict.fromkeys(("keys.effects", "keys.counts"), by_level),
        "keys.variances": (np.float32, *keys.variances.shape),
        "keys.slopes": (np.float32, *keys.slopes.shape),
        "inputs": (np.int64, size, INPUTS),
        "networks.weights": (np.float32, size, network_size(INPUTS)),
        "forest.splits.inputs": (np.uint8, count, leaves - 1),
        "forest.splits.thresholds": (np.float32, count, leaves - 1),
        "forest.leaves": (np.float32, count, leaves),
        "forest.starts": (np.int64, size + 1),
        **dict.fromkeys(("weights.linear_range", "extrapolation.ends"), (np.float64, 2, size)),
        "extrapolation.curvature": (np.float32, size, size),
        "slopes": (np.float32, size, TERMS, 2),
        "donors.splits.inputs": (np.uint8, donor_trees, nodes),
        "donors.splits.thresholds": (np.float32, donor_trees, nodes),
        "donors.counts": (np.int16, donor_trees, nodes + 1),
        "donors.residuals": (np.int8, length("donors.residuals")),
        "rounding.levels": (np.float64, 3, length("rounding.levels", 1)),
    }
    block = _read(take, Block, prefix, layouts, "")
    _check_numbers(block)
    _check_features(block.features, schema)
    _check_places(block)
    if not (block.keys.columns.equal(keys.columns) and block.keys.starts.equal(keys.starts)):
        raise ValueError("a block's keys do not match its columns' categories")
    return block


def _feature_layouts(size: int) -> dict[str, tuple[Any, ...]]:
    return {
        **dict.fromkeys(("column", "level", "base"), (np.int64, size)),
        **dict.fromkeys(("centre", "scale"), (np.float64, size)),
        **dict.fromkeys(("credible", "clip", "limits", "bend"), (np.float64, 2, size)),
        "is_two_valued": (np.bool_, size),
    }


def _field_types(kind: Any) -> dict[str, Any]:
    return (
        {f.name: f.type for f in fields(kind)}
        if is_dataclass(kind)
        else dict.fromkeys(Splits._fields, Tensor)
    )


def _read(take: Reader, kind: Any, prefix: str, layouts: dict[str, tuple[Any, ...]], name: str) -> Any:
    if kind is Tensor:
        return take(prefix + name, *(layouts.get(name) or layouts[""]), endless=name.endswith(_ENDLESS))
    inner = {f"{name}.{field}".lstrip("."): each for field, each in _field_types(kind).items()}
    return kind(*(_read(take, each, prefix, layouts, own) for own, each in inner.items()))


def _check_numbers(block: Block) -> None:
    for name, values in tensors_of(block).items():
        if not (~values.isnan() if name.endswith(_ENDLESS) else values.isfinite()).all():
            raise ValueError(f"a block's {name} is not finite")
    normal = block.normal
    if (block.features.scale <= 0).any() or normal.rows <= 0 or (normal.counts < 0).any():
        raise ValueError("a block has a scale or a count that is out of range")
    if (block.keys.counts < 0).any() or (block.keys.variances < 0).any() or not block.keys.variances[0].all():
        raise ValueError("a block's key has a count or a variance that is out of range")
    if torch.linalg.cholesky_ex(normal.covariance).info:
        raise ValueError("a block's covariance is not positive definite")


def _check_features(features: Features, schema: Schema) -> None:
    classes = [0] * len(schema.numeric) + list(schema.classes)
    columns, levels, bases = (each.tolist() for each in (features.column, features.level, features.base))
    for span in features.spans:
        column, base, size = columns[span.start], bases[span.start], span.stop - span.start
        if not 0 <= column < len(classes) or columns.count(column) != size:
            raise ValueError("a block names no column, or names one twice")
        # Classes that an update added may have no feature.
        wanted = list(range(min(classes[column], size + 1))) if classes[column] else [-1] * (1 + min(size, 2))
        if sorted([*levels[span], base]) != wanted or set(bases[span]) != {base}:
            raise ValueError("a block's features do not match its columns' categories")


def _check_places(block: Block) -> None:
    """The kernels trust them."""
    forest, starts = block.forest, block.forest.starts
    if not ((block.inputs >= 0) & (block.inputs < len(block.features))).all():
        raise ValueError("a block's input names no feature")
    if ((block.donors.firsts < 0) | (block.donors.firsts > len(block.donors.counts) - donors.TREES)).any():
        raise ValueError("a block's feature names no trees")
    if (forest.splits.inputs >= 2 * INPUTS).any() or (block.donors.splits.inputs >= INPUTS).any():
        raise ValueError("a tree splits on no input")
    for what, counts, total in (
        ("trees", starts.diff(prepend=starts.new_zeros(1)), len(forest.leaves)),
        ("donors", block.donors.counts, len(block.donors.residuals)),
        ("levels", block.rounding.counts, block.rounding.levels.shape[1]),
    ):
        if ((counts < 0) | (counts.long() > total)).any() or counts.sum() != total:
            raise ValueError(f"a block counts {what} that it does not have")
