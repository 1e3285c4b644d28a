"""The ops in pure torch, in any float type on any device. Every other backend is tested against these."""

import math

import torch
from torch import Tensor

from .latent_rule import LatentRule
from .latents import Latents
from .ops import Likelihood, Ops
from .philox import Stream
from .torch_ops.noise import normals

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class ReferenceOps(Ops):
    name = "reference"

    def runs_on(self, device: torch.device) -> bool:
        return True

    def masked_gaussian(
        self,
        x: Tensor,
        mask: Tensor | None,
        rows: Tensor | None,
        mean: Tensor,
        log_std: Tensor,
        weights: Tensor | None,
    ) -> Likelihood:
        if rows is not None:
            x, mask = x[rows], None if mask is None else mask[rows]
        observed = ~x.isnan() if mask is None else mask
        inverse_std = (-log_std).exp()
        residual = (x - mean) * inverse_std  # [K, batch, columns]
        square = residual.square()
        log_lik = (-0.5 * square - log_std - HALF_LOG_2PI).where(observed, 0).sum(-1)
        if weights is None:
            return Likelihood(log_lik, None, None)
        d_mean = weights[..., None] * (residual * inverse_std).where(observed, 0)
        d_log_std = weights[..., None] * (square - 1).where(observed, 0)
        return Likelihood(log_lik, d_mean, d_log_std.sum((0, 1)) if log_std.ndim == 1 else d_log_std)

    def reparameterize(
        self, latents: Latents, rows: Tensor | None, samples: int, stream: Stream
    ) -> tuple[Tensor, Tensor]:
        rows, eps = _draw(latents, rows, samples, stream)
        log_std = latents.log_std[rows]
        z = latents.mean[rows] + log_std.exp() * eps
        return z, (0.5 * (eps.square() - z.square()) + log_std).sum(-1)

    def latent_adam(
        self,
        latents: Latents,
        rows: Tensor | None,
        dz: Tensor,
        weights: Tensor | None,
        stream: Stream,
        rule: LatentRule,
    ) -> None:
        rows, eps = _draw(latents, rows, len(dz), stream)
        state = latents.table[rows]  # [batch, 3, 2, latents]
        mean, std = state[:, 0, 0], state[:, 0, 1].exp()
        weight = 1.0 if weights is None else weights[..., None]
        if rule.prior:
            # d/dz of log q(z) - log p(z) with q's parameters held still: the path derivative.
            dz = dz + weight * (mean + std * eps - eps / std)
        # dz carries the weight once; the doubly reparameterised gradient wants it twice.
        dz = weight * dz
        learned = 2 if rule.learn_std else 1
        gradient = torch.stack([dz.sum(0), (dz * eps).sum(0) * std], dim=1)[:, :learned]
        value, m, v = state[:, :, :learned].unbind(1)
        steps = latents.steps[rows] + 1
        if rule.adam:
            adam_update(value, m, v, gradient, steps[:, None, None], rule.rate, rule.betas, rule.epsilon)
        else:
            value -= rule.rate * gradient.clamp(-rule.clip, rule.clip)
        latents.table[rows] = state
        latents.steps[rows] = steps


def adam_update(
    value: Tensor,
    m: Tensor,
    v: Tensor,
    gradient: Tensor,
    step: Tensor | int,
    rate: float,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """Adam in place. `step` counts from 1, and may differ by row."""
    if isinstance(step, Tensor):
        first, second = ((1 - beta ** step.double()).to(value.dtype) for beta in betas)
    else:
        first, second = (1 - beta**step for beta in betas)  # type: ignore[assignment]
    m.lerp_(gradient, 1 - betas[0])
    v.lerp_(gradient.square(), 1 - betas[1])
    value -= rate / first * m / ((v / second).sqrt() + epsilon)


def _draw(latents: Latents, rows: Tensor | None, samples: int, stream: Stream) -> tuple[Tensor, Tensor]:
    table = latents.table
    if rows is None:
        rows = torch.arange(len(table), device=table.device)
    return rows, normals(stream, rows, latents.steps[rows], samples, table.shape[-1], table.dtype)
