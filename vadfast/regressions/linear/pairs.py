"""Correlations from the rows that show both of a pair. They find a strong link in a mostly empty table."""

import math

import torch
from torch import Tensor

from ...data.ranks import Ranks

_MOST_SCORE = 3.0  # stds, so that one row cannot make a pair
_MOST_CORRELATION = 0.98


class Pairs:
    """Of standardised rows `x` [rows, features], with NaN in the gaps."""

    def __init__(self, x: Tensor, ranks: Ranks) -> None:
        self._seen, self._ranks = (~x.isnan()).float(), ranks
        self._x = x.float().clamp(-_MOST_SCORE, _MOST_SCORE).nan_to_num_()
        self._squares = self._x.square()

    def correlations(self, part: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Two of [part, features]: the correlations, and their z²."""
        x, seen, squares = self._x, self._seen, self._squares
        factors = (x, x), (seen, seen), (squares, seen), (seen, squares)
        cross, rows, own, other = (self._ranks.sum(left[:, part].T @ right) for left, right in factors)
        correlation = cross.div_(own.mul_(other).clamp_(min=1e-9).sqrt_())
        return correlation, rows.mul_(correlation.square())


def strongest_links(x: Tensor, ranks: Ranks) -> Tensor:
    """The covariance if each feature depends on the closest one before it, where that is beyond chance.

    From independence, EM would need hundreds of steps to find a link that one row in a hundred shows.
    """
    size = x.shape[1]
    correlation, strength = Pairs(x, ranks).correlations(slice(None))
    best, parent = strength.tril(-1).max(1, keepdim=True)
    slope = (correlation.gather(1, parent) * (best > 2 * math.log(size) + 2)).to(x)
    slope.clamp_(-_MOST_CORRELATION, _MOST_CORRELATION)
    identity = torch.eye(size).to(x)
    links = torch.zeros_like(identity).scatter_(1, parent, slope)
    paths = torch.linalg.solve_triangular(identity - links, identity, upper=False)
    return ranks.of_lead(paths * (1 - slope.T.square()) @ paths.T)
