"""The regressions of a block of columns, and the one definition of their blend. Most tables are one block."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.ops import Ops
from .cells import Cells, gather_cells
from .donors import Donors, normal_donors
from .extrapolation import Extrapolation, unlimited
from .features import Features
from .keys import Keys
from .linear.coefficients import ObservedRows
from .linear.normal import Normal
from .mending import TERMS
from .networks import Networks, no_networks
from .rounding import Rounding
from .trees import Forest, no_forest

MOST_WEIGHT = 0.99  # or the latent model would overrule the normal even where that has no doubt
UNSHRINKING = 3.0
LATENT_NOISE = 0.05  # stds; without it, 90% intervals covered 96% of dry_bean's cells, in place of 93%
EXACT_NOISE = 0.3  # of the std that the ridge leaves to a cell which its row determines
_TIGHT = 3.0  # stds of a timestamp, given all the rest of its row


@dataclass(frozen=True, eq=False)
class Weights:
    """What each feature takes from each part. All are float64, with features last."""

    shrinkage: Tensor  # of a fill towards the column's mean; from 0 to 1, as are the next four
    network: Tensor
    trees: Tensor
    latent: Tensor
    latent_draws: Tensor
    cells: Tensor  # how many held-out cells decided them
    usual_std: Tensor  # the normal's, in those cells
    exact_std: Tensor  # a cell with a smaller std takes nothing from any of them
    most_std: Tensor  # a cell with a larger std is corrected as if it had this one
    linear_range: Tensor  # [2] of the normal's predictions, beyond which the latent model fades


class Predicted(NamedTuple):
    """Each is [cells]."""

    mean: Tensor
    std: Tensor
    latent_share: Tensor  # of the latent model, against that mean or that distribution


@dataclass(frozen=True, eq=False)
class Block:
    features: Features
    is_own: Tensor  # bool [features]; the others are here as predictors, and another block fills them
    is_drawn: Tensor  # bool [features]; of a number and its bent copy, one is
    turn: Tensor  # int64 [features] in a draw, the least first
    inputs: Tensor  # int64 [features, inputs] of its network and its trees
    normal: Normal
    observed: ObservedRows
    keys: Keys
    networks: Networks
    forest: Forest
    weights: Weights
    slopes: Tensor  # float32 [features, terms, 2] that mend the regressions' draws, and the latent model's
    donors: Donors
    rounding: Rounding
    extrapolation: Extrapolation

    def cells(self, ops: Ops, values: Tensor, wanted: Tensor) -> Cells:
        """Those of its own gaps that are `wanted` [rows, features], in rows of the user's units."""
        x = self.features.encode(values)
        mean, variance, _ = self.normal.given(ops, x)
        wanted = wanted & self.is_own & x.isnan()
        return gather_cells(ops, wanted, mean, variance.sqrt_(), self.inputs, self.keys.levels_of(values))

    def key_effects(self, cells: Cells) -> Tensor:
        """[cells] in units of the normal's std."""
        return self.keys.of_cells(cells, self.inputs)

    def predict(self, ops: Ops, cells: Cells, drawing: bool = False) -> Predicted:
        weights, feature = self.weights, cells.feature
        network, trees, latent = weights.network[feature], weights.trees[feature], weights.latent[feature]
        unit = cells.std.minimum(weights.most_std[feature]) * (cells.std > weights.exact_std[feature])
        shrinkage = weights.shrinkage[feature] * (not drawing)
        if drawing:  # Shrinking a network lowers a fill's error, but would weaken interactions in the draws.
            network = (UNSHRINKING * network).clamp_(max=1)
            trees, latent = trees.minimum(1 - network), weights.latent_draws[feature]
        shift, factor = self.networks(ops, cells, network > 0)
        correction = self.key_effects(cells) + network * shift + trees * self.forest(ops, cells, trees > 0)

        # The latent model counts for less where the normal is surer than usual, as of a complete total.
        latent = latent.clamp(max=MOST_WEIGHT)
        odds = latent / (1 - latent) * (cells.std / weights.usual_std[feature]).clamp(max=1).square()
        # Beyond the training rows it levels off, where a line goes on.
        beyond = (cells.mean - cells.mean.clamp(*weights.linear_range[:, feature])) / cells.std
        share = odds / (1 + odds) * (-beyond.square()).exp() * unit / cells.std
        if drawing:  # Its noise has a floor, which would swamp a cell that its row all but determines.
            share = share / (1 + (LATENT_NOISE / cells.std).square())
        factor = (factor ** (network * ~self.features.is_class[feature])).where(unit > 0, EXACT_NOISE)
        std = cells.std * factor
        linear = cells.mean.lerp(self.normal.mean[feature], shrinkage * unit.square().clamp(max=1))
        return Predicted(linear + unit * correction, std, share)

    def means(self, ops: Ops, cells: Cells, latent: Tensor) -> Tensor:
        """[cells] the whole model's, where `latent` has the latent model's."""
        mean, _, share = self.predict(ops, cells)
        return mean.clamp_(*self.features.support[:, cells.feature]).lerp_(latent, share)

    def trust(self, ops: Ops, values: Tensor) -> Tensor:
        """As `Extrapolation.trust`."""
        return self.extrapolation.trust(ops, self.features, self.normal, values)


def linear_block(
    features: Features,
    is_own: Tensor,
    inputs: Tensor,
    normal: Normal,
    observed: ObservedRows,
    keys: Keys,
    is_date: Tensor,
) -> Block:
    """The normal alone, with every other part idle."""
    size, zeros, device = len(features), torch.zeros_like(normal.mean), normal.mean.device
    # Corrections to two timestamps that lie close together would swamp the time between them.
    is_close = is_date & normal.are_determined
    most_std = (_TIGHT * normal.precision.diagonal().rsqrt()).where(is_close & (is_close.sum() > 1), math.inf)
    return Block(
        features,
        is_own,
        ~features.is_bent,
        torch.zeros_like(features.column),
        inputs,
        normal,
        observed,
        keys,
        no_networks(size, device),
        no_forest(size, device),
        Weights(zeros, zeros, zeros, zeros, zeros, zeros, zeros + 1, zeros, most_std, zeros.repeat(2, 1)),
        zeros.new_zeros(size, TERMS, 2, dtype=torch.float32),
        normal_donors(normal.optimism),
        Rounding(torch.zeros_like(features.column), zeros.new_zeros(3, 0)),
        unlimited(size, device),
    )
