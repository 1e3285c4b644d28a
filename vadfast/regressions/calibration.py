"""Widens the regressions' draws until they cover held-out cells, and scores the latent model's too."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .block import Block, Choices, Predicted, rows_by_feature
from .held_out import CLEARLY, LEAST_CELLS, Validation
from .linear.coefficients import CoefficientDraws

_LEVEL = 0.9
_ENOUGH_CELLS = 100  # without ties, to leave the others out
_FEW_COLUMNS, _ENOUGH_COLUMNS, _MANY_COLUMNS = 16, 32, 128
_COEFFICIENT_DRAWS = 6  # each costs the cube of the features
_SAME_WIDTH = 0.02
_WIDE_HANDICAP = 0.1  # in the score; unshrunk slopes alone cost the regressions about half of this
_BANDWIDTH = 0.02  # of the normal's std
_PAIRINGS = 4
_PRIOR_CELLS = 200  # that stand for a factor of 1, since a quantile of few errors is noisy
_LEAST_MISCALIBRATION = 0.04
_MOST_OUTSIDE = 0.1  # of a column's gaps


def calibrate(
    validation: Validation, predicted: Predicted, block: Block, random: np.random.Generator
) -> Choices:
    """Of many columns, a sample comes first. It settles all, unless it favours latent draws."""
    columns = len(validation.features.spans)
    stride = math.ceil(columns / _ENOUGH_COLUMNS) if columns > _MANY_COLUMNS else 1
    sampled = validation.features.owner % stride == 0
    sample = replace(validation, truth=validation.truth.masked_fill(~sampled, math.nan))
    choices = _calibrate(sample, predicted, block, random, stride)
    if stride > 1 and (choices.latent_draws > 0).any():
        choices = _calibrate(validation, predicted, block, random, 1)
    return replace(choices, cells=block.choices.cells + validation.count)


def _calibrate(
    validation: Validation, predicted: Predicted, block: Block, random: np.random.Generator, stride: int
) -> Choices:
    choices, (linear, linear_std, shift, factor) = block.choices, predicted
    weight, draws = choices.network_in_draws(linear_std), len(validation.latent_draws)
    mean, std = linear + weight * shift, linear_std * factor**weight * choices.widening
    coefficients = CoefficientDraws(
        block.normal, block.observed, random.spawn(min(draws, _COEFFICIENT_DRAWS))
    )
    whitened, turns = (
        coefficients.whitened(linear),
        torch.arange(draws, device=mean.device) % _COEFFICIENT_DRAWS,
    )
    chances = torch.from_numpy(random.random((len(mean), draws))).to(mean)

    def draw(widening: float) -> Tensor:
        """[cells, draws], by feature and then by row."""
        drawn = [chances[:0]]
        for feature, rows in enumerate(rows_by_feature(validation.cells)):
            if len(rows):
                spread, support = widening * std[rows, feature, None], block.features.support[:, feature]
                centre = (
                    mean[rows, feature, None]
                    + spread * coefficients.shifts(feature, whitened[rows])[:, turns]
                )
                unsure = linear_std[rows, feature, None]
                drawn.append(block.residuals.draw(feature, centre, spread, unsure, chances[rows], support))
        return torch.cat(drawn)

    def in_cells(values: Tensor) -> Tensor:
        return values.expand_as(mean).T[validation.cells.T][:, None]

    truth, drawn = in_cells(validation.truth), draw(1.0)
    errors, spreads = ((each - in_cells(mean)) / in_cells(std) for each in (truth, drawn))
    widening = _widening(
        validation, errors.abs(), spreads.abs(), in_cells(block.residuals.feature_ties)[:, 0], stride
    )
    latent = validation.latent_draws.permute(2, 1, 0)[validation.cells.T]
    bandwidth = _BANDWIDTH * in_cells(linear_std)
    if abs(math.log(widening)) > _SAME_WIDTH and validation.count.max() >= LEAST_CELLS:
        drawn = draw(widening)
    ours, theirs = (validation.spread(_score(each, truth, bandwidth)) for each in (drawn, latent))
    better = validation.clearly_less(theirs + _handicap(block), ours).minimum(
        _calibrated(validation, latent, truth, random)
    )
    better = better.minimum(_gaps_in_range(validation, block.in_range(linear, linear_std)))
    widened = choices.widening * widening
    return replace(
        choices,
        latent_draws=validation.averaged(choices.latent_draws, better),
        widening=validation.averaged(choices.widening, widened) if validation.is_update else widened,
    )


def _handicap(block: Block) -> float:
    """A few latents cannot carry all the links of a wide table, so there they must win by a margin.

    Without it, they drew the outcome of a trial in 2 of 20 surveys, and the mean effect fell by 2.5%.
    """
    return _WIDE_HANDICAP if len(block.features.spans) > _FEW_COLUMNS else 0.0


def _calibrated(validation: Validation, drawn: Tensor, truth: Tensor, random: np.random.Generator) -> Tensor:
    """[features] above 0 unless a column's draws are clearly too wide or too narrow.

    The truth's rank among right draws is uniform, so it lies 1/4 from the middle, with a variance of 1/48.
    """
    within = torch.from_numpy(random.random(len(drawn))).to(drawn) * ((drawn == truth).sum(1) + 1)
    rank = ((drawn < truth).sum(1) + within) / (drawn.shape[1] + 1)
    count = validation.count.clamp(min=1)
    off = validation.by_column(validation.sum(validation.spread((rank - 0.5).abs() - 0.25)) / count).abs()
    return 4 * (1 - off / (CLEARLY / (48 * count).sqrt()).clamp(min=_LEAST_MISCALIBRATION)).clamp(min=-1)


def _gaps_in_range(validation: Validation, in_range: Tensor) -> Tensor:
    """[features] above 0 unless many of a column's gaps lie beyond the rows in which it was observed.

    Held-out cells cannot judge draws there, and the latent model's can flatten a line's slope by a quarter.
    """
    gaps, total = validation.shown.isnan(), validation.ranks.sum
    outside = total(((1 - in_range) * gaps).sum(0)) / total(gaps.sum(0)).clamp(min=1)
    return 4 * (1 - validation.by_column(outside) / _MOST_OUTSIDE).clamp(min=-1)


def _widening(validation: Validation, errors: Tensor, spreads: Tensor, ties: Tensor, stride: int) -> float:
    """One factor for all columns, since each has few cells. Columns with few ties tell it best.

    Each of a sample of the columns stands for `stride` of them.
    """
    cells = ties < (1 if validation.ranks.total(int((ties < 1).sum())) >= _ENOUGH_CELLS else 2)
    errors, spreads = (
        torch.cat(validation.ranks.gather(each[cells].flatten().cpu().sort().values))
        for each in (errors, spreads)
    )
    if len(errors) < LEAST_CELLS:
        return 1.0
    error, spread = (float(each.kthvalue(math.ceil(_LEVEL * len(each))).values) for each in (errors, spreads))
    return (max(error, 1e-9) / max(spread, 1e-9)) ** (len(errors) / (len(errors) + _PRIOR_CELLS / stride))


def _score(drawn: Tensor, truth: Tensor, bandwidth: Tensor) -> Tensor:
    """[cells] a kernel score (Gneiting and Raftery, 2007), which is least for the true distribution.

    Its distance levels off, so unlike the CRPS it tells two narrow modes from one wide one.
    """

    def distance(other: Tensor) -> Tensor:
        return ((drawn - other).abs_() / bandwidth).log1p_().mean(1)

    return distance(truth) - sum(distance(drawn.roll(by + 1, 1)) for by in range(_PAIRINGS)) / (2 * _PAIRINGS)
