"""Puts a draw on a value that its column has, by calibrated rounding (Yucel, He and Zaslavsky, 2008).

A column's *levels* are all its values if it has few, and otherwise those that are common, such as 0. Each
level takes the draws in an interval, which is set so that it is drawn as often as it was observed.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks

_MOST_LEVELS = 256
_MOST_SINGLE = 0.05  # the share of cells whose value occurs once, which is about the chance of a new value
_LEAST_SHARE, _LEAST_CELLS = 0.02, 5  # of a level among many values
FURTHEST = 3.0  # stds that a draw may be moved, so that a cell which its row determines stays as it is


@dataclass(frozen=True, eq=False)
class Rounding:
    counts: Tensor  # int64 [features] of levels
    levels: Tensor  # [3, levels] in the user's units: the values, and their intervals' lows and highs

    @cached_property
    def by_feature(self) -> tuple[Tensor, ...]:
        return tuple(each.contiguous() for each in self.levels.split(self.counts.tolist(), dim=1))

    def __call__(self, feature: int, drawn: Tensor, std: Tensor) -> Tensor:
        """A draw that its interval would move too far takes the nearest level, or else stays."""
        values, lows, highs = self.by_feature[feature]
        if not len(values):
            return drawn
        level = (torch.searchsorted(lows, drawn, right=True) - 1).clamp_(min=0)
        is_inside = (lows[level] <= drawn) & (drawn <= highs[level])
        nearest = values[torch.searchsorted((values[1:] + values[:-1]) / 2, drawn)]
        reach = FURTHEST * std
        result = nearest.where(is_inside & ((nearest - drawn).abs() < 2 * reach), drawn)
        return values[level].where(is_inside & ((values[level] - drawn).abs() < reach), result)


def calibrate_rounding(cells: Tensor, sizes: list[int], ranks: Ranks) -> Rounding:
    """`cells` [2, cells] has observed values and draws of them, with `sizes` of each feature in turn."""
    own = [np.sort(each.numpy()) for each in cells.cpu().split(sizes, dim=1)]  # which no longer make rows
    levels = [_intervals(*np.hstack(parts)) for parts in zip(*ranks.gather(own), strict=True)]
    counts = torch.tensor([each.shape[1] for each in levels], device=cells.device)
    return Rounding(counts, torch.from_numpy(np.hstack(levels)).to(cells.device))


def _intervals(observed: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    values, counts = np.unique(observed, return_counts=True)
    has_few = len(values) <= _MOST_LEVELS and (counts == 1).sum() <= _MOST_SINGLE * len(observed)
    is_level = has_few | (counts >= max(_LEAST_SHARE * len(observed), _LEAST_CELLS))
    if not is_level.any():
        return np.empty((3, 0))
    shares = np.append(0, counts.cumsum()) / len(observed)
    edges = np.interp(shares * (len(drawn) - 1), np.arange(len(drawn)), np.sort(drawn))
    edges[0], edges[-1] = min(edges[0], values[0]), max(edges[-1], values[-1])
    return np.stack([values, edges[:-1], edges[1:]])[:, is_level]
