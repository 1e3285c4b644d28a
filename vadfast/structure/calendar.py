"""The trend in time, and its hour, weekday and season as harmonics."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_DAY = 86400.0
_YEAR = 365.2425 * _DAY
_SATURDAY = 2  # 1 January 1970 was a Thursday
SIZES = {"day": 8, "week": 6, "year": 4, "weekend": 8}  # the last is the day's cycle again, on weekends
_ROWS_PER_TERM = 10
LINE = 2  # terms: the intercept and the trend
_REACH = 3.0  # the trend levels off one whole period beyond either end


def cycles_in(times: np.ndarray) -> tuple[str, ...]:
    """Those that these times, in seconds, repeat often enough to show."""
    times = times[np.isfinite(times)]
    span = np.ptp(times) if len(times) else 0
    day = span >= 3 * _DAY and len(np.unique(times % _DAY)) > 1
    week = span >= 21 * _DAY and len(np.unique(times // _DAY % 7)) > 1
    found = {"day": day, "week": week, "year": span >= 0.95 * _YEAR, "weekend": day and week}
    cycles = [name for name in SIZES if found[name]]
    room = np.cumsum([SIZES[name] for name in cycles]) * _ROWS_PER_TERM <= len(times)
    return tuple(name for name, fits in zip(cycles, room, strict=True) if fits)


def period_of(times: np.ndarray) -> Tensor:
    """[2] the first and the last."""
    times = times[np.isfinite(times)]
    return torch.from_numpy(np.array([times.min(), times.max()]) if len(times) else np.zeros(2))


def terms_of(times: np.ndarray, cycles: Sequence[str], period: Tensor) -> Tensor:
    """[rows, terms] an intercept, then the trend and the harmonics, which are 0 for a row with no time."""
    first, last = period.tolist()
    trend = (2 * (times - first) / (last - first) - 1).clip(-_REACH, _REACH) if first < last else 0 * times
    weekday, columns = times // _DAY % 7, [np.ones((len(times), 1)), trend[:, None]]
    for name in cycles:
        turns = weekday / 7 if name == "week" else times / (_YEAR if name == "year" else _DAY) % 1
        angles = 2 * np.pi * turns[:, None] * np.arange(1, 1 + SIZES[name] // 2)
        weight = (weekday - _SATURDAY) % 7 < 2 if name == "weekend" else np.ones(len(times))
        columns.append(np.hstack([np.sin(angles), np.cos(angles)]) * weight[:, None])
    return torch.from_numpy(np.nan_to_num(np.hstack(columns)))
