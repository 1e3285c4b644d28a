"""Observed cells that the first member goes without in training, to judge it by."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...data.ranks import Ranks
from ...kernels.decoder import Decoded, Decoder
from ...model.likelihoods import Likelihood
from .copies import with_copies

_LEAST_ROWS, _MOST_ROWS, _MOST_CELLS = 2048, 8192, 1 << 18
_ROW_SHARE = 0.15  # between those limits
_SHARE = 0.1
_LEAST_OBSERVED = 15  # a column with fewer among those rows cannot spare any


class HeldOut:
    """A tenth of the observed cells in some rows of the training set. Errors pool the ranks.

    Attributes:
        x: A copy of the training set without those cells.
    """

    def __init__(
        self, x: Tensor, random: np.random.Generator, ranks: Ranks, copies: bool, cosines: list[int]
    ) -> None:
        """With `copies`, a repeated row loses the same cells in each copy, which would give them away.

        Likewise, an angle's sine goes with its cosine.
        """
        self.x, self.ranks = x.clone(), ranks
        rows = min(int(_ROW_SHARE * ranks.total(len(x))), _MOST_ROWS, _MOST_CELLS // x.shape[1])
        chosen = np.sort(
            random.choice(len(x), min(len(x), ranks.part(max(rows, _LEAST_ROWS))), replace=False)
        )
        chosen, first = with_copies(x, chosen, random) if copies else (chosen, slice(None))
        self.rows = torch.from_numpy(chosen).to(x.device)
        self.whole = x[self.rows]  # [rows, columns]
        observed = ~self.whole.isnan()
        chance = torch.from_numpy(random.random(observed.shape, dtype=np.float32)[first]).to(x.device)
        chance[:, [index + 1 for index in cosines]] = chance[:, cosines]
        self.cells = observed & (chance < _SHARE) & (ranks.sum(observed.sum(0)) >= _LEAST_OBSERVED)
        self.count = ranks.total(int(self.cells.sum()))
        self.x[self.rows] = self.whole.masked_fill(self.cells, math.nan)

    def mean(self, values: Tensor) -> float:
        total, count = self.ranks.sum(torch.stack([values.sum(), values.new_tensor(len(values))]))
        return float(total / count)

    def rmse(self, errors: Tensor) -> Tensor:
        """Per column, over the held-out cells of `errors` [rows, columns]. NaN where there are none."""
        errors = errors.where(self.cells, 0)
        total = self.ranks.sum
        unit = total(errors.abs().amax(0)).clamp(min=torch.finfo(errors.dtype).tiny)  # keeps squares in range
        return unit * (total((errors / unit).square().sum(0)) / total(self.cells.sum(0))).sqrt()

    def log_loss(self, predict: Callable[[Tensor], Decoded], decoder: Decoder) -> float:
        """`predict` is asked only for the rows that lost a cell, which are few in a narrow table."""
        used = self.cells.any(1).nonzero()[:, 0]
        scores = Likelihood(decoder).score(self.whole[used], predict(self.rows[used]))
        return self.mean(-scores[self.cells[used]])
