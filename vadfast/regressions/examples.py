"""What the networks and the residuals learn from: the normal's prediction of each observed cell."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.ops import Ops
from ..kernels.threads import in_parallel
from .features import Features, widest
from .linear.normal import Expected, Normal

_FOLDS = 8
_TOGETHER = 0.5  # the correlation of two columns' gaps
_PATTERN_ROWS = 2048
_RARE_CELLS = 10  # a network learns nothing of so few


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

    def most_std(self, ranks: Ranks) -> Tensor:
        """[features] the normal's largest std, but for a few cells."""
        std = self.std[:, :, 0].masked_fill(self.target.isnan(), 0)
        own = std.topk(min(ranks.part(_RARE_CELLS), std.shape[1])).values[:, -1]
        return torch.stack(ranks.gather(own.cpu())).amax(0).to(std.device)


def make_examples(
    ops: Ops, features: Features, normal: Normal, x: Tensor, inputs: Tensor, random: np.random.Generator
) -> Examples:
    """Each cell is hidden once, with a few others. A fill made with it in view would give it away.

    Columns that go missing together are hidden together in every other row, as they will be in use.
    """
    columns = len(features.spans)
    order = random.permuted(np.broadcast_to(np.arange(columns) % _FOLDS, (len(x), columns)), axis=1)
    folds = torch.from_numpy(order).to(x.device)
    folds[::2] = folds[::2, _first_missing_with(x[:_PATTERN_ROWS, [span.start for span in features.spans]])]
    folds = folds[:, features.owner]
    mean, std = x.new_zeros(2, len(features), len(x), inputs.shape[1])

    def hide(fold: int) -> None:
        hidden = folds == fold
        given = normal.given(ops, x.masked_fill(hidden, math.nan))
        row, feature = hidden.nonzero().unbind(1)
        cells = row[:, None], inputs[feature]
        mean[feature, row], std[feature, row] = given.mean[cells], given.variance[cells].sqrt_()

    in_parallel(hide, range(min(_FOLDS, columns)))
    return Examples(x.T, mean, std, features.support.T)


def left_out_examples(
    features: Features, normal: Normal, x: Tensor, completed: Expected, ranks: Ranks
) -> Examples:
    """Examples with no further inputs, from rows that the normal has completed already.

    With Q the precision of a row's observed cells, a cell that is left out has the residual (Q x) / Q_jj and
    the variance 1 / Q_jj. Q x is P times the completed row. Q_jj is taken as its mean over the rows, which
    follows from Q = P - P C P, where C is the gaps' covariance.
    """
    precision, covariance = normal.precision, ranks.sum(completed.covariance)
    rows = ranks.total(int((~x.isnan()).any(1).sum()))
    total = rows * precision.diagonal() - (precision @ covariance * precision).sum(1)
    own = (total / normal.counts.clamp(min=1)).clamp(1 / normal.covariance.diagonal(), precision.diagonal())
    mean = completed.mean - (completed.mean - normal.mean) @ precision / own
    return Examples(x.T, mean.T[:, :, None], own.rsqrt().expand_as(x).T[:, :, None], features.support.T)


def blind_to_follow_ups(
    make: Callable[[Tensor], Examples], features: Features, x: Tensor, follow_ups: Sequence[tuple[int, int]]
) -> Examples:
    """The examples of `x`, where those of filter questions are made with all follow-ups hidden.

    A network would learn that an empty follow-up means no, which is false for those who refused the filter.
    It drew 3% of them as yes, where 30% were.
    """
    examples = make(x)
    if follow_ups:
        filters, hidden = (
            torch.isin(features.column, features.column.new_tensor(each))
            for each in zip(*follow_ups, strict=True)
        )
        blind = make(x.masked_fill(hidden, math.nan))
        examples.mean[filters], examples.std[filters] = blind.mean[filters], blind.std[filters]
    return examples


def _first_missing_with(x: Tensor) -> Tensor:
    """[columns] the first column whose gaps go with this one's, which may be itself."""
    gaps = x.isnan().float()
    gaps = torch.nn.functional.normalize(gaps - gaps.mean(0), dim=0)
    return (gaps.T @ gaps > _TOGETHER).fill_diagonal_(True).byte().argmax(1)
