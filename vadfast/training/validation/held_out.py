"""Observed cells that the first member goes without in training, to judge it by."""

import math

import numpy as np
import torch
from torch import Tensor

from ...data.ranks import Ranks
from ...kernels.decoder import Decoder
from ...kernels.likelihood import first_classes
from ...model.likelihoods import Prediction
from .copies import with_copies

_ROWS = 2048
_SHARE = 0.1
_LEAST_OBSERVED = 15  # a column with fewer among those rows cannot spare any


class HeldOut:
    """Hides a tenth of the observed cells in some rows of `x`, in place. Errors pool the ranks."""

    def __init__(self, x: Tensor, random: np.random.Generator, ranks: Ranks, copies: bool = True) -> None:
        """With `copies`, a repeated row loses the same cells in each copy, which would give them away."""
        self.x, self.ranks = x, ranks
        chosen = np.sort(random.choice(len(x), min(len(x), ranks.part(_ROWS)), replace=False))
        chosen, first = with_copies(x, chosen, random) if copies else (chosen, slice(None))
        self.rows = torch.from_numpy(chosen).to(x.device)
        self.whole = x[self.rows]  # [rows, columns]
        observed = ~self.whole.isnan()
        chance = torch.from_numpy(random.random(observed.shape, dtype=np.float32)[first]).to(x.device)
        self.cells = observed & (chance < _SHARE) & (ranks.sum(observed.sum(0)) >= _LEAST_OBSERVED)
        self.count = ranks.total(int(self.cells.sum()))
        x[self.rows] = self.whole.masked_fill(self.cells, math.nan)

    def give_back(self) -> None:
        self.x[self.rows] = self.whole

    def mean(self, values: Tensor) -> float:
        total, count = self.ranks.sum(torch.stack([values.sum(), values.new_tensor(len(values))]))
        return float(total / count)

    def rmse(self, errors: Tensor) -> Tensor:
        """Per column, over the held-out cells of `errors` [rows, columns]. NaN where there are none."""
        errors = errors.where(self.cells, 0)
        total = self.ranks.sum
        unit = total(errors.abs().amax(0)).clamp(min=torch.finfo(errors.dtype).tiny)  # keeps squares in range
        return unit * (total((errors / unit).square().sum(0)) / total(self.cells.sum(0))).sqrt()

    def log_loss(self, prediction: Prediction, decoder: Decoder) -> float:
        """The cells' mean negative log-likelihood, with any one cell's say limited."""
        y, codes = self.whole.tensor_split([decoder.columns], dim=1)
        (mean, std, probabilities), (low, high) = prediction, decoder.limits
        beyond = torch.where(y < 0, low - mean, mean - high) / std
        # Student's t with 8 degrees of freedom in place of the normal's square.
        exact = std.log() + 4.5 * (((y - mean) / std).square() / 8).log1p()
        numeric = exact.where(y.isfinite(), -torch.special.log_ndtr(beyond.clamp(min=-4)))
        chance = probabilities.gather(1, codes.nan_to_num().long() + first_classes(decoder.classes, y.device))
        return self.mean(torch.cat([numeric, -(chance + 1e-3).log()], dim=1)[self.cells])
