"""What the step ops need of a decoder, and the MLP that the tile kernels cover."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .interrupts import pieces, stop_if_asked

# Keeps exp() finite where a far-off z asks for an absurd spread.
MAX_RAW_STD = 20.0
# With few rows, BLAS would change to kernels that are slower and round differently.
_LEAST_PIECE_ROWS = 256
_DIFFERENCE = 2.0**-7  # small beside the prior, and large beside float32's rounding


class Decoded(NamedTuple):
    mean: Tensor  # [..., columns]
    log_std: Tensor  # as the mean, or [columns]
    log_prob: Tensor  # [..., logits] of each class of each categorical column


@dataclass(kw_only=True, eq=False)
class Decoder(ABC):
    """z to a Gaussian for each numeric column, and a softmax for each categorical one.

    A row of x holds the numeric `columns`, then a class's number for each entry of `classes`. The network's
    outputs are the means, the logits and, with noise="cell", the raw stds.

    All that is trained lies in one flat vector, so that Adam, a checkpoint or a reduction across ranks
    handles one tensor. With noise="column" it ends with the columns' raw stds.
    std = floor + exp(raw), or 1 with "fixed".
    """

    latent_dim: int
    noise: str
    floor: Tensor  # [columns]
    limits: Tensor  # [2, columns] x is -inf where it is censored at the first, and inf at the second
    weights: Tensor
    classes: tuple[int, ...] = ()  # how many each categorical column has

    @abstractmethod
    def network(self, z: Tensor, weights: Tensor) -> Tensor:
        """[n, latents] to [n, outputs]."""

    @property
    def columns(self) -> int:
        return len(self.floor)

    @cached_property
    def censors(self) -> bool:
        return bool(self.limits.isfinite().any())

    @property
    def logits(self) -> int:
        return sum(self.classes)

    @property
    def outputs(self) -> int:
        return self.columns * (2 if self.noise == "cell" else 1) + self.logits

    @property
    def work(self) -> int:
        """About the multiply-adds that one z costs, with its noise and its likelihood."""
        return len(self.weights) + 100 * (self.latent_dim + self.outputs)

    def raw_stds(self, weights: Tensor) -> Tensor:
        """A view of the columns' own raw stds, which only noise="column" has."""
        return weights[len(weights) - self.columns * (self.noise == "column") :]

    def __call__(self, z: Tensor, weights: Tensor | None = None) -> Decoded:
        """`z` is [..., latents]."""
        stop_if_asked()
        weights = self.weights if weights is None else weights
        return self.split(self.network(z.flatten(0, -2), weights).unflatten(0, z.shape[:-1]), weights)

    def split(self, out: Tensor, weights: Tensor | None = None) -> Decoded:
        """The network's outputs, [..., outputs], as distributions."""
        weights = self.weights if weights is None else weights
        mean, logits, raw = out.tensor_split([self.columns, self.columns + self.logits], dim=-1)
        if self.classes:
            logits = torch.cat([each.log_softmax(-1) for each in logits.split(list(self.classes), -1)], -1)
        return Decoded(
            mean, self._log_std(raw) if self.noise == "cell" else self.column_log_std(weights), logits
        )

    def jacobian(self, z: Tensor) -> Tensor:
        """[n, latents, means and logits], by differences, so that any module has one."""
        shifts = functional.pad(_DIFFERENCE * torch.eye(self.latent_dim).to(z), (0, 0, 1, 0))
        out = self.network((z[:, None] + shifts).flatten(0, 1), self.weights).unflatten(0, (len(z), -1))
        return (out[:, 1:] - out[:, :1])[:, :, : self.columns + self.logits] / _DIFFERENCE

    def column_log_std(self, weights: Tensor) -> Tensor:
        """[columns] where the noise does not depend on z."""
        return (
            torch.zeros_like(self.floor) if self.noise == "fixed" else self._log_std(self.raw_stds(weights))
        )

    def _log_std(self, raw: Tensor) -> Tensor:
        return (self.floor + raw.clamp(max=MAX_RAW_STD).exp()).log()


@dataclass(kw_only=True, eq=False)
class Mlp(Decoder):
    """Each layer's weights are [outputs, inputs] then [outputs]. With `skip`, the last also reads z."""

    hidden: tuple[int, ...]
    activation: str
    skip: bool

    def shapes(self) -> list[tuple[int, int]]:
        inputs = [self.latent_dim, *self.hidden]
        if self.skip and self.hidden:
            inputs[-1] += self.latent_dim
        return list(zip([*self.hidden, self.outputs], inputs, strict=True))

    def size(self) -> int:
        """The length that `weights` must have."""
        return sum(o * (i + 1) for o, i in self.shapes()) + self.columns * (self.noise == "column")

    def layers(self, weights: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of each layer's matrix and bias."""
        shapes = self.shapes()
        sizes = [size for outputs, inputs in shapes for size in (outputs * inputs, outputs)]
        parts = weights[: sum(sizes)].split(sizes)
        return [(parts[2 * i].view(shape), parts[2 * i + 1]) for i, shape in enumerate(shapes)]

    def network(self, z: Tensor, weights: Tensor) -> Tensor:
        *inner, last = self.layers(weights)
        activation = functional.silu if self.activation == "silu" else functional.relu
        h = z
        for layer in inner:
            h = activation(_linear(h, *layer))
        return _linear(torch.cat([h, z], dim=1) if self.skip and inner else h, *last)

    def jacobian(self, z: Tensor) -> Tensor:
        *inner, (last, _) = self.layers(self.weights)
        h, identity = z, torch.eye(self.latent_dim).to(z).expand(len(z), -1, -1)
        tangents = identity  # [n, latents, width]
        for matrix, bias in inner:
            h = functional.linear(h, matrix, bias)
            gate = h.sigmoid() if self.activation == "silu" else (h > 0).to(h.dtype)
            h = h * gate
            tangents = tangents @ matrix.T * (gate + h * (1 - gate))[:, None]
        tangents = torch.cat([tangents, identity], dim=2) if self.skip and inner else tangents
        return tangents @ last[: self.columns + self.logits].T


def _linear(h: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    """In bounded calls, forward and back. A training batch stays whole, since its gradient sums over rows."""
    calls = len(pieces(len(h), matrix.numel(), _LEAST_PIECE_ROWS))
    if calls < 2 or matrix.requires_grad or h.is_cuda:
        return functional.linear(h, matrix, bias)
    outputs = []
    for part in h.tensor_split(calls):
        stop_if_asked()
        outputs.append(functional.linear(part, matrix, bias))
        if outputs[-1].requires_grad:  # without a hook, the backward pass never returns to Python
            outputs[-1].register_hook(lambda gradient: stop_if_asked())
    return torch.cat(outputs)
