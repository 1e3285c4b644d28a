"""The held-out cells as features, and the sums and comparisons made on them, over all ranks."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..data.ranks import Ranks
from .features import Features

LEAST_CELLS = 20  # to tell two predictions apart
CLEARLY = 1.65  # standard errors: a one-sided test at 5%


@dataclass(frozen=True, eq=False)
class Validation:
    features: Features
    shown: Tensor  # [rows, features] without the held-out cells
    truth: Tensor  # NaN but in the held-out cells
    hashes: Tensor
    latent_mean: Tensor
    latent_draws: Tensor  # [draws, rows, features]
    earlier_cells: Tensor  # [features] how many were held out before an update
    ranks: Ranks

    @cached_property
    def cells(self) -> Tensor:
        return ~self.truth.isnan()

    @cached_property
    def count(self) -> Tensor:
        return self.ranks.sum(self.cells.sum(0)).double()

    @cached_property
    def is_update(self) -> bool:
        return bool(self.earlier_cells.any())

    def averaged(self, earlier: Tensor, found: Tensor) -> Tensor:
        """What these cells have `found`, and what the earlier ones did, each by its number of cells."""
        return earlier.lerp(found, self.count / (self.count + self.earlier_cells).clamp(min=1))

    def spread(self, values: Tensor) -> Tensor:
        """[cells], by feature and then by row, to [rows, features]."""
        result = torch.zeros_like(self.truth)
        result.T[self.cells.T] = values
        return result

    def sum(self, values: Tensor) -> Tensor:
        """[rows, features] to [features]."""
        return self.ranks.sum(values.where(self.cells, 0).sum(0))

    def by_column(self, values: Tensor) -> Tensor:
        """Each feature gets its column's total."""
        return self.features.by_column(values)[..., self.features.owner]

    def squared_error(self, mean: Tensor) -> Tensor:
        """[features] summed."""
        return self.sum((mean - self.truth).square())

    def clearly_less(self, first: Tensor, second: Tensor) -> Tensor:
        """[features] above 0 where a paired test puts a column's `first` losses below the `second`."""
        gain = self.by_column((second - first).where(self.cells, 0))
        total, squares = self.sum(gain), self.sum(gain.square())
        z = total / (squares - total.square() / self.count.clamp(min=1)).clamp(min=1e-300).sqrt()
        return torch.where(self.count < LEAST_CELLS, 0, z).sub_(CLEARLY).clamp_(-4, 4)
