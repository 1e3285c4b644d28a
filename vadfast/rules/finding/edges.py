"""Where a threshold lies, which the rows show only to be between two neighbouring values."""

import math

import numpy as np

from ...data.schema import Column
from ..operations import above, below

_CLEARLY = 5  # gaps to a unit; a multiple of that is seldom in the gap by chance


def edge_between(lower: float, upper: float, column: Column) -> tuple[float, float]:
    """The greatest value that the lower side may have, and the least that the upper side may.

    A round number in the gap is taken for the threshold. Otherwise the sides overlap, so that neither claims
    more than was seen. Their ends are rounded outwards, and so give no cell away.
    """
    if math.isinf(lower) or math.isinf(upper):
        return (lower, lower) if math.isinf(lower) else (upper, upper)
    for unit, threshold in _round_numbers(upper, upper - lower, column):
        if unit >= _CLEARLY * (upper - lower) and lower <= threshold:
            return (threshold, above(threshold)) if threshold == lower else (below(threshold), threshold)
    digits = -math.floor(math.log10(upper - lower) + 1e-9)
    return below(-_rounded_down(-upper, digits)), above(_rounded_down(lower, digits))


def _round_numbers(upper: float, gap: float, column: Column) -> list[tuple[float, float]]:
    """Some units, longest first, each with its last multiple up to `upper`."""
    if column.storage.startswith(("date", "timestamp")):
        moment, lengths = np.datetime64(int(upper), "s"), {"Y": 365 * 86400, "M": 30 * 86400, "D": 86400}
        return [
            (length, moment.astype(f"M8[{unit}]").astype("M8[s]").astype(float))
            for unit, length in lengths.items()
        ]
    digits = -math.ceil(math.log10(_CLEARLY * gap))
    return [(math.inf, 0.0)] * bool(upper >= 0) + [(10.0**-digits, _rounded_down(upper, digits))]


def _rounded_down(value: float, digits: int) -> float:
    nearest = round(value, digits)
    return float(nearest if nearest <= value else round(nearest - 10.0**-digits, digits))
