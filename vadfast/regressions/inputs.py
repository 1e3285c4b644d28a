"""Chooses the few features that each one's network and trees see."""

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.ops import Ops
from ..kernels.torch_ops.cells import INPUTS
from .features import Features
from .linear.normal import Normal

_RIDGE = 0.05  # or near copies would take all of each other's partial correlation
_BINS, _MOST_ROWS, _WORK = 16, 8192, 5e7  # the last is rows times pairs of features
_MOST_RESIDUAL = 3.0  # stds
_CLEARLY = 6.0  # standard errors


def choose_inputs(ops: Ops, normal: Normal, features: Features, values: Tensor) -> Tensor:
    """int64 [features, INPUTS]: each feature, and then those that are most related to it, by a line or not.

    Where other columns are too few, its own feature fills the places.
    """
    identity = torch.eye(len(features)).to(normal.mean)
    partial = _correlations(torch.linalg.inv(normal.covariance + _RIDGE * identity))
    if len(features) > INPUTS:
        rows = min(_MOST_ROWS, int(_WORK / len(features) ** 2))
        partial = partial.maximum(_correlation_ratios(ops, normal, features.encode(values[:rows])))
    score = _correlations(normal.covariance) + 2 * partial
    # A bent copy tells nothing that its number does not.
    is_other = (features.owner[:, None] != features.owner) & ~features.is_bent
    score = score.where(is_other, -1) + 9 * identity
    score = functional.pad(score, (0, INPUTS), value=-1)
    best = score.argsort(dim=1, descending=True, stable=True)[:, :INPUTS]
    return best.where(score.gather(1, best) >= 0, best[:, :1])


def _correlations(matrix: Tensor) -> Tensor:
    root = matrix.diagonal().sqrt()
    return (matrix / root / root[:, None]).abs()


def _correlation_ratios(ops: Ops, normal: Normal, x: Tensor) -> Tensor:
    """[features, features] the larger of a pair's two: of one's linear residual, over bins of the other.

    Chance is taken off. A schedule, such as a tariff by the hour, may have no correlation at all.
    """
    seen = (~x.isnan()).float()
    residual = ((normal.given(ops, x).mean - normal.mean) @ normal.precision).float() * seen
    residual /= (residual.square().sum(0) / seen.sum(0).clamp(min=1)).sqrt().clamp(min=1e-30)
    residual = residual.clamp_(-_MOST_RESIDUAL, _MOST_RESIDUAL)
    residual = (residual - residual.sum(0) / seen.sum(0).clamp(min=1)) * seen
    cells = x.T.contiguous().nan_to_num(torch.inf)
    ranks = torch.searchsorted(cells.sort().values, cells).T
    bins = (ranks * _BINS / seen.sum(0).clamp(min=1)).long()  # [rows, features]; a gap's is beyond the last
    chi_square = torch.zeros_like(normal.covariance)
    for number in range(_BINS):
        is_in = (bins == number).float() * seen
        chi_square += (is_in.T @ residual).square() / (is_in.T @ residual.square()).clamp(min=1e-9)
    excess = (chi_square - _BINS - _CLEARLY * (2 * _BINS) ** 0.5).clamp(min=0) / (seen.T @ seen).clamp(min=1)
    return excess.maximum(excess.T).sqrt()
