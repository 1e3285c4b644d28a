"""Weighs the parts of the model for each column, on held-out cells."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.ops import Ops
from .block import Block, Choices, Predicted, given_doubt, predict, rows_by_feature
from .coefficients import CoefficientDraws
from .features import Features
from .neighbours import Neighbours
from .networks import Networks
from .normal import Normal

_PRIOR_CELLS = 5.0  # a weight is drawn towards the other columns' by this many squared errors
_LEAST_WEIGHT = 0.05
_THRESHOLDS = (4.0, 6.0, 8.0, 10.0, 13.0)
_LEAST_GAIN = 0.015  # of the squared error, for which neighbours are kept
_CLEARLY = 2.0  # standard errors
_LEAST_CELLS = 20  # to tell two parts apart


class Trial(NamedTuple):
    """The held-out rows, as features."""

    shown: Tensor  # [rows, features] without the held-out cells
    truth: Tensor  # NaN but in the held-out cells
    tags: Tensor
    latent_mean: Tensor
    latent_draws: Tensor  # [draws, rows, features]


class Stacking:
    def __init__(
        self,
        ops: Ops,
        features: Features,
        normal: Normal,
        networks: Networks,
        old: Choices,
        trial: Trial,
        ranks: Ranks,
    ) -> None:
        """The `old` choices stand for the cells that made them, if there were any."""
        self._ops, self._features, self._old, self._trial, self._ranks = ops, features, old, trial, ranks
        self._cells, self._update = ~trial.truth.isnan(), bool(old.cells.any())
        self._count = ranks.sum(self._cells.sum(0)).double()
        self._share = self._count / (self._count + old.cells).clamp(min=1)
        self._predicted = predict(ops, normal, networks, trial.shown, self._cells)

    def for_means(self, neighbours: Neighbours, noise: Tensor) -> tuple[Choices, Neighbours]:
        """`noise` [features] is the mean squared error over all training cells, which has the rare ones too."""
        old, trial, limit, (linear, std, shift, _) = (
            self._old,
            self._trial,
            self._features.limit,
            self._predicted,
        )
        network = self._weights(limit(linear), limit(linear + shift) - limit(linear), noise, old.network)
        usual = (self._sum(std.square()) / self._count).sqrt().where(self._count > 0, old.usual_std)
        mean = limit(linear + network * shift)
        latent = self._weights(mean, trial.latent_mean - mean, noise, old.latent)
        mean = mean.lerp(trial.latent_mean, given_doubt(latent, std / usual))
        weights, neighbours = self._for_neighbours(neighbours, mean, noise)
        errors = [(each - trial.truth).square() for each in (limit(linear), mean)]
        curved = self._clearly_less(errors[1], 0.9 * errors[0], old.curved)
        choices = replace(
            old, network=network, latent=latent, neighbours=weights, usual_std=usual, curved=curved
        )
        return choices, neighbours

    def _for_neighbours(
        self, neighbours: Neighbours, mean: Tensor, noise: Tensor
    ) -> tuple[Tensor, Neighbours]:
        """Their weights, and the neighbours with their best threshold, or with no rows if they gain little."""
        if not len(neighbours.x):
            return torch.zeros_like(noise), neighbours
        theirs, log_weight = neighbours.around(self._ops, self._trial.shown, self._trial.tags)
        tried = []
        for threshold in [neighbours.threshold.item()] if self._update else _THRESHOLDS:
            step = (theirs - mean) * (log_weight - threshold).sigmoid()
            weights = self._weights(mean, step, noise, self._old.neighbours)
            left = self._squares(mean + weights * step) / self._squares(mean)
            tried.append((float(left.nanmean()), threshold, weights))
        left_over, threshold, weights = min(tried, key=lambda each: each[0])
        rows = slice(None if self._update or left_over < 1 - _LEAST_GAIN else 0)
        return weights, Neighbours(neighbours.x[rows], neighbours.tags[rows], noise.new_tensor(threshold))

    def for_draws(self, block: Block, coefficients: CoefficientDraws, random: np.random.Generator) -> Choices:
        """Widens the regressions' draws until 90% intervals cover, and scores them against the latent model's."""
        choices, truth, (linear, std, shift, factor) = block.choices, self._trial.truth, self._predicted
        weight = choices.network_in_draws
        mean, std = linear + weight * shift, std * factor**weight * choices.widening
        drawn = torch.zeros_like(self._trial.latent_draws)
        rows = rows_by_feature(self._cells)
        chances = torch.from_numpy(random.random((len(truth), len(drawn)))).to(truth)

        def draw(widening: float) -> None:
            for feature, own in enumerate(rows):
                spread = widening * std[own, feature, None]
                centre = mean[own, feature, None] + spread * coefficients.shifts(feature, linear[own])
                support = block.features.support[:, feature]
                drawn[:, own, feature] = block.residuals.draw(
                    feature, centre, spread, chances[own], support
                ).T

        draw(1.0)
        widening = self._widening(block, drawn, mean, std)
        draw(widening)
        ours, theirs = (self._score(each) for each in (drawn, self._trial.latent_draws))
        return replace(
            choices,
            cells=choices.cells + self._count,
            latent_draws=self._clearly_less(theirs, ours, choices.latent_draws),
            widening=choices.widening * widening ** (self._share if self._update else 1),
        )

    def _widening(self, block: Block, drawn: Tensor, mean: Tensor, std: Tensor) -> float:
        """One factor for all columns, since each has few cells. Columns with few ties tell it best."""
        smooth = self._cells & (block.residuals.ties == 0)
        cells = (
            smooth
            if self._ranks.total(int(smooth.sum())) >= 100
            else self._cells & (block.residuals.ties < 2)
        )
        errors, spreads = (
            ((each - mean) / std)[..., cells].abs().flatten() for each in (self._trial.truth, drawn)
        )
        errors, spreads = (
            torch.cat(self._ranks.gather(each.cpu().sort().values)) for each in (errors, spreads)
        )
        if len(errors) < _LEAST_CELLS:
            return 1.0
        error, spread = (
            float(each.kthvalue(math.ceil(0.9 * len(each))).values) for each in (errors, spreads)
        )
        # The ratio's log has a variance of about 1 / cells, and is believed as far as it exceeds that.
        log_ratio = math.log(max(error, 1e-9) / max(spread, 1e-9))
        return math.exp(log_ratio * max(0, 1 - 1 / max(len(errors) * log_ratio**2, 1e-9)))

    def _score(self, drawn: Tensor) -> Tensor:
        """[rows, features] the continuous ranked probability score, which is the Brier score for a class."""
        count, drawn = len(drawn), drawn[:, self._cells].sort(0).values
        order = (2 * torch.arange(count, device=drawn.device) + 1 - count)[:, None]
        score = (drawn - self._trial.truth[self._cells]).abs().mean(0) - (order * drawn).sum(0) / count / (
            count - 1
        )
        return torch.zeros_like(self._trial.truth).masked_scatter_(self._cells, score)

    def _weights(self, mean: Tensor, step: Tensor, noise: Tensor, old: Tensor) -> Tensor:
        """[features] from 0 to 1: the ridge regression of each column's error on the `step`."""
        along, size = (self._columns(self._sum(step * each)) for each in (self._trial.truth - mean, step))
        noise = self._columns(noise).clamp(min=1e-30)
        # The other columns' usual weight, in which no one column has much say.
        say = 1 / (size + _PRIOR_CELLS * noise)
        usual = ((along * say).clamp(0, 1).sum() / (size * say).sum().clamp(min=1e-9)).clamp(max=1)
        prior = old if self._update else usual * self._count / (self._count + _LEAST_CELLS)
        weights = ((along + _PRIOR_CELLS * noise * prior) * say).clamp(0, 1)
        if self._update:
            return old.lerp(weights, self._share)
        return weights.masked_fill(weights < _LEAST_WEIGHT, 0)

    def _clearly_less(self, first: Tensor, second: Tensor, old: Tensor) -> Tensor:
        """[features] above 0 where a column's mean of the `first` losses is clearly below the `second`."""
        gain = self._columns((second - first).where(self._cells, 0))
        total, squares = self._sum(gain), self._sum(gain.square())
        z = total / (squares - total.square() / self._count.clamp(min=1)).clamp(min=1e-300).sqrt()
        found = (z - _CLEARLY).clamp(-4, 4).masked_fill(self._count < _LEAST_CELLS, -_CLEARLY)
        return old.lerp(found, self._share)

    def _squares(self, mean: Tensor) -> Tensor:
        return self._features.by_column(self._sum((mean - self._trial.truth).square()))

    def _sum(self, values: Tensor) -> Tensor:
        return self._ranks.sum(values.where(self._cells, 0).sum(0))

    def _columns(self, values: Tensor) -> Tensor:
        """Each feature gets its column's total."""
        return self._features.by_column(values)[..., self._features.owner]
