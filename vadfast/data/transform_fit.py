"""Chooses each column's transform, point masses and bounds from the training table."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.threads import in_parallel
from .bounds import read_bounds
from .host_transform import SLIVER
from .notices import nothing_observed, terms, warn
from .ranks import ALONE, Ranks
from .schema import Name
from .table import Table
from .tensors import read_tensor
from .transform import LARGEST, Transform
from .values.ranges import natural_bounds

_SAMPLE_ROWS = 8192
_CLIP = 8.0
_UNBOUNDED = np.array([[-np.inf], [np.inf]])
# An end of a column is a point mass if it has this share and count, and twice its neighbour's.
_MASS_SHARE, _MASS_COUNT = 0.05, 5
_CURVE_PENALTY = 0.005  # in the squared error of the normal scores
_PLACES = np.linspace(0, 1, 50)  # of the quantiles that a curve is fitted to
# The S_U curves tried: centres as places among the quantiles, and scales over their central spread.
_CENTRES = np.array([0, 0.1, 0.25, 0.5, 0.75, 0.9, 1])
_SCALES = np.array([0.15, 0.3, 0.6, 1.2])
# Each pair of those, and last the straight line.
_CANDIDATES = (
    np.append(np.arange(len(_CENTRES)).repeat(len(_SCALES)), 3),
    np.append(np.tile(_SCALES, len(_CENTRES)), 1),
)
# The model holds cells as float32 multiples of their column's spread, and results as float64.
_MOST_SPREADS, _WIDEST_RANGE = 1e30, 1e308


class _Column(NamedTuple):
    centre: float
    scale: float
    gain: float = 1.0
    offset: float = 0.0
    curved: float = 0.0
    low_mass: float = -math.inf
    high_mass: float = math.inf
    quantisation: float = 0.0


def choose_transform(
    table: Table,
    scale: str,
    robust: bool,
    bounds: Any,
    random: np.random.Generator,
    ranks: Ranks = ALONE,
    logged: Collection[int] = (),
    finds_rules: bool = False,
) -> tuple[Transform, Tensor]:
    """The numeric columns' transform, and the std of each one's quantisation noise, in the model's units.

    That noise is the spread that ties hide. `robust` turns on the natural bounds and, for scale="column",
    the curves, point masses and clip. The curve of a column that is `logged` is the logarithm.
    """
    given = read_bounds(bounds, table.schema)
    numeric = slice(len(table.schema.numeric))
    lows, highs = zip(*ranks.gather(_extremes(table, numeric)), strict=True)
    lowest, highest = np.min(lows, axis=0), np.max(highs, axis=0)
    if np.isinf(lowest).all() and not table.schema.categorical:
        raise nothing_observed()
    lowest[table.schema.keys] = highest[table.schema.keys] = 0
    shaped = robust and scale == "column"
    columns = [_Column(low if np.isfinite(low) else math.nan, 0.0) for low in lowest]
    samples = _sample_columns(table, lowest < highest, random, ranks)
    for c, values in samples.items():
        # The sample may have missed the extremes, and with them all that varies.
        values = np.sort(values)  # as all that follows needs them
        ends = lowest[c : c + (lowest[c] not in values[:1])], highest[c : c + (highest[c] not in values[-1:])]
        values = np.concatenate([ends[0], values, ends[1]])
        values = _without_wild_cells(values) if shaped else values
        _check_range(values, table.schema.columns[table.schema.numeric[c]].name, scale)
        columns[c] = _shape(values) if shaped else _standardise(values)
        if shaped and c in logged and values[0] > 0:
            columns[c] = _logarithm(values)

    fields = torch.tensor(columns, dtype=torch.float64).reshape(-1, len(_Column._fields))
    centre, unit, gain, offset, curved, low, high, quantisation = fields.T
    varies = unit > 0
    spread = unit / gain
    if scale == "none":
        _warn_of_small_values(spread)
        centre, unit = centre.where(~varies, 0), varies.double()
    elif scale == "shared" and varies.any():
        unit = varies * unit.max() * (unit / unit.max())[varies].square().mean().sqrt()
    natural = natural_bounds(lowest, highest, samples, table.schema, finds_rules) if robust else _UNBOUNDED
    # A natural bound gives way to a given one that contradicts it.
    natural = np.where([given[1] < natural[0], given[0] > natural[1]], _UNBOUNDED, natural)
    limits = torch.from_numpy(np.where(np.isnan(given), natural, given))
    is_natural = torch.from_numpy(np.isnan(given)).double()
    clip = torch.full_like(centre, _CLIP if shaped else math.inf)
    reach, censored = torch.zeros_like(limits), torch.stack([low, high])
    transform = Transform(
        centre, unit, spread, gain, offset, curved, reach, censored, limits, is_natural, clip
    )
    reach[:] = (
        transform.forward(torch.from_numpy(np.stack([lowest, highest]))).nan_to_num().clamp(-clip, clip)
    )
    # On a flat curve, a wild cell can lie inside the clip and yet beyond what the inverse may give.
    most = (gain * (_WIDEST_RANGE / unit).clamp(max=_MOST_SPREADS).asinh()).where(curved > 0, math.inf)
    reach.clamp_(offset - most, offset + most)
    return transform, quantisation.float()


def _check_range(values: np.ndarray, name: Name, scale: str) -> None:
    """Refuses a column that cannot be filled at all, and warns of one that may be filled poorly."""
    low, high = float(values[0]), float(values[-1])
    if max(-low, high) <= LARGEST:
        return
    sizes = np.unique(np.abs(values))[1:]  # one small value alone has no detail to lose
    below_leap = sizes[:-1][(sizes[1:] > LARGEST) & (sizes[1:] / _MOST_SPREADS > sizes[:-1])]
    if high - low > _WIDEST_RANGE:
        fault = "so its fills could overflow; rescale it"
    elif len(below_leap):
        fault = f"and its vast values swamp those within {below_leap[0]:.3g} of 0"
    elif scale == "none" and max(-low, high) > LARGEST:
        fault = "which is too large to learn well unscaled; pass scale='column'"
    else:
        return
    message = (
        f"column {name!r} runs from {low:.3g} to {high:.3g}, {fault}. "
        f"If such a value marks a gap, {terms().mark_gap} instead"
    )
    if high - low > _WIDEST_RANGE:
        raise ValueError(message)
    warn(message)


def _sample_columns(
    table: Table, wanted: np.ndarray, random: np.random.Generator, ranks: Ranks
) -> dict[int, np.ndarray]:
    """Observed values of each wanted column. Ranks pool theirs sorted, as quantiles, which make no rows."""
    rows = np.sort(random.choice(table.rows, min(table.rows, ranks.part(_SAMPLE_ROWS)), replace=False))
    sample = (
        read_tensor(table, rows, slice(len(wanted))).T.contiguous().cpu().numpy()
    )  # [columns, sampled rows]
    counts = ranks.sum(torch.from_numpy((~np.isnan(sample)).sum(1)))
    found = {}
    for c in np.flatnonzero(wanted).tolist():
        sparse = counts[c] < 200 and len(rows) < table.rows
        values = (
            read_tensor(table, slice(None), slice(c, c + 1)).cpu().numpy().ravel() if sparse else sample[c]
        )
        values = values[~np.isnan(values)]
        found[c] = values if ranks.count == 1 else np.sort(values)
    partitions = ranks.gather(found)
    return {c: np.concatenate([partition[c] for partition in partitions]) for c in found}


def _warn_of_small_values(spread: Tensor) -> None:
    if len(spread) and 0 < spread.max() < 0.01:
        warn(
            f"no column of X varies by more than {spread.max():.1g}, which is too little to learn unscaled; "
            "pass scale='column' or 'shared'"
        )


def _extremes(table: Table, columns: slice) -> tuple[np.ndarray, np.ndarray]:
    """Each column's least and greatest observed value: inf and -inf where it has none."""

    def of_chunk(rows: slice) -> Tensor:
        x = read_tensor(table, rows, columns)
        return torch.stack([x.nan_to_num(math.inf).amin(0), x.nan_to_num_(-math.inf).amax(0)])

    lows, highs = torch.stack(in_parallel(of_chunk, table.slices()), dim=1).cpu().numpy()
    return lows.min(0), highs.max(0)


