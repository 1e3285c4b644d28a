"""`train_networks` and `run_network` in pure torch: many small networks, each correcting one prediction.

A network has two hidden layers of rectified units. From the means and stds of a few features, it gives a
shift of the first one's mean, in its stds, and the log of a factor on that std.

Its float32 weights are each hidden layer's [inputs, UNITS] matrix and its bias, then the last layer's
[2, UNITS] matrix and its bias.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..interrupts import stop_if_asked

UNITS, BATCH = 32, 128
BETAS, EPSILON = (0.9, 0.99), 1e-8  # Adam's
MOST_LOG_FACTOR = 3.0
# The std is fitted to the mean absolute error, which is 0.8 stds for a normal. One error has limited weight.
MEAN_SURPRISE, MOST_SURPRISE, SPREAD_WEIGHT = 0.8, 4.0, 0.3
LEAST_ERROR = 0.05  # stds; exact examples would push the factor past its limit, and the weights on for ever


class NetworkData(NamedTuple):
    """What the networks are trained on.

    An example is a design, then the prediction's error and its std. Step t takes BATCH examples from place
    t * BATCH % count on. So each network's examples must repeat, up to count + BATCH of them. A network with
    a count of 0 is left as it is.
    """

    examples: Tensor  # float32 [networks, rows, design + 2]
    counts: Tensor  # int64 [networks]
    lasso: Tensor  # float32 [networks] the penalty on the norm of the weights that an input feeds


def network_size(inputs: int) -> int:
    return sum(_sizes(2 * inputs))


def design(mean: Tensor, std: Tensor) -> Tensor:
    """Means are squashed, so that beyond the training rows the correction levels off."""
    return torch.cat([mean / (1 + mean.abs() / 4), 2 * std.expand_as(mean)], dim=-1)


def layers(weights: Tensor, width: int) -> list[tuple[Tensor, Tensor]]:
    """Views of `weights` [networks, size] for `width` inputs: [networks, in, out] and [networks, 1, out]."""
    parts = weights.split(_sizes(width), dim=1)
    matrices = [part.unflatten(1, (-1, UNITS)) for part in parts[::2]]
    return list(zip([*matrices[:2], matrices[2].mT], [bias[:, None] for bias in parts[1::2]], strict=True))


def run_network(weights: Tensor, inputs: Tensor, mean: Tensor, std: Tensor, rows: Tensor) -> Tensor:
    cells = rows[:, None], inputs
    seen = design(mean[cells].mT, std[cells][:, None])  # [rows, draws, design]
    outputs = _forward(layers(weights[None].double(), seen.shape[2]), seen.flatten(0, 1)[None])[-1]
    shift, log_factor = outputs.view(*seen.shape[:2], 2).unbind(2)
    return torch.stack([shift, log_factor.clamp(-MOST_LOG_FACTOR, MOST_LOG_FACTOR).exp()])


def train_networks(state: Tensor, data: NetworkData, rates: Tensor, steps_done: int) -> None:
    busy = data.counts.nonzero()[:, 0]
    weights, m, v = (own := state[busy]).unbind(1)
    counts, lasso = data.counts[busy, None], data.lasso[busy, None, None]
    parts, offsets = layers(weights, data.examples.shape[2] - 2), torch.arange(BATCH, device=state.device)
    for step, (rate, shrinkage) in enumerate(rates.tolist(), steps_done):
        stop_if_asked()
        gradient = _gradient(parts, data.examples[busy[:, None], step * BATCH % counts + offsets])
        m.lerp_(gradient, 1 - BETAS[0])
        v.lerp_(gradient.square_(), 1 - BETAS[1])
        weights.addcdiv_(m, v.sqrt().add_(EPSILON), value=-rate)
        fans = parts[0][0]
        fans.mul_((1 - shrinkage * lasso / fans.norm(dim=2, keepdim=True).clamp_(min=1e-30)).clamp_(min=0))
    state[busy] = own


def _gradient(parts: list[tuple[Tensor, Tensor]], batch: Tensor) -> Tensor:
    """[networks, size]. Least squares for the mean, to keep it unbiased, and a Laplace loss for the std."""
    residual, std = batch[:, :, -2:].unbind(2)
    *activations, outputs = _forward(parts, batch[:, :, :-2])
    error = std * outputs[:, :, 0] - residual
    spread = std * outputs[:, :, 1].clamp(-MOST_LOG_FACTOR, MOST_LOG_FACTOR).exp()
    surprise = (error.abs().maximum(LEAST_ERROR * std) / spread.clamp_(min=1e-9)).clamp_(max=MOST_SURPRISE)
    back = torch.stack([error * std, SPREAD_WEIGHT * (MEAN_SURPRISE - surprise)], dim=2) / BATCH
    gradients = [back.mT @ activations[2], back.sum(1)]
    for layer in (1, 0):
        back = (back @ parts[layer + 1][0].mT).mul_(activations[layer + 1].sign())
        gradients[:0] = activations[layer].mT @ back, back.sum(1)
    return torch.cat([each.flatten(1) for each in gradients], dim=1)


def _forward(parts: list[tuple[Tensor, Tensor]], seen: Tensor) -> list[Tensor]:
    activations = [seen]
    for layer, (matrix, bias) in enumerate(parts):
        output = torch.baddbmm(bias, activations[-1], matrix)
        activations.append(output.relu_() if layer < 2 else output)
    return activations


def _sizes(width: int) -> list[int]:
    return [width * UNITS, UNITS, UNITS * UNITS, UNITS, 2 * UNITS, 2]
