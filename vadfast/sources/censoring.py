"""Gives training a value in each cell beyond a detection limit, from a Tobit regression (Tobin, 1958).

As gaps, those cells would not be missing at random, and the model would never learn that values so low exist.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from ..data.arrays import to_numpy
from ..data.table import Table
from ..data.values.predictors import as_predictors, rank_scores
from ..kernels.randomness import truncated_normal

_PREDICTORS, _ROWS_PER_PREDICTOR, _MOST_ROWS = 24, 10, 16_384
_STEPS, _TOLERANCE, _RIDGE = 300, 1e-4, 1.0  # of EM; the ridge is in rows
_LEAST_NOISE = 0.02  # of the mean variance, in a row with no gaps
_LEAST_VALUES = 3  # that were measured


class Substituted(NamedTuple):
    table: Table
    logged: tuple[int, ...]  # the columns that fit better on a logarithmic scale


def substituted(table: Table, random: np.random.Generator) -> Substituted:
    if not (limits := table.limits().by_column(0, table.rows)):
        return Substituted(table, ())
    values, logged, drawn = to_numpy(table.read(slice(None))), set[int](), {}
    start = values.copy()
    for column, (low, high) in limits.items():  # in its ranks, such a cell is at its limit
        start[:, column] = np.where(
            np.isfinite(high), high, np.where(np.isfinite(low), low, values[:, column])
        )
    x, owners = as_predictors(start, table.schema)
    # Columns with limits predict each other, so a second round has the first one's draws.
    for column in [*limits] * min(len(limits), 2):
        cells, ends = values[:, column], limits[column]
        is_censored, is_exact = np.isfinite(ends).any(0), ~np.isnan(cells)
        if len(np.unique(cells[is_exact])) < _LEAST_VALUES:
            continue
        used = is_exact | is_censored
        ends, others = np.where(is_exact, cells, ends)[:, used], x[used][:, owners != column]
        best = (-np.abs(x[used][:, owners == column].sum(1) @ others)).argsort(kind="stable")
        best = best[: min(_PREDICTORS, is_exact.sum() // _ROWS_PER_PREDICTOR)]
        design = np.c_[np.ones(used.sum()), others[:, best]]
        gaps = np.isnan(start[used][:, owners[owners != column][best]])
        drawn[column] = cells.copy()
        drawn[column][used], is_logged = _drawn(design, gaps, ends, random)
        drawn[column][is_exact] = cells[is_exact]
        x[:, owners == column] = rank_scores(drawn[column])[:, None]
        logged = logged | {column} if is_logged else logged - {column}
    return Substituted(table.with_columns(drawn), tuple(sorted(logged)))


def _drawn(
    design: np.ndarray, gaps: np.ndarray, ends: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, bool]:
    """[rows] values within `ends` [2, rows], and whether they were drawn as logarithms."""
    some, least = random.permutation(len(design))[:_MOST_ROWS], ends[np.isfinite(ends)].min()
    fit = functools.partial(_tobit, design[some], gaps[some])
    (slopes, variances, likelihood), (low, high), is_logged = fit(ends[:, some]), ends, False
    if least > 0:
        logs = np.log(ends, where=ends > 0, out=np.full_like(ends, -np.inf))
        other, exact = fit(logs[:, some]), logs[0, some][ends[0, some] == ends[1, some]]
        # The density of a value is that of its logarithm over the value.
        if is_logged := bool(other[2] - exact.sum() > likelihood):
            (slopes, variances, _), (low, high) = other, logs
    if not is_logged and least >= 0:
        low = low.clip(min=0)
    mean, std = design @ slopes, np.sqrt(variances[0] + gaps @ variances[1:])
    given = (low - mean) / std, (high - mean) / std, random.random(len(mean))
    drawn = mean + std * truncated_normal(*map(torch.from_numpy, given)).numpy()
    return np.exp(drawn) if is_logged else drawn, is_logged


def _tobit(design: np.ndarray, gaps: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """By EM: the slopes, the residual variance and what each gap adds to it, and the log-likelihood."""
    is_exact, side = ends[0] == ends[1], np.where(np.isfinite(ends[0]), 1, -1)
    limit = np.where(side > 0, ends[0], ends[1])
    ridge = np.diag(np.r_[0, np.full(design.shape[1] - 1, _RIDGE)])
    solver, y, variance = np.linalg.solve(design.T @ design + ridge, design.T), limit, 0.0
    floor, std, gaps = 1e-12 * limit.var() + 1e-300, np.zeros(len(y)), gaps.astype(float)
    for _ in range(_STEPS):
        slopes, before = solver @ y, std
        mean = design @ slopes
        variances = _variances((y - mean) ** 2 + variance, gaps, slopes[1:] ** 2) + floor
        std = np.sqrt(variances[0] + gaps @ variances[1:])
        z = side * (limit - mean) / std  # a censored cell lies beyond this
        log_density = -(z**2) / 2 - math.log(2 * math.pi) / 2
        log_tail = torch.special.log_ndtr(torch.from_numpy(-z)).numpy()
        hazard = np.exp(log_density - log_tail) * ~is_exact
        y = np.where(is_exact, limit, mean + side * std * hazard)
        variance = std**2 * (1 + z * hazard - hazard**2).clip(min=0) * ~is_exact
        if (np.abs(std - before) < _TOLERANCE * std).all():
            break
    return slopes, variances, float(np.where(is_exact, log_density - np.log(std), log_tail).sum())


def _variances(squares: np.ndarray, gaps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[1 + predictors]. The squared residuals are regressed on the total weight of each row's gaps."""
    lost = gaps @ weights
    slope = max(np.mean((lost - lost.mean()) * squares) / (lost.var() + 1e-300), 0) if np.ptp(lost) else 0
    return np.r_[max(squares.mean() - slope * lost.mean(), _LEAST_NOISE * squares.mean()), slope * weights]
