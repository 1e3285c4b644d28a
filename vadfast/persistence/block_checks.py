"""Checks that a block's arrays are such as `fit` could make."""

import itertools
from typing import Any

import numpy as np

from ..data.schema import Schema
from .arrays import Checker
from .migrations import Arrays

# The format fixes these sizes.
_INPUTS, _NETWORK, _TERMS, _LEAVES, _DONOR_TREES, _MOST_DONOR_LEAVES = 16, 2178, 33, 64, 4, 256
_MOST_CLASSES, _MOST_FEATURES = 64, 768
_ENDLESS = ("credible", "clip", "limits", "thresholds", "most_std", "linear_range", "ends")  # or infinite
_WEIGHTS = (
    "shrinkage",
    "network",
    "trees",
    "latent",
    "latent_draws",
    "cells",
    "usual_std",
    "exact_std",
    "most_std",
)
_BY_FEATURE = ("normal.mean", "normal.counts", "observed.variance", "donors.spread")

Layouts = dict[str, tuple[Any, ...]]  # by name, the type and then the shape


def feature_layouts(size: int) -> Layouts:
    return {
        **dict.fromkeys(("column", "level", "base"), (np.int64, size)),
        **dict.fromkeys(("centre", "scale"), (np.float64, size)),
        **dict.fromkeys(("credible", "clip", "limits", "bend"), (np.float64, 2, size)),
        "is_two_valued": (np.bool_, size),
    }


def check_block(block: Arrays, schema: Schema) -> None:
    size, nodes = len(block["is_own"]), block["donors.splits.inputs"].shape[1]
    if not (1 <= size <= _MOST_FEATURES and nodes < _MOST_DONOR_LEAVES and (nodes + 1).bit_count() == 1):
        raise ValueError(f"a block has {size} features, and {nodes} nodes in a tree")
    counts = [len(column.categories) for column in schema.row_columns]
    keys = [each for each, count in enumerate(counts) if count > _MOST_CLASSES or each in schema.keys]
    keys.sort(key=counts.__getitem__)
    ends = np.cumsum([0, *(1 + counts[key] for key in keys)]).tolist()
    for name, layout in _layouts(block, len(keys), ends[-1]).items():
        values = Checker(block)(name, *layout, endless=True)
        if (
            values.dtype.kind == "f"
            and not (~np.isnan(values) if name.endswith(_ENDLESS) else np.isfinite(values)).all()
        ):
            raise ValueError(f"a block's {name} is not finite")
    _check_numbers(block)
    _check_features(block, schema)
    _check_places(block)
    if (block["keys.columns"].tolist(), block["keys.starts"].tolist()) != (keys, ends[:-1]):
        raise ValueError("a block's keys do not match its columns' categories")


def _layouts(block: Arrays, keys: int, levels: int) -> Layouts:
    size, trees = len(block["is_own"]), len(block["forest.leaves"])
    donor_trees, nodes = len(block["donors.counts"]), block["donors.splits.inputs"].shape[1]
    return {
        **{f"features.{name}": layout for name, layout in feature_layouts(size).items()},
        **dict.fromkeys((*_BY_FEATURE, *(f"weights.{name}" for name in _WEIGHTS)), (np.float64, size)),
        **dict.fromkeys(("is_own", "is_drawn"), (np.bool_, size)),
        **dict.fromkeys(("turn", "rounding.counts", "donors.firsts"), (np.int64, size)),
        **dict.fromkeys(("normal.covariance", "observed.mean"), (np.float64, size, size)),
        **dict.fromkeys(("normal.rows", "normal.ridge"), (np.float64,)),
        **dict.fromkeys(("keys.columns", "keys.starts"), (np.int64, keys)),
        **dict.fromkeys(("keys.means", "keys.effects", "keys.counts"), (np.float32, levels, size)),
        "keys.variances": (np.float32, 3, size, keys),
        "keys.slopes": (np.float32, keys, size, 2 * _INPUTS),
        "inputs": (np.int64, size, _INPUTS),
        "networks.weights": (np.float32, size, _NETWORK),
        "forest.splits.inputs": (np.uint8, trees, _LEAVES - 1),
        "forest.splits.thresholds": (np.float32, trees, _LEAVES - 1),
        "forest.leaves": (np.float32, trees, _LEAVES),
        "forest.starts": (np.int64, size + 1),
        **dict.fromkeys(("weights.linear_range", "extrapolation.ends"), (np.float64, 2, size)),
        "extrapolation.curvature": (np.float32, size, size),
        "slopes": (np.float32, size, _TERMS, 2),
        "donors.splits.inputs": (np.uint8, donor_trees, nodes),
        "donors.splits.thresholds": (np.float32, donor_trees, nodes),
        "donors.counts": (np.int16, donor_trees, nodes + 1),
        "donors.residuals": (np.int8, len(block["donors.residuals"])),
        "rounding.levels": (np.float64, 3, block["rounding.levels"].shape[1]),
    }


def _check_numbers(block: Arrays) -> None:
    if (
        (block["features.scale"] <= 0).any()
        or block["normal.rows"] <= 0
        or (block["normal.counts"] < 0).any()
    ):
        raise ValueError("a block has a scale or a count that is out of range")
    variances = block["keys.variances"]
    if (block["keys.counts"] < 0).any() or (variances < 0).any() or not variances[0].all():
        raise ValueError("a block's key has a count or a variance that is out of range")
    try:
        np.linalg.cholesky(block["normal.covariance"])
    except np.linalg.LinAlgError:
        raise ValueError("a block's covariance is not positive definite") from None


def _check_features(block: Arrays, schema: Schema) -> None:
    classes = [0] * len(schema.numeric) + list(schema.classes)
    names = ("features.column", "features.level", "features.base", "is_own", "turn")
    features, seen = zip(*(block[name].tolist() for name in names), strict=True), set()
    for column, span in itertools.groupby(features, lambda feature: feature[0]):
        _, levels, *shared = zip(*span, strict=True)
        if not 0 <= column < len(classes) or column in seen:
            raise ValueError("a block names no column, or names one twice")
        seen.add(column)
        # Classes that an update added may have no feature.
        size = len(levels)
        wanted = list(range(min(classes[column], size + 1))) if classes[column] else [-1] * (1 + min(size, 2))
        if sorted([*levels, shared[0][0]]) != wanted or any(len({*each}) > 1 for each in shared):
            raise ValueError("a block's features do not match its columns' categories")
    if (block["features.is_two_valued"] & (block["features.level"] >= 0)).any():
        raise ValueError("a block's features do not match its columns' categories")


def _check_places(block: Arrays) -> None:
    firsts, donor_trees = block["donors.firsts"], len(block["donors.counts"])
    if not ((block["inputs"] >= 0) & (block["inputs"] < len(firsts))).all():
        raise ValueError("a block's input names no feature")
    if ((firsts < 0) | (firsts > donor_trees - _DONOR_TREES)).any():
        raise ValueError("a block's feature names no trees")
    if (block["forest.splits.inputs"] >= 2 * _INPUTS).any() or (
        block["donors.splits.inputs"] >= _INPUTS
    ).any():
        raise ValueError("a tree splits on no input")
    for what, counts, total in (
        ("trees", np.diff(block["forest.starts"], prepend=0), len(block["forest.leaves"])),
        ("donors", block["donors.counts"].astype(np.int64), len(block["donors.residuals"])),
        ("levels", block["rounding.counts"], block["rounding.levels"].shape[1]),
    ):
        if ((counts < 0) | (counts > total)).any() or counts.sum() != total:
            raise ValueError(f"a block counts {what} that it does not have")
