"""An encoder in place of the rows' own posteriors: the paper's VAE or, with the default preset, MIWAE."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.decoder import Decoder, Mlp
from .likelihoods import Likelihood
from .settings import Settings

_LEAST_STD = 1e-3


@dataclass(frozen=True, eq=False)
class Encoder:
    """Sees the zero-filled row and, in the default preset, its mask. Its layers mirror the decoder's."""

    network: Mlp  # features to a Gaussian for each latent
    likelihood: Likelihood
    settings: Settings

    @property
    def weights(self) -> Tensor:
        return self.network.weights

    def features(self, x: Tensor) -> Tensor:
        masked = self.likelihood.decoder.columns * self.settings.uses.encoder_mask
        return torch.cat([self.likelihood.inputs(x), x[:, :masked].isnan()], dim=1)

    def __call__(self, x: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The posteriors' mean and log std, each [rows, latents]."""
        mean, log_std, _ = self.network(self.features(x), weights)
        fixed = self.settings.posterior_std
        return mean, log_std if fixed is None else torch.full_like(mean, math.log(fixed))


def empty_encoder(settings: Settings, decoder: Decoder) -> Encoder:
    """An encoder whose weights are still to be set."""
    like, size = decoder.floor, settings.latent_dim
    network = Mlp(
        latent_dim=decoder.columns * (2 if settings.uses.encoder_mask else 1) + decoder.logits,
        noise="cell" if settings.posterior_std is None else "fixed",
        floor=like.new_full([size], _LEAST_STD),
        limits=like.new_tensor([[-math.inf], [math.inf]]).repeat(1, size),
        weights=like.new_empty(0),
        hidden=settings.hidden[::-1],
        activation=settings.activation,
        skip=settings.uses.linear_start,
    )
    return Encoder(network, Likelihood(decoder), settings)
