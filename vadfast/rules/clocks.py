"""Between a time zone's clock, which is what a row holds, and true instants, in which spans are measured.

Both ways are made of ordinary operations on tables by year, so the solver and the engine need nothing more.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from . import operations as op
from .expressions import Node, apply, at_most, chain, constant

_DAY = 86400
_FIRST_YEAR, _END_YEAR = 1900, 2100  # outside them, a zone keeps the nearest offset


class _Changes(NamedTuple):
    """Of a zone's clocks. All are in seconds."""

    instants: np.ndarray
    offsets: np.ndarray  # from UTC, before each change and after the last


def to_instant(clock: Node, zone: str) -> Node:
    """As when a fill is written, a repeated time is its first, and a skipped one is that of the change."""
    instants, offsets = _changes(zone)
    return apply(op.SUBTRACT, clock, _offset(clock, instants + offsets[:-1], offsets, is_clock=True))


def to_clock(instant: Node, zone: str) -> Node:
    return apply(op.ADD, instant, _offset(instant, *_changes(zone), is_clock=False))


def _offset(time: Node, starts: np.ndarray, levels: np.ndarray, is_clock: bool) -> Node:
    """It goes to the next of `levels` at each of `starts`. By the clock, it rises through a skipped hour."""
    if not len(starts):
        return constant(levels[0])
    if not time.columns:
        return constant(levels[starts.searchsorted(time.constant, "right")])
    years = op.YEAR.value(starts).astype(int)
    year = apply(op.SUBTRACT, apply(op.YEAR, time), constant(years[0]))
    year = apply(op.MIN, apply(op.MAX, year, constant(0)), constant(years[-1] - years[0]))

    def by_year(entries: np.ndarray) -> Node:
        return Node(op.by_class(np.append(entries, np.nan)), (year,))

    # Each year's changes are those from its `first` up to its `end`.
    edges = years.searchsorted(np.arange(years[0], years[-1] + 2))
    first, end = edges[:-1], edges[1:]
    terms = [by_year(levels[first])]
    for turn in range((end - first).max()):
        change = np.minimum(first + turn, end - 1)
        steps = np.where(first + turn < end, np.diff(levels)[change], 0)
        rises, start = steps.clip(min=0) * is_clock, by_year(starts[change])
        terms.append(apply(op.MULTIPLY, by_year(steps - rises), at_most(start, time)))
        if rises.any():
            since = apply(op.MAX, apply(op.SUBTRACT, time, start), constant(0))
            terms.append(apply(op.MIN, since, by_year(rises)))
    return chain(op.ADD, *terms)


@cache
def _changes(zone: str) -> _Changes:
    """The day of each is found first, and then its second, by bisection."""
    days = np.arange(f"{_FIRST_YEAR}", f"{_END_YEAR}", dtype="M8[D]").astype(np.int64) * _DAY
    offsets = _offsets(days, zone)
    changed = np.flatnonzero(np.diff(offsets))
    before, after = days[changed], days[changed + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_before = _offsets(middle, zone) == offsets[changed]
        before, after = np.where(is_before, middle, before), np.where(is_before, after, middle)
    return _Changes(after, offsets[np.append(0, changed + 1)])


def _offsets(instants: np.ndarray, zone: str) -> np.ndarray:
    """By Arrow's database, since that is what the cells are read by."""
    import pyarrow as pa  # a model without dates loads faster without it
    import pyarrow.compute as pc

    clocks = pc.local_timestamp(pa.array(instants, pa.timestamp("s", zone)))
    return clocks.cast(pa.int64()).to_numpy() - instants