def _standardise(values: np.ndarray) -> _Column:
    low, span = values.min(), np.ptp(values)
    unit = (values - low) / span  # so that squares neither overflow nor vanish
    return _Column(low + span * unit.mean(), span * unit.std())


def _logarithm(values: np.ndarray) -> _Column:
    """The usual curves are straight near 0, and would lose the sizes of values below a detection limit."""
    curve = np.arcsinh(values / (scale := values[0] / 2))
    return _Column(0.0, scale, 1 / curve.std(), -curve.mean() / curve.std(), 1.0)


def _shape(values: np.ndarray) -> _Column:
    """Fit the curve that takes the column's quantiles nearest to the normal's. Extremes are left out."""
    ends = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]]))  # of the runs of ties
    distinct, counts, n, last = values[ends[:-1]], ends[1:] - ends[:-1], len(values), len(ends) - 2
    if last == 0:
        return _Column(distinct[0], 0.0)
    after = ends[1:] / n
    before = after - counts / n
    if last == 1 and n >= 2 * _MASS_COUNT:
        # Two values: a probit, with a sliver between its two limits.
        threshold = _normal_scores(after[:1])[0]
        return _Column(distinct[0], distinct[1] - distinct[0], SLIVER, threshold - SLIVER / 2, 0.0, *distinct)
    low, high = (
        counts[end] >= max(_MASS_SHARE * n, _MASS_COUNT, 2 * counts[neighbour] + 1)
        for end, neighbour in ((0, 1), (last, last - 1))
    )
    # A point mass stands at the rank where it ends, since the model puts it all beyond that limit.
    rank = (before + after) / 2
    rank[0], rank[last] = after[0] if low else rank[0], before[last] if high else rank[last]
    start, stop = after[0] if low else 0, before[last] if high else 1
    margin = min(max(0.01 * (stop - start), 1.5 / n), 0.3 * (stop - start))
    places = np.searchsorted(after, start + margin + (stop - start - 2 * margin) * _PLACES).clip(max=last)
    places = np.concatenate([[0][: int(low)], places, [last][: int(high)]]).astype(int)
    if places[0] == places[-1]:
        places = np.clip(places[0] + np.array([-1, 0, 1]), 0, last)
    centre, scale, gain, offset, curved = _best_curve(distinct[places], _normal_scores(rank[places]), n)

    # A run of ties stands for values spread evenly over its ranks.
    tied = counts > 1
    tied[0], tied[last] = tied[0] and not low, tied[last] and not high
    quantisation = 0.0
    if tied.any():
        edges = _normal_scores(np.stack([before[tied], after[tied]]).clip(0.02, 0.98))
        quantisation = math.sqrt((counts[tied] / n * (edges[1] - edges[0]) ** 2).sum() / 12)
    masses = distinct[0] if low else -math.inf, distinct[last] if high else math.inf
    return _Column(centre, scale, gain, offset, curved, *masses, quantisation)


