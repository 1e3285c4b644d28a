"""Finds the columns that wrap around: angles, and times of day."""

import math
from dataclasses import replace

import numpy as np

from ..identifiers import words_of
from ..schema import Column
from .codes import head_of

_DAY, HOURS = 86400.0, 24.0
_ANGLE_WORDS = {"angle", "aspect", "azimuth", "bearing", "course", "dir", "direction", "heading", "hue"}
_ANGLE_WORDS |= {"orientation", "phase", "theta", "wd", "wdir", "winddir", "yaw", "deg", "degrees"}
_ANGLE_WORDS |= {"lon", "lng", "longitude", "rad", "radians"}
_SURE_WORDS = {"azimuth", "wdir", "winddir", "direction", "dir", "longitude"}  # even before another word
_HOUR_WORDS = {"hour", "bedtime", "clock"}
_SEAM = 0.1  # of the circle; with less than this between its ends, a column goes on across them
_SECTORS, _LEAST_CELLS = 12, 10


def as_circle(column: Column, cells: np.ndarray) -> Column:
    """The column with its period, if it has the kind "angle" or its observed `cells` wrap around."""
    words, is_asked = words_of(str(column.name)), column.kind == "angle"
    values, counts = np.unique(cells, return_counts=True)
    if column.kind == "date":
        is_time = column.storage.startswith(("time32", "time64"))
        return replace(column, period=_DAY) if is_time and _wraps(values, _DAY) else column
    if not len(values):
        return replace(column, period=360.0) if is_asked else column
    period, is_named = (
        360.0,
        bool(_ANGLE_WORDS.intersection(head_of(words)) or _SURE_WORDS.intersection(words)),
    )
    is_hour = _HOUR_WORDS.intersection(words) or head_of(words) == ["hr"]
    if is_hour and "per" not in words and 0 <= values[0] <= values[-1] <= 24:
        period, is_named = HOURS, True
    elif np.abs(values).max() <= math.tau + 0.01 and (values % 1).any() and _wraps(values, math.tau):
        period = math.tau
    origin = -period / 2 if values[0] < 0 else 0.0
    fits = origin - 0.01 <= values[0] and values[-1] <= origin + period + 0.01
    if not is_asked:
        is_likely = is_named or (period == 360 and origin == 0 and _gathers_at_ends(cells))
        # Weather stations write 360 for north, and 0 for a calm, which is no direction.
        has_calms = values[-1] - values[0] == period and counts[0] > 2 * counts[1:].max(initial=0)
        if not (fits and is_likely and _wraps(values, period)) or has_calms:
            return column
    step = float(np.gcd.reduce(np.append(values, period).astype(np.int64))) if not (values % 1).any() else 0.0
    if step and values[0] > origin and values[-1] == origin + period:  # as where north is 360, and never 0
        origin += step
    return replace(column, kind="angle", codes=(), period=period, origin=origin, step=min(step, period / 4))


def _wraps(values: np.ndarray, period: float) -> bool:
    """Whether sorted values lie on both sides of the seam, or cover the whole circle."""
    if len(values) < 4:
        return False
    return bool(values[0] + period - values[-1] <= max(_SEAM * period, np.diff(values).max()))


def _gathers_at_ends(cells: np.ndarray) -> bool:
    """As degrees around north do, and hardly anything else."""
    counts = np.histogram(cells, _SECTORS, (0, 360))[0]
    is_common = min(counts[0], counts[-1]) >= max(_LEAST_CELLS, 2 * counts[2:-2].mean())
    return bool(is_common and min(len(np.unique(cells[side])) for side in (cells < 30, cells > 330)) >= 3)
