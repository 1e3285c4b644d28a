"""Whether Markov chains have mixed. Draws are [..., chains, draws], with at least four in a chain."""

import math

import torch
from torch import Tensor


def split_r_hat(draws: Tensor) -> Tensor:
    """[...] the pooled std over that within half-chains: 1 when mixed, and inf where nothing moved."""
    within, pooled = _variances(_halves(draws))
    return (pooled / within).sqrt().masked_fill(within == 0, math.inf)


def effective_size(draws: Tensor) -> Tensor:
    """[...] how many independent draws would give the mean as well. Chains that disagree count for little."""
    halves = _halves(draws)
    chains, length = halves.shape[-2:]
    within, pooled = (each[..., None] for each in _variances(halves))
    spectrum = torch.fft.rfft(halves - halves.mean(-1, keepdim=True), 2 * length)  # padded against wrapping
    power = (spectrum.real.square() + spectrum.imag.square()).mean(-2)
    autocovariance = torch.fft.irfft(power)[..., : length // 2 * 2] / (length - 1)
    correlation = (1 - (within - autocovariance) / pooled).masked_fill(pooled == 0, 1)
    # Geyer's rule: a reversible chain's sums of adjacent lags are positive and fall, so the rest is noise.
    pairs = correlation.unflatten(-1, (-1, 2)).sum(-1).cummin(-1).values.clamp(min=0)
    # A random walk never does better than independent draws.
    return chains * length / (2 * pairs.sum(-1) - 1).clamp(min=1)


def _halves(draws: Tensor) -> Tensor:
    """As twice the chains, so that one that drifts disagrees with itself."""
    length = draws.shape[-1] // 2
    return draws[..., -2 * length :].unflatten(-1, (2, length)).flatten(-3, -2)


def _variances(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Within chains, and pooled over them."""
    within, length = draws.var(-1).mean(-1), draws.shape[-1]
    return within, within * (length - 1) / length + draws.mean(-1).var(-1)
