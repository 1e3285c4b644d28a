"""`gauss_newton` in pure torch: one round of steps towards each row's posterior mode.

The round factorises H = I + J' W J once, where J is the decoder's Jacobian and W the cells' curvature. Each
step then goes along inverse(H) times the gradient. One that does not raise the log joint is undone, and the
next is shorter. The cells' stds are held at those of the start, or the mode would go to where they are
small.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .decoder import Decoded, Decoder
from .likelihood import hazard, score
from .ops import Ops

SHORTER, LONGER = 0.35, 2.0


class Mode(NamedTuple):
    z: Tensor  # [rows, latents]
    outputs: Tensor  # [rows, outputs] of the network there
    log_lik: Tensor  # [rows] there, under its own stds
    left: Tensor  # [rows] the nats that a further full step is expected to gain
    log_det: Tensor  # [rows] of H
    root: Tensor | None  # [rows, latents, latents] the lower Cholesky factor of H


def empty_mode(decoder: Decoder, x: Tensor, root: bool) -> Mode:
    """For a kernel to fill, with a line for each row of `x`."""
    rows, latents = len(x), decoder.latent_dim
    return Mode(
        x.new_empty(rows, latents),
        x.new_empty(rows, decoder.outputs),
        x.new_empty(rows),
        x.new_empty(rows),
        x.new_empty(rows),
        x.new_empty(rows, latents, latents) if root else None,
    )


def gauss_newton(ops: Ops, decoder: Decoder, x: Tensor, z: Tensor, steps: int) -> Mode:
    rows, first = torch.arange(len(x), device=x.device), decoder(z[None])
    root = _root(decoder, x, z, first)

    def evaluate(z: Tensor) -> tuple[Tensor, Tensor]:
        """The log joint and its gradient."""
        with torch.enable_grad():
            decoded = decoder((z := z.detach().requires_grad_())[None])._replace(log_std=first.log_std)
        log_lik, slopes = score(ops, decoder, x, rows, decoded, x.new_ones(1, len(x)))
        assert slopes is not None
        used = [i for i in (0, 2) if decoded[i].numel()]
        (pull,) = torch.autograd.grad([decoded[i] for i in used], z, [slopes[i] for i in used])
        return log_lik[0] - 0.5 * z.detach().square().sum(1), pull - z.detach()

    def full_step(gradient: Tensor) -> Tensor:
        return torch.cholesky_solve(gradient.double()[:, :, None], root)[:, :, 0].to(z.dtype)

    (log_joint, gradient), size = evaluate(z), z.new_ones(len(z), 1)
    for _ in range(steps):
        trial = z + size * full_step(gradient)
        tried, slope = evaluate(trial)
        better = (tried > log_joint)[:, None]
        z, gradient = trial.where(better, z), slope.where(better, gradient)
        log_joint = tried.where(better[:, 0], log_joint)
        size = torch.where(better, (LONGER * size).clamp(max=1), SHORTER * size)
    outputs = decoder.network(z, decoder.weights)
    log_lik = score(ops, decoder, x, rows, decoder.split(outputs[None]), None).log_lik[0]
    left, root = 0.5 * (gradient * full_step(gradient)).sum(1), root.to(z.dtype)
    return Mode(z, outputs, log_lik, left, 2 * root.diagonal(dim1=1, dim2=2).log().sum(1), root)


def _root(decoder: Decoder, x: Tensor, z: Tensor, decoded: Decoded) -> Tensor:
    """In float64."""
    numbers, codes = x.tensor_split([decoder.columns], dim=1)
    slopes, *logits = decoder.jacobian(z).double().split([decoder.columns, *decoder.classes], dim=2)
    inverse_std = (-decoded.log_std).exp().expand_as(decoded.mean)[0]
    limit = torch.where(numbers < 0, decoder.limits[0], decoder.limits[1])
    t = (numbers.sign() * (decoded.mean[0] - limit) * inverse_std).double()  # a censored cell's is Phi(t)
    share = (hazard(-t) * (hazard(-t) + t)).clamp(0, 1).where(numbers.isinf(), numbers.isfinite())
    parts = [slopes * (share.sqrt() * inverse_std)[:, None]]
    # A softmax's Fisher information is the covariance of its logits' slopes under its probabilities.
    each = decoded.log_prob[0].exp().split(list(decoder.classes), dim=1)
    for own, probability, code in zip(logits, each, codes.T, strict=False):
        probability = probability.where(~code.isnan()[:, None], 0)[:, None]
        parts.append((own - (own * probability).sum(2, keepdim=True)) * probability.sqrt())
    whitened = torch.cat(parts, dim=2)
    return torch.linalg.cholesky_ex(whitened @ whitened.mT + torch.eye(z.shape[1]).to(whitened)).L
