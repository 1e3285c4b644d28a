"""Two linear peers, Gaussian EM and SoftImpute, each with its shrinkage chosen on held-out cells."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

State = TypeVar("State")
Normal = tuple[Tensor, Tensor]  # mean and covariance

_HELD_OUT = 0.1  # of the observed cells
_BATCH = 1 << 20  # elements in a batch of rows' covariances


def gaussian_em(table: np.ndarray) -> np.ndarray:
    """Conditional means under one normal, fitted by EM with its covariance shrunk towards the identity."""
    return _tuned(table, _fit_normal, 0.6 / 2.5 ** np.arange(16))


def soft_impute(table: np.ndarray) -> np.ndarray:
    """Least squares with a nuclear-norm penalty and no cap on the rank (Mazumder, Hastie and Tibshirani)."""
    noise = np.sqrt(table.shape).sum()  # about the largest singular value of independent columns
    return _tuned(table, _fit_low_rank, noise / 1.6 ** np.arange(22))


def _tuned(
    table: np.ndarray, fit: Callable[[Tensor, float, State | None], tuple[Tensor, State]], path: np.ndarray
) -> np.ndarray:
    """Lowers the penalty, with warm starts, until held-out cells get worse. Then refits on all cells."""
    mean, std = np.nanmean(table, axis=0), np.nanstd(table, axis=0)
    std[std == 0] = 1
    x = torch.from_numpy((table - mean) / std).double()
    # Not numpy's generator: with the seed that hid the cells, it would hold out only gaps.
    held = (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) < _HELD_OUT) & ~x.isnan()
    rest, state = x.masked_fill(held, torch.nan), None
    least, best, misses = np.inf, (float(path[0]), state), 0
    for penalty in path.tolist():
        filled, state = fit(rest, penalty, state)
        error = float((filled - x).square().masked_fill(~held, torch.nan).nanmean(0).sqrt().nanmean())
        if error < least:
            least, best, misses = error, (penalty, state), 0
        elif (misses := misses + 1) == 2:
            break
    return np.where(np.isnan(table), fit(x, *best)[0].numpy() * std + mean, table)


def condition(x: Tensor, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with its gaps at their conditional means, and the sum over rows of the gaps' covariance."""
    gaps, columns = x.isnan(), x.shape[1]
    counts = gaps.sum(1)
    precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    filled = torch.where(gaps, mean, x)
    pull, spread = (mean - filled) @ precision, x.new_zeros(columns * columns)
    # Rows with equally many gaps share a batch. Each inverts only its gaps' block of the precision.
    for count in counts[counts > 0].unique().tolist():
        for rows in (counts == count).nonzero().split(max(1, _BATCH // count**2)):  # [batch, 1]
            places = gaps[rows[:, 0]].nonzero()[:, 1].view(-1, count)
            block = places[:, :, None] * columns + places[:, None, :]
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(precision.take(block)))
            filled[rows, places] += (inverse @ pull[rows, places, None])[..., 0]
            spread += block.flatten().bincount(inverse.flatten(), len(spread))
    return filled, spread.view(columns, columns)


def _fit_normal(x: Tensor, shrinkage: float, start: Normal | None) -> tuple[Tensor, Normal]:
    filled, identity = x.nan_to_num(), torch.eye(x.shape[1], dtype=x.dtype)
    mean, covariance = start or (filled.mean(0), filled.T @ filled / len(x))
    for _ in range(30):
        before, (filled, spread) = filled, condition(x, mean, covariance.lerp(identity, shrinkage))
        mean = filled.mean(0)
        covariance = ((filled - mean).T @ (filled - mean) + spread) / len(x)
        if (filled - before).square().mean().sqrt() < 0.01 * shrinkage**0.25:
            break
    return filled, (mean, covariance)


def shrink(x: Tensor, threshold: float) -> Tensor:
    """`x` with each singular value lowered by `threshold`, to no less than zero."""
    if len(x) < x.shape[1]:
        return shrink(x.T, threshold).T
    squares, vectors = torch.linalg.eigh(x.T @ x)  # several times faster than the SVD
    kept = squares > threshold**2
    vectors = vectors[:, kept]
    return (x @ vectors * (1 - threshold / squares[kept].sqrt())) @ vectors.T


def _fit_low_rank(x: Tensor, threshold: float, start: Tensor | None) -> tuple[Tensor, Tensor]:
    """Proximal gradient steps with Nesterov's momentum. The columns' means are not penalised."""
    gaps = x.isnan()
    fitted = before = torch.zeros_like(x) if start is None else start
    for step in range(100):
        filled = torch.where(gaps, fitted + step / (step + 3) * (fitted - before), x)
        mean = filled.mean(0)
        before, fitted = fitted, mean + shrink(filled - mean, threshold)
        if (fitted - before).norm() < 0.005 * (fitted - x)[~gaps].norm():
            break
    return fitted, fitted
