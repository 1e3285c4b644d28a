"""The scale on which rows resemble each other: a skewed column's is that of the model's transform.

A person's incomes differ by a factor rather than by an amount. On a linear scale, the few high earners would
set the noise, and everybody else's rows would seem to tell nothing of each other.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...data.transform import Transform
from ...regressions.features import Features
from ..layout import Layout

_LEAST_PAIRS, _LEAST_GAIN = 20, 0.02  # the second is in log-likelihood, for each row


@dataclass(frozen=True, eq=False)
class Scales:
    linear: Features
    bends: Tensor  # [4, features] centre, scale, gain and offset of an asinh of it; the scale is 0 for none

    def __len__(self) -> int:
        return len(self.linear)

    def encode(self, values: Tensor) -> Tensor:
        x, (centre, scale, gain, offset) = self.linear.encode(values), self.bends
        return (((x - centre) / scale).asinh_() * gain + offset).where(scale > 0, x)

    def decode(self, x: Tensor) -> Tensor:
        centre, scale, gain, offset = self.bends
        unbent = (((x - offset) / gain).sinh_() * scale + centre).where(scale > 0, x)
        return self.linear.decode(unbent).clamp(*self.linear.clip)

    def in_user_units(self, x: np.ndarray) -> np.ndarray:
        return self.decode(torch.from_numpy(x)).numpy()

    def steps(self, values: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """[rows, features] what the `shifts` of their features add to the rows' cells."""
        x = self.encode(torch.from_numpy(values))
        return (self.decode(x + torch.from_numpy(shifts)) - self.decode(x)).numpy()

    def subset(self, kept: Tensor) -> "Scales":
        return Scales(self.linear.subset(kept), self.bends[:, kept])


def scales_of(linear: Features, transform: Transform) -> Scales:
    bends, numbers = torch.zeros(4, len(linear), dtype=torch.float64), linear.level < 0
    column, centre, unit = linear.column[numbers], linear.centre[numbers], linear.scale[numbers]
    own = [(transform.centre[column] - centre) / unit, (transform.scale * transform.curved)[column] / unit]
    bends[:, numbers] = torch.stack([*own, transform.gain[column], transform.offset[column]])
    return Scales(linear, bends)


def straightened(scales: Scales, values: Tensor, layout: Layout) -> Scales:
    """Without the bends that a regression on the row before does not bear out, as in Box and Cox (1964).

    A column whose groups drift apart is skewed as a whole, although each step in it is normal.
    """
    order, bends = torch.from_numpy(layout.order), scales.bends.clone()
    follows = torch.from_numpy(np.diff(layout.groups[layout.order]) == 0)
    both = torch.stack([scales.linear.encode(values), scales.encode(values)])[:, order]  # [2, rows, features]
    for feature in (bends[1] > 0).nonzero()[:, 0].tolist():
        x, (centre, scale, gain, _) = both[:, :, feature], bends[:, feature]
        is_pair = follows & ~(x[0, 1:] - x[0, :-1]).isnan()
        if is_pair.sum() >= _LEAST_PAIRS:
            before, after = (
                each[:, is_pair] - each[:, is_pair].mean(1, keepdim=True) for each in (x[:, :-1], x[:, 1:])
            )
            left = after.square().mean(1) - (before * after).mean(1).square() / before.square().mean(1)
            log_slope = (gain / (x[0, 1:][is_pair] - centre).hypot(scale)).log().mean()
            bends[1, feature] *= (left[0] / left[1]).log() / 2 + log_slope > _LEAST_GAIN
    return Scales(scales.linear, bends)
