"""Keys: categories with too many levels for indicators, such as sites. Each level has a random effect.

An effect is the mean of the level's residuals, shrunk by their number (Henderson, 1975). The normal's slopes
mix the relations between levels with those within them. So a level that is well known also changes the slopes
to those within levels (Mundlak, 1978).

Residuals and effects are in units of the normal's std, so a cell that its row determines stays exact.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..data.schema import LEAST_ROWS, Schema
from .cells import INPUTS, Cells, totals
from .features import MOST_CLASSES

_RIDGE = 0.01  # of the cells
_MOST_INPUT = 4.0  # stds
_MOST_RESPONSE, _HALF_KEPT = 0.95, 4.0  # the second is the z² at which half of a slope is kept


@dataclass(frozen=True, eq=False)
class Keys:
    """The levels of all keys follow each other. Each key's first stands for a gap in it."""

    columns: Tensor  # int64 [keys] places in a row
    starts: Tensor  # int64 [keys] where each one's levels begin
    effects: Tensor  # float32 [levels, features]
    doubts: Tensor  # float32 [levels, features] the effects' posterior stds
    reliabilities: Tensor  # float32 [levels, features] the share of an effect that is not shrunk away
    slopes: Tensor  # float32 [keys, features, INPUTS] of the residuals, within levels

    def levels_of(self, values: Tensor) -> Tensor:
        """int64 [..., keys] of rows in the user's units."""
        return self.starts + 1 + values[..., self.columns].nan_to_num(-1).long()

    def of_cells(self, cells: Cells) -> Tensor:
        places = cells.levels, cells.feature[:, None]
        within = (self.slopes[:, cells.feature] * _inputs(cells)).sum(2).T if len(self.slopes) else 0
        return (self.effects[places] + self.reliabilities[places] * within).sum(1)


def keys_of(schema: Schema, features: int, device: torch.device) -> Keys:
    """With no effects yet."""
    counts = [len(schema.columns[place].categories) for place in schema.modelled]
    sizes = {column: 1 + count for column, count in enumerate(counts) if count > MOST_CLASSES}
    ends = torch.tensor([0, *sizes.values()], device=device).cumsum(0)
    zeros = torch.zeros(int(ends[-1]), features, dtype=torch.float32, device=device)
    columns = torch.tensor([*sizes], dtype=torch.int64, device=device)
    return Keys(columns, ends[:-1], zeros, zeros, zeros, zeros.new_zeros(len(sizes), features, INPUTS))


def fit_keys(keys: Keys, cells: Cells, residual: Tensor, used: Tensor, ranks: Ranks) -> tuple[Keys, Tensor]:
    """One key after another, on the cells that are `used`. Also returns what they leave of each `residual`.

    That is by the effects of the level's other cells, as it will be for a gap, and without their error.
    """
    if not len(keys.columns):
        return keys, residual
    bounds, features, parts = [*keys.starts.tolist(), len(keys.effects)], keys.effects.shape[1], []
    for levels, start, stop in zip(cells.levels.T, bounds, bounds[1:], strict=False):
        weight = (used & (levels > start)).double()
        key = _Key(cells, levels - start, weight, (stop - start, features), ranks)
        *part, residual = key.fit(residual)
        parts.append([each.float() for each in part])
    effects, doubts, reliabilities, slopes = map(torch.cat, zip(*parts, strict=True))
    return Keys(keys.columns, keys.starts, effects, doubts, reliabilities, slopes), residual