def _without_wild_cells(values: np.ndarray) -> np.ndarray:
    """Drops up to a twentieth of the cells at each end, where they lie a million spreads from the rest.

    With more of them than quantiles ignore, they would set the scale, and the real values would be one point.
    """
    low, high = (float(values[round(share * (len(values) - 1))]) for share in (0.05, 0.95))
    margin = 1e6 * (high - low or abs(low) or 1e3)  # Python's floats overflow quietly
    if low - margin <= values[0] and values[-1] <= high + margin:
        return values
    wild = (values < low - margin) | (values > high + margin)
    # A mostly constant column has no spread to judge by, so there only one repeated value counts as wild.
    return values if low == high and len(np.unique(values[wild])) > 1 else values[~wild]


def _best_curve(points: np.ndarray, scores: np.ndarray, n: int) -> tuple[float, float, float, float, float]:
    at = points[np.round(_CENTRES * (len(points) - 1)).astype(int)]
    spread, span = at[-2] - at[1], at[-1] - at[0]
    if spread * _SCALES[0] <= span / _MOST_SPREADS:  # 0, or too small to measure the ends in
        spread = span
    centres, scales = at[_CANDIDATES[0]], spread * _CANDIDATES[1]
    curves = (points - centres[:, None]) / scales[:, None]  # [candidates, points]
    np.arcsinh(curves[:-1], out=curves[:-1])
    means, mean_score = curves.sum(1) / len(points), scores.sum() / len(points)
    curves -= means[:, None]
    along = curves @ scores
    gains = along / np.einsum("cp,cp->c", curves, curves)
    errors = -gains * along / len(points)  # less the scores' variance
    # A curve bends linear relations, so it must gain more than chance would give it.
    errors[-1] -= _CURVE_PENALTY + 3 / n
    best = errors.argmin()
    offset = mean_score - gains[best] * means[best]
    return centres[best], scales[best], gains[best], offset, float(best < len(errors) - 1)


def _normal_scores(ranks: np.ndarray) -> np.ndarray:
    return torch.special.ndtri(torch.from_numpy(ranks)).numpy()
