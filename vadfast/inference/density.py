"""The log density of a row's observed cells, by importance sampling."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.likelihood import score
from ..kernels.randomness import normal
from ..model.member import Member
from .proposal import Proposal, proposal_optimiser

_STARTS, _STEP_SAMPLES = 4, 8
_SAMPLES = 48  # from each part of the proposal
_CHUNK_CELLS = 1 << 22


def log_density(member: Member, x: Tensor, exact: Tensor) -> Tensor:
    """[rows] in the model's units. `x` finds the proposal; `exact` is x without the clip, and is scored.

    The proposal is an equal mixture of refined posteriors and the prior, which keeps the weights bounded.
    """
    optimiser = proposal_optimiser(member, x, _STARTS, _STEP_SAMPLES)
    optimiser.converge(length=max(12, member.decoder.latent_dim // 2))
    decoder, fitted = member.generator, optimiser.problem.latents
    size = decoder.latent_dim
    parts = len(fitted) // len(x) + 1
    mixture = Proposal.around(
        fitted.mean.reshape(len(x), -1, size), fitted.log_std.reshape(len(x), -1, size), 1 / parts
    )
    stream = replace(member.shared_stream("density"), row_stride=1)
    eps = normal(member.ops, stream, _SAMPLES * parts, size, x.device).reshape(_SAMPLES, parts, 1, size)
    step = max(1, _CHUNK_CELLS // (_SAMPLES * parts * max(decoder.outputs, parts * size, 128)))
    results = []
    for rows in torch.arange(len(x), device=x.device).split(step):
        proposal = mixture.of(rows)
        z = (proposal.mean + proposal.log_std.exp() * eps).flatten(0, 1)  # [samples, rows, latents]
        log_lik = score(member.ops, decoder, exact, rows, decoder(z), None).log_lik
        results.append((log_lik + proposal.log_ratio(z)).logsumexp(0) - math.log(len(z)))
    return torch.cat(results).masked_fill(x.isnan().all(1), 0)
