"""Draws (z, missing cells) from q(z | observed) p(missing | z), with their importance weights.

All noise comes in as standard normals, whose last axis has one for the mixture's part, then one for each
latent, then one for each cell.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..inference.proposal import Proposal
from ..kernels.decoder import Decoded
from ..kernels.likelihood import score
from ..model.member import Member
from .features import Inputs


class Samples(NamedTuple):
    z: Tensor  # [K, rows, latents]
    decoded: Decoded
    log_weight: Tensor  # [K, rows] log p(z) p(observed | z) / q(z), without the likelihood's gradient


def noise_width(member: Member) -> int:
    return 1 + member.decoder.latent_dim + member.decoder.columns + len(member.decoder.classes)


def propose(
    member: Member, proposal: Proposal, x: Tensor, noise: Tensor, weights: Tensor | None = None
) -> Samples:
    """`noise` is [K, rows or 1, 1 + latents or more]. `weights` stand in for the decoder's own."""
    decoder, rows = member.generator, torch.arange(len(x), device=x.device)
    z = _latents(proposal, noise)
    decoded = decoder(z, weights)
    log_lik = score(member.ops, decoder, x, rows, decoded, None).log_lik
    return Samples(z, decoded, proposal.log_ratio(z) + log_lik)


def resampled(
    member: Member, proposal: Proposal, x: Tensor, noise: Tensor, points: Tensor
) -> tuple[Tensor, Tensor]:
    """Proposes as `propose` does, and keeps a latent for each of `points` [rows, kept], by its weight.

    Returns them as [kept, rows, latents], with the log of each row's total weight.
    """
    z = _latents(proposal, noise)
    log_lik = member.generator_steps.decode(member.generator, z.transpose(0, 1).contiguous(), x)
    log_weight = proposal.log_ratio(z).T + log_lik
    return z[pick(log_weight, points).T, torch.arange(len(x), device=x.device)], log_weight.logsumexp(1)


def pick(log_weight: Tensor, points: Tensor) -> Tensor:
    """The sample at each of `points` [rows, kept], from 0 to 1, along its row's weights [rows, K]."""
    return torch.searchsorted(log_weight.softmax(1).cumsum(1), points).clamp_(max=log_weight.shape[1] - 1)


def _latents(proposal: Proposal, noise: Tensor) -> Tensor:
    _, rows, size = proposal.mean.shape
    part = torch.bucketize(torch.special.ndtr(noise[..., 0]), proposal.shares.cumsum(0)[:-1])
    own = (part[:, 0],) if part.shape[1] == 1 else (part, torch.arange(rows, device=noise.device))
    return proposal.mean[own] + proposal.log_std.exp()[own] * noise[..., 1 : 1 + size]


def complete(member: Member, features: Inputs, x: Tensor, decoded: Decoded, noise: Tensor) -> Tensor:
    """[K, rows, columns]: the rows with their gaps drawn. Only the last of `noise` are used."""
    drawn = member.likelihood.draw(decoded, noise[..., -x.shape[1] :])
    numbers, codes = drawn.tensor_split([member.decoder.columns], dim=-1)
    return torch.cat([numbers.clamp(*features.span), codes], dim=-1).where(x.isnan(), x)


class Noise:
    """Independent noise for training. It is made on the CPU, so that a seed means the same on any device."""

    def __init__(self, key: int, device: torch.device) -> None:
        self._random, self._device = torch.Generator().manual_seed(key), device

    def apart(self) -> "Noise":
        """Independent of this, for another thread."""
        return Noise(int(torch.randint(2**62, (), generator=self._random, device="cpu")), self._device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, dtype=torch.float32, device="cpu").to(self._device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._random, dtype=torch.float32, device="cpu").to(self._device)
