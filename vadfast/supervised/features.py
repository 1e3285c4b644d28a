"""What the predictor's network sees of a row: standardised numbers, one-hot categories, and gaps' flags."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..data.transform import Transform
from ..kernels.likelihood import one_hot

_MOST_STDS = 10  # across a column's range, so that a rare value does not become a vast input


@dataclass(frozen=True, eq=False)
class Inputs:
    """Rows are as the kernels take them."""

    transform: Transform
    classes: tuple[int, ...]
    centre: Tensor  # [numeric columns]
    gain: Tensor  # 0 for a constant or empty column

    @classmethod
    def fit(cls, transform: Transform, classes: tuple[int, ...], x: Tensor) -> Self:
        numbers = x[:, : transform.columns].clamp(*transform.limits)
        centre = numbers.nanmean(0).nan_to_num()
        filled = numbers.where(~numbers.isnan(), centre)
        std = (numbers - centre).square().nanmean(0).sqrt()
        spread = std.maximum((filled.amax(0) - filled.amin(0)) / _MOST_STDS)
        return cls(transform, classes, centre, spread.reciprocal().where(spread > 1e-6, 0))

    @property
    def width(self) -> int:
        return self.transform.columns + sum(self.classes)

    @cached_property
    def span(self) -> Tensor:
        """[2, numeric columns] the least and the most that the generator may draw, in its own units."""
        ends = self.transform.limits.new_tensor([[-math.inf], [math.inf]])
        return (
            self.transform.forward(self.transform.inverse(ends.expand(2, self.transform.columns)))
            .nan_to_num(0)
            .float()
        )

    def gaps(self, x: Tensor) -> Tensor:
        """bool [rows, width], true for each feature of a missing cell that could matter."""
        numbers, codes = x.isnan().tensor_split([self.transform.columns], dim=1)
        repeats = torch.tensor(self.classes, dtype=torch.int64, device=x.device)
        return torch.cat([numbers & (self.gain > 0), codes.repeat_interleave(repeats, dim=1)], dim=1)

    def __call__(self, x: Tensor) -> Tensor:
        """[..., columns] to [..., width], with zeros in the gaps. A censored cell lies at its limit."""
        numbers, codes = x.tensor_split([self.transform.columns], dim=-1)
        numbers = (numbers.clamp(*self.transform.limits) - self.centre).nan_to_num() * self.gain
        if not self.classes:
            return numbers
        flags = one_hot(codes.detach().flatten(0, -2), self.classes).unflatten(0, codes.shape[:-1])
        return torch.cat([numbers, flags], dim=-1)


@dataclass(frozen=True, eq=False)
class Flags:
    """The missingness indicators of some columns."""

    columns: Tensor  # int64 [flags] among the model's columns
    centre: Tensor  # [flags] the share of training rows with the gap
    gain: Tensor  # [flags]

    @classmethod
    def fit(cls, missing: Tensor, chosen: Tensor) -> Self:
        """`missing` is bool [rows, columns], and `chosen` is bool [columns]."""
        share = missing[:, chosen].float().mean(0)
        return cls(chosen.nonzero()[:, 0], share, (share * (1 - share)).rsqrt().clamp(max=_MOST_STDS))

    def __len__(self) -> int:
        return len(self.columns)

    def __call__(self, missing: Tensor) -> Tensor:
        """bool [rows, columns] to [rows, flags], standardised."""
        return (missing[:, self.columns].float() - self.centre) * self.gain