class _Key:
    """The cells of one key. Their `weight` is 1 or 0, and `shape` is (levels, features)."""

    def __init__(
        self, cells: Cells, level: Tensor, weight: Tensor, shape: tuple[int, int], ranks: Ranks
    ) -> None:
        self._cells, self._weight, self._shape, self._ranks = cells, weight, shape, ranks
        self._place = level * shape[1] + cells.feature
        self._count = self._total(torch.ones_like(weight))

    def fit(self, residual: Tensor) -> tuple[Tensor, ...]:
        """The four arrays of `Keys`, and the residuals that are left."""
        count, weight, place, feature = self._count, self._weight, self._place, self._cells.feature
        slopes = self._slopes(residual)
        line = (slopes[feature] * _inputs(self._cells)).sum(1)
        total = self._total(residual - line)
        within, between = _variances(count, total, self._total((residual - line).square()))
        # Of a level that is not known, whose cells keep the normal's slopes.
        unknown = (self._total(residual.square()).sum(0) / count.sum(0).clamp(min=1) - within).clamp(min=0)

        centres = _centres(count, self._total(residual), _reliability(count, within, between))

        def posterior(count: Tensor, total: Tensor, centre: Tensor, own: Tensor | slice) -> list[Tensor]:
            share = _reliability(count, within[own], between[own])
            variance = (1 - share) * unknown[own].lerp(between[own], share)
            return [centre.lerp(total / count.clamp(min=1), share), variance.sqrt(), share]

        others = count.take(place) - weight, total.take(place) - weight * (residual - line)
        effect, doubt, share = posterior(*others, centres.take(place), feature)
        left = (residual - effect - share * line) / (1 + doubt.square() / within[feature]).sqrt()
        return *posterior(count, total, centres, slice(None)), slopes[None], left

    def _total(self, values: Tensor) -> Tensor:
        """[cells] to [levels, features]."""
        sums = totals(values * self._weight, self._place, math.prod(self._shape))
        return self._ranks.sum(sums).view(self._shape)

    def _slopes(self, residual: Tensor) -> Tensor:
        """[features, INPUTS] by least squares about each level's means, shrunk as by James and Stein."""
        features, weight = self._shape[1], self._weight[:, None]
        groups, group = self._place.unique(return_inverse=True)
        table = torch.cat([_inputs(self._cells), residual[:, None]], dim=1) * weight
        sizes = totals(weight, group, len(groups)).clamp(min=1)
        table = (table - (totals(table, group, len(groups)) / sizes)[group]) * weight
        parts = table.split(self._cells.feature.bincount(minlength=features).tolist())
        sums = self._ranks.sum(torch.stack([part.T @ part for part in parts]))
        freedom = (self._count - 1).clamp(min=0).sum(0).clamp(min=1)
        gram = sums[:, :-1, :-1] + (1 + _RIDGE * freedom)[:, None, None] * torch.eye(INPUTS).to(sums)
        slopes = torch.linalg.solve(gram, sums[:, :-1, -1])
        explained = (slopes * sums[:, :-1, -1]).sum(1)
        inputs = torch.linalg.solve(gram, sums[:, :-1, :-1]).diagonal(dim1=1, dim2=2).sum(1)
        by_chance = inputs * (sums[:, -1, -1] - explained) / (freedom - inputs).clamp(min=1)
        return slopes * (1 - by_chance / explained.clamp(min=1e-30)).clamp(min=0)[:, None]


def _inputs(cells: Cells) -> Tensor:
    return cells.means.clamp(-_MOST_INPUT, _MOST_INPUT)


def _variances(count: Tensor, total: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    """[features] within and between the levels, by the analysis of variance."""
    cells, levels = count.sum(0).clamp(min=1), (count > 0).sum(0)
    explained = (total.square() / count.clamp(min=1)).sum(0)
    left = squares.sum(0) - explained + 1  # with one made-up cell
    within = (left / (cells - levels + 1)).clamp(min=1e-9)
    return within, ((explained - levels * within) / cells).clamp(min=0)


def _centres(count: Tensor, total: Tensor, weight: Tensor) -> Tensor:
    """[levels, features] what effects shrink towards: a line in the log odds of a level's response.

    The mean cell would favour the levels that answer most, and those may differ from the rest.
    """
    rows, means = count.amax(1, keepdim=True), total / count.clamp(min=1)
    odds, levels = ((count + 0.5) / (rows + 0.5)).clamp(max=_MOST_RESPONSE).logit(), weight.sum(0) + 1
    odds = (odds - (weight * odds).sum(0) / weight.sum(0).clamp(min=1e-9)) * (rows > 0)
    centre = (weight * means).sum(0) / levels
    cross, squares = (weight * odds * means).sum(0), (weight * odds.square()).sum(0) + 1
    spread = (weight * (means - centre).square()).sum(0).clamp(min=1e-30)
    strength = cross.square() / squares * levels / spread  # z²
    return centre + odds * cross / squares * strength / (strength + _HALF_KEPT)


def _reliability(count: Tensor, within: Tensor, between: Tensor) -> Tensor:
    signal = count * (count >= LEAST_ROWS) * between
    return signal / (signal + within)
