"""Keys: categories with too many levels for indicators, such as sites. Each level has a random effect.

An effect is the mean of the level's residuals, shrunk by their number (Henderson, 1975). The normal's slopes
mix the relations between levels with those within them. So a level that is known also gets a *line*, which
changes the slopes to those within levels (Mundlak, 1978). Where an input is a gap, the normal has guessed it
without its level. So the line also has the level's mean of each input, times the normal's doubt about that.

Residuals and effects are in units of the normal's std, so a cell that its row determines stays exact.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..data.schema import LEAST_ROWS, Schema
from ..kernels.torch_ops.cells import INPUTS
from .cells import Cells, totals
from .features import MOST_CLASSES
from .linear.normal import Normal

_RIDGE = 0.001  # of the cells; ten times as much doubles the bias of a slope within levels
MOST_INPUT = 4.0  # stds
_MOST_RESPONSE, _HALF_KEPT = 0.95, 4.0  # the second is the z² at which half of a slope is kept


@dataclass(frozen=True, eq=False)
class Keys:
    """The levels of all keys follow each other, the smallest key's first. Each begins with one for a gap."""

    columns: Tensor  # int64 [keys] places in a row
    starts: Tensor  # int64 [keys] where each one's levels begin
    means: Tensor  # float32 [levels, features] of the observed cells
    effects: Tensor  # likewise, less the level's mean of the line
    counts: Tensor  # likewise, the cells behind each effect
    variances: Tensor  # float32 [3, features, keys] within levels, between them, and of an unknown level
    slopes: Tensor  # float32 [keys, features, 2 INPUTS] of the line

    def levels_of(self, values: Tensor) -> Tensor:
        """int64 [..., keys] of rows in the user's units."""
        return self.starts + 1 + values[..., self.columns].nan_to_num(-1).long()

    def of_cells(self, cells: Cells, inputs: Tensor) -> Tensor:
        """`inputs` is the block's, here and below."""
        return self.parts(cells, inputs)[0].sum(1) if len(self.columns) else torch.zeros_like(cells.mean)

    def parts(self, cells: Cells, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Two of [cells, keys]: what each key adds to a residual, and its line."""
        lines = [
            _line(slopes, cells, self.terms(cells, inputs, key)) for key, slopes in enumerate(self.slopes)
        ]
        places, line = (cells.levels, cells.feature[:, None]), torch.stack(lines, dim=1)
        return self.effects[places] + (self.counts[places] > 0) * line, line

    def terms(self, cells: Cells, inputs: Tensor, key: int) -> Tensor:
        """[cells, 2 INPUTS] of one key's line."""
        places = inputs.index_select(0, cells.feature).add_(cells.levels[:, key, None], alpha=len(inputs))
        return torch.cat(
            [cells.means.clamp(-MOST_INPUT, MOST_INPUT), self.means.take(places).mul_(cells.stds)], dim=1
        )

    def with_means(self, values: Tensor, x: Tensor, ranks: Ranks) -> "Keys":
        """Levels that have no effects yet take those of the rows `values`, whose features are `x`."""
        levels, size = self.levels_of(values).T, len(self.means)
        total, count = (
            ranks.sum(torch.stack([totals(cells, each, size) for each in levels]).sum(0))
            for cells in (x.float().nan_to_num_().clamp_(-MOST_INPUT, MOST_INPUT), (~x.isnan()).float())
        )
        means = _rounded(total / count * (count >= LEAST_ROWS)).nan_to_num_().index_fill_(0, self.starts, 0)
        return replace(self, means=self.means.where(self.counts.any(1, keepdim=True), means))

    def errors(self, levels: Tensor, feature: int, seeds: Tensor) -> Tensor:
        """[rows, draws] of the effects, in the draws with these `seeds`. `levels` is [rows, draws, keys].

        The noise is a hash of the level, so that all its rows share it however they are batched.
        """
        if not len(self.columns):
            return levels.new_zeros(levels.shape[:2], dtype=torch.float32)
        bits = levels * self.effects.shape[1] + feature + seeds[:, None]
        for odd in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F):
            bits = (bits ^ (bits >> 31 & 0x1FFFFFFFF)) * odd  # products wrap
        noise = torch.special.ndtri(((bits >> 32).double() + 0.5) / 2**32 + 0.5)
        return (_posterior(self.counts[levels, feature], self.variances[:, feature])[1] * noise).sum(2)

    def moved(self, old: Normal, new: Normal, owner: Tensor, inputs: Tensor) -> "Keys":
        """So that each level's typical row keeps its prediction under the `new` normal.

        `owner` [features] is the column of each. A key that tells little leaves the row to the new normal.
        """
        means, effects = self.means.double(), self.effects.double()
        sizes = self.starts.diff(append=self.starts.new_tensor([len(self.effects)]))
        key = torch.arange(len(sizes), device=sizes.device).repeat_interleave(sizes)  # of each level
        is_own = inputs == inputs[:, :1]
        on_means, on_doubts = self.slopes.double().split(INPUTS, dim=2)  # [keys, features, INPUTS]
        own_mean, own_doubt = ((each * is_own).sum(2)[key] for each in (on_means, on_doubts))
        line = sum(
            (on_means * ~is_own)[key, :, place] * means[:, inputs[:, place]] for place in range(INPUTS)
        )

        def typical(normal: Normal) -> tuple[Tensor, Tensor]:
            """[levels, features] the prediction without the effect, and [features] the std."""
            noise = torch.linalg.inv(normal.precision * (owner[:, None] == owner))
            mean, std = means - (means - normal.mean) @ normal.precision @ noise, noise.diagonal().sqrt()
            return mean + std * (line + own_mean * mean + own_doubt * std * means), std

        (before, old_std), (after, new_std) = typical(old), typical(new)
        between = self.variances[1].T  # [keys, features]
        share = between / (between.sum(0) + self.variances[0].amin(1))
        effects = effects.lerp((before + old_std * effects - after) / new_std, share[key].double())
        return replace(self, effects=_rounded(effects * (self.counts > 0)))

    def updated(self, sums: "Sums") -> "Keys":
        """With further cells, under the same variances."""
        sizes = self.starts.diff(append=self.starts.new_tensor([len(self.effects)]))
        within, between, _ = self.variances.transpose(1, 2).repeat_interleave(sizes, dim=1)
        count, plain, total = (each.to(self.effects) for each in (sums.count, sums.plain, sums.within))
        count = count * (count + self.counts >= LEAST_ROWS)
        is_new = (count > 0) & (self.counts == 0)  # it gains the line, whose mean must not move it
        effects = self.effects - ((plain - total) / count).where(is_new, 0)
        step = (total - count * effects) * between / ((self.counts + count) * between + within)
        effects = _rounded(effects + step * (count > 0))
        return replace(self, effects=effects, counts=_kept(self.counts + count))


