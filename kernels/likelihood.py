"""A decoder's whole likelihood on the general path: the Gaussian op, plus the censored cells in torch."""

import math

import torch
from torch import Tensor

from .decoder import Decoder
from .ops import Likelihood, Ops


def score(
    ops: Ops, decoder: Decoder, x: Tensor, rows: Tensor, mean: Tensor, log_std: Tensor, weights: Tensor | None
) -> Likelihood:
    """As `Ops.masked_gaussian`, but a cell of -inf or inf only lies beyond its column's limit."""
    mean, log_std = mean.detach().contiguous(), log_std.detach().contiguous()
    if not decoder.censors:
        return ops.masked_gaussian(x, None, rows, mean, log_std, weights)
    x = x[rows]
    log_lik, d_mean, d_log_std = ops.masked_gaussian(x, x.isfinite(), None, mean, log_std, weights)
    censored, inverse_std = x.isinf(), (-log_std).exp()
    limit = torch.where(x < 0, decoder.limits[0], decoder.limits[1])
    t = (x.sign() * (mean - limit) * inverse_std).where(censored, 0)  # the cell's likelihood is Phi(t)
    log_lik = log_lik + torch.special.log_ndtr(t).where(censored, 0).sum(-1)
    if weights is None or d_mean is None or d_log_std is None:
        return Likelihood(log_lik, None, None)
    hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(-t / math.sqrt(2))  # phi(t) / Phi(t)
    d_t = (weights[..., None] * hazard).where(censored, 0)
    return Likelihood(
        log_lik,
        d_mean + (d_t * x.sign() * inverse_std).where(censored, 0),
        d_log_std - (d_t * t).sum_to_size(log_std.shape),
    )
