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
    tolerance = (0.05,)  # in stds of a residual: a gap that moves it less is worth under 0.001 nats a row

    def __post_init__(self) -> None:
        whole_number("the number of classes", self.outputs, 1)

    def start(self, y: Tensor, weights: Tensor) -> Tensor:
        """The outputs that are best with no inputs."""
        # On the CPU, since a GPU's weighted count does not repeat bit for bit.
        return (y.cpu().long().bincount(weights.cpu(), self.outputs) + 0.5).log().to(y.device)

    def log_lik(self, out: Tensor, y: Tensor) -> Tensor:
        """[..., rows, outputs] and [rows] to [..., rows]."""
        return out.log_softmax(-1).gather(-1, y.long().expand(out.shape[:-1])[..., None])[..., 0]

    def moments(self, out: Tensor) -> Tensor:
        """What a mixture averages, in float64: the classes' probabilities."""
        return out.double().softmax(-1)

    def forecast(self, out: Tensor, y: Tensor) -> Tensor:
        """[..., rows, n] whose mean over a mixture is what `residuals` takes."""
        return out.softmax(-1)

    def residuals(self, forecast: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, residuals] whose means are 0 if the forecast is calibrated, and their variances."""
        kept = slice(int(self.outputs == 2), None)  # of two classes, one says it all
        residual = functional.one_hot(y.long(), self.outputs) - forecast
        return residual[:, kept], (forecast * (1 - forecast)).clamp(min=0)[:, kept]


@dataclass(frozen=True)
class Numbers:
    """The network works on (y - centre) / scale."""

    centre: float
    scale: float  # 0 if all the labels are equal
    outputs = 2
    meaning = "the standardised label's mean, then its std before a softplus"
    # As for classes, but the bound's few samples widen the std of a row with gaps, by up to about this much.
    tolerance = (0.05, 0.25)

    def __post_init__(self) -> None:
        if not (math.isfinite(self.centre) and 0 <= self.scale < math.inf):
            raise ValueError("the labels' mean and spread are not finite")

    @classmethod
    def fit(cls, y: Tensor, weights: Tensor) -> Self:
        unit = float(y.abs().max()) or 1.0  # so that squares stay in range
        y, shares = y / unit, weights / weights.sum()
        mean = y[0] + shares @ (y - y[0])  # exact if the labels are equal
        std = (shares @ (y - mean).square()).sqrt()
        return cls(unit * float(mean), unit * float(std))

    @property
    def placeholder(self) -> float:
        return self.centre

    def start(self, y: Tensor, weights: Tensor) -> Tensor:
        return y.new_tensor([0, 0.5])

    def gaussian(self, out: Tensor) -> tuple[Tensor, Tensor]:
        return out[..., 0], functional.softplus(out[..., 1]) + _LEAST_STD

    def log_lik(self, out: Tensor, y: Tensor) -> Tensor:
        (mean, std), y = self.gaussian(out), self._standardised(y, out)
        return -0.5 * ((y - mean) / std).square() - std.log() - HALF_LOG_2PI

    def moments(self, out: Tensor) -> Tensor:
        """The standardised label's mean, and that of its square."""
        mean, std = self.gaussian(out.double())
        return torch.stack([mean, mean.square() + std.square()], dim=-1)

    def forecast(self, out: Tensor, y: Tensor) -> Tensor:
        """The distribution function at the label, which is uniform if the forecast is calibrated."""
        (mean, std), y = self.gaussian(out), self._standardised(y, out)
        return torch.special.ndtr((y - mean) / std)[..., None]

    def residuals(self, forecast: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the label's location and of its spread. They are bounded, so no outlier decides a test."""
        residual = torch.cat([forecast, (forecast - 0.5).abs()], dim=1)
        residual -= residual.mean(0)
        return residual, residual.square().mean(0).expand_as(residual)

    def _standardised(self, y: Tensor, like: Tensor) -> Tensor:
        return ((y - self.centre) / (self.scale or 1)).to(like.dtype)


Outcome = Classes | Numbers
