"""A small network for each feature, which corrects the linear prediction and its std.

It adds smooth curves and interactions, which trees learn only slowly. A group lasso drops the inputs that it
does not need.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.ops import Ops
from ..kernels.torch_ops.cells import INPUTS
from ..kernels.torch_ops.networks import BATCH, BETAS, NetworkData, design, layers, network_size
from .cells import Cells, totals

# Twice the rate for half the steps fills as well, but raises the bias of interactions from 0.21 to 0.35.
_RATE, _LASSO = 0.01, 1900.0  # the second is divided by a feature's examples
_EPOCHS, _LEAST_STEPS, _MOST_STEPS = 48, 100, 4000
_AMPLE_EPOCHS, _SPARE_STEPS = 100, 12_000  # where features are few, the networks share these steps
_LEAST_EXAMPLES = 100  # from fewer, the lasso leaves nothing
_STEPS_APART = 4  # between averages over the ranks


@dataclass(frozen=True, eq=False)
class Networks:
    weights: Tensor  # float32 [features, weights], as kernels/torch_ops/networks.py lays them out

    @cached_property
    def _inputs(self) -> Tensor:
        return torch.arange(INPUTS, device=self.weights.device).repeat(len(self.weights), 1)

    def __call__(self, ops: Ops, cells: Cells, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """[cells] shifts in units of the normal's std, and factors on that std, where they are `wanted`."""
        shift, factor = torch.zeros_like(cells.mean), torch.ones_like(cells.mean)
        if len(used := wanted.nonzero()[:, 0]):
            inputs = cells.means[:, :, None], cells.stds
            outputs = ops.run_networks(self.weights, self._inputs, *inputs, used, cells.feature[used])
            shift[used], factor[used] = outputs[:, :, 0]
        return shift, factor


def no_networks(features: int, device: torch.device) -> Networks:
    return Networks(torch.zeros(features, network_size(INPUTS), dtype=torch.float32, device=device))


def train_networks(
    ops: Ops, cells: Cells, residual: Tensor, features: int, random: np.random.Generator, ranks: Ranks
) -> Networks:
    is_enough = ranks.sum(cells.feature.bincount(minlength=features)) >= _LEAST_EXAMPLES
    if not is_enough.any():
        return no_networks(features, residual.device)
    cells, residual = cells.take(is_enough[cells.feature]), residual[is_enough[cells.feature]]
    state = _initial_state(features, random).to(residual.device)
    counts = cells.feature.bincount(minlength=features)
    total = ranks.sum(counts).double()
    lasso = (_LASSO / total.clamp(min=1)).float()
    data = NetworkData(_table(cells, residual, counts, random, ranks), counts, lasso)
    epoch = float(total[total > 0].median()) / BATCH
    wanted = max(_EPOCHS * epoch, min(_AMPLE_EPOCHS * epoch, _SPARE_STEPS / features), _LEAST_STEPS)
    steps = min(int(wanted), _MOST_STEPS)
    rates = _rates(steps).to(residual.device)
    apart = steps if ranks.count == 1 else _STEPS_APART
    for done in range(0, steps, apart):
        ops.train_networks(state, data, rates[done : done + apart], done)
        if ranks.count > 1:
            state = ranks.sum(state * (counts / total.clamp(min=1)).float()[:, None, None])
    return Networks(ranks.of_lead(state[:, 0].half().float()))  # so a file holds a weight in two bytes


def _initial_state(count: int, random: np.random.Generator) -> Tensor:
    """The last layer is zero, so a network starts from the linear prediction."""
    state = torch.zeros(count, 3, network_size(INPUTS), dtype=torch.float32)
    for matrix, _ in layers(state[:, 0], 2 * INPUTS)[:-1]:
        matrix.copy_(torch.from_numpy(random.standard_normal(matrix.shape[1:]) / np.sqrt(matrix.shape[1])))
    return state


def _table(
    cells: Cells, residual: Tensor, counts: Tensor, random: np.random.Generator, ranks: Ranks
) -> Tensor:
    """`NetworkData.examples`, shuffled. Each feature's residuals are scaled to a mean square of 1."""
    squares = ranks.sum(totals(residual.square(), cells.feature, len(counts)))
    unit = (squares / ranks.sum(counts).clamp(min=1)).sqrt().clamp(min=0.1)[cells.feature]
    wanted = torch.stack([residual / unit, 1 / unit], dim=1).float()
    examples = torch.cat([design(cells.means, cells.stds), wanted], dim=1)
    examples = torch.nn.functional.pad(examples, (0, 0, 0, 1))
    order = (cells.feature + torch.from_numpy(random.random(len(residual))).to(residual)).argsort()
    order = torch.nn.functional.pad(order, (0, 1), value=len(order))  # for features that have no examples
    places = torch.arange(int(counts.max()) + BATCH, device=counts.device) % counts.clamp(min=1)[:, None]
    return examples[order[places + (counts.cumsum(0) - counts)[:, None]]]


def _rates(steps: int) -> Tensor:
    """[steps, 2] a short warm-up and a straight fall: with Adam's bias correction, and without."""
    step = np.arange(1, steps + 1)
    rate = _RATE * np.minimum(step / 10, 1 - (step - 1) / steps)
    corrected = rate * np.sqrt(1 - BETAS[1] ** step) / (1 - BETAS[0] ** step)
    return torch.from_numpy(np.stack([corrected, rate], axis=1, dtype=np.float32))
