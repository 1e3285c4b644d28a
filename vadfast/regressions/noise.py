"""Fits what a block's draws need beyond its means: the mending slopes, the donors and the rounding."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..data.ranks import Ranks
from ..kernels.ops import Ops
from ..kernels.threads import in_parallel
from .block import Block
from .cells import Cells
from .donors import collect_donors
from .examples import Examples
from .mending import fit_slopes, terms_of
from .rounding import Rounding, calibrate_rounding
from .stacking import HeldOutCells

_LEAST_LATENT_ROWS, _LEVERAGE_ROWS = 1024, 128
_MOST_ERROR = 4.0  # stds, so that a few wild cells do not set the width
_PRIOR_CELLS = 200  # that stand for a width of 1
_LEAST_POWER = 0.5  # of the factor that held-out cells ask for
_NEWTON_STEPS, _DAMPING = 4, 0.1
_LEAST_ROW_SHARE = 0.25  # of the rows that are drawn; with all for every feature, mending takes twice as long

# From rows as a fold shows them, their places in the sample and a turn, to [draws, rows, columns].
LatentDraws = Callable[[Tensor, Tensor, int], Tensor]


def with_noise(
    ops: Ops,
    block: Block,
    examples: Examples,
    key_effects: Tensor,  # [cells] as the level's other cells give them, in units of the normal's std
    judged: Block,  # the same block, without the held-out cells
    held: HeldOutCells,
    draw_latent: LatentDraws | None,
    random: np.random.Generator,
) -> Block:
    features, ranks = block.features, held.ranks
    kept = block.is_drawn[examples.cells.feature].nonzero()[:, 0]
    examples, key_effects = examples.take(kept), key_effects[kept]
    cells, value = examples.cells, examples.value
    mean, std, share = block.predict(ops, cells, drawing=True)
    mean += cells.std * (key_effects - block.key_effects(cells))

    terms = terms_of(cells, mean)
    slopes = fit_slopes(cells, terms, (value - mean) / cells.std, len(features), ranks, only_products=True)
    mean += cells.std * (terms * slopes[cells.feature]).sum(1)

    numbers = (~features.is_class[cells.feature]).nonzero()[:, 0]
    residual = ((value - mean) / std)[numbers]
    donors = collect_donors(ops, cells.take(numbers), mean[numbers], residual, len(features), random, ranks)
    donors = replace(donors, spread=donors.spread * block.normal.optimism)
    slope_variance = _slope_variance(ops, block, examples.shown[0, :_LEVERAGE_ROWS], ranks)
    widening = _widening(ops, replace(judged, donors=donors), held, slope_variance, random)
    block = replace(block, donors=replace(donors, spread=donors.spread * widening))
    error = std * (block.donors.spread * slope_variance.sqrt())[cells.feature]
    slopes[:, -1] += _class_shifts(block, examples, mean, error, ranks)
    drawn, latent_slopes = mean + std * _residuals(ops, block, cells, random), torch.zeros_like(slopes)

    if draw_latent and block.weights.latent_draws.any():
        # All the examples smooth those that are drawn, whose own noise would be in every draw alike.
        left = fit_slopes(cells, terms, value - mean, len(features), ranks, only_products=False)
        smoothed = examples._replace(value=mean + (terms * left[cells.feature]).sum(1))
        latent_slopes, mended = _mended_latent_draws(block, smoothed, terms, draw_latent, ranks)
        drawn = mended.where(_uniform(cells, random) < share.where(~mended.isnan(), 0), drawn)
    rounding = _rounding(block, examples, features.decode(drawn, cells.feature), ranks)
    return replace(block, slopes=torch.stack([slopes, latent_slopes], dim=2), rounding=rounding)


def _class_shifts(block: Block, examples: Examples, mean: Tensor, error: Tensor, ranks: Ranks) -> Tensor:
    """[features] in the normal's stds, which make each class as common in the draws as in the examples.

    A draw's chance is normal with this `mean` and `error` [cells]. Cutting it off at 0 adds to a rare class.
    """
    kept = block.features.is_class[examples.cells.feature].nonzero()[:, 0]
    examples, mean, error = examples.take(kept), mean[kept], error[kept].clamp(min=1e-9)
    feature, unit = examples.cells.feature, examples.cells.std
    ends, shifts = block.features.support[:, feature], torch.zeros_like(block.normal.mean)
    for _ in range(_NEWTON_STEPS):
        z = (mean + unit * shifts[feature] - ends) / error  # [2, cells]
        beyond = torch.special.ndtr(z)  # the chance of lying above each end
        excess = error * (z * beyond + (-z.square() / 2).exp() / math.sqrt(2 * math.pi))
        chance, slope = ends[0] + excess[0] - excess[1], unit * (beyond[0] - beyond[1])
        step = examples.mean(examples.value - chance, ranks) / examples.mean(slope + _DAMPING * unit, ranks)
        shifts += step.nan_to_num_()
    return shifts.clamp(-1, 1)


def _mended_latent_draws(
    block: Block, examples: Examples, terms: Tensor, draw: LatentDraws, ranks: Ranks
) -> tuple[Tensor, Tensor]:
    """The slopes, and a draw for each example. Some rows are drawn, and the rest take their next draws."""
    features, size, feature = block.features, len(block.features), examples.cells.feature
    # A slope's error reaches the draws in proportion to the latent model's share, and so do the rows.
    row_share = block.weights.latent_draws.clamp(min=_LEAST_ROW_SHARE)
    rows = row_share * max(ranks.part(_LEAST_LATENT_ROWS), examples.shown.shape[1] // 4)  # [features]
    kept = (examples.cells.row < rows[feature]).nonzero()[:, 0]
    some, terms = examples.take(kept), terms[kept]

    def of_fold(fold: int) -> Tensor:
        """[draws, the fold's examples]."""
        own = some.fold == fold
        places, row = some.cells.row[own].unique(return_inverse=True)
        drawn = features.encode(draw(examples.shown[fold, places], places, fold))
        return drawn[:, row, some.cells.feature[own]]

    folds = some.fold.unique().tolist()  # none, if the first rows have no example
    by_fold = torch.cat(in_parallel(of_fold, folds), dim=1) if folds else some.value[None]
    latent = by_fold[:, some.fold.argsort(stable=True).argsort()].nan_to_num_()  # [draws, examples]
    slopes = fit_slopes(some.cells, terms, some.value - latent.mean(0), size, ranks, only_products=False)
    mended = functional.pad(latent + (terms * slopes[some.cells.feature]).sum(1), (0, 1), value=torch.nan)
    counts = some.cells.feature.bincount(minlength=size)
    order, repeated = torch.arange(len(feature), device=feature.device), counts[feature].clamp(min=1)
    places = (order % repeated + (counts.cumsum(0) - counts)[feature]).where(counts[feature] > 0, -1)
    return slopes, mended[order // repeated % len(mended), places]


def _uniform(cells: Cells, random: np.random.Generator) -> Tensor:
    return torch.from_numpy(random.random(len(cells.mean))).to(cells.mean)


def _residuals(ops: Ops, block: Block, cells: Cells, random: np.random.Generator) -> Tensor:
    return block.donors.spread[cells.feature] * block.donors.draw(ops, cells, _uniform(cells, random))


def _slope_variance(ops: Ops, block: Block, values: Tensor, ranks: Ranks) -> Tensor:
    """[features] what a draw's own slopes add to its variance in these rows, over that of the residuals."""
    normal = block.normal
    centred = normal.given(ops, block.features.encode(values)).mean - normal.mean
    leverage = ranks.sum((centred @ normal.precision * centred).sum()) / ranks.total(len(values))
    return normal.slope_variance * leverage / len(normal.mean)


def _widening(
    ops: Ops, judged: Block, held: HeldOutCells, slope_variance: Tensor, random: np.random.Generator
) -> float:
    """Fitted residuals are too small. One factor serves all columns, since each has few held-out cells."""
    feature, spread = held.cells.feature, judged.donors.spread[held.cells.feature]
    mean, std, _ = judged.predict(ops, held.cells, drawing=True)
    drawn = _residuals(ops, judged, held.cells, random) * (1 + slope_variance[feature]).sqrt()
    errors = torch.stack([(held.value - mean) / std, drawn], dim=1) / spread[:, None]
    errors = functional.pad(errors.square().clamp(max=_MOST_ERROR**2), (0, 1), value=1)
    errors *= (held.cells.std > judged.weights.exact_std[feature])[:, None]
    real, expected, count = held.total(errors)[judged.is_drawn & ~judged.features.is_class].sum(0).tolist()
    # A tree's own noise is in the mean of a draw too, so only the normal's optimism is made up for in full.
    power = min(_LEAST_POWER + float(judged.normal.slope_variance.median()), 1)
    power *= count / (count + _PRIOR_CELLS)
    return ((real + 1e-9) / (expected + 1e-9)) ** (power / 2)


def _rounding(block: Block, examples: Examples, drawn: Tensor, ranks: Ranks) -> Rounding:
    feature = examples.cells.feature
    is_used = ~(examples.observed.isnan() | block.features.is_class[feature])
    sizes = feature[is_used].bincount(minlength=len(block.features)).tolist()
    return calibrate_rounding(torch.stack([examples.observed, drawn])[:, is_used], sizes, ranks)
