"""Narrows the draws of columns that the others all but determine.

Training leaves every std above a floor, without which it is unstable. Such a column is then predicted far
better than its std admits, and its intervals would be several times too wide. So small departures of a
draw from the posterior mean are shrunk, by a factor found on hidden cells. Large ones, where the row
leaves real doubt, stay as they are.

A sharpness is float64 [2, numeric columns]: the factor, and the departure (in the model's units) that
gets half the shrinking.
"""

import torch
from torch import Tensor

from ..data.warp import Warp
from .cells import encode
from .draws import draw_cells
from .means import ensemble_means
from .member import Member

_NEAR_FLOOR = 4  # a column is sharpened only if its usual std is within this many floors
_REACH = 7  # in those usual stds
_DRAWS, _LEAST_CELLS = 4, 20


def sharpen(drawn: Tensor, mean: Tensor, sharpness: Tensor, warp: Warp) -> Tensor:
    """`drawn` and `mean` are [rows, columns] in the user's units."""
    (factor, reach), numbers, mean = sharpness, drawn[:, : warp.columns], mean[:, : warp.columns]
    departure = numbers - mean
    narrowed = mean + departure * _shrinking(departure * warp.slope(mean) / reach, factor)
    return torch.cat([narrowed.where(factor < 1, numbers), drawn[:, warp.columns :]], dim=1)


def find_sharpness(members: list[Member], truth: Tensor, cells: Tensor, tags: Tensor, ties: Tensor) -> Tensor:
    """From the `cells` of `truth`, hidden again. Columns with `ties` have a floor that is real."""
    first = members[0]
    warp, floor = first.warp, first.decoder.floor
    log_std = first.decoder(first.bank.z[:: len(first.bank.z) // 256]).log_std
    usual, numeric = torch.atleast_2d(log_std).median(0).values.exp(), slice(warp.columns)
    sharpness = torch.stack([torch.ones_like(usual), _REACH * usual]).double()
    wanted = (usual < _NEAR_FLOOR * floor) & ~ties & warp.censored.isinf().all(0)
    wanted &= cells[:, numeric].sum(0) >= _LEAST_CELLS
    rows = cells[:, numeric][:, wanted].any(1)
    if not first.settings.prior or first.decoder.noise == "fixed" or not rows.any():
        return sharpness
    truth, cells, tags = truth[rows], cells[rows], tags[rows]
    x = encode(warp, truth.masked_fill(cells, torch.nan))
    truth, cells, mean = truth[:, numeric], cells[:, numeric], ensemble_means(members, x, tags)[:, numeric]
    turns = [(member, range(member.index, _DRAWS, len(members))) for member in members[:_DRAWS]]
    drawn = [
        each[:, numeric]
        for member, draws in turns
        for each in draw_cells(member, x, tags, draws, 0, 0, floor)
    ]
    to_reaches = warp.slope(mean) / sharpness[1]
    errors, departures = ((truth - mean) * to_reaches).abs(), ((torch.stack(drawn) - mean) * to_reaches).abs()
    tight = cells & (departures.amax(0) < 1)
    tried = torch.logspace(0, -2, 41, dtype=torch.float64, device=x.device)
    for column in (wanted & (tight.sum(0) >= _LEAST_CELLS)).nonzero()[:, 0].tolist():
        # Make the draws' 90% half-width that of the errors.
        error = errors[tight[:, column], column].quantile(0.9)
        width = departures[:, tight[:, column], column].quantile(0.9)
        sharpness[0, column] = tried[(width * _shrinking(width, tried) - error).abs().argmin()]
    return sharpness


def _shrinking(in_reaches: Tensor, factor: Tensor) -> Tensor:
    return 1 - (1 - factor) / (1 + in_reaches**6)
