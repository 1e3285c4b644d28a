"""Each column's monotone map between the user's units and the model's."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..kernels.ops import Ops
from .host_transform import HostTransform

# Beyond this a value is held in float32 without its square overflowing.
LARGEST = 1e15


@dataclass(frozen=True, eq=False)
class Transform:
    """y = offset + gain * asinh((x - centre) / scale), with the asinh left out where not `curved`.

    That is Johnson's S_U family: logarithmic in the tails, and linear within `scale` of the centre.
    All fields are float64, with columns on the last axis. `host` works out what follows from them alone.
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
    is_natural: Tensor  # [2] 1 for a bound that the training cells suggested, and 0 for one of the user's
    clip: Tensor  # the model sees y no further from 0 than this, so one wild cell cannot rule a row

    def to(self, device: torch.device) -> Self:
        return type(self)(**{field.name: getattr(self, field.name).to(device) for field in fields(self)})

    def widened(self, ends: Tensor) -> Self:
        """To take in new cells up to `ends` [2, columns]. A natural bound that they pass is dropped."""
        y = self.forward(ends).clamp(-self.clip, self.clip)
        reach = torch.stack([self.reach[0].fmin(y[0]), self.reach[1].fmax(y[1])])
        is_passed = torch.stack([ends[0] < self.bounds[0], ends[1] > self.bounds[1]]) & (self.is_natural > 0)
        bounds = self.bounds.where(~is_passed, ends.new_tensor([[-math.inf], [math.inf]]))
        bounds[0].masked_fill_(is_passed[0] & (ends[0] >= 0), 0)
        return replace(self, reach=reach, bounds=bounds)

    @property
    def columns(self) -> int:
        return len(self.centre)

    @cached_property
    def host(self) -> HostTransform:
        return HostTransform(*(getattr(self, field.name).cpu().numpy() for field in fields(self)))

    def _placed(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.centre.device)

    @cached_property
    def limits(self) -> Tensor:
        """The point masses in the model's units: float32 [2, columns]."""
        return self._placed(self.host.limits)

    @cached_property
    def _curved_columns(self) -> Tensor:
        return self.curved.nonzero()[:, 0]

    def forward(self, x: Tensor) -> Tensor:
        y = (x - self.centre).div_(self.scale.where(self.scale > 0, torch.nan))
        if len(curved := self._curved_columns):
            y.index_copy_(-1, curved, _asinh(y.index_select(-1, curved)))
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
        furthest, reach = self._inversion
        ratio = y.double().clamp(*furthest).sub_(self.offset).div_(self.gain)
        if reach is not None:
            # This is sinh within the reach, and its tangent beyond. A straight column's reach is the point 0.
            inner = ratio.clamp(*reach)
            beyond, grown = ratio.sub_(inner), inner.exp_().mul_(0.5)
            shrunk = 0.25 / grown
            ratio = beyond.mul_(grown + shrunk).add_(grown.sub_(shrunk))
        return self.bound(ratio.mul_(self.scale).add_(self.centre).clamp_(*self.censored))

    @cached_property
    def _inversion(self) -> tuple[Tensor, Tensor | None]:
        """[2, columns] the furthest y, and the reach of (y - offset) / gain if any column is curved."""
        host = self.host
        return self._placed(host.furthest), self._placed(host.curved_reach) if host.curved.any() else None

    def training_range(self) -> Tensor:
        return self._placed(self.host.training_range)

    @cached_property
    def least_positive(self) -> Tensor:
        return self._placed(self.host.least_positive)

    def draw(self, y: Tensor) -> Tensor:
        """As `inverse`, but a two-valued column gets one of its values even from the sliver between them."""
        x, (low, high) = self.inverse(y), self.censored
        return self.bound(low.where(x - low < high - x, high)).where(self.is_two_valued, x)

    @cached_property
    def is_two_valued(self) -> Tensor:
        return self._placed(self.host.is_two_valued)

    def bound(self, x: Tensor) -> Tensor:
        return x.clamp(self.bounds[0], self.bounds[1])

    def mean(self, ops: Ops, y_mean: Tensor, y_std: Tensor) -> Tensor:
        """The mean of x where y is normal. It is not the inverse of y's mean, since the map bends."""
        curves, ends = self._curves
        ratio = ops.curve_means(curves, *(each.flatten(0, -2).contiguous() for each in (y_mean, y_std)))
        return torch.addcmul(self.centre, ratio.view_as(y_mean), self.scale).clamp_(*ends)

    @cached_property
    def _curves(self) -> tuple[Tensor, Tensor]:
        return self._placed(self.host.curves), self._placed(self.host.curve_ends)

    def slope(self, x: Tensor) -> Tensor:
        """dy/dx."""
        ratio = (x - self.centre) / self.scale * self.curved
        return self.gain / self.scale / ratio.hypot(torch.ones_like(ratio))


def _asinh(x: Tensor) -> Tensor:
    # torch's own asinh is not vectorised, and takes several times as long.
    size = x.abs().clamp_(max=1e150)
    return size.square().add_(1).sqrt_().add_(size).log_().copysign_(x)
