"""The scale on which rows resemble each other: a skewed column's is that of the model's transform.

A person's incomes differ by a factor rather than by an amount. On a linear scale, the few high earners would
set the noise, and everybody else's rows would seem to tell nothing of each other.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...data.transform import Transform
from ...regressions.features import Features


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

    def subset(self, kept: Tensor) -> "Scales":
        return Scales(self.linear.subset(kept), self.bends[:, kept])


def scales_of(linear: Features, transform: Transform) -> Scales:
    bends, numbers = torch.zeros(4, len(linear), dtype=torch.float64), linear.level < 0
    column, centre, unit = linear.column[numbers], linear.centre[numbers], linear.scale[numbers]
    own = [(transform.centre[column] - centre) / unit, (transform.scale * transform.curved)[column] / unit]
    bends[:, numbers] = torch.stack([*own, transform.gain[column], transform.offset[column]])
    return Scales(linear, bends)
