"""Draws a number about its prediction, with the residual of a training cell whose prediction was like it.

These are local residual draws (Schenker and Taylor, 1996), which keep a column's skew and tails. In a column
with many ties, a draw that lands near its donor's value takes that value, as in predictive mean matching.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from .examples import Examples

MOST_DONORS = 1024
_LEAST_DONORS = 20  # a feature with fewer gets normal residuals
_TIED = 0.02  # the chance that two donors have one value
_WINDOW, _TIED_WINDOW = 128, 64
_NEAR, _NEAR_MASS = 0.5, 2.0  # stds; without the second, a mostly-zero column got 2 points too few zeros
_RUN = 24  # donors with like predictions, among which thinning is even
_CORE = 2.0  # stds; scaling up a residual beyond this too put spambase's energy distance up by 15%


@dataclass(frozen=True, eq=False)
class Residuals:
    donors: Tensor  # float64 [features, 3, donors] prediction (rising), std and value, padded with zeros
    counts: Tensor  # int64 [features]
    ties: Tensor  # int64 [features] 0 for few, 1 for many, and 2 where there are only two values

    @cached_property
    def _sizes(self) -> list[tuple[int, int]]:
        return list(zip(self.counts.tolist(), self.ties.tolist(), strict=True))

    @cached_property
    def _running(self) -> Tensor:
        """[features, 1 + donors] the sums of the standardised residuals before each donor."""
        mean, std, value = self.donors.cpu().unbind(1)
        residuals = ((value - mean) / std).nan_to_num(0, 0, 0)
        return torch.nn.functional.pad(residuals.cumsum(1), (1, 0)).to(self.donors.device)

    def draw(self, feature: int, mean: Tensor, std: Tensor, chance: Tensor, support: Tensor) -> Tensor:
        """`chance` is uniform, and `support` [2] the feature's range."""
        (count, ties), (low, high) = self._sizes[feature], support
        mean = mean.clamp(low, high)
        if ties == 2:
            return high.where(chance * (high - low) < mean - low, low)
        means, stds, values = self.donors[feature, :, :count]
        window = min(_TIED_WINDOW if ties else _WINDOW, count)
        first = (torch.searchsorted(means, mean.contiguous()) - window // 2).clamp_(0, count - window)
        donor = first + (chance * window).long().clamp_(max=window - 1)
        value = values[donor]
        residual = (value - means[donor]) / stds[donor]
        core = residual.clamp(-_CORE, _CORE)
        drawn = mean + std * core + stds[donor].minimum(std) * (residual - core)
        if ties:
            near = torch.where((value == low) | (value == high), _NEAR_MASS, _NEAR)
            drawn = value.where((drawn - value).abs() < near * std, drawn)
        else:  # or the window's own chance error would be in every draw
            drawn -= std * (self._running[feature, first + window] - self._running[feature, first]) / window
        return drawn.clamp(low, high)


def collect_residuals(mean: Tensor, std: Tensor, examples: Examples, ranks: Ranks) -> Residuals:
    """From [features, rows] predictions of the examples."""
    cells = torch.stack([mean, std, examples.target], dim=1).cpu().numpy()
    # Sorted, the cells of different features no longer make rows.
    own = [each[:, each[0].argsort()] for each in (each[:, ~np.isnan(each[2])] for each in cells)]
    pooled = [np.hstack(parts) for parts in zip(*ranks.gather(own), strict=True)]
    kept = [_thinned(each) if each.shape[1] >= _LEAST_DONORS else _normal_donors() for each in pooled]
    counts = [each.shape[1] for each in kept]
    donors = np.stack([np.pad(each, ((0, 0), (0, max(counts) - each.shape[1]))) for each in kept])
    ties = [_ties(each[2], *ends) for each, ends in zip(pooled, examples.support.tolist(), strict=True)]
    ties = [
        0 if tie == 1 and each.shape[1] < _LEAST_DONORS else tie
        for tie, each in zip(ties, pooled, strict=True)
    ]
    return Residuals(
        *(torch.from_numpy(np.array(each, order="C")).to(mean.device) for each in (donors, counts, ties))
    )


def _thinned(cells: np.ndarray) -> np.ndarray:
    """Evenly by value within each run of like predictions, which leaves less noise than a random choice."""
    cells, count = cells[:, cells[0].argsort(kind="stable")], cells.shape[1]
    if count <= MOST_DONORS:
        return cells
    run = np.arange(count) * (MOST_DONORS // _RUN) // count
    order = np.lexsort((cells[2], run))
    return cells[:, np.sort(order[((np.arange(MOST_DONORS) + 0.5) * count / MOST_DONORS).astype(int)])]


def _normal_donors() -> np.ndarray:
    scores = torch.special.ndtri((torch.arange(_WINDOW, dtype=torch.float64) + 0.5) / _WINDOW).numpy()
    return np.stack([np.zeros(_WINDOW), np.ones(_WINDOW), scores])


def _ties(values: np.ndarray, low: float, high: float) -> int:
    if len(values) and math.isfinite(high - low) and np.isin(values, (low, high)).all():
        return 2
    counts = np.unique(values, return_counts=True)[1]
    return int((counts * (counts - 1)).sum() > _TIED * len(values) ** 2)
