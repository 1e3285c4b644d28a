"""Narrows the draws of columns that the others all but determine.

Training keeps every std above a floor, without which it is unstable. Such a column is then predicted far
better than its floor admits, and its intervals would be several times too wide. So small departures of a
draw from the posterior mean are shrunk, by a factor found on hidden cells. Large ones, where the row
leaves real doubt, stay as they are.
"""

import torch
from torch import Tensor

from ..data.warp import Warp
from .draws import draw_cells
from .means import ensemble_means
from .member import Member

_REACH = 10  # in floors: the departure that gets half the shrinking
_FACTORS = (1.0, 0.85, 0.7, 0.6, 0.5, 0.42, 0.35, 0.3, 0.25, 0.2, 0.15, 0.1)
_DRAWS, _LEAST_CELLS = 4, 20


def sharpen(drawn: Tensor, mean: Tensor, factors: Tensor, warp: Warp, floor: Tensor) -> Tensor:
    """`drawn` and `mean` are [rows, columns] in the user's units, and `factors` is [columns]."""
    departure = drawn - mean
    narrowed = mean + departure * _shrinking(departure * warp.slope(mean) / floor, factors)
    return narrowed.where(factors < 1, drawn)


def find_factors(members: list[Member], truth: Tensor, cells: Tensor, tags: Tensor, ties: Tensor) -> Tensor:
    """float64 [columns], from the `cells` of `truth` hidden again. Columns with `ties` have a true floor."""
    first = members[0]
    warp, floor = first.warp, first.decoder.floor
    factors = torch.ones_like(warp.centre)
    if not first.settings.prior or first.decoder.noise == "fixed":
        return factors
    _, log_std = first.decoder(first.bank.z[:: len(first.bank.z) // 256])
    at_floor = log_std.reshape(-1, warp.columns).median(0).values.exp() < 2 * floor
    at_floor &= ~ties & warp.censored.isinf().all(0) & (cells.sum(0) >= _LEAST_CELLS)
    rows = cells[:, at_floor].any(1)
    if not rows.any():
        return factors
    truth, cells, tags = truth[rows], cells[rows], tags[rows]
    x = warp.encode(truth.masked_fill(cells, torch.nan))
    mean = ensemble_means(members, x, tags)
    turns = [(member, range(member.index, _DRAWS, len(members))) for member in members[:_DRAWS]]
    drawn = [each for member, draws in turns for each in draw_cells(member, x, tags, draws, 0, 0, floor)]
    in_floors = warp.slope(mean) / floor
    errors, departures = ((truth - mean) * in_floors).abs(), ((torch.stack(drawn) - mean) * in_floors).abs()
    tight = cells & (departures.amax(0) < _REACH)
    tried = factors.new_tensor(_FACTORS)
    for column in (at_floor & (tight.sum(0) >= _LEAST_CELLS)).nonzero()[:, 0].tolist():
        # Make the draws' 90% half-width that of the errors.
        error = errors[tight[:, column], column].quantile(0.9)
        width = departures[:, tight[:, column], column].quantile(0.9)
        factors[column] = tried[(width * _shrinking(width, tried) - error).abs().argmin()]
    return factors


def _shrinking(in_floors: Tensor, factors: Tensor) -> Tensor:
    return 1 - (1 - factors) / (1 + (in_floors / _REACH).square())
