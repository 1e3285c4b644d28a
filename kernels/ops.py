"""The ops that every backend has. Arguments are trusted here: `api.py` checks users' calls."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from .latent_rule import LatentRule
from .latents import Latents
from .philox import Stream
from .torch_ops.bank import Attention, Entries, bank_attention
from .torch_ops.cells import gather_inputs, tree_inputs
from .torch_ops.conditional import Conditional, Extra, condition
from .torch_ops.networks import NetworkData, run_network, train_networks
from .torch_ops.quadrature import curve_means
from .torch_ops.trees import Splits, grow_trees, run_trees


class Likelihood(NamedTuple):
    log_lik: Tensor  # [K, batch]
    d_mean: Tensor | None  # gradients of sum(weights * log_lik), if weights were given
    d_log_std: Tensor | None


class Ops(ABC):
    """Tensors are contiguous and on one device. `rows` is int64 [batch], or None for the whole table.

    A batch may be empty; K, columns and latents are at least 1.
    """

    name: str

    @abstractmethod
    def runs_on(self, device: torch.device) -> bool:
        """Whether the ops take tensors on `device`."""

    @abstractmethod
    def masked_gaussian(
        self,
        x: Tensor,  # [table rows, columns]
        mask: Tensor | None,  # bool, as x; with None, NaN marks the gaps
        rows: Tensor | None,
        mean: Tensor,  # [K, batch, columns]
        log_std: Tensor,  # [columns], or as mean
        weights: Tensor | None,  # [K, batch]
    ) -> Likelihood:
        """Sum log N(x; mean, std) over each row's observed cells."""

    @abstractmethod
    def reparameterize(
        self, latents: Latents, rows: Tensor | None, samples: int, stream: Stream
    ) -> tuple[Tensor, Tensor]:
        """z = mean + std * eps as [K, batch, latents], and log N(z; 0, I) - log q(z) as [K, batch].

        eps depends on the row's own step count, so it stays the same until the row is updated.
        """

    @abstractmethod
    def latent_adam(
        self,
        latents: Latents,
        rows: Tensor | None,  # distinct
        dz: Tensor,  # [K, batch, latents] gradient of -sum(weights * log_lik)
        weights: Tensor | None,  # [K, batch]; None means ones
        stream: Stream,
        rule: LatentRule,
    ) -> None:
        """Update the rows' posteriors in place, and count their step."""

    def bank_attention(self, entries: Entries, queries: Tensor, tags: Tensor, uniforms: Tensor) -> Attention:
        """`queries` is [rows, features], `tags` int32 [rows], and `uniforms` [rows, picks] in [0, 1).

        A backend with no kernel for this runs it through torch's matrix products.
        """
        return bank_attention(entries, queries, tags, uniforms)

    def condition(self, precision: Tensor, x: Tensor, extra: Extra = None) -> Conditional:
        """`precision` is a centred normal's, and `x` [rows, features] has NaN in the gaps. Both are float64.

        A backend with no kernel for this runs it through torch's factorisations.
        """
        return condition(precision, x, extra)

    def train_networks(self, state: Tensor, data: NetworkData, rates: Tensor, steps_done: int) -> None:
        """Takes a step for each of `rates` [steps, 2]: Adam's with its bias correction, and the lasso's.

        `state` [networks, 3, weights] has the weights and Adam's m and v, and is changed in place.
        """
        train_networks(state, data, rates, steps_done)

    def run_network(self, weights: Tensor, inputs: Tensor, mean: Tensor, std: Tensor, rows: Tensor) -> Tensor:
        """float64 [2, rows, draws]: one network's shifts and factors, from the features `inputs` of `rows`.

        `mean` is float64 [table rows, features, draws], and `std` [table rows, features].
        """
        return run_network(weights, inputs, mean, std, rows)

    def run_networks(
        self, weights: Tensor, inputs: Tensor, mean: Tensor, std: Tensor, rows: Tensor, networks: Tensor
    ) -> Tensor:
        """As `run_network`, for stacked `weights` and `inputs`. `networks` has each row's, and rises.

        `mean` and `std` may also be float32.
        """
        mean, std = mean.double(), std.double()
        each = zip(
            weights, inputs, rows.split(networks.bincount(minlength=len(weights)).tolist()), strict=True
        )
        outputs = [
            self.run_network(layers, chosen, mean, std, own) for layers, chosen, own in each if len(own)
        ]
        return torch.cat([mean.new_empty(2, 0, mean.shape[2]), *outputs], dim=1)

    def gather_inputs(self, values: Tensor, inputs: Tensor, row: Tensor, feature: Tensor) -> Tensor:
        """float32 [cells, INPUTS]: for each cell, the `values` in its `row` of its `feature`'s `inputs`.

        `values` is float64 [rows, features], and `inputs` is int64 [features, INPUTS].
        """
        return gather_inputs(values, inputs, row, feature)

    def tree_inputs(self, means: Tensor, stds: Tensor, flagged: bool) -> Tensor:
        """From the gathered inputs, [cells, INPUTS] or if `flagged` twice as many, at half precision.

        They may be transposed in memory, if the backend's tree ops take that.
        """
        return tree_inputs(means, stds, flagged)

    def grow_trees(
        self,
        inputs: Tensor,  # float32 [cells, inputs], all finite
        targets: Tensor,  # float32 [cells, targets]
        ranges: Tensor,  # int64 [trees, 2] the start and stop of the cells that each tree grows on
        chances: Tensor,  # float32 [trees, nodes, 2] in [0, 1), which pick each node's two cells
        least_cells: int,  # in a leaf; 1 or more
        refines: bool,  # whether more thresholds are tried on each node's input
    ) -> Splits:
        """Grows a regression tree on each range of cells."""
        return grow_trees(inputs, targets, ranges, chances, least_cells, refines)

    def run_trees(
        self, splits: Splits, leaves: Tensor, inputs: Tensor, first: Tensor, stop: Tensor
    ) -> Tensor:
        """[cells] the sum of the `leaves` [trees, nodes + 1] that each reaches in trees `first` to `stop`.

        `stop` is left out. The leaves are added in the trees' order, so every backend gives the same bits.
        """
        return run_trees(splits, leaves, inputs, first, stop)

    def curve_means(self, curves: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """[rows, columns] the means of the columns' `curves`, at normals of this `mean` and `std`."""
        return curve_means(curves, mean, std)
