"""A Gaussian, or a mixture of them by EM, fitted to each row's draws: float64 [rows, draws, latents]."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .metropolis import cholesky

_ITERATIONS = 40  # for every row, so that none depends on when the others settle
_RIDGE = 1e-4  # of the draws' covariance: a component cannot collapse onto a draw that a chain repeated


class Mixture(NamedTuple):
    weights: Tensor  # [rows, components]
    means: Tensor  # [rows, components, latents]
    covariances: Tensor  # [rows, components, latents, latents]


def fit_gaussian(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The mean [rows, latents] and covariance [rows, latents, latents]."""
    mean = draws.mean(1)
    centred = draws - mean[:, None]
    return mean, centred.mT @ centred / draws.shape[1]


def fit_mixture(draws: Tensor, components: int) -> Mixture:
    """The likelier of two runs of EM, with the heaviest component first."""
    mean, covariance = fit_gaussian(draws)
    root, centred = cholesky(covariance), draws - mean[:, None]
    white = torch.linalg.solve_triangular(root.mT, centred, upper=True, left=False)
    # Modes tend to lie along the widest axis or, if they are close, along the one of least kurtosis.
    widest = centred @ torch.linalg.eigh(covariance).eigenvectors[..., -1:]
    fourth_moments = (white * white.square().sum(-1, keepdim=True)).mT @ white
    flattest = white @ torch.linalg.eigh(fourth_moments).eigenvectors[..., :1]
    fits, log_liks = zip(
        *(_run_em(white, along[..., 0], components) for along in (widest, flattest)), strict=True
    )

    rows = torch.arange(len(draws), device=draws.device)
    better = torch.stack(log_liks).argmax(0)
    weights, means, covariances = (torch.stack(each)[better, rows] for each in zip(*fits, strict=True))
    means, covariances = mean[:, None] + means @ root.mT, root[:, None] @ covariances @ root[:, None].mT
    order = weights.argsort(dim=1, descending=True, stable=True)
    return Mixture._make(each[rows[:, None], order] for each in (weights, means, covariances))


def _run_em(draws: Tensor, along: Tensor, components: int) -> tuple[Mixture, Tensor]:
    """Starts from equal slices of whitened draws `along` a direction. Also returns [rows] log-likelihoods."""
    count, size = draws.shape[1:]
    eye = torch.eye(size, dtype=draws.dtype, device=draws.device)
    slices = along.argsort(dim=1, stable=True).argsort(1) * components // count
    share = functional.one_hot(slices, components).mT.to(draws.dtype)  # [rows, components, draws]
    for _ in range(_ITERATIONS):
        mass = share.sum(-1, keepdim=True) + 1e-10
        means = share @ draws / mass
        centred = draws[:, None] - means[:, :, None]  # [rows, components, draws, latents]
        covariances = (centred * (share / mass)[..., None]).mT @ centred + _RIDGE * eye
        root = cholesky(covariances)
        distance = (centred @ torch.linalg.solve_triangular(root, eye, upper=False).mT).square_().sum(-1)
        log_joint = mass.log() - root.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True) - 0.5 * distance
        share = log_joint.softmax(1)
    return Mixture(mass[..., 0] / count, means, covariances), log_joint.logsumexp(1).sum(-1)
