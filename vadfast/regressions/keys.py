"""Keys: categories with too many levels for indicators, such as sites. Each level has a random effect.

An effect is the mean of the level's residuals, shrunk by their number (Henderson, 1975). Residuals and
effects are in units of the normal's std, so a cell that its row determines stays exact.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..data.schema import LEAST_KEY_ROWS, Schema
from .cells import Cells, totals
from .features import MOST_CLASSES


@dataclass(frozen=True, eq=False)
class Keys:
    """The levels of all keys follow each other. Each key's first stands for a gap in it."""

    columns: Tensor  # int64 [keys] places in a row
    starts: Tensor  # int64 [keys] where each one's levels begin
    effects: Tensor  # float32 [levels, features]
    doubts: Tensor  # float32 [levels, features] the effects' posterior stds

    def levels_of(self, values: Tensor) -> Tensor:
        """int64 [..., keys] of rows in the user's units."""
        return self.starts + 1 + values[..., self.columns].nan_to_num(-1).long()

    def of_cells(self, cells: Cells) -> Tensor:
        return self.effects[cells.levels, cells.feature[:, None]].sum(1)


def keys_of(schema: Schema, features: int, device: torch.device) -> Keys:
    """With no effects yet."""
    counts = [len(schema.columns[place].categories) for place in schema.modelled]
    sizes = {column: 1 + count for column, count in enumerate(counts) if count > MOST_CLASSES}
    ends = torch.tensor([0, *sizes.values()], device=device).cumsum(0)
    zeros = torch.zeros(int(ends[-1]), features, dtype=torch.float32, device=device)
    return Keys(torch.tensor([*sizes], dtype=torch.int64, device=device), ends[:-1], zeros, zeros)


def fit_keys(keys: Keys, cells: Cells, residual: Tensor, used: Tensor, ranks: Ranks) -> tuple[Keys, Tensor]:
    """One key after another, on the cells that are `used`. Also returns what they leave of each `residual`.

    That is by the effects of the level's other cells, as it will be for a gap, and without their error.
    """
    effects, doubts = torch.zeros_like(keys.effects), torch.zeros_like(keys.doubts)
    bounds, features = [*keys.starts.tolist(), len(effects)], effects.shape[1]
    for levels, start, stop in zip(cells.levels.T, bounds, bounds[1:], strict=False):
        place, weight = (levels - start, cells.feature), (used & (levels > start)).double()
        powers = torch.stack([weight, weight * residual, weight * residual.square()], dim=1)
        sums = totals(powers, place[0] * features + place[1], (stop - start) * features).view(-1, features, 3)
        count, total, squares = ranks.sum(sums).unbind(2)  # [levels, features]
        within, between = _variances(count, total, squares)
        effects[start:stop], doubts[start:stop] = _posterior(count, total, within, between)
        own = within[cells.feature], between[cells.feature]
        effect, doubt = _posterior(count[place] - weight, total[place] - weight * residual, *own)
        residual = (residual - effect) / (1 + doubt.square() / own[0]).sqrt()
    return replace(keys, effects=effects, doubts=doubts), residual


def _variances(count: Tensor, total: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    """[features] within and between the levels, by the analysis of variance."""
    cells, levels = count.sum(0).clamp(min=1), (count > 0).sum(0)
    explained = (total.square() / count.clamp(min=1)).sum(0)
    left = squares.sum(0) - explained + 1  # with one made-up cell
    within = (left / (cells - levels + 1)).clamp(min=1e-9)
    return within, ((explained - levels * within) / cells).clamp(min=0)


def _posterior(count: Tensor, total: Tensor, within: Tensor, between: Tensor) -> tuple[Tensor, Tensor]:
    is_shown = count >= LEAST_KEY_ROWS
    variance = between * within / (within + count * is_shown * between)
    return variance / within * total * is_shown, variance.sqrt()