def keys_of(schema: Schema, features: int, device: torch.device) -> Keys:
    """With no effects yet."""
    counts = [len(schema.columns[place].categories) for place in schema.modelled]
    columns = [each for each in range(len(counts)) if counts[each] > MOST_CLASSES or each in schema.keys]
    columns.sort(key=counts.__getitem__)
    ends = torch.tensor([0, *(1 + counts[column] for column in columns)], device=device).cumsum(0)
    zeros = torch.zeros(int(ends[-1]), features, dtype=torch.float32, device=device)
    variances = zeros.new_zeros(3, features, len(columns))
    variances[0] = 1
    slopes = zeros.new_zeros(len(columns), features, 2 * INPUTS)
    return Keys(ends.new_tensor(columns), ends[:-1], zeros, zeros.clone(), zeros.clone(), variances, slopes)


class Sums:
    """Of cells that are too many to keep. They are on the host, which adds in a fixed order.

    Attributes:
        count, plain, within: [levels, features] of 1, the residuals, and those less the line.
        squares: [2, features, keys] of the last two.
    """

    def __init__(self, keys: Keys, inputs: Tensor) -> None:
        self._keys, self._inputs = keys, inputs
        self.count, self.plain, self.within = torch.zeros(
            3, *keys.effects.shape, dtype=torch.float32, device="cpu"
        )
        self.squares = torch.zeros(2, *keys.variances.shape[1:], dtype=torch.float64, device="cpu")

    def add(self, cells: Cells, residual: Tensor) -> None:
        """Each key gets what those before it leave."""
        parts, line = self._keys.parts(cells, self._inputs)
        plain, is_known = residual[:, None] - (parts.cumsum(1) - parts), cells.levels > self._keys.starts
        places = (cells.levels * self.count.shape[1] + cells.feature[:, None]).flatten().cpu()
        each = [(is_known * values).cpu() for values in (1.0, plain, plain - line)]  # [cells, keys]
        for total, values in zip((self.count, self.plain, self.within), each, strict=True):
            total.view(-1).index_add_(0, places, values.flatten().float())
        self.squares.index_add_(1, cells.feature.cpu(), torch.stack(each[1:]).square().double())


