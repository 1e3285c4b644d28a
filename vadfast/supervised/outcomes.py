"""p(y | x) from the network's outputs: a softmax over classes, or a Gaussian."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from ..checks import whole_number
from ..kernels.reference import HALF_LOG_2PI

_LEAST_STD = 1e-3  # of the labels' own


@dataclass(frozen=True)
class Classes:
    """A label is its class's number."""

    outputs: int
    meaning = "a logit for each class"
    placeholder = 0.0  # a label that is always valid

    def __post_init__(self) -> None:
        whole_number("the number of classes", self.outputs, 1)

    def start(self, y: Tensor) -> Tensor:
        """The outputs that are best with no inputs."""
        return (y.long().bincount(minlength=self.outputs) + 0.5).log()

    def log_lik(self, out: Tensor, y: Tensor) -> Tensor:
        """[..., rows, outputs] and [rows] to [..., rows]."""
        return out.log_softmax(-1).gather(-1, y.long().expand(out.shape[:-1])[..., None])[..., 0]

    def moments(self, out: Tensor) -> Tensor:
        """What a mixture averages, in float64: the classes' probabilities."""
        return out.double().softmax(-1)


@dataclass(frozen=True)
class Numbers:
    """The network works on (y - centre) / scale."""

    centre: float
    scale: float  # 0 if all the labels are equal
    outputs = 2
    meaning = "the standardised label's mean, then its std before a softplus"

    def __post_init__(self) -> None:
        if not (math.isfinite(self.centre) and 0 <= self.scale < math.inf):
            raise ValueError("the labels' mean and spread are not finite")

    @classmethod
    def fit(cls, y: Tensor) -> Self:
        unit = float(y.abs().max()) or 1.0  # so that squares stay in range
        std, mean = torch.std_mean(y / unit, correction=0)
        return cls(unit * float(mean), unit * float(std))

    @property
    def placeholder(self) -> float:
        return self.centre

    def start(self, y: Tensor) -> Tensor:
        return y.new_tensor([0, 0.5])

    def gaussian(self, out: Tensor) -> tuple[Tensor, Tensor]:
        return out[..., 0], functional.softplus(out[..., 1]) + _LEAST_STD

    def log_lik(self, out: Tensor, y: Tensor) -> Tensor:
        (mean, std), y = self.gaussian(out), ((y - self.centre) / (self.scale or 1)).to(out.dtype)
        return -0.5 * ((y - mean) / std).square() - std.log() - HALF_LOG_2PI

    def moments(self, out: Tensor) -> Tensor:
        """The standardised label's mean, and that of its square."""
        mean, std = self.gaussian(out.double())
        return torch.stack([mean, mean.square() + std.square()], dim=-1)


Outcome = Classes | Numbers
