"""Finds pairs of columns of which one is never below the other."""

from collections.abc import Sequence

import numpy as np

from ...data.identifiers import words_of
from ...data.schema import Column
from ...data.values.normal import ndtri
from ..constraints import Linear
from ..operations import Array
from .chance import (
    autocorrelation,
    chance_below,
    design_effect,
    latent_correlation,
    least_evidence,
    neighbours_among,
    normal_scores,
    normal_tail,
)

_LEAST_ROWS = 30  # in order, for two columns that are known to share a scale
_FIRST_ROWS, _MOST_PAIRS, _PAIRS_AT_ONCE = 32, 256, 1 << 21
_LEAST_BREAKS = 0.05  # that a normal difference would give; with fewer, the order needs no rule
_QUANTILES = 512
_ENDS = [
    (
        ("min", "minimum", "low", "lowest", "lower", "lo"),
        ("max", "maximum", "high", "highest", "upper", "hi"),
    ),
    (("start", "begin", "first", "from", "entry"), ("end", "stop", "finish", "last", "to", "exit")),
    (("tmin",), ("tmax",)),
]


def find_orders(x: Array, columns: Sequence[Column], sequences: Sequence[Array]) -> list[Linear]:
    """`x` is [rows, numeric columns]. An order that follows from two others is left out."""
    least = least_evidence(len(columns) * (len(columns) - 1))
    is_known = _share_a_scale(columns)
    clocks = np.unique([_clock(each) for each in columns], return_inverse=True)[1]
    overlaps = np.fmax.reduce(x)[:, None] > np.fmin.reduce(x)
    lows, highs = _unbroken(x, (is_known | overlaps) & (clocks[:, None] == clocks), least)
    is_ordered = np.zeros(is_known.shape, bool)
    for low, high in _likeliest(x, lows, highs, is_known):
        both = ~np.isnan(x[:, low] - x[:, high])
        a, b = x[both, low], x[both, high]
        is_sure = is_known[low, high] and (a < b).sum() >= _LEAST_ROWS
        is_ordered[low, high] = is_sure
        if not is_sure and (expected := _expected_breaks(a, b, least)) >= least:
            scores, rows = normal_scores(b - a), np.flatnonzero(both)
            likeness = max(autocorrelation(scores, neighbours_among(rows, each)) for each in sequences)
            is_ordered[low, high] = expected >= least * design_effect(likeness)
    # A row that lacks the middle column still keeps the order, since the solver narrows that one's interval.
    used = np.flatnonzero(is_ordered.any(0) | is_ordered.any(1))
    steps = is_ordered[np.ix_(used, used)].astype(np.float32)
    direct = used[np.argwhere((steps > 0) & (steps @ steps == 0))]
    return [Linear([high, low], [1, -1], 0.0, np.inf) for low, high in direct.tolist()]


def _clock(column: Column) -> str:
    """Dates, times of day and durations are compared only with their own sort."""
    if column.kind != "date":
        return ""
    return "date" if column.storage.startswith(("date", "timestamp")) else column.storage[:4]


def _share_a_scale(columns: Sequence[Column]) -> Array:
    """bool [lower, upper] for dates, and for names such as min_price and max_price."""
    is_date = np.array([each.kind == "date" for each in columns])
    result, words = is_date[:, None] & is_date, [words_of(str(each.name)) for each in columns]
    for ends in _ENDS:
        lows, highs = (
            [(place, [w for w in own if w not in end]) for place, own in enumerate(words) if {*own} & {*end}]
            for end in ends
        )
        for low, rest in lows:
            result[low, [high for high, other in highs if other == rest]] = True
    return result


def _unbroken(x: Array, pairs: Array, least: float) -> tuple[Array, Array]:
    """Those `pairs` that no row has out of order. Few of them outlast the first rows."""
    seen = (~np.isnan(x[: 16 * _PAIRS_AT_ONCE // pairs.size + _QUANTILES])).astype(np.float32)
    pairs = pairs & (seen.T @ seen * len(x) >= least * len(seen)) & ~np.eye(len(pairs), dtype=bool)
    for row in np.ascontiguousarray(x[:_FIRST_ROWS]):
        shown = np.flatnonzero(~np.isnan(row))
        pairs[shown] &= ~(row[shown, None] > row)
    (lows, highs), start = pairs.nonzero(), _FIRST_ROWS
    while start < min(len(x), _QUANTILES) and len(lows):
        rows = x[start : (start := start + min(start, _PAIRS_AT_ONCE // len(lows) + 1))]
        holds = ~(rows[:, lows] > rows[:, highs]).any(0)
        lows, highs = lows[holds], highs[holds]
    return lows, highs


def _likeliest(x: Array, lows: Array, highs: Array, is_known: Array) -> list[tuple[int, int]]:
    """The pairs that hold in all rows, with those first whose difference comes nearest to 0."""
    rows = x[: max(_PAIRS_AT_ONCE // (len(lows) + 1), _FIRST_ROWS)]
    differences = rows[:, highs] - rows[:, lows]
    counts = (~np.isnan(differences)).sum(0)
    means = np.nansum(differences, 0) / counts
    distances = np.nan_to_num(means / np.sqrt(np.nansum((differences - means) ** 2, 0) / counts), nan=np.inf)
    distances[is_known[lows, highs]] = -np.inf
    order = distances.argsort(kind="stable")[: 8 * _MOST_PAIRS]
    order = order[distances[order] < -ndtri(_LEAST_BREAKS / len(x))]
    pairs = zip(lows[order].tolist(), highs[order].tolist(), strict=True)
    holding = [(low, high) for low, high in pairs if not (x[:, low] > x[:, high]).any()]
    return holding[: _MOST_PAIRS + int(is_known.sum())]


def _expected_breaks(a: Array, b: Array, least: float) -> float:
    """The rows in which b - a would be less than it ever is, by the model that expects fewest."""
    differences = b - a
    if not differences.any() or normal_tail(differences, 0) < _LEAST_BREAKS:
        return 0
    distinct = np.unique(differences)
    step = np.diff(distinct).min(initial=np.ptp(distinct)) / 2
    edge = distinct[0] - step
    expected = [normal_tail(differences, edge)]
    if expected[0] >= least and a.min() > 0:
        ratios = np.log(b / a)
        expected.append(normal_tail(ratios, ratios.min() - step / np.median(a)))
    if min(expected) < least:  # the copula costs most, and could only lower it
        return min(expected)
    shares = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    below = np.searchsorted(np.sort(b), np.sort(a)[(shares * len(a)).astype(int)] + edge) / len(b)
    correlation = latent_correlation(normal_scores(a), normal_scores(b))
    expected.append(len(a) * chance_below(below, ndtri(shares), correlation).mean())
    return min(expected)
