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

    def network_in_means(self, std: Tensor) -> Tensor:
        return self.network * self._within_examples(std, slice(None))

    def network_in_draws(self, std: Tensor, features: slice = slice(None)) -> Tensor:
        """Shrinking a correction lowers a fill's error, but would weaken the interactions in the draws."""
        return (3 * self.network[features]).clamp(max=1) * self._within_examples(std, features)

    def _within_examples(self, std: Tensor, features: slice) -> Tensor:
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

    def means(
        self,
        ops: Ops,
        x: Tensor,
        hashes: Tensor,
        latent: Tensor,
        is_date: Tensor,
        predicted: Predicted | None = None,
    ) -> Tensor:
        """[rows, features], for the gaps of `x`. `latent` has the latent model's, and `is_date` [columns]."""
        choices, gaps = self.choices, x.isnan()
        wanted = gaps & (choices.network > 0)
        linear, std, shift, _ = predicted or predict(ops, self.normal, self.networks, x, wanted)
        in_range, relative_std = self.in_range(linear, std), std / choices.usual_std
        # Corrections to two timestamps that lie close together would swamp the time between them.
        close = is_date[self.features.column] & self.normal.are_determined
        tied = gaps & close
        in_range.masked_fill_(tied & (tied.sum(1, keepdim=True) > 1), 0)
        # A weight of 1 would overrule the normal even where the other timestamp leaves it no doubt.
        share = choices.latent.clamp(max=_MOST_SHARE).where(close & (close.sum() > 1), choices.latent)
        mean = linear + in_range * choices.network_in_means(std) * shift
        if choices.ridge > 0:
            step = self._shrunk.given(ops, x).mean - linear
            mean += in_range * by_precision(choices.shrunk, relative_std) * step
        mean = self.features.limit(mean).lerp(latent, in_range * by_precision(share, relative_std))
        if len(self.neighbours.x):
            theirs, log_weight = self.neighbours.around(ops, x, hashes)
            weight = by_precision(choices.neighbours, relative_std)
            mean = mean.lerp(theirs, in_range * weight * (log_weight - self.neighbours.threshold).sigmoid())
        return mean

    def in_range(self, linear: Tensor, std: Tensor, features: slice = slice(None)) -> Tensor:
        """1 among the training rows, and 0 far beyond them unless the feature is known to be curved.

        Held-out cells cannot tell a line from a curve that levels off where the observed rows end.
        """
        low, high = self.choices.linear_range[:, features]
        beyond = (linear - linear.clamp(low, high)) / std.clamp(min=1e-9)
        return beyond.square_().neg_().exp_().masked_fill_(self.choices.curved[features] > 0, 1)


def predict(ops: Ops, normal: Normal, networks: Networks, x: Tensor, wanted: Tensor) -> Predicted:
    """The networks run on the `wanted` cells alone."""
    linear, variance, _ = normal.given(ops, x)
    std, shift, factor = variance.sqrt_(), torch.zeros_like(x), torch.ones_like(x)
    means, each_rows = linear[:, :, None], rows_by_feature(wanted) if networks.are_trained else ()
    if outputs := [
        networks(ops, feature, means, std, rows) for feature, rows in enumerate(each_rows) if len(rows)
    ]:
        cells = torch.cat(each_rows), torch.repeat_interleave(wanted.sum(0))
        shift[cells], factor[cells] = torch.cat(outputs, dim=1)[:, :, 0]
    return Predicted(linear, std, shift.mul_(std), factor)


def rows_by_feature(cells: Tensor) -> tuple[Tensor, ...]:
    return cells.T.nonzero()[:, 1].contiguous().split(cells.sum(0).tolist())


def by_precision(weight: Tensor, relative_std: Tensor) -> Tensor:
    """Lowers another part's weight in rows where the normal is surer than usual, as for a complete total."""
    odds = weight * relative_std.clamp(max=1).square()
    return odds / (odds + 1 - weight).clamp(min=1e-30)
