"""The bounds that a column's own cells suggest."""

import math
from collections.abc import Mapping

import numpy as np

from ..identifiers import words_of
from ..schema import Schema
from .codes import head_of

MOST_LEVELS, _CELLS_PER_LEVEL = 12, 10  # of a scale of whole numbers
_CEILINGS = (1, 4, 5, 7, 10, 100, 255, 360)
_SHARES = (1, 100)  # the ceilings of a column that is named as a share
_SHARE_WORDS = {"percent", "percentage", "percentile", "pct", "perc", "proportion", "fraction", "frac"}
_SHARE_WORDS |= {"prob", "probability", "humidity"}
_SHARE_HEADS = {"share", "prop"}  # since share_price and prop_value are amounts
_CHANGE_WORDS = {"change", "growth", "return", "increase", "gain", "diff"}
_LEAST_EVIDENCE = 8  # cells that would lie beyond the greatest, were there no ceiling
_NEAR_CELLS, _NEAR_SHARE = 10, 0.04  # a ceiling is no further from the greatest cell than so many cells are
_LEAST_SHARED, _MOSTLY, _NEARLY = 8, 0.9, 0.98


def natural_bounds(
    lowest: np.ndarray, highest: np.ndarray, samples: Mapping[int, np.ndarray], schema: Schema, finds: bool
) -> np.ndarray:
    """[2, columns]. A column that is never negative stays so, and a scale such as 1 to 5 keeps its ends.

    If it `finds` rules, so do shares, percentages and pixels.
    """
    bounds = np.stack([np.where(lowest >= 0, 0.0, -np.inf), np.full_like(highest, np.inf)])
    bounds[0, [index + half for index in schema.cosines for half in (0, 1)]] = -np.inf
    amounts = [c for c in samples if schema.column_at(c).kind in ("number", "integer")]
    for c in amounts:
        column, values, low, high = schema.column_at(c), np.sort(samples[c]), lowest[c], highest[c]
        is_short = high < low + min(MOST_LEVELS, len(values) / _CELLS_PER_LEVEL)  # with each value seen often
        if column.kind == "integer" and is_short:
            bounds[:, c] = low, high
        elif finds and low >= -1 and len(values) and (ceiling := _ceiling(values, high, str(column.name))):
            floor = 1 if low >= 1 and _ends_at(-values[::-1], -1) else 0
            bounds[:, c] = -1 if low < 0 else floor, ceiling
    for ceiling in _CEILINGS if finds else ():
        within = [c for c in amounts if lowest[c] >= 0 and highest[c] <= ceiling]
        # Pixels share a scale, although many a single one never comes near its end.
        if len(within) >= max(_LEAST_SHARED, _MOSTLY * len(amounts)):
            if (highest[within] >= _NEARLY * ceiling).sum() >= _LEAST_SHARED:
                bounds[1, within] = np.minimum(bounds[1, within], ceiling)
            break
    return bounds


def _ceiling(values: np.ndarray, highest: float, name: str) -> float | None:
    """Of sorted values."""
    words = {*words_of(name)} | ({"percent"} if "%" in name else set())
    is_share = words & _SHARE_WORDS or _SHARE_HEADS.intersection(head_of(words_of(name)))
    if is_share and not words & _CHANGE_WORDS and values[0] >= 0:
        return next((each for each in _SHARES if each / 2 < highest <= each), None)
    ceiling = next((each for each in _CEILINGS if highest <= each), None)
    if not ceiling or (values[0] < 0 and (ceiling > 1 or not _ends_at(-values[::-1], 1))):
        return None
    return ceiling if _ends_at(values, ceiling) else None


def _ends_at(values: np.ndarray, ceiling: float) -> bool:
    """Whether sorted values come up to the ceiling, and then stop where a normal tail would go on."""
    near = max(_NEAR_CELLS, int(_NEAR_SHARE * len(values)))
    if len(values) <= 2 * near or ceiling - values[-1] > values[-1] - values[-near]:
        return False
    # Where the greatest value begins, and where the one before it does.
    first_last = values.searchsorted(values[-1])
    first_before = values.searchsorted(values[first_last - 1])
    if not first_last or not first_before:  # two values are point masses
        return False
    edge = values[-1] + (values[-1] - values[first_before]) / 2
    # On a coarse scale, the last two steps say how many cells a further one would have.
    last, before = len(values) - first_last, first_last - first_before
    if last * min(last / before, 1) / 2 >= _LEAST_EVIDENCE:
        return True
    normal = len(values) * math.erfc((edge - values.mean()) / values.std() / math.sqrt(2)) / 2
    return bool(normal >= _LEAST_EVIDENCE)
