"""The regressions of one block of columns, and their means. Most tables are a single block."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.ops import Ops
from .features import Features
from .linear.coefficients import ObservedRows
from .linear.normal import Normal
from .neighbours import Neighbours
from .networks import Networks
from .residuals import Residuals

_MOST_SHARE = 0.99
_LEAST_NETWORK_WEIGHT = 0.04  # in a mean; below it, the network is not run


@dataclass(frozen=True, eq=False)
class Choices:
    """What held-out cells have decided for each feature. Every field is float64, with features last."""

    cells: Tensor  # how many decided it
    ridge: Tensor  # [] of the shrunk normal, or 0 where there is none
    shrunk: Tensor  # weights in the mean, each of a step from the prediction so far towards that part's
    network: Tensor
    latent: Tensor
    neighbours: Tensor
    usual_std: Tensor  # the normal's, in those cells
    curved: Tensor  # above 0 where the linear prediction alone was clearly worse
    linear_range: Tensor  # [2] of the linear predictions of observed cells
    most_std: Tensor  # the normal's, in the examples that the networks learned from
    latent_draws: Tensor  # above 0 where the latent model's draws were clearly better
    widening: Tensor  # makes up for residuals that were fitted, and so are too small

    def network_in_means(self, std: Tensor, features: Tensor) -> Tensor:
        return self.network[features] * self._within_examples(std, features)

    def network_in_draws(self, std: Tensor, features: slice = slice(None)) -> Tensor:
        """Shrinking a correction lowers a fill's error, but would weaken the interactions in the draws."""
        return (3 * self.network[features]).clamp(max=1) * self._within_examples(std, features)

    def _within_examples(self, std: Tensor, features: slice | Tensor) -> Tensor:
        """Falls from 1 to 0 where the normal's `std` is larger than in any example that a network saw."""
        return (3 - 2 * std / self.most_std[features].clamp(min=1e-12)).clamp_(0, 1)

    @classmethod
    def undecided(cls, normal: Normal, linear_range: Tensor) -> "Choices":
        zeros = dict.fromkeys((field.name for field in fields(cls)), torch.zeros_like(normal.mean))
        return replace(
            cls(**zeros),
            ridge=torch.zeros_like(normal.ridge),
            usual_std=torch.ones_like(normal.mean),
            linear_range=linear_range,
            widening=normal.optimism,
        )


class Predicted(NamedTuple):
    """Each is [rows, features], and holds for the gaps."""

    linear: Tensor
    std: Tensor  # the normal's
    shift: Tensor  # the network's, before its weight
    factor: Tensor  # the network's, on the std


@dataclass(frozen=True, eq=False)
class Block:
    features: Features
    normal: Normal
    observed: ObservedRows
    networks: Networks
    residuals: Residuals
    neighbours: Neighbours
    choices: Choices

    @cached_property
    def networked(self) -> list[bool]:
        return (self.choices.network > 0).tolist()

    @cached_property
    def _shrunk(self) -> Normal:
        return self.normal.shrunk(self.choices.ridge)

    def means(self, ops: Ops, x: Tensor, hashes: Tensor, latent: Tensor, is_date: Tensor) -> Tensor:
        """[rows, features], for the gaps of `x`. `latent` has the latent model's, and `is_date` [columns].

        Most cells are observed, so the work is done on a flat list of the gaps.
        """
        choices, gaps = self.choices, x.isnan()
        features, rows = gaps.T.nonzero().T.contiguous()
        cells = rows * x.shape[1] + features
        completed, stds, _ = self.normal.given(ops, x)
        linear, std = completed.take(cells), stds.take(cells).sqrt_()
        stds.view(-1)[cells] = std
        in_range, relative_std = self.in_range(linear, std, features), std / choices.usual_std[features]
        share = choices.latent
        if (close := is_date[self.features.column] & self.normal.are_determined).sum() > 1:
            # Corrections to two timestamps that lie close together would swamp the time between them.
            in_range.masked_fill_(close[features] & ((gaps & close).sum(1)[rows] > 1), 0)
            # A weight of 1 would overrule the normal even where the other timestamp leaves it no doubt.
            share = share.clamp(max=_MOST_SHARE).where(close, share)
        share, mean = in_range * by_precision(share[features], relative_std), linear.clone()
        weight = in_range * choices.network_in_means(std, features)
        if len(used := (weight * (1 - share) > _LEAST_NETWORK_WEIGHT).nonzero()[:, 0]):
            shift = self.networks.of_cells(ops, completed, stds, rows[used], features[used])[0]
            mean[used] += (weight * std)[used] * shift
        if choices.ridge > 0:
            step = self._shrunk.given(ops, x).mean.take(cells) - linear
            mean += in_range * by_precision(choices.shrunk[features], relative_std) * step
        mean = mean.clamp_(*self.features.support[:, features]).lerp_(latent.take(cells), share)
        if len(self.neighbours.x):
            theirs, log_weight = (each.take(cells) for each in self.neighbours.around(ops, x, hashes))
            weight = by_precision(choices.neighbours[features], relative_std)
            mean.lerp_(theirs, in_range * weight * (log_weight - self.neighbours.threshold).sigmoid())
        completed.view(-1)[cells] = mean
        return completed

    def in_range(self, linear: Tensor, std: Tensor, features: slice | Tensor = slice(None)) -> Tensor:
        """1 among the training rows, and 0 far beyond them unless the feature is known to be curved.

        Held-out cells cannot tell a line from a curve that levels off where the observed rows end.
        """
        low, high = self.choices.linear_range[:, features]
        beyond = (linear - linear.clamp(low, high)) / std.clamp(min=1e-9)
        return beyond.square_().neg_().exp_().masked_fill_(self.choices.curved[features] > 0, 1)


def predict(ops: Ops, networks: Networks, linear: Tensor, variance: Tensor, wanted: Tensor) -> Predicted:
    """From the normal's means and variances. The networks run on the `wanted` cells alone."""
    std, shift, factor = variance.sqrt(), torch.zeros_like(linear), torch.ones_like(linear)
    if networks.are_trained:
        features, rows = wanted.T.nonzero().T.contiguous()
        shift[rows, features], factor[rows, features] = networks.of_cells(ops, linear, std, rows, features)
    return Predicted(linear, std, shift.mul_(std), factor)


def rows_by_feature(cells: Tensor) -> tuple[Tensor, ...]:
    return cells.T.nonzero()[:, 1].contiguous().split(cells.sum(0).tolist())


def by_precision(weight: Tensor, relative_std: Tensor) -> Tensor:
    """Lowers another part's weight in rows where the normal is surer than usual, as for a complete total."""
    odds = weight * relative_std.clamp(max=1).square()
    return odds / (odds + 1 - weight).clamp(min=1e-30)
