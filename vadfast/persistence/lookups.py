"""Group-bys to named arrays and back. docs/format.md describes them."""

from dataclasses import fields
from typing import Any

import numpy as np

from ..data.schema import Schema
from ..lookups.levels import Design, Levels, hash_sources
from ..lookups.lookup import GRADES, Lookup
from .arrays import Reader, narrowed
from .migrations import Arrays

_LEVELS = [name for name in Levels._fields if name not in ("hashes", "rows", "offsets", "distinct")]


def lookup_arrays(lookup: Lookup, prefix: str) -> Arrays:
    arrays = {field.name: getattr(lookup.design, field.name) for field in fields(Design)}
    arrays |= {name: narrowed(getattr(lookup.levels, name)) for name in _LEVELS}
    arrays |= {"is_exact": lookup.is_exact, "odds": lookup.odds}
    return {prefix + name: np.array(array, order="C") for name, array in arrays.items()}


def read_lookup(take: Reader, prefix: str, schema: Schema) -> Lookup:
    sources, targets, inputs, varying, levels = (
        take.arrays[prefix + name].shape[-1] for name in ("sources", "targets", "inputs", "varying", "cells")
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
        "cells": (np.float64, sources, levels),
        "values": (np.float64, targets, levels),
        **dict.fromkeys(("counts", "variances"), (np.float32, targets, levels)),
        "centres": (np.float64, inputs, levels),
        "centre_counts": (np.float32, inputs, levels),
        "is_exact": (np.bool_, targets, GRADES),
        "odds": (np.float64, targets + sources, GRADES),
    }
    found = {name: take(prefix + name, *layout).cpu().numpy() for name, layout in layouts.items()}
    for name, array in found.items():
        if not (~np.isinf(array) if name == "centres" else np.isfinite(array)).all():
            raise ValueError(f"a group-by's {name} are not finite")
        if name not in ("classes", "slopes", "cells", "values", "centres") and (array < 0).any():
            raise ValueError(f"a group-by's {name} are negative")
    design = Design(*(found[field.name] for field in fields(Design)))
    hashes = hash_sources(found["cells"].T, np.arange(sources))[1]
    table = Levels(
        hashes,
        distinct=None,
        rows=np.full(levels, np.inf),
        offsets=np.broadcast_to(0.0, (targets, levels)),
        **{name: found[name] for name in _LEVELS},
    )
    _check_places(design, table, schema)
    return Lookup(design, table, found["is_exact"], found["odds"])


def _check_places(design: Design, levels: Levels, schema: Schema) -> None:
    classes = np.array([len(schema.columns[place].categories) for place in schema.modelled])
    if (
        np.concatenate([design.sources, design.targets, design.inputs, design.varying]) >= len(classes)
    ).any():
        raise ValueError("a group-by names no column")
    if not len(levels.hashes) or (levels.hashes[1:] <= levels.hashes[:-1]).any():
        raise ValueError("a group-by has no levels, or has them out of order")
    if not (len(design.targets) and design.units.all() and design.source_units.all()):
        raise ValueError("a group-by has no target, or a unit of 0")
    own, is_class = classes[design.columns], np.append(design.is_class, design.source_is_class)
    if ((own > 0) != is_class).any() or design.slopes[design.is_class].any():
        raise ValueError("a group-by takes a number for a class, or a class for a number")
    codes = np.concatenate([levels.values, levels.cells])[is_class]
    if (codes != codes.round().clip(0, own[is_class, None] - 1)).any():
        raise ValueError("a group-by names no class")
