"""Draws a number about its prediction, with the residual of a training cell whose prediction was like it.

These are local residual draws (Schenker and Taylor, 1996), which keep a column's skew and tails. In a column
with many ties, a draw that lands near its donor's value takes that value, as in predictive mean matching.

Each feature has a pool of donors. One that other features can all but determine, as a total's parts do, has
a second pool for the cells where they did. Residuals of the two sorts have nothing in common.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from .examples import Examples
from .linear.normal import Normal

MOST_DONORS = 1024
_LEAST_DONORS = 20  # a pool with fewer gets normal residuals
_TIED = 0.02  # the chance that two donors have one value
_WINDOW, _TIED_WINDOW, _WINDOWS = 128, 64, 6  # a small pool still has that many windows
_NEAR, _NEAR_MASS = 0.5, 2.0  # stds; without the second, a mostly-zero column got 2 points too few zeros
_RUN = 24  # donors with like predictions, among which thinning is even
_CORE = 2.0  # stds; scaling up a residual beyond this too put spambase's energy distance up by 15%


@dataclass(frozen=True, eq=False)
class Residuals:
    split: Tensor  # [features] the normal's std below which the second pool serves, or 0 if there is none
    donors: Tensor  # float64 [pools, 3, donors] prediction (rising), std and value, padded with zeros
    counts: Tensor  # int64 [pools]; the second pools come after all the first ones
    ties: Tensor  # int64 [pools] 0 for few, 1 for many, 2 for only two values, and -1 for normal scores

    @property
    def feature_ties(self) -> Tensor:
        return self.ties[: len(self.split)]

    @cached_property
    def _sizes(self) -> list[tuple[int, int]]:
        return list(zip(self.counts.tolist(), self.ties.tolist(), strict=True))

    @cached_property
    def _second_pools(self) -> dict[int, int]:
        features = self.split.nonzero()[:, 0].tolist()
        return {feature: pool for pool, feature in enumerate(features, len(self.split))}

    @cached_property
    def _running(self) -> Tensor:
        """[pools, 1 + donors] the sums of the standardised residuals before each donor."""
        mean, std, value = self.donors.cpu().unbind(1)
        residuals = ((value - mean) / std).nan_to_num(0, 0, 0)
        return torch.nn.functional.pad(residuals.cumsum(1), (1, 0)).to(self.donors.device)

    def draw(
        self, feature: int, mean: Tensor, std: Tensor, linear_std: Tensor, chance: Tensor, support: Tensor
    ) -> Tensor:
        """`chance` is uniform, and `support` [2] the feature's range."""
        drawn = self._from_pool(feature, mean, std, chance, support)
        if feature in self._second_pools:
            determined = self._from_pool(self._second_pools[feature], mean, std, chance, support)
            return determined.where(linear_std < self.split[feature], drawn)
        return drawn

    def _from_pool(self, pool: int, mean: Tensor, std: Tensor, chance: Tensor, support: Tensor) -> Tensor:
        (count, ties), (low, high) = self._sizes[pool], support
        mean = mean.clamp(low, high)
        if ties == 2:
            return high.where(chance * (high - low) < mean - low, low)
        means, stds, values = self.donors[pool, :, :count]
        window = min(_TIED_WINDOW if ties else _WINDOW, max(count // _WINDOWS, _LEAST_DONORS), count)
        window = count if ties < 0 else window
        first = (torch.searchsorted(means, mean.contiguous()) - window // 2).clamp_(0, count - window)
        donor = first + (chance * window).long().clamp_(max=window - 1)
        value = values[donor]
        residual = (value - means[donor]) / stds[donor]
        core = residual.clamp(-_CORE, _CORE)
        drawn = mean + std * core + (std if ties < 0 else stds[donor].minimum(std)) * (residual - core)
        if ties > 0:
            near = torch.where((value == low) | (value == high), _NEAR_MASS, _NEAR)
            return value.where((drawn - value).abs() < near * std, drawn).clamp(low, high)
        # Or the window's own chance error would be in every draw.
        drawn -= std * (self._running[pool, first + window] - self._running[pool, first]) / window
        limited = drawn.clamp(low, high)
        # With few ties there is no point mass at a limit, so a draw beyond it takes its donor's value.
        return limited if ties < 0 else drawn.where(drawn == limited, value.clamp(low, high))


def collect_residuals(
    mean: Tensor, std: Tensor, examples: Examples, normal: Normal, ranks: Ranks
) -> Residuals:
    """From [features, rows] predictions of the examples."""
    seen = ~examples.target.isnan()
    variance = normal.covariance.diagonal()
    left = 1 / normal.precision.diagonal()
    split = (variance * left) ** 0.25  # halfway between the two stds, in logs
    below = seen & (examples.std[:, :, 0] < split[:, None])
    two = normal.are_determined & (ranks.sum(below.sum(1)) >= _LEAST_DONORS)
    cells = torch.stack([mean, std, examples.target], dim=1).cpu().numpy()
    owners = [*range(len(cells)), *two.nonzero()[:, 0].tolist()]
    members = torch.cat([seen & ~(below & two[:, None]), below[two]]).cpu().numpy()
    own = [cells[feature][:, member] for feature, member in zip(owners, members, strict=True)]
    # Sorted, the cells of different features no longer make rows.
    own = [each[:, each[0].argsort()] for each in own]
    pools = [np.hstack(parts) for parts in zip(*ranks.gather(own), strict=True)]
    between = seen & (examples.target[:, :, None] != examples.support[:, None]).all(2)
    binary = ((ranks.sum(between.sum(1)) == 0) & (ranks.sum(seen.sum(1)) > 0)).tolist()
    ties = [2 if binary[feature] else _ties(each[2]) for feature, each in zip(owners, pools, strict=True)]
    kept = [_thinned(each) if each.shape[1] >= _LEAST_DONORS else _normal_donors() for each in pools]
    # A feature with two values is drawn without donors.
    kept = [each[:, :1] if own == 2 else each for each, own in zip(kept, ties, strict=True)]
    counts = [each.shape[1] for each in kept]
    donors = np.stack([np.pad(each, ((0, 0), (0, max(counts) - each.shape[1]))) for each in kept])
    donors[:, :2] = donors[:, :2].astype(np.float32)  # for the file; only the values must be exact
    arrays = (torch.from_numpy(np.array(each, order="C")).to(mean.device) for each in (donors, counts, ties))
    return Residuals(split * two, *arrays)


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


def _ties(values: np.ndarray) -> int:
    if len(values) < _LEAST_DONORS:
        return -1
    counts = np.unique(values, return_counts=True)[1]
    return int((counts * (counts - 1)).sum() > _TIED * len(values) ** 2)
