"""The curved part: a small network for each feature, which corrects the normal's prediction of it.

A network sees the normal's mean and std for its own feature, and for the few that are most related to it.
An observed input has a std of 0. It gives a shift of the mean and a factor on the std. All the networks
are trained at once, as batched matrix products, with a group lasso that drops the inputs they do not need.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.interrupts import stop_if_asked
from ..kernels.threads import in_parallel
from .features import Features
from .normal import Normal

_INPUTS, _WIDTH = 8, 32
_BATCH, _RATE, _LASSO = 128, 0.04, 50.0  # the last is divided by the root of a feature's examples
_WORK, _LEAST_STEPS, _MOST_STEPS = 8000, 120, 600  # the first is steps x features
_AT_ONCE = 16  # networks whose activations stay in a core's cache
_MOST_LOG_FACTOR = 3.0


@dataclass(frozen=True, eq=False)
class Networks:
    inputs: Tensor  # int64 [features, inputs], each feature's own first
    weights: Tensor  # float32 [features, weights], per layer [in + 1, out] with the bias last

    def __call__(self, feature: int, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """From its inputs' [..., inputs] moments: the shift in its own stds, and the factor on that std."""
        layers = _layers(self.weights[feature : feature + 1].double(), self.inputs.shape[1])
        outputs = _forward(layers, _design(mean, std).flatten(0, -2)[None])[-1].view(*mean.shape[:-1], 2)
        return outputs[..., 0], outputs[..., 1].clamp(-_MOST_LOG_FACTOR, _MOST_LOG_FACTOR).exp()


class Examples(NamedTuple):
    """Each observed cell, and what the normal made of its row without it. All are [features, rows, ...]."""

    target: Tensor  # NaN where there is no example
    mean: Tensor  # [features, rows, inputs]
    std: Tensor
    support: Tensor  # [features, 2]


def network_size(inputs: int) -> int:
    return sum(rows * columns for rows, columns in _shapes(inputs))


def screen(normal: Normal, features: Features) -> Tensor:
    """Each feature, then those of other columns with the largest plain and partial correlations to it."""

    def correlations(matrix: Tensor) -> Tensor:
        root = matrix.diagonal().sqrt()
        return (matrix / root / root[:, None]).abs()

    identity = torch.eye(len(features)).to(normal.mean)
    score = correlations(normal.covariance) + 2 * correlations((normal.covariance + 0.05 * identity).inverse())
    score = score.masked_fill(features.owner[:, None] == features.owner, -1) + 9 * identity
    best = score.argsort(dim=1, descending=True, stable=True)[:, : 1 + _INPUTS]
    # Where other columns are too few, its own feature fills the places.
    return best.where(score.gather(1, best) >= 0, best[:, :1])


def idle_networks(inputs: Tensor) -> Networks:
    """They leave the normal as it is."""
    return Networks(inputs, torch.zeros(len(inputs), network_size(inputs.shape[1]), device=inputs.device).float())


