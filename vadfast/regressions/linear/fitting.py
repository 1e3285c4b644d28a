"""Fits a block's normal twice: without the held-out cells, which choose its ridge, and then with them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.ranks import Ranks
from ...kernels.ops import Ops
from ..features import Features
from .coefficients import ObservedRows, describe_rows
from .normal import LEAST_RIDGE, MOST_STEPS, Normal, NormalFit, are_rare
from .pairs import strongest_links
from .timestamps import Prior, prior_for

_FINAL_STEPS = 3
_WARM_START_ROWS = 32_768


class Normals(NamedTuple):
    partial: Normal  # without the held-out cells
    whole: Normal
    observed: ObservedRows


def fit_normals(
    ops: Ops,
    features: Features,
    x: Tensor,
    is_held: Tensor,
    is_date: Tensor,
    draw: Callable[[], Tensor],
    ranks: Ranks,
) -> Normals:
    """`x` and `is_held` are [rows, features]. `draw` gives whole rows from the latent model."""
    prior = Prior(*map(ranks.of_lead, prior_for(x, features, is_date))) if is_date.sum() > 1 else None
    shown, held = x.masked_fill(is_held, torch.nan), is_held.any(1).nonzero()[:, 0]

    def error(completed: Tensor) -> float:
        """The features' mean RMSE on held-out cells, or NaN if there are none."""
        squares = (completed[held].clamp(*features.support) - x[held]).square().where(is_held[held], 0)
        return float((ranks.sum(squares.sum(0)) / ranks.sum(is_held[held].sum(0))).sqrt().nanmean())

    fit = NormalFit(ops, shown, ranks, None, prior)
    if not fit.has_enough_rows:
        start = fit.start() if prior else replace(fit.start(), covariance=strongest_links(shown, ranks))
        normal = fit.tuned(start, error)
    elif fit.affordable_steps < MOST_STEPS and not prior:
        start = fit.start_like(features.encode(draw()))
        normal = fit.converged(start, LEAST_RIDGE, error=error)
    elif fit.rows < _WARM_START_ROWS:
        normal = fit.converged(fit.start(), LEAST_RIDGE)
    else:  # most of the steps can be taken on an eighth of the rows
        start = NormalFit(ops, shown[-len(x) // 8 :], ranks, None, prior).converged(fit.start(), LEAST_RIDGE)
        normal = fit.converged(start, LEAST_RIDGE)
    fit = NormalFit(ops, x, ranks, None, prior)
    return _finished(fit, normal, normal.ridge.item(), x, are_rare(x, ranks), ranks)


def update_normals(
    ops: Ops,
    earlier: Normal,
    earlier_rows: ObservedRows,
    share: float,  # of the new rows among all
    x: Tensor,
    is_held: Tensor,
    is_date: Tensor,
    ranks: Ranks,
) -> Normals:
    """As `fit_normals`, with the moments of the `earlier` rows. Those have the ridge in them."""
    # The two samples must weigh as the rows that they were taken from do.
    weight = len(x) * (1 / share - 1) / earlier.rows.item()
    past, prior = earlier.weighted(weight), None
    if is_date.sum() > 1:  # the new rows may be too few to show how close the timestamps are
        prior = Prior(past.mean, past.covariance.where(is_date.outer(is_date), torch.eye(len(is_date)).to(x)))
    normal = NormalFit(ops, x.masked_fill(is_held, torch.nan), ranks, past, prior).converged(past, 0)
    is_rare = are_rare(x, ranks) & earlier.are_independent
    normal, whole, observed = _finished(NormalFit(ops, x, ranks, past, prior), normal, 0, x, is_rare, ranks)
    observed = earlier_rows.joined(observed, 1 - past.counts / whole.counts)
    whole = whole.weighted(1 / max(weight, 1))  # no more rows than were really sampled
    return Normals(normal, whole, observed)


def _finished(
    fit: NormalFit, start: Normal, ridge: float, x: Tensor, is_rare: Tensor, ranks: Ranks
) -> Normals:
    steps = 0 if fit.is_slow else (_FINAL_STEPS - 1) * fit.affordable_steps // MOST_STEPS
    last = fit.expected(fit.converged(start, ridge, steps))
    start, whole = (each.with_independent(is_rare) for each in (start, fit.maximised(last, ridge)))
    return Normals(start, whole, describe_rows(whole, last.mean, ~x.isnan() | is_rare, ranks))
