"""Each column's monotone map between the user's units and the model's."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

# Gauss-Hermite nodes and weights, for means under a standard normal.
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
_QUADRATURE = list(zip(_NODES.tolist(), (_WEIGHTS / _WEIGHTS.sum()).tolist(), strict=True))
# Beyond this a value is held in float32 without its square overflowing.
LARGEST = 1e15
_WIDEST = 4.0
SLIVER = 0.1  # the y between the two limits of a two-valued column


@dataclass(frozen=True, eq=False)
class Transform:
    """y = offset + gain * asinh((x - centre) / scale), with the asinh left out where not `curved`.

    That is Johnson's S_U family: logarithmic in the tails, and linear within `scale` of the centre.
    All fields are float64, with columns on the last axis.
    """

    centre: Tensor  # a constant column's value, and NaN for an empty one
    scale: Tensor  # 0 for a constant or empty column, which the model sees as all gaps
    spread: Tensor  # about a standard deviation of x, whatever the scale
    gain: Tensor
    offset: Tensor
    curved: Tensor  # 1 or 0
    reach: Tensor  # [2] the y between which the inverse follows sinh; outside, it goes on straight
    censored: Tensor  # [2] the point masses at the column's ends, in x; -inf and inf where there is none
    bounds: Tensor  # [2] what the inverse may give, in x
    clip: Tensor  # the model sees y no further from 0 than this, so one wild cell cannot rule a row

    def to(self, device: torch.device) -> Self:
        return type(self)(**{field.name: getattr(self, field.name).to(device) for field in fields(self)})

    @property
    def columns(self) -> int:
        return len(self.centre)

    @cached_property
    def limits(self) -> Tensor:
        """The point masses in the model's units: float32 [2, columns]."""
        return self.forward(self.censored).where(self.censored.isfinite(), self.censored).float()

    def forward(self, x: Tensor) -> Tensor:
        y = (x - self.centre).div_(self.scale.where(self.scale > 0, torch.nan))
        if self.curved.any():
            y = _asinh(y).where(self.curved > 0, y)
        return y.mul_(self.gain).add_(self.offset)

    def encode(self, x: Tensor, clipped: bool = True) -> Tensor:
        """What the kernels take: float32, NaN in the gaps, and -inf or inf on a point mass."""
        clip = self.clip.clamp(max=LARGEST) if clipped else torch.full_like(self.clip, LARGEST)
        y = self.forward(x).clamp_(-clip, clip).float()
        if self.censored.isfinite().any():
            y.masked_fill_(x <= self.censored[0], -math.inf).masked_fill_(x >= self.censored[1], math.inf)
        return y

    def log_slope(self, x: Tensor) -> Tensor:
        """log dy/dx summed over each row's cells that have a density."""
        exact = (x > self.censored[0]) & (x < self.censored[1]) & (self.scale > 0)
        return self.slope(x).log().where(exact, 0).sum(-1)

    def inverse(self, y: Tensor) -> Tensor:
        # Values may go well past the observed range, but one stray latent must not give any size at all.
        margin = self.clip * (0.5 - 0.3 * self.curved)
        y = y.double().clamp(self.reach[0] - margin, self.reach[1] + margin)
        inner = y.clamp(self.reach[0], self.reach[1])
        ratio = (y - self.offset) / self.gain
        if self.curved.any():
            grown = ((inner - self.offset) / self.gain * self.curved).exp_()
            shrunk = grown.reciprocal()
            # This is sinh within the reach, and its tangent beyond.
            curve = 0.5 * (grown - shrunk + (grown + shrunk) * (y - inner) / self.gain)
            ratio = curve.where(self.curved > 0, ratio)
        return self.bound(ratio.mul_(self.scale).add_(self.centre).clamp_(self.censored[0], self.censored[1]))

    def training_range(self) -> Tensor:
        """[2, columns] the least and greatest x of training, or the clip where a wild cell lay beyond it."""
        ratio = (self.reach - self.offset) / self.gain
        ends = ratio.sinh().where(self.curved > 0, ratio) * self.scale + self.centre
        return self.censored.where(self.censored.isfinite(), ends)  # a point mass, without the rounding

    @cached_property
    def least_positive(self) -> Tensor:
        """The least x of training where a column is bounded at 0 and never was 0, and otherwise NaN."""
        least = self.training_range()[0]
        never_zero = (self.reach[0] > self.forward(torch.zeros_like(least))) & (least > 0)
        return self.bound(least).where((self.bounds[0] == 0) & never_zero, torch.nan)

    def draw(self, y: Tensor) -> Tensor:
        """As `inverse`, but a two-valued column gets one of its values even from the sliver between them."""
        x, (low, high) = self.inverse(y), self.censored
        two_valued = self.limits[1] - self.limits[0] < 1.01 * SLIVER
        return self.bound(low.where(x - low < high - x, high)).where(two_valued, x)

    def bound(self, x: Tensor) -> Tensor:
        return x.clamp(self.bounds[0], self.bounds[1])

    def mean(self, y_mean: Tensor, y_std: Tensor) -> Tensor:
        """The mean of x where y is normal. It is not the inverse of y's mean, since the map bends."""
        y_mean, y_std = y_mean.double(), y_std.double()
        if self.censored.isfinite().any():
            # A censored cell is as well explained by a vast std, which says nothing of the other cells' size.
            limit = self.limits[0].where(self.limits[0].isfinite(), self.limits[1])
            shrink = (_WIDEST / y_std).clamp_(max=1)
            y_mean = (limit + (y_mean - limit) * shrink).where(limit.isfinite(), y_mean)
            y_std = y_std * shrink
        total = torch.zeros_like(y_mean)
        # On a curve, the normal's far tail would rule the mean. So y's mean may leave the observed range,
        # but its spread takes it no further.
        low = y_mean.minimum(self.reach[0].where(self.curved > 0, -math.inf))
        high = y_mean.maximum(self.reach[1].where(self.curved > 0, math.inf))
        for node, weight in _QUADRATURE:
            y = y_mean.add(y_std, alpha=node).clamp_(low, high)
            total.add_(self.inverse(y) - self.centre, alpha=weight)
        # The rule is poor at the kink of a point mass, but its error on a plain hinge is known exactly.
        for side, sign in enumerate((1, -1)):
            columns = self.censored[side].isfinite().nonzero()[:, 0]
            if len(columns):
                std = y_std[..., columns].clamp(min=1e-9)
                error = std * _hinge_error((y_mean[..., columns] - self.limits[side, columns]) / std)
                slope = 1 / self.slope(self.censored[side])[columns]
                total[..., columns] += sign * slope * error
        return self.bound((total + self.centre).clamp_(self.censored[0], self.censored[1]))

    def slope(self, x: Tensor) -> Tensor:
        """dy/dx."""
        ratio = (x - self.centre) / self.scale * self.curved
        return self.gain / self.scale / ratio.hypot(torch.ones_like(ratio))


def _hinge_error(t: Tensor) -> Tensor:
    """E max(t + eps, 0), less the quadrature's value for it."""
    error = t * torch.special.ndtr(t) + (-0.5 * t.square()).exp_() / math.sqrt(2 * math.pi)
    for node, weight in _QUADRATURE:
        error.sub_((t + node).clamp_(min=0), alpha=weight)
    return error


def _asinh(x: Tensor) -> Tensor:
    # torch's own asinh is not vectorised, and takes several times as long.
    size = x.abs().clamp_(max=1e150)
    return size.square().add_(1).sqrt_().add_(size).log_().copysign_(x)
