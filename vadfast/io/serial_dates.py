"""Dates, times and durations as Stata, SPSS, SAS and Excel store them: as counts of some unit."""

from datetime import date
from typing import NamedTuple

import numpy as np
import pyarrow as pa

DAY, SECOND, MILLISECOND = 86400 * 10**6, 10**6, 10**3  # in microseconds
_UNIX = date(1970, 1, 1)
_PER_DAY = {"day": 1, "s": DAY // SECOND, "ms": DAY // MILLISECOND, "us": DAY, "ns": DAY * 1000}


class Serial(NamedTuple):
    unit: int
    epoch: date | None = None  # None for a time of day or a duration

    @property
    def _origin(self) -> int:
        return (self.epoch - _UNIX).days * DAY if self.epoch else 0

    def decode(self, counts: np.ndarray, as_days: bool) -> pa.Array | None:
        """In the narrowest type that changes no value, or None if some lie outside the years 1 to 9999."""
        gaps = np.isnan(counts)
        exact = np.where(gaps, 0, counts) * float(self.unit)
        first, last = ((day - _UNIX).days * DAY - self._origin for day in (date.min, date.max))
        if not ((first <= exact) & (exact < last + DAY)).all():
            return None
        # A count of seconds since 1582 is good to a few microseconds only.
        whole = np.rint(exact / MILLISECOND)
        is_whole = np.abs(exact - whole * MILLISECOND) <= 2 * np.spacing(np.abs(exact))
        micros = np.where(is_whole, whole.astype(np.int64) * MILLISECOND, np.rint(exact).astype(np.int64))
        array = pa.array(micros + self._origin, mask=gaps)
        if not self.epoch:
            return array.cast(
                pa.time64("us") if ((micros >= 0) & (micros < DAY)).all() else pa.duration("us")
            )
        stamps = array.cast(pa.timestamp("us"))
        return stamps.cast(pa.date32()) if as_days and not (micros % DAY).any() else stamps

    def encode(self, array: pa.Array) -> np.ndarray:
        """float64, with NaN in the gaps."""
        micros = in_microseconds(array).cast(pa.int64())
        counts = (micros.fill_null(0).to_numpy() - self._origin) / self.unit
        return np.where(micros.is_null(), np.nan, counts)


def in_microseconds(array: pa.Array) -> pa.Array:
    if pa.types.is_time(array.type):
        return array.cast(pa.time64("us"), safe=False)
    if pa.types.is_duration(array.type):
        return array.cast(pa.duration("us"), safe=False)
    return array.cast(pa.timestamp("us", getattr(array.type, "tz", None)), safe=False)


def have_serials(array: pa.Array) -> np.ndarray:
    """False at a value that has a time zone, is finer than a millisecond, or is outside the years 1 to 9999.

    The last is how DuckDB and PostgreSQL store infinity.
    """
    if getattr(array.type, "tz", None):
        return np.asarray(array.is_null())
    counts = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()).fill_null(0).to_numpy()
    unit = "day" if pa.types.is_date32(array.type) else getattr(array.type, "unit", "ms")
    days, per_millisecond = counts // _PER_DAY[unit], max(_PER_DAY[unit] // _PER_DAY["ms"], 1)
    in_range = ((date.min - _UNIX).days <= days) & (days <= (date.max - _UNIX).days)
    return in_range & (counts % per_millisecond == 0)
