"""The curved part: a small network for each feature, which corrects the normal's prediction of it.

A network sees the normal's mean and std for its own feature, and for the few that are most related to it.
An observed input has a std of 0. A group lasso drops the inputs that it does not need.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.ops import Ops
from ..kernels.threads import in_parallel
from ..kernels.torch_ops.networks import BATCH, BETAS, NetworkData, design, layers, network_size
from .examples import Examples
from .features import Features
from .linear.normal import Normal

_INPUTS = 12  # with 10, the bias of interactions in the draws was 0.27 in place of 0.23
_RATE, _LASSO = 0.01, 1900.0  # the second is divided by a feature's examples
_EPOCHS, _LEAST_STEPS, _MOST_STEPS = 24, 100, 2000
_AMPLE_EPOCHS, _SPARE_STEPS = 100, 12_000  # where features are few, the networks share these steps
_STEPS_APART = 4  # between averages over the ranks


@dataclass(frozen=True, eq=False)
class Networks:
    inputs: Tensor  # int64 [features, inputs], each feature's own first
    weights: Tensor  # float32 [features, weights], as kernels/torch_ops/networks.py lays them out

    def __call__(self, ops: Ops, feature: int, mean: Tensor, std: Tensor, rows: Tensor) -> Tensor:
        """As `Ops.run_network`: the shifts in the feature's stds, and the factors on those."""
        return ops.run_network(self.weights[feature], self.inputs[feature], mean, std, rows)

    def of_cells(self, ops: Ops, mean: Tensor, std: Tensor, rows: Tensor, features: Tensor) -> Tensor:
        """[2, cells], for one draw. The cells are in order of their features."""
        return ops.run_networks(self.weights, self.inputs, mean[:, :, None], std, rows, features)[:, :, 0]

    @cached_property
    def are_trained(self) -> bool:
        return bool(self.weights.any())

    def of_examples(self, ops: Ops, examples: Examples) -> tuple[Tensor, ...]:
        """The shifts and factors, [features, rows]."""
        if not self.are_trained:
            return torch.zeros_like(examples.target), torch.ones_like(examples.target)
        rows, inputs = (torch.arange(size, device=self.inputs.device) for size in examples.mean.shape[1:])
        each = [
            ops.run_network(weights, inputs, mean[:, :, None], std, rows)[:, :, 0]
            for weights, mean, std in zip(self.weights, examples.mean, examples.std, strict=True)
        ]
        return torch.stack(each, dim=1).unbind()


def screen(normal: Normal, features: Features, follow_ups: Sequence[tuple[int, int]]) -> Tensor:
    """Each feature, then those of other columns with the largest plain and partial correlations to it.

    A filter question does not get its `follow_ups`, for the reason that `examples.py` gives.
    """

    def correlations(matrix: Tensor) -> Tensor:
        root = matrix.diagonal().sqrt()
        return (matrix / root / root[:, None]).abs()

    identity = torch.eye(len(features)).to(normal.mean)
    partial = correlations((normal.covariance + 0.05 * identity).inverse())
    score = correlations(normal.covariance) + 2 * partial
    score = score.masked_fill(features.owner[:, None] == features.owner, -1) + 9 * identity
    for column, follow_up in follow_ups:
        score.masked_fill_((features.column == column).outer(features.column == follow_up), -1)
    best = score.argsort(dim=1, descending=True, stable=True)[:, : 1 + _INPUTS]
    # Where other columns are too few, its own feature fills the places.
    return best.where(score.gather(1, best) >= 0, best[:, :1]).contiguous()


def idle_networks(inputs: Tensor) -> Networks:
    """They leave the normal as it is."""
    return Networks(inputs, inputs.new_zeros(len(inputs), network_size(inputs.shape[1]), dtype=torch.float32))


def train_networks(
    ops: Ops, inputs: Tensor, examples: Examples, random: np.random.Generator, ranks: Ranks
) -> Networks:
    state = _initial_state(len(inputs), inputs.shape[1], random).to(inputs.device)
    counts = (~examples.target.isnan()).sum(1)
    total = ranks.sum(counts).clamp(min=1).double()
    data = NetworkData(_table(examples, counts, random, ranks), counts, (_LASSO / total).float())
    epoch = float(total.median()) / BATCH
    wanted = max(_EPOCHS * epoch, min(_AMPLE_EPOCHS * epoch, _SPARE_STEPS / len(inputs)), _LEAST_STEPS)
    steps = min(int(wanted), _MOST_STEPS)
    rates = _rates(steps).to(inputs.device)
    apart = steps if ranks.count == 1 else _STEPS_APART
    for done in range(0, steps, apart):
        ops.train_networks(state, data, rates[done : done + apart], done)
        if ranks.count > 1:
            state = ranks.sum(state * (counts / total).float()[:, None, None])
    return Networks(inputs, ranks.of_lead(state[:, 0].half().float()))  # so a file holds them in two bytes


def _initial_state(count: int, inputs: int, random: np.random.Generator) -> Tensor:
    """The last layer is zero, so a network starts from the normal's prediction."""
    state = torch.zeros(count, 3, network_size(inputs), dtype=torch.float32)
    for matrix, _ in layers(state[:, 0], 2 * inputs)[:-1]:
        matrix.copy_(torch.from_numpy(random.standard_normal(matrix.shape[1:]) / np.sqrt(matrix.shape[1])))
    return state


def _table(examples: Examples, counts: Tensor, random: np.random.Generator, ranks: Ranks) -> Tensor:
    """`NetworkData.examples`, shuffled.

    Errors are in the normal's stds, or the few rows that it is unsure of would set the shift of all. Each
    feature's are then scaled to a mean square of 1.
    """
    (count, rows, inputs), device = examples.mean.shape, examples.mean.device
    errors = (examples.target - examples.mean[:, :, 0]) / examples.std[:, :, 0].clamp(min=1e-9)
    unit = (ranks.sum(errors.square().nansum(1)) / ranks.sum(counts).clamp(min=1)).sqrt().clamp(min=0.1)
    table = torch.empty(count, int(counts.max()) + BATCH, 2 * inputs + 2, dtype=torch.float32, device=device)
    shuffled = torch.from_numpy(random.permutation(rows)).to(device)
    places = torch.arange(table.shape[1], device=device)

    def fill(feature: int) -> None:
        error, mean, std = errors[feature], examples.mean[feature], examples.std[feature]
        seen = shuffled[~error[shuffled].isnan()]
        if len(seen):
            wanted = torch.stack([error, torch.ones_like(error)], dim=1) / unit[feature]
            whole = torch.cat([design(mean.float(), std.float()), wanted.float()], dim=1)
            torch.index_select(whole, 0, seen[places % len(seen)], out=table[feature])

    in_parallel(fill, range(count))
    return table


def _rates(steps: int) -> Tensor:
    """[steps, 2] a short warm-up and a straight fall: with Adam's bias correction, and without."""
    step = np.arange(1, steps + 1)
    rate = _RATE * np.minimum(step / 10, 1 - (step - 1) / steps)
    corrected = rate * np.sqrt(1 - BETAS[1] ** step) / (1 - BETAS[0] ** step)
    return torch.from_numpy(np.stack([corrected, rate], axis=1, dtype=np.float32))
