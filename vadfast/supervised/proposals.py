"""q(z | observed cells) for a table's rows: per-row posteriors, or an encoder's. Neither sees a label."""

import torch
from torch import Tensor

from ..inference.proposal import Proposal, starts
from ..kernels.backends import select_steps
from ..kernels.latents import LatentRule
from ..kernels.steps import Problem
from ..model.encoder import Encoder
from ..model.member import Member

_CHAINS = 2
_SAMPLES, _WIDE_SAMPLES = 8, 4  # a step; more make a posterior wider, as a proposal should be
_STEPS = 16
_FROM_CENTRE = 4  # times as many for a model with no prior, which does not start from the bank
_RULE = LatentRule(0.12, betas=(0.7, 0.9))  # the first gradients are far larger than the last
_PRIOR_SHARE = 0.1


class RowProposals:
    """A mixture of the prior and a few posteriors, which climb from the bank's best entries."""

    def __init__(self, member: Member, x: Tensor, hashes: Tensor) -> None:
        chains, samples = (1, _WIDE_SAMPLES) if member.wide else (_CHAINS, _SAMPLES)
        decoder, (copies, latents) = member.generator, starts(member, x, hashes, chains)
        self.parameters: list[Tensor] = []
        self._problem = Problem(decoder, copies, latents, samples, member.shared_stream("proposal"))
        self._steps, self._chains = select_steps(member.ops, decoder), len(copies) // len(x)
        steps = max(_STEPS, decoder.latent_dim) * (1 if member.settings.prior else _FROM_CENTRE)
        self._climb(torch.arange(len(x), device=x.device), steps, 1, 0.15)

    def catch_up(self, rows: Tensor, steps: int) -> None:
        """With a decoder that has moved a little."""
        self._climb(rows, steps, 0.3, 0.3)

    def __call__(self, rows: Tensor) -> Proposal:
        copies, latents = self._copies(rows), self._problem.latents
        return Proposal.around(latents.mean[copies], latents.log_std[copies], _PRIOR_SHARE)

    @torch.no_grad()
    def _climb(self, rows: Tensor, steps: int, first: float, last: float) -> None:
        schedule = torch.linspace(first, last, steps, dtype=torch.float32, device="cpu")
        self._steps.infer_steps(self._problem, self._copies(rows).flatten(), schedule, _RULE)

    def _copies(self, rows: Tensor) -> Tensor:
        return rows[:, None] * self._chains + torch.arange(self._chains, device=rows.device)


class EncoderProposals:
    def __init__(self, encoder: Encoder, x: Tensor) -> None:
        self.parameters = [encoder.weights.detach().requires_grad_()]
        self._encoder, self._x = encoder, x

    def catch_up(self, rows: Tensor, steps: int) -> None:
        """An encoder keeps up by the bound's own gradient."""

    def __call__(self, rows: Tensor) -> Proposal:
        mean, log_std = self._encoder(self._x[rows], *self.parameters)
        return Proposal(mean[None], log_std[None], mean.new_ones(1))


Proposals = RowProposals | EncoderProposals


def proposals_for(member: Member, x: Tensor, hashes: Tensor) -> Proposals:
    # With no prior, the latents are whitened, and are no longer those of the encoder.
    if member.encoder is not None and member.settings.prior:
        return EncoderProposals(member.encoder, x)
    return RowProposals(member, x, hashes)
