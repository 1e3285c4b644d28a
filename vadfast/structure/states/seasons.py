"""Finds cycles of any length, from peaks of the periodogram and from the usual lengths.

A cycle is kept if it improves an autoregression, so that a slow drift is not taken for one.
"""

import math
from collections.abc import Iterator

import numpy as np

from ..layout import Layout
from .calendar import DAY, WEEK, YEAR, Season, waves

_MOST_SEASONS, _MOST_FEATURES, _MOST_ROWS, _LEAST_ROWS = 3, 16, 4096, 12
_USUAL_STEPS = (4, 7, 12, 24, 52)  # where the time is a plain number
_HARMONICS = (1, 2, 3, 4, 6, 12)
_LEAST_REPEATS, _LEAST_USUAL_REPEATS = 3, 1.9
_MOST_GRID, _OVERSAMPLING, _BAND = 1 << 18, 4, 16  # the last is in independent frequencies
_LEAST_PEAK, _PEAKS = 8.0, 2  # a peak's height is over the median of its band
_MARGIN = 4.0  # of log-likelihood, beyond the price of the terms and of the search
_REFINEMENTS = 6


class _Series:
    """One feature's observed cells, in the order of their groups and times, less each group's mean."""

    def __init__(self, cells: np.ndarray, layout: Layout) -> None:
        rows = layout.timed_order[~np.isnan(cells[layout.timed_order])]
        self.layout = layout.take(rows)
        members = self.layout.members
        self.cells = cells[rows] - (np.bincount(members, cells[rows]) / np.bincount(members))[members]

    def peaks(self, step: float) -> list[tuple[float, float]]:
        """The highest, each with its height and its cycle's length."""
        places = np.rint((self.layout.times - self.layout.times.min()) / step).astype(int)
        kept = places < _MOST_GRID
        grid = np.bincount(places[kept], self.cells[kept])
        size = 1 << (_OVERSAMPLING * len(grid)).bit_length()
        power, first = np.abs(np.fft.rfft(grid, size)) ** 2, math.ceil(_LEAST_REPEATS * size / len(grid))
        if len(power := power[first:]) < _BAND:
            return []
        bands = np.array_split(power, np.clip(len(grid) // (2 * _BAND), 1, 256))
        heights = np.concatenate([each / (np.median(each) + 1e-300) for each in bands])
        best = int(heights.argmax()), int(power.argmax())
        return [(heights[each], step * size / (first + each)) for each in set(best)]

    def gain(self, season: Season) -> tuple[float, Season]:
        """In log-likelihood, by the Bayesian information criterion, with the best number of harmonics."""
        layout, cells = self.layout.take(slice(_MOST_ROWS)), self.cells[:_MOST_ROWS]
        most = min(season.harmonics, (len(cells) - 4) // 4)
        design = season._replace(harmonics=most).waves(layout).reshape(len(cells), 2, most).transpose(0, 2, 1)
        follows, gains = np.flatnonzero(layout.groups[2:] == layout.groups[:-2]) + 2, [(0.0, season)]
        plain = _innovations(cells, follows)
        for count in sorted({min(each, most) for each in _HARMONICS} - {0}):
            terms = np.c_[np.ones(len(cells)), design[:, :count].reshape(len(cells), -1)]
            left = _innovations(cells - terms @ _slopes(terms, cells), follows)
            # With few rows for each term, the residuals are too small.
            left *= len(cells) / (len(cells) - 2 * count)
            gain = len(follows) / 2 * math.log(plain / left) - count * (math.log(len(cells)) - 1)
            gains.append((gain, season._replace(harmonics=count)))
        return max(gains)

    def refined(self, season: Season) -> Season:
        """By Gauss-Newton steps on the frequency."""
        times = self.layout.times - self.layout.times.mean()
        frequency, orders = 1 / season.length, np.arange(1, 1 + season.harmonics)
        for _ in range(_REFINEMENTS):
            terms = waves(times * frequency, season.harmonics)
            sines, cosines = _slopes(terms, self.cells).reshape(2, -1)
            slope = terms @ np.r_[-cosines * orders, sines * orders] * 2 * np.pi * times / np.ptp(times)
            frequency += np.clip(_slopes(np.c_[terms, slope], self.cells)[-1], -0.2, 0.2) / np.ptp(times)
        return season._replace(length=float(1 / frequency))

    def remove(self, season: Season) -> None:
        terms = season.waves(self.layout)
        self.cells = self.cells - terms @ _slopes(terms, self.cells)


def find_seasons(residuals: np.ndarray, layout: Layout, is_date: bool) -> tuple[Season, ...]:
    """`residuals` [rows, features] are what the trend and the calendar leave."""
    step, found = layout.usual_step, list[Season]()
    counts = (~np.isnan(residuals[layout.timed_order])).sum(0)
    if not step < np.inf:
        return ()
    series = [_Series(each, layout) for each in residuals.T[counts >= _LEAST_ROWS][:_MOST_FEATURES]]
    series = [each for each in series if each.cells.any() and np.ptp(each.layout.times) >= 7 * step]
    while len(found) < _MOST_SEASONS:
        tried = [(*own.gain(each), price, own) for own, each, price in _candidates(series, step, is_date)]
        tried = [each for each in tried if each[1].length not in [season.length for season in found]]
        if not tried:
            break
        gain, season, price, _ = max(tried, key=lambda each: each[0] - each[2])
        if gain < price + _MARGIN + math.log(len(series)):
            break
        found.append(season)
        for each in series:
            each.remove(season)
    return tuple(found)


def _candidates(series: list[_Series], step: float, is_date: bool) -> Iterator[tuple[_Series, Season, float]]:
    """Each with the log-likelihood that the search for it may gain by chance."""

    def season(length: float, is_local: bool) -> Season:
        return Season(length, min(round(length / step) // 2, _HARMONICS[-1]), is_local)

    usual = (DAY, WEEK, YEAR) if is_date else (*(step * each for each in _USUAL_STEPS), 1.0)
    peaks = []
    for own in series:
        span = np.ptp(own.layout.times) + step
        yield from (
            (own, season(each, is_date), 0.0)
            for each in usual
            if 2 * step <= each <= span / _LEAST_USUAL_REPEATS
        )
        peaks += [(height, length, own, span) for height, length in own.peaks(step) if height > _LEAST_PEAK]
    for _, length, own, span in sorted(peaks, key=lambda each: -each[0])[: 2 * _PEAKS]:
        length = own.refined(Season(length, 1, False)).length
        # The peak may be a harmonic of a longer cycle.
        for each in (
            length * order for order in (1, 2, 3) if 2 * step <= length * order <= span / _LEAST_REPEATS
        ):
            best = own.gain(season(each, False))[1]
            yield own, own.refined(best), math.log(span / step)


def _slopes(terms: np.ndarray, cells: np.ndarray) -> np.ndarray:
    return np.linalg.solve(terms.T @ terms + 1e-3 * np.eye(terms.shape[1]), terms.T @ cells)


def _innovations(cells: np.ndarray, follows: np.ndarray) -> float:
    """The sum of squares that an autoregression of order two leaves in those cells."""
    lags = np.c_[cells[follows - 1], cells[follows - 2]]
    return float(((cells[follows] - lags @ _slopes(lags, cells[follows])) ** 2).sum()) + 1e-12
