"""`curve_means` in pure torch: the mean of each column's monotone curve at a normal y, in float32.

With u = (y - offset) / gain, a curve is sinh(u) within its reach, and goes on along its tangent beyond. It is
cut off at a lowest and a highest value. The mean is taken by Gauss-Hermite quadrature.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
RULE = list(zip(_NODES.tolist(), (_WEIGHTS / _WEIGHTS.sum()).tolist(), strict=True))
WIDEST = 4.0  # a censored cell is as well explained by a vast std, which says nothing of other cells' size


class Curves(NamedTuple):
    """Each is [2, columns]. The op takes them stacked, as [7, 2, columns]."""

    linear: Tensor  # the offset and the gain
    spread: Tensor  # the mean of y may leave this range, but its spread takes it no further
    furthest: Tensor  # the range of y
    reach: Tensor  # in u; it is the point 0 for a straight line
    ends: Tensor  # of the curve's values
    kinks: Tensor  # the y at which an end begins, where that is a point mass, and otherwise -inf or inf
    slopes: Tensor  # the curve's, by y, beside the kinks


def curve_means(curves: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """`mean`, `std` and the result are [rows, columns]."""
    (offset, gain), spread, furthest, reach, ends, kinks, slopes = Curves._make(curves)
    kink = kinks[0].where(kinks[0].isfinite(), kinks[1])
    shrink = (WIDEST / std).clamp_(max=1).where(kink.isfinite(), 1)
    mean, std = (kink + (mean - kink) * shrink).where(shrink < 1, mean), std * shrink
    total, low, high = torch.zeros_like(mean), mean.minimum(spread[0]), mean.maximum(spread[1])
    for node, weight in RULE:
        u = mean.add(std, alpha=node).clamp_(low, high).clamp_(*furthest).sub_(offset).div_(gain)
        inner = u.clamp(*reach)
        total.add_(inner.sinh().addcmul_(inner.cosh(), u - inner).clamp_(*ends), alpha=weight)
    # The rule is poor at a kink, but its error on a plain hinge is known exactly.
    for sign, kink, slope in zip((1, -1), kinks, slopes, strict=True):
        distance = ((mean - kink).abs_() / std.clamp(min=1e-9)).clamp_(max=12)
        total += (sign * slope * std * _hinge_error(distance)).where(kink.isfinite(), 0)
    return total


def _hinge_error(t: Tensor) -> Tensor:
    """E max(eps - t, 0), less the quadrature's value for it."""
    error = (-0.5 * t.square()).exp_() / math.sqrt(2 * math.pi) - t * torch.special.ndtr(-t)
    for node, weight in RULE:
        error.sub_((node - t).clamp_(min=0), alpha=weight)
    return error
