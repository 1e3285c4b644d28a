"""The log density of a row's observed cells, by importance sampling."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.backends import select_steps
from ..kernels.latents import LatentRule, Latents
from ..kernels.likelihood import score
from ..kernels.steps import Problem
from .member import Member, climb
from .randomness import normal

_CHAINS = 4
_SAMPLES = 48  # from each part of the proposal
_CHUNK_CELLS = 1 << 22


def log_density(member: Member, x: Tensor, exact: Tensor, tags: Tensor) -> Tensor:
    """[rows] in the model's units. `x` finds the proposal; `exact` is x without the fence, and is scored.

    The proposal is an equal mixture of refined posteriors and the prior, which keeps the weights bounded.
    """
    decoder, fitted = member.generator, _fit_proposals(member, x, tags)
    size = decoder.latent_dim
    # [rows, parts, latents], the last part being the prior
    mean, log_std = (
        torch.cat([each.reshape(len(x), -1, size), x.new_zeros(len(x), 1, size)], dim=1)
        for each in (fitted.mean, fitted.log_std)
    )
    parts = mean.shape[1]
    stream = replace(member.shared_stream("density"), row_stride=1)
    eps = normal(member.ops, stream, _SAMPLES * parts, size, x.device).reshape(_SAMPLES, parts, 1, size)
    step = max(1, _CHUNK_CELLS // (_SAMPLES * parts * max(decoder.outputs, parts * size, 128)))
    results = []
    for rows in torch.arange(len(x), device=x.device).split(step):
        centre, log_width = (
            mean[rows].transpose(0, 1),
            log_std[rows].transpose(0, 1),
        )  # [parts, rows, latents]
        z = (centre + log_width.exp() * eps).flatten(0, 1)  # [samples, rows, latents]
        distance = ((z[:, None] - centre) * (-log_width).exp()).square_().sum(-1)  # [samples, parts, rows]
        log_q = (-0.5 * distance - log_width.sum(-1)).logsumexp(1) - math.log(parts)
        log_lik = score(member.ops, decoder, exact, rows, decoder(z), None).log_lik
        results.append((log_lik - 0.5 * z.square().sum(-1) - log_q).logsumexp(0) - math.log(len(z)))
    return torch.cat(results).masked_fill(x.isnan().all(1), 0)


def _fit_proposals(member: Member, x: Tensor, tags: Tensor) -> Latents:
    """Some posteriors for each row in turn. Eight samples a step make them wide enough to propose."""
    decoder = member.generator
    if member.settings.prior:
        picked = member.pick_evenly(x, tags, _CHAINS).flatten()
        x = x.repeat_interleave(_CHAINS, 0)
        learned = member.settings.posterior_std is None
        latents = Latents(member.bank.z[picked], member.bank.log_std[picked] if learned else -1.0)
    else:
        latents = Latents(x.new_zeros(len(x), decoder.latent_dim), -1.0)
    problem = Problem(decoder, x, latents, 8, member.shared_stream("infer"))
    climb(
        select_steps(member.ops, decoder),
        problem,
        LatentRule(0.07, betas=(0.7, 0.9)),
        max(10, decoder.latent_dim // 2),
    )
    return latents
