"""Group-bys to named arrays and back. There, a level's numbers lie together, as the engine reads them."""

from dataclasses import fields

import numpy as np

from ..lookups.levels import Design, Levels, hash_sources
from ..lookups.lookup import Lookup
from .arrays import narrowed
from .migrations import Arrays

_LEVELS = {
    **dict.fromkeys(("cells", "values", "centres"), np.float64),
    **dict.fromkeys(("counts", "variances", "centre_counts"), np.float32),
}


def lookup_arrays(lookup: Lookup, prefix: str) -> Arrays:
    arrays = {field.name: getattr(lookup.design, field.name) for field in fields(Design)}
    arrays |= {name: narrowed(getattr(lookup.levels, name)).T for name in _LEVELS}
    arrays |= {"is_exact": lookup.is_exact, "odds": lookup.odds}
    return {prefix + name: np.array(array, order="C") for name, array in arrays.items()}


def read_lookup(arrays: Arrays) -> Lookup:
    found = {name: np.array(arrays[name].T, dtype, order="C") for name, dtype in _LEVELS.items()}
    hashes = hash_sources(found["cells"].T, np.arange(len(found["cells"])))[1]
    offsets = np.broadcast_to(0.0, found["values"].shape)
    levels = Levels(hashes, distinct=None, rows=np.full(len(hashes), np.inf), offsets=offsets, **found)
    design = Design(*(arrays[field.name] for field in fields(Design)))
    return Lookup(design, levels, arrays["is_exact"], arrays["odds"])
