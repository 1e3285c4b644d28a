"""What the networks and the residuals learn from: the normal's prediction of each observed cell."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.ops import Ops
from ..kernels.threads import in_parallel
from .features import Features, widest
from .normal import Normal

_FOLDS = 8


class Examples(NamedTuple):
    target: Tensor  # [features, rows] NaN where there is no example
    mean: Tensor  # [features, rows, inputs] the normal's, given the row without that cell; its own is first
    std: Tensor
    support: Tensor  # [features, 2]

    def limit(self, predicted: Tensor) -> Tensor:
        return predicted.clamp(self.support[:, :1], self.support[:, 1:])

    def mean_squared_error(self, predicted: Tensor, ranks: Ranks) -> Tensor:
        squares = (self.target - self.limit(predicted)).square_()
        return ranks.sum(squares.nansum(1)) / ranks.sum((~squares.isnan()).sum(1)).clamp(min=1)

    def linear_range(self, ranks: Ranks) -> Tensor:
        """[2, features] the least and greatest of the normal's predictions."""
        linear, absent = self.mean[:, :, 0], self.target.isnan()
        own = [linear.masked_fill(absent, math.inf).amin(1), linear.masked_fill(absent, -math.inf).amax(1)]
        return widest(ranks.gather(torch.stack(own).cpu())).nan_to_num(0, 0, 0).to(linear.device)


def make_examples(
    ops: Ops, features: Features, normal: Normal, x: Tensor, inputs: Tensor, random: np.random.Generator
) -> Examples:
    """Each cell is hidden once, with a few others. A fill made with it in view would give it away."""
    columns = len(features.spans)
    order = random.permuted(np.broadcast_to(np.arange(columns) % _FOLDS, (len(x), columns)), axis=1)
    folds = torch.from_numpy(order).to(x.device)[:, features.owner]
    mean, std = x.new_zeros(2, len(features), len(x), inputs.shape[1])

    def hide(fold: int) -> None:
        hidden = folds == fold
        given = normal.given(ops, x.masked_fill(hidden, math.nan))
        row, feature = hidden.nonzero().unbind(1)
        cells = row[:, None], inputs[feature]
        mean[feature, row], std[feature, row] = given.mean[cells], given.variance[cells].sqrt_()

    in_parallel(hide, range(min(_FOLDS, columns)))
    return Examples(x.T, mean, std, features.support.T)
