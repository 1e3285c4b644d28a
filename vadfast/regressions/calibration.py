"""Widens the regressions' draws until they cover held-out cells, and scores the latent model's too."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .block import Block, Choices, Predicted, rows_by_feature
from .coefficients import CoefficientDraws
from .held_out import LEAST_CELLS, Trial

_LEVEL = 0.9
_ENOUGH_CELLS = 100  # without ties, to leave the others out
_BANDWIDTH = 0.02  # of the normal's std
_PAIRINGS = 4


def calibrate(trial: Trial, predicted: Predicted, block: Block, random: np.random.Generator) -> Choices:
    choices, (linear, linear_std, shift, factor) = block.choices, predicted
    weight, draws = choices.network_in_draws, len(trial.latent_draws)
    mean, std = linear + weight * shift, linear_std * factor**weight * choices.widening
    coefficients = CoefficientDraws(block.normal, block.observed, random.spawn(draws))
    chances = torch.from_numpy(random.random((len(mean), draws))).to(mean)

    def draw(widening: float) -> Tensor:
        """[cells, draws], by feature and then by row."""
        drawn = []
        for feature, rows in enumerate(rows_by_feature(trial.cells)):
            spread, support = widening * std[rows, feature, None], block.features.support[:, feature]
            centre = mean[rows, feature, None] + spread * coefficients.shifts(feature, linear[rows])
            drawn.append(block.residuals.draw(feature, centre, spread, chances[rows], support))
        return torch.cat(drawn)

    def in_cells(values: Tensor) -> Tensor:
        return values.expand_as(mean).T[trial.cells.T][:, None]

    truth, drawn = in_cells(trial.truth), draw(1.0)
    errors, spreads = ((each - in_cells(mean)) / in_cells(std) for each in (truth, drawn))
    widening = _widening(trial, errors.abs(), spreads.abs(), in_cells(block.residuals.ties)[:, 0])
    ours, theirs = torch.zeros_like(mean), torch.zeros_like(mean)
    bandwidth = _BANDWIDTH * in_cells(linear_std)
    ours.T[trial.cells.T] = _score(drawn if widening == 1 else draw(widening), truth, bandwidth)
    theirs.T[trial.cells.T] = _score(trial.latent_draws.permute(2, 1, 0)[trial.cells.T], truth, bandwidth)
    widened = choices.widening * widening
    return replace(
        choices,
        cells=choices.cells + trial.count,
        latent_draws=trial.averaged(choices.latent_draws, trial.clearly_less(theirs, ours)),
        widening=trial.averaged(choices.widening, widened) if trial.is_update else widened,
    )


def _widening(trial: Trial, errors: Tensor, spreads: Tensor, ties: Tensor) -> float:
    """One factor for all columns, since each has few cells. Columns with few ties tell it best."""
    cells = ties < (1 if trial.ranks.total(int((ties == 0).sum())) >= _ENOUGH_CELLS else 2)
    errors, spreads = (
        torch.cat(trial.ranks.gather(each[cells].flatten().cpu().sort().values)) for each in (errors, spreads)
    )
    if len(errors) < LEAST_CELLS:
        return 1.0
    error, spread = (float(each.kthvalue(math.ceil(_LEVEL * len(each))).values) for each in (errors, spreads))
    # The ratio's log has a variance of about 1 / cells, and is believed as far as it exceeds that.
    log_ratio = math.log(max(error, 1e-9) / max(spread, 1e-9))
    return math.exp(log_ratio * max(0, 1 - 1 / max(len(errors) * log_ratio**2, 1e-9)))


def _score(drawn: Tensor, truth: Tensor, bandwidth: Tensor) -> Tensor:
    """[cells] a kernel score (Gneiting and Raftery, 2007), which is least for the true distribution.

    Its distance levels off, so unlike the CRPS it tells two narrow modes from one wide one.
    """

    def distance(other: Tensor) -> Tensor:
        return ((drawn - other).abs_() / bandwidth).log1p_().mean(1)

    return distance(truth) - sum(distance(drawn.roll(by + 1, 1)) for by in range(_PAIRINGS)) / (2 * _PAIRINGS)
