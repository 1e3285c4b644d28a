"""Finds the posteriors of rows' latents (the paper's Algorithm 1), and what follows from them."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.backends import select_steps
from ..kernels.decoder import Decoded
from ..kernels.latents import Latents
from ..kernels.ops import Ops
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import normal, uniform
from ..kernels.steps import Problem, Steps, Weighed
from ..model.member import Member
from . import laplace
from .optimiser import LatentOptimiser

WEIGHED_SAMPLES = 16
_ENCODER_SAMPLES = 256  # an encoder's posterior is only a proposal, and a rough one
_FURTHER_SAMPLES = 8  # with a prior, many samples a step make q about as wide as the posterior
_CHUNK_CELLS = 1 << 21


def without_bank(member: Member, x: Tensor, stream: Stream) -> Problem:
    """Asks the encoder if there is one. Otherwise it optimises from the origin, as the paper does."""
    if member.encoder is not None:
        return Problem(member.decoder, x, Latents(*member.encoder(x)), _ENCODER_SAMPLES, stream)
    latents = Latents(x.new_zeros(len(x), member.decoder.latent_dim), member.bank.log_std)
    problem = Problem(member.decoder, x, latents, member.settings.samples, stream)
    LatentOptimiser(member.steps, problem, member.settings.latent_rule()).converge(length=20)
    return problem


def count_starts(member: Member) -> int:
    return 4 if member.uses_bank and not member.wide else 1


def find_posteriors(member: Member, x: Tensor, starts: int) -> Problem:
    """A diagonal Gaussian from each of a row's `starts`, which lie together. Only a bank offers several."""
    stream = member.shared_stream("infer")
    if not member.uses_bank:
        return without_bank(member, x, stream)
    picked, x = member.pick_evenly(x, starts).flatten(), x.repeat_interleave(starts, 0)
    latents = Latents(member.bank.z[picked], member.bank.log_std)
    for block in laplace.row_blocks(member, len(x), 1):
        mode = laplace.find_modes(member, x[block], member.bank.z[picked[block]])
        assert mode.root is not None
        latents.mean[block] = mode.z
        if member.settings.posterior_std is None:
            # The diagonal Gaussian that is nearest to a normal has the diagonal of its precision.
            latents.log_std[block] = -0.5 * mode.root.square().sum(2).log()
    return Problem(member.decoder, x, latents, WEIGHED_SAMPLES, stream)


