"""Uncertainty about the linear regressions, so that each draw has coefficients of its own.

A regression on n rows has coefficients with covariance s² (X'X)^-1. Keeping X'X for every column would take
features³ numbers. So it is taken as n times the normal's covariance, except along one axis: the one in which
the rows where the column was observed differ from the others. That is where its gaps are extrapolated.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...data.ranks import Ranks
from .normal import Normal

_LEAST_VARIANCE = 0.01
_STEP = 0.5  # standard errors; exact means of two sets that differ by one row would give that row away


@dataclass(frozen=True, eq=False)
class ObservedRows:
    """For each feature, the rows in which it was observed."""

    mean: Tensor  # [features, features] of their completed cells
    variance: Tensor  # [features] along the axis from the normal's mean to theirs, where all rows have 1

    def joined(self, other: "ObservedRows", share: Tensor) -> "ObservedRows":
        """`share` [features] is the other's part of the rows."""
        return ObservedRows(
            self.mean.lerp(other.mean, share[:, None]), self.variance.lerp(other.variance, share)
        )


def describe_rows(normal: Normal, completed: Tensor, seen: Tensor, ranks: Ranks) -> ObservedRows:
    count = ranks.sum(seen.sum(0)).clamp(min=1)
    centred = completed - normal.mean
    shift = ranks.sum(seen.double().T @ centred) / count[:, None]
    root, step = torch.linalg.cholesky(normal.covariance), _STEP * count.double().rsqrt()
    whitened = torch.linalg.solve_triangular(root, shift.T, upper=False)  # [axes, features]
    shift = (root @ ((whitened / step).round_() * step)).T
    direction = shift @ normal.precision
    distance = (direction * shift).sum(1).clamp(min=1e-18).sqrt()
    along = centred @ direction.T / distance - distance  # [rows, features]
    variance = ranks.sum(along.square_().mul_(seen).sum(0)) / count
    return ObservedRows(normal.mean + shift, variance.where(distance > 1e-6, 1).clamp(min=_LEAST_VARIANCE))


class CoefficientDraws:
    """Each draw's departures from the fitted regressions, in units of the residuals' std."""

    def __init__(self, normal: Normal, observed: ObservedRows, randoms: list[np.random.Generator]) -> None:
        size, self._mean = len(normal.mean), normal.mean
        identity = torch.eye(size).to(normal.mean)
        self._whiten = whiten = torch.linalg.solve_triangular(
            torch.linalg.cholesky(normal.covariance), identity, upper=False
        ).T
        # Each has a row for each feature, and is a direction among whitened rows. float32 will do for noise.
        own = (whiten / whiten.norm(dim=1, keepdim=True) / 2**0.5).float()  # that of its residual
        shift = self.whitened(observed.mean)
        axis = shift / shift.norm(dim=1, keepdim=True).clamp(min=1e-9)
        error = (normal.counts + normal.ridge).clamp(min=1).rsqrt()[:, None]
        stretch = axis * (observed.variance.rsqrt() - 1)[:, None]
        self._slopes = identity.new_empty(size, len(randoms), size)  # [features, draws, features]
        scalars = []
        for random, slopes in zip(randoms, self._slopes.unbind(1), strict=True):
            noise = torch.from_numpy(random.standard_normal((size + 2, size))).to(own)
            # Symmetric, since x on y and y on x share one error.
            tilt = (own @ (noise[2:] + noise[2:].T)).double()
            tilt.addcmul_(stretch, (tilt * axis).sum(1, keepdim=True))
            torch.mul(tilt, error, out=slopes)
            scalars.append(torch.stack([noise[0] - (tilt * shift).sum(1), noise[1] / 2**0.5]))
        self._intercepts, spreads = torch.stack(scalars, dim=2) * error
        self.factors = spreads.exp()  # [features, draws] on the residuals' std

    def whitened(self, completed: Tensor) -> Tensor:
        """Of rows whose gaps hold their means."""
        return (completed - self._mean) @ self._whiten

    def shifts(self, feature: int, whitened: Tensor) -> Tensor:
        """[rows, draws]. The limit is for a row that is far off a relation."""
        return (whitened @ self._slopes[feature].T + self._intercepts[feature]).clamp_(-8, 8)
