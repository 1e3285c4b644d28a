"""A proposal with a density: for each row, a mixture of Gaussians over the latents."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..kernels.backends import select_steps
from ..kernels.latents import Latents
from ..kernels.steps import Problem
from ..model.member import Member
from .optimiser import LatentOptimiser


class Proposal(NamedTuple):
    mean: Tensor  # [parts, rows, latents]
    log_std: Tensor
    shares: Tensor  # [parts], which sum to 1

    @classmethod
    def around(cls, mean: Tensor, log_std: Tensor, prior_share: float) -> Self:
        """Equal parts, given as [rows, parts, latents], and then the prior, which bounds the weights."""
        rows, parts, size = mean.shape
        prior = mean.new_zeros(1, rows, size)
        return cls(
            torch.cat([mean.transpose(0, 1), prior]),
            torch.cat([log_std.transpose(0, 1), prior]),
            mean.new_tensor([(1 - prior_share) / parts] * parts + [prior_share]),
        )

    def of(self, rows: Tensor) -> "Proposal":
        return Proposal(self.mean[:, rows], self.log_std[:, rows], self.shares)

    def log_ratio(self, z: Tensor) -> Tensor:
        """log N(z; 0, I) - log q(z), from [samples, rows, latents] to [samples, rows]."""
        eps = (z[:, None] - self.mean) * (-self.log_std).exp()
        distance = eps.square().sum(-1)  # [samples, parts, rows]
        log_q = (-0.5 * distance - self.log_std.sum(-1) + self.shares.log()[:, None]).logsumexp(1)
        return -0.5 * z.square().sum(-1) - log_q


def proposal_optimiser(member: Member, x: Tensor, starts: int, samples: int) -> LatentOptimiser:
    """For `starts` posteriors of each row in turn, under `member.generator`, from the bank's best entries.

    More `samples` in a step make a posterior wider, as a proposal should be. A model with no prior has one
    start for each row, at the centre of its latents.
    """
    if member.settings.uses.prior:
        picked = member.pick_evenly(x, starts).flatten()
        log_std = member.bank.log_std if member.settings.posterior_std is None else -1.0
        x, latents = x.repeat_interleave(starts, 0), Latents(member.bank.z[picked], log_std)
    else:
        latents = Latents(x.new_zeros(len(x), member.decoder.latent_dim), -1.0)
    problem = Problem(member.generator, x, latents, samples, member.shared_stream("proposal"))
    return LatentOptimiser(select_steps(member.ops, member.generator), problem)
