"""Weighs the parts of the model in each column's mean, on held-out cells."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ..kernels.ops import Ops
from .block import Choices, Predicted, by_precision
from .held_out import Validation
from .linear.normal import Normal
from .neighbours import Neighbours

_PRIOR_CELLS = 5.0  # a weight is drawn towards the other columns' by this many squared errors
_FEW_CELLS = 3  # with fewer, it is drawn towards the linear prediction instead
_LEAST_WEIGHT = 0.05
_RIDGES = (0.05, 0.5, 4.0, 32.0)  # made-up rows for each feature
_LEAST_SHRINKING_GAIN = 0.004
_THRESHOLDS = (4.0, 6.0, 8.0, 10.0, 13.0)
_LEAST_GAIN = 0.015  # of the squared error, for which neighbours are kept


def stack(
    ops: Ops,
    validation: Validation,
    normal: Normal,
    predicted: Predicted,
    neighbours: Neighbours,
    old: Choices,
    noise: Tensor,
    quick: bool,
) -> tuple[Choices, Neighbours, Tensor]:
    """`noise` [features] is the mean squared error on training cells, which include the rare values.

    If it must be `quick`, it tries a single ridge for the shrunk normal.
    Also returns the blended means, without the neighbours and the guards against extrapolation.
    """
    limit, (linear, std, shift, _) = validation.features.limit, predicted
    usual = (
        (validation.sum(std.square()) / validation.count).sqrt().where(validation.count > 0, old.usual_std)
    )
    plain = limit(linear)
    network = _weights(validation, plain, limit(linear + shift) - plain, noise, old.network)
    mean = linear + network * shift

    @cache
    def shrinking(ridge: float) -> Tensor:
        return normal.shrunk(noise.new_tensor(ridge)).given(ops, validation.shown).mean - linear

    tried = _RIDGES[2:3] if quick else _RIDGES
    ridges = [old.ridge.item()] if validation.is_update else [each * len(noise) for each in tried]
    steps = {ridge: limit(mean + shrinking(ridge)) - limit(mean) for ridge in ridges}
    gain, ridge, shrunk = _best(validation, limit(mean), steps, noise, old.shrunk)
    if validation.is_update or gain > _LEAST_SHRINKING_GAIN:
        mean = mean + by_precision(shrunk, std / usual) * shrinking(ridge)
    else:
        ridge = 0.0

    mean = limit(mean)
    latent = _weights(validation, mean, validation.latent_mean - mean, noise, old.latent)
    mean = mean.lerp(validation.latent_mean, by_precision(latent, std / usual))
    weights, neighbours = _neighbours(ops, validation, neighbours, mean, noise, old.neighbours)
    whole, straight = (((each - validation.truth) / std).square() for each in (mean, plain))
    curved = validation.clearly_less(whole, 0.9 * straight)
    choices = replace(
        old,
        ridge=noise.new_tensor(ridge),
        shrunk=shrunk,
        network=network,
        latent=latent,
        neighbours=weights,
        usual_std=usual,
        curved=validation.averaged(old.curved, curved),
    )
    return choices, neighbours, mean


def _neighbours(
    ops: Ops, validation: Validation, neighbours: Neighbours, mean: Tensor, noise: Tensor, old: Tensor
) -> tuple[Tensor, Neighbours]:
    """Their weights, and the neighbours with their best threshold, or with no rows if they gain little."""
    if not len(neighbours.x):
        return torch.zeros_like(noise), neighbours
    theirs, log_weight = neighbours.around(ops, validation.shown, validation.hashes)
    thresholds = [neighbours.threshold.item()] if validation.is_update else _THRESHOLDS
    steps = {threshold: (theirs - mean) * (log_weight - threshold).sigmoid() for threshold in thresholds}
    gain, threshold, weights = _best(validation, mean, steps, noise, old)
    rows = slice(None if validation.is_update or gain > _LEAST_GAIN else 0)
    return weights, Neighbours(neighbours.x[rows], neighbours.hashes[rows], noise.new_tensor(threshold))


def _best(
    validation: Validation, mean: Tensor, steps: dict[float, Tensor], noise: Tensor, old: Tensor
) -> tuple[float, float, Tensor]:
    """The share of a column's squared error that the best step saves, with its key and its weights."""
    before, tried = validation.features.by_column(validation.squared_error(mean)), []
    for key, step in steps.items():
        weights = _weights(validation, mean, step, noise, old)
        after = validation.features.by_column(validation.squared_error(mean + weights * step))
        tried.append((1 - float((after / before).nanmean()), key, weights))
    return max(tried, key=lambda each: each[0])


def _weights(validation: Validation, mean: Tensor, step: Tensor, noise: Tensor, old: Tensor) -> Tensor:
    """[features] from 0 to 1: the ridge regression of each column's error on the `step`."""
    along, size = (
        validation.by_column(validation.sum(step * each)) for each in (validation.truth - mean, step)
    )
    ridge = _PRIOR_CELLS * validation.by_column(noise).clamp(min=1e-30)
    if validation.is_update:
        return validation.averaged(old, ((along + ridge * old) / (size + ridge)).clamp(0, 1))
    # The columns' usual weight, in which no one of them counts for much.
    usual = (along / (size + ridge)).clamp(0, 1).sum() / (size / (size + ridge)).sum().clamp(min=1e-9)
    prior = usual.clamp(max=1) * validation.count / (validation.count + _FEW_CELLS)
    weights = ((along + ridge * prior) / (size + ridge)).clamp(0, 1)
    return weights.masked_fill(weights < _LEAST_WEIGHT, 0)
