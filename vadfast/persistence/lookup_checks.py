"""Checks that a group-by's arrays are such as `fit` could make."""

from typing import Any

import numpy as np

from ..data.schema import Schema
from ..lookups.levels import GRADES, hash_sources
from .arrays import Checker, is_finite
from .migrations import Arrays

_SIGNED = ("classes", "slopes", "cells", "values", "centres")
_SIGN_BIT = 0x8000  # of a half, whose comparisons NumPy does slowly


def check_lookup(lookup: Arrays, schema: Schema) -> None:
    sources, targets, inputs, varying, levels = (
        len(lookup[name]) for name in ("sources", "targets", "inputs", "varying", "cells")
    )
    layouts: dict[str, tuple[Any, ...]] = {
        "sources": (np.int64, sources),
        "targets": (np.int64, targets),
        "is_class": (np.bool_, targets),
        "units": (np.float64, targets),
        **dict.fromkeys(("inputs", "classes"), (np.int64, inputs)),
        "limits": (np.float64, inputs),
        "slopes": (np.float64, targets, inputs),
        "varying": (np.int64, varying),
        "source_is_class": (np.bool_, sources),
        "source_units": (np.float64, sources),
        "cells": (np.float64, levels, sources),
        "values": (np.float64, levels, targets),
        **dict.fromkeys(("counts", "variances"), (np.float32, levels, targets)),
        "centres": (np.float64, levels, inputs),
        "centre_counts": (np.float32, levels, inputs),
        "is_exact": (np.bool_, targets, GRADES),
        "odds": (np.float64, targets + sources, GRADES),
    }
    for name, layout in layouts.items():
        array = Checker(lookup)(name, *layout, endless=True)
        if np.isinf(array).any() if name == "centres" else not is_finite(array):
            raise ValueError(f"a group-by's {name} are not finite")
        is_negative = array.view(np.uint16) > _SIGN_BIT if array.dtype == np.float16 else array < 0
        if name not in _SIGNED and is_negative.any():
            raise ValueError(f"a group-by's {name} are negative")
    _check_places(lookup, schema)


def _check_places(lookup: Arrays, schema: Schema) -> None:
    classes = np.array([len(column.categories) for column in schema.row_columns])
    if any((lookup[name] >= len(classes)).any() for name in ("sources", "targets", "inputs", "varying")):
        raise ValueError("a group-by names no column")
    cells = lookup["cells"].astype(np.float64)
    hashes = hash_sources(cells, np.arange(cells.shape[1]))[1]
    if not len(hashes) or (hashes[1:] <= hashes[:-1]).any():
        raise ValueError("a group-by has no levels, or has them out of order")
    if not (len(lookup["targets"]) and lookup["units"].all() and lookup["source_units"].all()):
        raise ValueError("a group-by has no target, or a unit of 0")
    for columns, flags, values in (
        ("targets", "is_class", "values"),
        ("sources", "source_is_class", "cells"),
    ):
        own, is_class = classes[lookup[columns]], lookup[flags]
        if ((own > 0) != is_class).any() or lookup["slopes"][lookup["is_class"]].any():
            raise ValueError("a group-by takes a number for a class, or a class for a number")
        codes = lookup[values][:, is_class]
        if (codes != codes.round().clip(0, own[is_class] - 1)).any():
            raise ValueError("a group-by names no class")