def fit_keys(
    keys: Keys,
    inputs: Tensor,
    cells: Cells,
    residual: Tensor,
    used: Tensor,
    further: Sums | None,
    ranks: Ranks,
) -> tuple[Keys, Tensor]:
    """One key after another, on the cells that are `used`. Also returns what they leave of each `residual`.

    That is by the effects of the level's other cells, as it will be for a gap, and without their error.
    """
    if not len(keys.columns):
        return keys, residual
    bounds, parts, further = [*keys.starts.tolist(), len(keys.effects)], [], further or Sums(keys, inputs)
    for index, (levels, start, stop) in enumerate(zip(cells.levels.T, bounds, bounds[1:], strict=False)):
        sums = (
            *(each[start:stop] for each in (further.count, further.plain, further.within)),
            *further.squares[..., index],
        )
        key = _Key(cells, levels - start, (used & (levels > start)).double(), sums, ranks)
        *part, residual = key.fit(keys.terms(cells, inputs, index), residual)
        parts.append([each.float() for each in part])
    effects, counts, variances, slopes = zip(*parts, strict=True)
    by_level = _rounded(torch.cat(effects)), _kept(torch.cat(counts))
    by_key = torch.stack(variances, dim=2), torch.stack(slopes)
    return Keys(keys.columns, keys.starts, keys.means, *by_level, *by_key), residual


