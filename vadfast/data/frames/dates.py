"""Arrow's dates, datetimes, times of day and durations to seconds and back.

A datetime counts by the clock of the training column's zone, so midnights stay whole days apart all year.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_DAY = 86400
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_STEPS = (_DAY, 3600, 60, 1, 1e-3, 1e-6, 1e-9)
_PYTHON_YEARS = (-719162 * _DAY, 2932896 * _DAY)  # years 1 to 9999


def to_seconds(array: pa.Array, trained: pa.DataType) -> np.ndarray:
    ticks, per_second = _ticks(array, trained)
    return ticks.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / per_second


def find_step(array: pa.Array) -> float:
    """The longest of a day, an hour, a minute, a second and its thousandths that divides every value."""
    ticks, per_second = _ticks(array.drop_null(), array.type)
    common = int(np.gcd.reduce(ticks.to_numpy()))
    return float(next(step for step in _STEPS if common % round(step * per_second) == 0))


def need_step(array: pa.Array, step: float) -> np.ndarray:
    """True at the values that no longer step divides."""
    ticks, per_second = _ticks(array, array.type)
    longer = _STEPS[max(_STEPS.index(step) - 1, 0)]
    return ticks.fill_null(0).to_numpy() % round(longer * per_second) != 0


def from_seconds(seconds: np.ndarray, step: float, target: pa.DataType, trained: pa.DataType) -> pa.Array:
    """Rounded to the step, or to the target's unit if that is longer, and held within the target's range."""
    date, unit = pa.types.is_date(target), getattr(target, "unit", "s")
    per_second = _PER_SECOND[unit]
    step = max(step, _DAY if date else 1 / per_second)
    most = 9.2e18 / per_second
    low, high = (0, _DAY - step) if pa.types.is_time(target) else _PYTHON_YEARS
    steps = np.rint(np.nan_to_num(seconds).clip(max(low, -most), min(high, most)) / step).astype(np.int64)
    ticks = pa.array(steps * round(step * per_second), mask=np.isnan(seconds))
    if pa.types.is_time32(target):
        return ticks.cast(pa.int32()).cast(target)
    if not (date or pa.types.is_timestamp(target)):
        return ticks.cast(target)
    clock = ticks.cast(pa.timestamp(unit))
    if zone := _zone(target, trained):
        clock = pc.assume_timezone(clock, zone, ambiguous="earliest", nonexistent="latest")
    return clock.cast(target)


def _ticks(array: pa.Array, trained: pa.DataType) -> tuple[pa.Array, int]:
    """int64 counts, and how many make a second."""
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    elif zone := _zone(array.type, trained):
        array = pc.local_timestamp(array.cast(pa.timestamp(array.type.unit, zone)))
    ticks = array.cast(pa.int32()) if pa.types.is_time32(array.type) else array
    return ticks.cast(pa.int64()), _PER_SECOND[array.type.unit]


def _zone(given: pa.DataType, trained: pa.DataType) -> str | None:
    """The zone whose clock a column is read by; None if it holds clock times already."""
    own = getattr(given, "tz", None)
    return own and (getattr(trained, "tz", None) or own)
