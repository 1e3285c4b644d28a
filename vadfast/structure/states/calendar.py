"""The terms in time: a trend, which may bend at knots, and harmonics of the calendar and of other cycles."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..layout import Layout

DAY = 86400.0
WEEK, YEAR = 7 * DAY, 365.2425 * DAY
_SATURDAY = 2  # 1 January 1970 was a Thursday
SIZES = {"day": 8, "week": 6, "year": 4, "weekend": 8}  # the last is the day's cycle again, on weekends
_ROWS_PER_TERM = 10
LINE = 2  # terms: the intercept and the trend
_REACH = 3.0  # the trend levels off one whole period beyond either end


class Season(NamedTuple):
    """A cycle that the rows showed."""

    length: float
    harmonics: int
    is_local: bool  # whether it goes by the clock, as a day does, or by true instants, as the tide does

    def waves(self, layout: Layout) -> np.ndarray:
        return waves((layout.clock if self.is_local else layout.times) / self.length % 1, self.harmonics)


@dataclass(frozen=True, eq=False)
class Calendar:
    period: tuple[float, float]  # the first and last time of training
    knots: tuple[float, ...] = ()  # between those
    cycles: tuple[str, ...] = ()  # those of SIZES that there are rows enough for, whether or not they show
    seasons: tuple[Season, ...] = ()

    @property
    def is_cycle(self) -> list[bool]:
        """For each term."""
        seasonal = 2 * sum(each.harmonics for each in self.seasons)
        cyclic = sum(SIZES[name] for name in self.cycles)
        return [False] * (LINE + len(self.knots)) + [True] * cyclic + [False] * seasonal

    def terms(self, layout: Layout) -> np.ndarray:
        """[rows, terms] an intercept, the trend, a peak at each knot, and the harmonics.

        All but the first are 0 for a row with no time.
        """
        (first, last), times, clock = self.period, layout.times, layout.clock
        trend = (
            (2 * (times - first) / (last - first) - 1).clip(-_REACH, _REACH) if first < last else 0 * times
        )
        peaks = [
            np.interp(times, [first, *self.knots, last], each) for each in np.eye(len(self.knots) + 2)[1:-1]
        ]
        weekday, columns = clock // DAY % 7, [np.column_stack([np.ones(len(times)), trend, *peaks])]
        for name in self.cycles:
            turns = weekday / 7 if name == "week" else clock / (YEAR if name == "year" else DAY) % 1
            weight = (weekday - _SATURDAY) % 7 < 2 if name == "weekend" else np.ones(len(times))
            columns.append(waves(turns, SIZES[name] // 2) * weight[:, None])
        columns += [each.waves(layout) for each in self.seasons]
        return np.nan_to_num(np.hstack(columns), copy=False)


def waves(turns: np.ndarray, harmonics: int) -> np.ndarray:
    """[rows, 2 x harmonics] the sines, and then the cosines."""
    angles = 2 * np.pi * turns[:, None] * np.arange(1, 1 + harmonics)
    return np.hstack([np.sin(angles), np.cos(angles)])


def cycles_in(layout: Layout) -> tuple[str, ...]:
    """Those that the clock's times, in seconds, repeat often enough to show."""
    times = layout.clock[np.isfinite(layout.clock)]
    span, step = np.ptp(times) if len(times) else 0, layout.usual_step
    day = span >= 3 * DAY and len(np.unique(times % DAY)) > 1
    # The first days of months fall on all weekdays, but have no weekly cycle.
    week = span >= 21 * DAY and len(np.unique(times // DAY % 7)) > 1 and not 27 * DAY < step < np.inf
    found = {"day": day, "week": week, "year": span >= 0.95 * YEAR, "weekend": day and week}
    cycles = [name for name in SIZES if found[name]]
    room = np.cumsum([SIZES[name] for name in cycles]) * _ROWS_PER_TERM <= len(times)
    return tuple(name for name, fits in zip(cycles, room, strict=True) if fits)


def period_of(layout: Layout) -> tuple[float, float]:
    times = layout.times[np.isfinite(layout.times)]
    return (float(times.min()), float(times.max())) if len(times) else (0.0, 0.0)


def knots_in(layout: Layout, most: int) -> tuple[float, ...]:
    """Each visit between the first and the last, if there are so few. Otherwise they part the rows evenly."""
    times = layout.times[np.isfinite(layout.times)]
    visits = np.unique(times)[1:-1]
    if len(visits) > most:
        visits = np.intersect1d(
            visits, np.quantile(times, np.linspace(0, 1, min(most, 2) + 2), method="nearest")
        )
    return tuple(visits[:most].tolist())
