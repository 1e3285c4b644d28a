"""q(z | observed cells) for a table's rows: per-row posteriors, or an encoder's. Neither sees a label."""

import torch
from torch import Tensor

from ..inference.proposal import Proposal, proposal_optimiser
from ..model.encoder import Encoder
from ..model.member import Member

_STARTS, _STEP_SAMPLES = 2, 8  # a member with many latents takes half of each
_STEPS = 16
_FROM_CENTRE = 4  # times as many steps for a model with no prior, which does not start from the bank
_SPEED = 2.4  # times the usual rate, since the steps are few
_PRIOR_SHARE = 0.1


class RowProposals:
    """A mixture of the prior and a few posteriors, which are optimised from the bank's best entries."""

    def __init__(self, member: Member, x: Tensor) -> None:
        fewer = 2 if member.wide else 1
        self.parameters: list[Tensor] = []
        # With the bank, half as many predict as well.
        samples = _STEP_SAMPLES // fewer // (2 if member.uses_bank else 1)
        self._optimiser = proposal_optimiser(member, x, _STARTS // fewer, samples)
        self._places = self._optimiser.problem.all_rows().view(len(x), -1)  # [rows, starts]
        steps = max(_STEPS, member.decoder.latent_dim) * (1 if member.settings.uses.prior else _FROM_CENTRE)
        # Its entries lie so close that half the steps predict as well.
        if member.uses_bank and not member.wide:
            steps //= 2
        self._optimiser.run(steps, start=_SPEED, stop=0.1 * _SPEED)

    @torch.no_grad()
    def catch_up(self, rows: Tensor, steps: int) -> None:
        """With a decoder that has moved a little."""
        self._optimiser.run(steps, self._places[rows].flatten(), 0.3 * _SPEED, 0.3 * _SPEED)

    def __call__(self, rows: Tensor) -> Proposal:
        places, latents = self._places[rows], self._optimiser.problem.latents
        return Proposal.around(latents.mean[places], latents.log_std[places], _PRIOR_SHARE)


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


def proposals_for(member: Member, x: Tensor) -> Proposals:
    # With no prior, the latents are whitened, and are no longer those of the encoder.
    if member.encoder is not None and member.settings.uses.prior:
        return EncoderProposals(member.encoder, x)
    return RowProposals(member, x)
