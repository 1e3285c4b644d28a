"""How far a prediction may follow cells that lie beyond the training range.

A line goes on where the training rows bear it out. Where they show a curve, or too little to tell, the error
of going on soon exceeds the gain. A prediction then falls back to the one that is made without those cells.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.ops import Ops
from .features import Features, widest
from .linear.normal import Normal

_ROWS = 16_384
MOST_BEND = 6.0  # stds over which a slope goes on changing; with no limit, heavy tails cost california 3%
_CURVE_ERROR = 2.0  # since a square is not the only way to bend
_NEARLY_EXACT = 0.4  # over the rows, a variance some 20 times what the ridge leaves to an exact relation
CONTRADICTION, SURENESS = 6.0, 32  # stds given the row; the power of the share that the row explains
_SLOPE_ERROR = 0.2  # of a pair's residual variance, for each squared std beyond the range


class PairWeights(NamedTuple):
    """[sources, features] what a source beyond its range adds to a prediction's gain, and to its errors."""

    gain: Tensor  # for its squared distance from the mean
    curve: Tensor  # for its squared bend
    slope: Tensor  # for its squared excess
    contradiction: Tensor  # for its surprise, given the rest of its row


@dataclass(frozen=True, eq=False)
class Extrapolation:
    ends: Tensor  # [2, features] of the training range in the user's units; finite only for plain numbers
    curvature: Tensor  # float32 [features, features] the expected c² in: second = a + b first + c first²

    def widened(self, features: Features, values: Tensor, ranks: Ranks) -> "Extrapolation":
        """To take in these rows."""
        cells = values[:, features.column].clamp(*features.clip)
        own = torch.stack([cells.nan_to_num(math.inf).amin(0), cells.nan_to_num(-math.inf).amax(0)])
        return replace(self, ends=widest([*ranks.gather(own.cpu()), self.ends.cpu()]).to(self.ends))

    def trust(self, ops: Ops, features: Features, normal: Normal, values: Tensor) -> Tensor:
        """[rows, the block's columns]: the gain of following the line, over that gain plus its error."""
        cells, x = values[:, features.column], features.encode(values)
        variance = normal.given(ops, x).variance
        excess = ((cells - cells.clamp(*self.ends)) / features.scale).nan_to_num_().clamp_(-1e9, 1e9)
        used = excess.any(0).nonzero()[:, 0]
        edge = ((cells.clamp(*self.ends) - features.centre) / features.scale - normal.mean)[:, used]
        edge, excess = edge.where(excess[:, used] != 0, 0), excess[:, used]  # [rows, used]
        weights = self.pair_weights(normal, used)

        gain = (edge + excess).square() @ weights.gain
        bend = excess * (2 * edge + excess).clamp(-MOST_BEND, MOST_BEND)  # what the square gains out there
        error = bend.square() @ weights.curve + excess.square() @ weights.slope
        inexact = variance / exact_variance(normal)
        error *= inexact.clamp(max=1) ** 4  # a total holds at any distance

        # A cell that the rest of its row all but determines, and contradicts, is more likely an error.
        is_outside = torch.zeros_like(x, dtype=torch.bool)
        is_outside[:, used] = excess != 0
        expected, doubt, _ = normal.given(
            ops, x.masked_fill(is_outside[:, features.firsts][:, features.owner], math.nan)
        )
        doubt = doubt[:, used].clamp(1e-9, 1)
        miss = ((x - expected)[:, used].nan_to_num().abs() - CONTRADICTION * doubt.sqrt()).clamp(min=0)
        error += (miss.square() * (1 - doubt) ** SURENESS / doubt) @ weights.contradiction
        own = features.membership * ~features.is_bent[:, None]
        return (gain @ own) / ((gain + error) @ own).clamp(min=1e-30)

    def pair_weights(self, normal: Normal, sources: Tensor | slice) -> PairWeights:
        slopes = _slopes(normal)[sources]
        residual = normal.covariance.diagonal() - slopes * normal.covariance[sources]
        return PairWeights(
            gain=slopes.square() + residual / normal.rows,
            curve=_CURVE_ERROR * self.curvature[sources].double(),
            slope=_SLOPE_ERROR * residual,
            contradiction=slopes.square(),
        )


def exact_variance(normal: Normal) -> Tensor:
    """[] below which a gap's relation to its row counts as nearly exact."""
    return _NEARLY_EXACT / normal.rows.clamp(max=_ROWS)


def endless(count: int, device: torch.device) -> Tensor:
    """[2, count] ranges that hold every value."""
    return torch.tensor([[-math.inf], [math.inf]], dtype=torch.float64, device=device).repeat(1, count)


def unlimited(features: int, device: torch.device) -> Extrapolation:
    curvature = torch.zeros(features, features, dtype=torch.float32, device=device)
    return Extrapolation(endless(features, device), curvature)


def fit_extrapolation(features: Features, normal: Normal, values: Tensor, ranks: Ranks) -> Extrapolation:
    x = features.encode(values[: ranks.part(_ROWS)]) - normal.mean
    seen, x = ~x.isnan(), x.nan_to_num_()

    def summed(first: Tensor, second: Tensor) -> Tensor:
        return ranks.sum((first.float().T @ second.float()).double())

    # Each feature's square, less the part that its own line explains.
    count, total, squares, cubes = ranks.sum(torch.stack([seen.sum(0), *((x**k).sum(0) for k in (1, 2, 3))]))
    mean = total / count.clamp(min=1)
    tilt = (cubes - mean * squares) / (squares - mean * total).clamp(min=1e-9)
    square = (x.square() - squares / count.clamp(min=1) - tilt * (x - mean)) * seen

    slopes, information = _slopes(normal), summed(square.square(), seen) + 1e-6
    residual = normal.covariance.diagonal() - slopes * normal.covariance
    estimate = (summed(square, x) - slopes * summed(square * x, seen)) / information
    estimate *= normal.covariance != 0  # that of a rare feature would give its rows away
    curvature = (estimate.square() + residual.clamp(min=0) / information).clamp(max=1)
    is_plain = (features.level < 0) & ~features.is_bent
    ends = features.training_range.where(is_plain, endless(len(features), x.device))
    return Extrapolation(ends, ranks.of_lead(curvature.float()))


def _slopes(normal: Normal) -> Tensor:
    """[features, features] of the second on the first alone."""
    return normal.covariance / normal.covariance.diagonal()[:, None]