def latent_moments(member: Member, x: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The posterior's mean and std, each [rows, latents], after so many further `steps`."""
    settings, starts = member.settings, count_starts(member)
    if member.uses_bank and not steps:
        blocks = laplace.row_blocks(member, len(x), starts)
        parts = [_laplace_moments(member, x[block], starts) for block in blocks]
        *each, evidence = map(torch.cat, zip(*parts, strict=True))
    else:
        problem = find_posteriors(member, x, starts)
        if steps:
            further = replace(problem, samples=_FURTHER_SAMPLES if settings.uses.prior else 1)
            LatentOptimiser(member.steps, further, settings.latent_rule()).run(steps)
        if not settings.uses.prior:
            return moments(problem.latents, None)
        weighed = member.steps.weigh_samples(problem, problem.all_rows(), cells=False)
        # After further steps, q's own moments are better than what a few weighed samples make of them.
        *each, evidence = *moments(problem.latents, None if steps else weighed), weighed.log_evidence
    means, stds = (part.unflatten(0, (-1, starts)) for part in each)  # [rows, starts, latents]
    # The bank has weighted the starts already, and the evidence is noisy, so it counts half.
    weight = (0.5 * evidence.view(-1, starts, 1)).softmax(1)
    mean = (weight * means).sum(1)
    if settings.posterior_std is not None:
        return mean, torch.full_like(mean, settings.posterior_std)
    return mean, (weight * (stds.square() + (means - mean[:, None]).square())).sum(1).sqrt()


def _laplace_moments(member: Member, x: Tensor, starts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each start's mean, std and log evidence. Where the weights are even, they are the normal's own."""
    picked, x = member.pick_evenly(x, starts).flatten(), x.repeat_interleave(starts, 0)
    mode = laplace.find_modes(member, x, member.bank.z[picked])
    spread, shape = laplace.covariance_root(mode), (starts, WEIGHED_SAMPLES // 2, member.decoder.latent_dim)
    eps = normal(member.ops, member.shared_stream("infer"), 1, math.prod(shape), x.device).view(shape)
    eps = torch.cat([eps, -eps], dim=1).repeat(len(x) // starts, 1, 1)  # antithetic pairs
    samples, weight = laplace.weighted_samples(member, x, mode.z, spread, eps)
    offsets, weight = samples - mode.z[:, None], weight[:, :, None]
    # Few effective samples say little, so lean on the normal's moments by that much.
    trust = 1 - weight.square().sum(1).sqrt()
    shift = trust * (weight * offsets).sum(1)
    ratio = (weight * offsets.square()).sum(1) / offsets.square().mean(1)
    variance = spread.square().sum(1) * (1 + trust * (ratio - 1))
    return mode.z + shift, variance.sqrt(), laplace.log_evidence(mode)


def moments(latents: Latents, weighed: Weighed | None) -> tuple[Tensor, Tensor]:
    """The mean and std of q or, given its `weighed` samples, of the true posterior."""
    std = latents.log_std.exp()
    if weighed is None:
        return latents.mean, std
    # Few effective samples say little, so lean on q's own moments of eps, 0 and 1, by that much.
    share, (first, second) = weighed.concentration[:, None], weighed.eps_moments.unbind(1)
    variance = (second - first.square()).clamp(min=0) + share
    return latents.mean + std * first * (1 - share), std * variance.sqrt()


def predict_cells(steps: Steps, problem: Problem, rows: Tensor, prior: bool) -> tuple[Decoded, Tensor]:
    """The cells' posterior predictive and the rows' log evidence, by importance sampling.

    With no prior, the cells are those at the posterior's mean, and the evidence is 0.
    """
    mean, log_std, log_prob = at_centre = problem.decoder(problem.latents.mean[rows])
    if not prior:
        return at_centre, mean.new_zeros(len(rows))
    evidence, concentration, _, cells, probabilities = steps.weigh_samples(problem, rows, cells=True)
    assert cells is not None
    assert probabilities is not None
    # Where one sample has all the weight, q's centre takes its place.
    centre = torch.stack([mean, mean.square() + log_std.exp().square()], dim=1)
    mean, square = cells.lerp(centre, concentration[:, None, None]).unbind(1)
    variance = (square - mean.square()).maximum(problem.decoder.floor.square())
    probabilities = probabilities.lerp(log_prob.exp(), concentration[:, None])
    return Decoded(mean, 0.5 * variance.log(), probabilities.log()), evidence


def resample(ops: Ops, problem: Problem, rows: Tensor) -> Tensor:
    """One of each row's K samples, chosen by its importance weight: nearly a draw from the true posterior."""
    decoder, steps, parts = problem.decoder, select_steps(ops, problem.decoder), []
    stream = replace(problem.stream, key=derive_key(problem.stream.key, "resampling"))
    chance = uniform(ops, stream, len(problem.x), 1, rows.device)[:, 0]
    for batch in rows.split(max(1, _CHUNK_CELLS // (problem.samples * max(decoder.outputs, 256)))):
        z, log_weight = ops.reparameterize(problem.latents, batch, problem.samples, problem.stream)
        if problem.samples > 1:
            log_weight += steps.decode(decoder, z.transpose(0, 1).contiguous(), problem.x[batch]).T
        chosen = (log_weight.softmax(0).cumsum(0)[:-1] < chance[batch]).sum(0)
        parts.append(z[chosen, torch.arange(len(batch), device=batch.device)])
    return torch.cat(parts)