class _Key:
    """The cells of one key. Their `weight` is 1 or 0, and `further` has its part of each of the `Sums`."""

    def __init__(
        self, cells: Cells, level: Tensor, weight: Tensor, further: tuple[Tensor, ...], ranks: Ranks
    ) -> None:
        self._cells, self._weight, self._ranks, self._shape = cells, weight, ranks, further[0].shape
        self._further = [each.to(weight.device) for each in further]
        self._place = level * self._shape[1] + cells.feature

    def fit(self, terms: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        """The last four arrays of `Keys`, and the residuals that are left."""
        weight, place, feature = self._weight, self._place, self._cells.feature
        slopes = self._slopes(terms, residual)
        line = _line(slopes.float(), self._cells, terms)
        summed: tuple[Tensor | float, ...] = (
            1,
            residual,
            residual - line,
            residual.square(),
            (residual - line).square(),
        )
        count, plain, total, plain_squares, squares = map(self._total, summed, self._further)
        variances = _variances(count, plain, plain_squares, total, squares)
        share, _ = _posterior(count, variances)
        centres = _centres(count, plain, share)
        effects = _effects(count, plain, total, centres, share)

        others = count.take(place) - weight
        own_share, doubt = _posterior(others, variances[:, feature])
        sums = plain.take(place) - weight * residual, total.take(place) - weight * (residual - line)
        left = residual - _effects(others, *sums, centres.take(place), own_share)
        left -= (others >= LEAST_ROWS) * line
        left /= (1 + doubt.square() / variances[0, feature]).sqrt()
        return effects, count, variances, slopes, left

    def _total(self, values: Tensor | float, further: Tensor) -> Tensor:
        """[cells] to the shape of the `further` sums: [levels, features], or [features]."""
        places = self._place if further.dim() == 2 else self._cells.feature
        return self._ranks.sum(
            totals(values * self._weight, places, further.numel()).view_as(further) + further
        )

    def _slopes(self, terms: Tensor, residual: Tensor) -> Tensor:
        """[features, terms] by least squares about each level's means, shrunk as by James and Stein."""
        features, weight = self._shape[1], self._weight[:, None]
        groups, group = self._place.unique(return_inverse=True)
        sizes = totals(weight, group, len(groups)).clamp(min=1)
        table = torch.cat([terms, residual[:, None].float()], dim=1).mul_(weight.float())
        means = totals(table, group, len(groups)).div_(sizes.float())
        table.addcmul_(means.index_select(0, group), weight.float(), value=-1)
        parts = table.split(self._cells.feature.bincount(minlength=features).tolist())
        sums = self._ranks.sum(torch.stack([part.T @ part for part in parts]).double())
        freedom = totals(weight * (1 - 1 / sizes[group]), self._cells.feature, features)[:, 0]
        freedom = self._ranks.sum(freedom).clamp(min=1)
        gram = sums[:, :-1, :-1] + (1 + _RIDGE * freedom)[:, None, None] * torch.eye(2 * INPUTS).to(sums)
        slopes = torch.linalg.solve(gram, sums[:, :-1, -1])
        explained = (slopes * sums[:, :-1, -1]).sum(1)
        inputs = torch.linalg.solve(gram, sums[:, :-1, :-1]).diagonal(dim1=1, dim2=2).sum(1)
        by_chance = inputs * (sums[:, -1, -1] - explained) / (freedom - inputs).clamp(min=1)
        return slopes * (1 - by_chance / explained.clamp(min=1e-30)).clamp(min=0)[:, None]


def _line(slopes: Tensor, cells: Cells, terms: Tensor) -> Tensor:
    """[cells] from one key's `slopes` [features, terms]."""
    return slopes.index_select(0, cells.feature).mul_(terms).sum(1)


def _variances(count: Tensor, plain: Tensor, plain_squares: Tensor, total: Tensor, squares: Tensor) -> Tensor:
    """[3, features] as in `Keys`, by the analysis of variance of the sums that `Sums` describes."""
    cells, levels = count.sum(0).clamp(min=1), (count > 0).sum(0)
    explained, plain_explained = ((each.square() / count.clamp(min=1)).sum(0) for each in (total, plain))
    left = squares - explained + 1  # with one made-up cell
    within = (left / (cells - levels + 1)).clamp(min=1e-9)
    between = (plain_explained - levels * within) / cells
    unknown = plain_squares / cells - within  # the cells of such a level keep the normal's slopes
    return torch.stack([within, between.clamp(min=0), unknown.clamp(min=0)])


def _effects(count: Tensor, plain: Tensor, total: Tensor, centres: Tensor, share: Tensor) -> Tensor:
    """With its line, a level has the mean of its `plain` residuals, shrunk towards the `centres`."""
    mean, mean_line = plain / count.clamp(min=1), (plain - total) / count.clamp(min=1)
    return centres.lerp(mean, share) - (count >= LEAST_ROWS) * mean_line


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


def _posterior(count: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """The share of an effect that is not shrunk away, and the effect's std."""
    within, between, unknown = variances
    signal = count * (count >= LEAST_ROWS) * between
    share = signal / (signal + within)
    return share, ((1 - share) * unknown.lerp(between, share)).sqrt()


def _rounded(effects: Tensor) -> Tensor:
    return effects.clamp(-6e4, 6e4).half().float()  # so a file holds one in two bytes


def _kept(counts: Tensor) -> Tensor:
    return _rounded(counts * (counts >= LEAST_ROWS))