def train_networks(inputs: Tensor, examples: Examples, seed: int, ranks: Ranks) -> Networks:
    steps = min(max(_WORK // len(inputs), _LEAST_STEPS), _MOST_STEPS)
    # An even number of parts, whatever the threads, since a part has its own random numbers.
    parts = 1 if inputs.is_cuda or ranks.count > 1 else min(2 * math.ceil(len(inputs) / _AT_ONCE / 2), len(inputs))
    split = [Examples(*own) for own in zip(*(each.tensor_split(parts) for each in examples), strict=True)]
    trained = in_parallel(lambda part: _train(split[part], steps, (seed, part), ranks), range(parts))
    return Networks(inputs, ranks.of_lead(torch.cat(trained)))


def _train(examples: Examples, steps: int, seed: tuple[int, int], ranks: Ranks) -> Tensor:
    """Least squares for the mean, so that it is unbiased, and the normal likelihood for the std."""
    (count, rows, inputs), device = examples.mean.shape, examples.mean.device
    seen = ~examples.target.isnan()
    own, total = seen.sum(1, keepdim=True), ranks.sum(seen.sum(1, keepdim=True)).clamp(min=1)
    residual, std = (examples.target - examples.mean[:, :, 0]).nan_to_num(), examples.std[:, :, 0] * seen
    unit = (ranks.sum(residual.square().sum(1, keepdim=True)) / total).sqrt().clamp(min=1e-9)
    room = examples.support[:, None] - examples.mean[:, :, :1]  # for a shift
    wanted = torch.cat([residual[:, :, None], std[:, :, None], room], dim=2) / unit[:, None]
    table = torch.cat([_design(examples.mean, examples.std), wanted], dim=2)
    table = table.flatten(0, 1).float()
    places = (~seen).byte().argsort(dim=1, stable=True) + rows * torch.arange(count, device=device)[:, None]
    share = (own / total / _BATCH).float()  # this rank's say in the gradient
    lasso = (_LASSO / total.sqrt()).float()[:, None]

    random = np.random.default_rng(seed)
    weights = torch.from_numpy(random.standard_normal((count, network_size(inputs)), np.float32)).to(device)
    layers = _layers(weights, inputs)
    for layer in layers:
        layer.mul_(0 if layer is layers[-1] else layer.shape[1] ** -0.5)[:, -1] = 0
    first, second = torch.zeros_like(weights), torch.zeros_like(weights)
    chances = torch.from_numpy(random.random((steps, 1, _BATCH))).to(device)
    for step, chance in enumerate(chances, 1):
        stop_if_asked()
        batch = table.index_select(0, places.gather(1, (chance * own).long()).flatten()).view(count, _BATCH, -1)
        gradient = ranks.sum(_gradient(layers, batch) * share)
        rate = _RATE * min(step / 10, 1 - (step - 1) / steps)
        first.lerp_(gradient, 0.1)
        second.lerp_(gradient.square_(), 0.01)
        correction = math.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        weights.addcdiv_(first, second.sqrt().add_(1e-8), value=-rate * correction)
        fans = layers[0][:, :-1]  # [networks, in, out] what each input feeds
        fans.mul_((1 - rate * lasso / fans.norm(dim=2, keepdim=True).clamp_(min=1e-9)).clamp_(min=0))
    return weights


def _gradient(layers: list[Tensor], batch: Tensor) -> Tensor:
    """[networks, weights] summed over `batch` [networks, rows, design + 4]."""
    residual, std, low, high = batch[:, :, -4:].unbind(2)
    *activations, outputs = _forward(layers, batch[:, :, :-4])
    # The limits act as a link function: a prediction may pass them, as a logit passes any number.
    error = (std * outputs[:, :, 0]).clamp_(low, high) - residual
    spread = std * outputs[:, :, 1].clamp(-_MOST_LOG_FACTOR, _MOST_LOG_FACTOR).exp()
    surprise = (error / spread.clamp_(min=1e-9)).abs_().clamp_(max=4)
    back, parts = torch.stack([error * std, _SPREAD_WEIGHT * (0.8 - surprise)], 2), []
    for layer, activation in zip(reversed(layers), reversed(activations), strict=True):
        parts += [back.sum(1), (activation.mT @ back).flatten(1)]
        if layer is not layers[0]:
            back = (back @ layer[:, :-1].mT).mul_(activation.sign())
    return torch.cat(parts[::-1], dim=1)


_SPREAD_WEIGHT = 0.3


def _design(mean: Tensor, std: Tensor) -> Tensor:
    """Values are squashed, so that beyond the training rows the correction levels off."""
    return torch.cat([mean / (1 + mean.abs() / 4), 2 * std.expand_as(mean)], dim=-1)


def _forward(layers: list[Tensor], design: Tensor) -> list[Tensor]:
    activations = [design]
    for layer in layers:
        output = torch.baddbmm(layer[:, -1:], activations[-1], layer[:, :-1])
        activations.append(output if layer is layers[-1] else output.relu_())
    return activations


def _shapes(inputs: int) -> list[tuple[int, int]]:
    return [(2 * inputs + 1, _WIDTH), (_WIDTH + 1, _WIDTH), (_WIDTH + 1, 2)]


def _layers(weights: Tensor, inputs: int) -> list[Tensor]:
    shapes = _shapes(inputs)
    parts = weights.split([rows * columns for rows, columns in shapes], dim=1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
