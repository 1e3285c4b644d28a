"""Factor analysis by masked EM: the linear model that training starts from."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...data.ranks import Ranks

_LEAST_NOISE = 0.02  # of a column's variance; the decoder can go lower
_LEAST_PRIOR_VARIANCE, _PRIOR_CELLS = 1e-3, 5.0  # of loadings, and the cells that pool a column's noise
_CELLS_PER_LOADING = 20  # with so many, a column starts from half its loadings; 0 costs sparse ratings 4%
_EM_WORK = 1e9  # multiply-adds
_FURTHEST = 10.0  # a wild cell must not start a row far outside the prior


@dataclass(frozen=True)
class Factors:
    """x = loadings @ z + mean + noise, with z ~ N(0, I). The strongest factor comes first."""

    loadings: Tensor  # [columns, latents]
    mean: Tensor  # [columns]
    noise: Tensor  # [columns] variances

    def first(self, count: int) -> "Factors":
        dropped = self.loadings[:, count:].square().sum(1)
        return Factors(self.loadings[:, :count].contiguous(), self.mean, self.noise + dropped)

    def posterior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log std of each row's best diagonal Gaussian."""
        # Conjugate gradients on (I + W' P W) z = W' P (x - mean), where P is a row's own precision, zero
        # in its gaps. Forming each row's matrix would cost as much as `latents` iterations.
        loadings = self.loadings
        precision = (x * 0).add_(1 / self.noise).nan_to_num_()  # [rows, columns]
        diagonal = 1 + precision @ loadings.square()
        residual = (x - self.mean).nan_to_num_().div_(self.noise) @ loadings
        z, direction = torch.zeros_like(residual), residual / diagonal
        size = (residual * direction).sum(1, keepdim=True)
        for _ in range(loadings.shape[1]):
            pushed = torch.addmm(direction, (direction @ loadings.T).mul_(precision), loadings)
            step = size / (direction * pushed).sum(1, keepdim=True).clamp_(min=1e-20)
            z.addcmul_(direction, step)
            residual.addcmul_(pushed, step, value=-1)
            scaled = residual / diagonal
            previous, size = size, (residual * scaled).sum(1, keepdim=True)
            if size.mean() < 0.25 * loadings.shape[1]:  # within half a posterior std
                break
            direction = scaled.addcmul_(direction, size / previous.clamp_(min=1e-20))
        return z.clamp_(-_FURTHEST, _FURTHEST), diagonal.log_().mul_(-0.5)


def fit_factors(
    x: Tensor, latents: int, unseen: Tensor, random: np.random.Generator, ranks: Ranks
) -> Factors:
    """`x` is a sample of rows with NaN in the gaps. `unseen` [columns] is variance that it does not show.

    Each rank has a part of the sample, and only sums over its rows pass between them.
    """
    seen, total, rows = (~x.isnan()).float(), ranks.sum, ranks.total(len(x))
    count = total(seen.sum(0)).clamp(min=1)
    mean = total(x.nansum(0)) / count
    centred = (x - mean).nan_to_num()
    spread = (total(centred.square().sum(0)) / count + unseen).sqrt()
    spread = spread.where(spread > 1e-15, 1)
    centred /= spread
    loadings = ranks.of_lead(_principal_axes(centred, count / rows, latents, random, ranks))
    noise = (1 - loadings.square().sum(1)).clamp(min=0.2)
    # A batched inverse costs about as much as 200 columns do, and a batched solve as 200 rows.
    steps = min(int(_EM_WORK / ((rows + 200) * (x.shape[1] + 200) * latents**2)), 12)
    loadings, shift, noise = _variational_em(centred, seen, loadings, noise, steps, ranks)
    mean = mean + shift * spread
    # Rotate so that the average row's posterior is diagonal, as every row's q will be.
    _, rotation = _on_host(torch.linalg.eigh, (loadings.T @ (loadings * (count / noise)[:, None])).double())
    loadings = loadings @ rotation.flip(1).float() * spread[:, None]
    return Factors(*map(ranks.of_lead, (loadings, mean, noise * spread.square())))


