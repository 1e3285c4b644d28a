"""The Laplace approximation: a row's posterior as a normal about its mode, found by Gauss-Newton steps.

Its covariance is the inverse of the curvature there, so it is exact for a linear decoder. Importance weights
correct its samples for any other.
"""

from functools import partial

import torch
from torch import Tensor

from ..kernels.gauss_newton import Mode
from ..model.member import Member

STEPS, MOST_ROUNDS = 3, 8
CONVERGED = 0.5  # nats left to gain; 0.1 took a fifth more rounds, and filled no better
_ROOT_CELLS = 1 << 25  # held at once


def find_modes(member: Member, x: Tensor, start: Tensor, root: bool = True, steps: int = STEPS) -> Mode:
    """Each row takes rounds of `steps` until it has converged."""
    take_round = partial(member.steps.gauss_newton, member.decoder, steps=steps, root=root)
    mode = take_round(x, start)
    for _ in range(MOST_ROUNDS - 1):
        if not len(rows := (mode.left > CONVERGED).nonzero()[:, 0]):
            break
        if len(rows) == len(x):
            mode = take_round(x, mode.z)
            continue
        for whole, part in zip(mode, take_round(x[rows], mode.z[rows]), strict=True):
            if whole is not None and part is not None:
                whole[rows] = part
    return mode


def row_blocks(member: Member, rows: int, modes: int) -> list[slice]:
    """Rows that can go together, if each has so many `modes` and each mode a root [latents, latents]."""
    size = max(1, _ROOT_CELLS // (modes * member.decoder.latent_dim**2))
    return [slice(start, start + size) for start in range(0, rows, size)]


def log_evidence(mode: Mode) -> Tensor:
    """[rows] log p(observed cells)."""
    return mode.log_lik - 0.5 * mode.z.square().sum(1) - 0.5 * mode.log_det


def covariance_root(mode: Mode) -> Tensor:
    """[rows, latents, latents] R such that R' R is the covariance."""
    assert mode.root is not None
    return torch.linalg.solve_triangular(mode.root, torch.eye(mode.z.shape[1]).to(mode.z), upper=False)


def weighted_samples(
    member: Member, x: Tensor, z: Tensor, spread: Tensor, eps: Tensor
) -> tuple[Tensor, Tensor]:
    """Samples about the modes `z`, and their weights [rows, K].

    `spread` is the `covariance_root`. `eps` is standard normal, and like them is [rows, K, latents].
    """
    samples = torch.baddbmm(z[:, None], eps, spread)
    log_ratio = 0.5 * (eps.square() - samples.square()).sum(2)  # prior over normal, but for a constant
    return samples, (member.steps.decode(member.decoder, samples, x) + log_ratio).softmax(1)
