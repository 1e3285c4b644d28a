"""Where an axis starts and ends, and how it is labelled."""

import math

import numpy as np

from ..data.schema import Column

Ticks = dict[float, str]

_TIME_UNITS = {86400: "days", 3600: "h", 60: "min", 1: "s"}


def extent(*samples: np.ndarray) -> tuple[float, float]:
    """The range of the samples without their outliers, which would squash the rest into one bar."""
    kept = []
    for values in filter(len, samples):
        low, high = _bulk(values)
        if low == high:  # Most values are equal, so the others set the scale.
            low, high = _bulk(np.unique(values))
        kept.append(values[(values >= low - (high - low)) & (values <= high + (high - low))])
    inliers = np.concatenate(kept)
    return float(inliers.min()), float(inliers.max())


def number_ticks(low: float, high: float, whole: bool = False, most: int = 5) -> Ticks:
    """Round numbers, with as many digits as tell them apart and fewer of them if that makes them long."""
    rough = max((high - low) / most, 1 if whole else 1e-300)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    places = [step * i for i in range(math.ceil(low / step), math.floor(high / step) + 1)]
    last, first = (math.floor(math.log10(each)) for each in (step, max(abs(low), abs(high), step)))
    comma = "," if first > 3 else ""  # A year gets no comma.
    style = f"{comma}.{max(0, -last)}f" if last > -6 and first < 12 else f".{first - last + 1}g"
    ticks = {place: format(place, style) for place in places}
    return dict(list(ticks.items())[::2]) if sum(map(len, ticks.values())) > 30 else ticks


def column_ticks(column: Column, low: float, high: float) -> Ticks:
    if column.kind != "date":
        return number_ticks(low, high, whole=column.kind == "integer")
    if "duration" not in column.storage:
        return _date_ticks(low, high, clock="time32" in column.storage or "time64" in column.storage)
    unit, name = time_unit((high - low) / 2)
    return {at * unit: f"{text} {name}" for at, text in number_ticks(low / unit, high / unit, most=4).items()}


def time_unit(seconds: float) -> tuple[int, str]:
    """The length and the name of the longest unit that fits in `seconds`."""
    return next((unit, name) for unit, name in _TIME_UNITS.items() if unit <= max(seconds, 1))


def _date_ticks(low: float, high: float, clock: bool) -> Ticks:
    """Ticks at up to four starts of years, months, days or smaller units. The ends are seconds since 1970."""
    ends = np.array([low * 1e3, high * 1e3]).astype(np.int64).astype("datetime64[ms]")
    for unit in ("Y", "M", "D", "h", "m", "s", "ms")[3 * clock :]:
        first, last = ends.astype(f"datetime64[{unit}]")
        if (steps := int((last - first).astype(np.int64))) >= 2:
            break
    starts = first + np.arange(1, steps + 1, max(1, math.ceil(steps / (4 if unit == "Y" else 3))))
    places = starts.astype("datetime64[ms]").astype(np.int64) / 1e3
    labels = np.datetime_as_string(starts.astype("datetime64[m]") if unit == "h" else starts)
    return {place: label.split("T")[-1] for place, label in zip(places, labels, strict=True)}


def _bulk(values: np.ndarray) -> tuple[float, float]:
    """The 5% and 95% quantiles."""
    # Rounding inwards drops the extremes of even a small sample.
    low, high = np.quantile(values, 0.05, method="higher"), np.quantile(values, 0.95, method="lower")
    return min(low, high), max(low, high)