def _variational_em(
    centred: Tensor, seen: Tensor, loadings: Tensor, noise: Tensor, steps: int, ranks: Ranks
) -> tuple[Tensor, Tensor, Tensor]:
    """The loadings, the intercepts and the noise.

    A factor's loadings have a normal prior, whose mean and variance are learned (Bishop, 1999). So a column
    that is seen in few rows, such as a rare film's ratings, borrows from the others.
    """
    latents, count = loadings.shape[1], ranks.sum(seen.sum(0))
    squares, identity = ranks.sum(centred.square().sum(0)), torch.eye(latents).to(loadings)
    # EM is slow to shrink loadings that the principal axes have fitted to noise.
    loadings = loadings * (count / (count + _CELLS_PER_LOADING * latents))[:, None] if steps else loadings
    weights = functional.pad(loadings, (0, 1))  # [columns, latents + 1] the last is the intercept
    outer = weights[:, :, None] * weights[:, None]  # its expectation
    for _ in range(steps):
        gram = ((seen / noise) @ outer.flatten(1)).view(-1, latents + 1, latents + 1)
        covariance = torch.linalg.inv(gram[:, :-1, :-1] + identity)
        pull = (centred / noise) @ weights[:, :-1] - gram[:, :-1, -1]
        z = functional.pad((covariance @ pull[:, :, None])[:, :, 0], (0, 1), value=1)
        moments = functional.pad(covariance, (0, 1, 0, 1)) + z[:, :, None] * z[:, None]
        second, cross = ranks.sum(seen.T @ moments.flatten(1)).view_as(outer), ranks.sum(centred.T @ z)

        prior_mean = weights.mean(0)
        prior_variance = (outer.mean(0).diagonal() - prior_mean.square()).clamp(min=_LEAST_PRIOR_VARIANCE)
        prior_variance[-1] = 1
        doubt = torch.linalg.inv(second / noise[:, None, None] + (1 / prior_variance).diag())
        weights = (doubt @ (cross / noise[:, None] + prior_mean / prior_variance)[:, :, None])[:, :, 0]
        outer = doubt + weights[:, :, None] * weights[:, None]
        left = squares - 2 * (weights * cross).sum(1) + (outer * second).sum((1, 2))
        pooled = left.sum() / count.sum().clamp(min=1)
        noise = ((left + _PRIOR_CELLS * pooled) / (count + _PRIOR_CELLS)).clamp(min=_LEAST_NOISE)
    return weights[:, :-1], weights[:, -1], noise


def _principal_axes(
    centred: Tensor, share: Tensor, latents: int, random: np.random.Generator, ranks: Ranks
) -> Tensor:
    """Loadings from the zero-filled rows, by subspace iteration. `share` is each column's observed share."""
    noise = random.standard_normal((centred.shape[1], latents), dtype=np.float32)
    basis = start = ranks.of_lead(torch.from_numpy(noise).to(centred))
    for _ in range(4):
        basis, _ = _on_host(torch.linalg.qr, ranks.sum(centred.T @ (centred @ basis)))
    scores = (centred @ basis).double()
    variances, axes = _on_host(torch.linalg.eigh, ranks.sum(scores.T @ scores) / ranks.total(len(centred)))
    # Zeros shrink a covariance by share², and add share * (1 - share) to a variance.
    signal = (variances - (share * (1 - share)).mean()).clamp(min=0.01) * 0.8
    loadings = 0.02 * start  # factors beyond the columns' number start small, not dead
    loadings[:, : len(signal)] += basis @ (axes * signal.sqrt()).float() / share.clamp(min=0.05)[:, None]
    return loadings / loadings.norm(dim=1, keepdim=True).clamp(min=1)


def _on_host(decompose: Callable[[Tensor], tuple[Tensor, Tensor]], matrix: Tensor) -> list[Tensor]:
    """The axes' signs are the library's choice. With a GPU's, one seed would start another run there."""
    return [part.to(matrix.device) for part in decompose(matrix.cpu())]
