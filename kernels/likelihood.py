"""A decoder's whole likelihood on the general path: the Gaussian op, and the other cells in torch."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .decoder import Decoded, Decoder
from .ops import Likelihood, Ops


class Score(NamedTuple):
    log_lik: Tensor  # [K, batch]
    gradient: Decoded | None  # of sum(weights * log_lik), if weights were given


def score(
    ops: Ops, decoder: Decoder, x: Tensor, rows: Tensor, decoded: Decoded, weights: Tensor | None
) -> Score:
    mean, log_std, log_prob = (part.detach().contiguous() for part in decoded)
    if not decoder.classes and not decoder.censors:
        log_lik, d_mean, d_log_std = ops.masked_gaussian(x, None, rows, mean, log_std, weights)
        chosen = log_prob
    else:
        numbers, codes = x[rows].tensor_split([decoder.columns], dim=1)
        log_lik, d_mean, d_log_std = _numeric(ops, decoder, numbers.contiguous(), mean, log_std, weights)
        chosen = one_hot(codes, decoder.classes)
        log_lik = log_lik + (chosen * log_prob).sum(-1)
    if weights is None or d_mean is None or d_log_std is None:
        return Score(log_lik, None)
    return Score(log_lik, Decoded(d_mean, d_log_std, weights[..., None] * chosen))


def one_hot(codes: Tensor, classes: tuple[int, ...]) -> Tensor:
    """[rows, categorical columns] to [rows, logits], with all of a gap's classes 0."""
    places = codes.nan_to_num().long() + first_classes(classes, codes.device)
    return codes.new_zeros(len(codes), sum(classes)).scatter_(1, places, (~codes.isnan()).to(codes.dtype))


def first_classes(classes: tuple[int, ...], device: torch.device) -> Tensor:
    """Where each categorical column starts among the logits."""
    return torch.tensor([0, *accumulate(classes)][:-1], dtype=torch.int64, device=device)


def hazard(t: Tensor) -> Tensor:
    """phi(t) / (1 - Phi(t)), which is also the mean of a standard normal beyond t."""
    return math.sqrt(2 / math.pi) / torch.special.erfcx(t / math.sqrt(2))


def _numeric(
    ops: Ops, decoder: Decoder, x: Tensor, mean: Tensor, log_std: Tensor, weights: Tensor | None
) -> Likelihood:
    """As `Ops.masked_gaussian`, but a cell of -inf or inf only lies beyond its column's limit."""
    if not decoder.columns:
        return Likelihood(mean.sum(-1), mean, log_std)
    log_lik, d_mean, d_log_std = exact = ops.masked_gaussian(x, x.isfinite(), None, mean, log_std, weights)
    if not decoder.censors:
        return exact
    censored, inverse_std = x.isinf(), (-log_std).exp()
    limit = torch.where(x < 0, decoder.limits[0], decoder.limits[1])
    t = (x.sign() * (mean - limit) * inverse_std).where(censored, 0)  # the cell's likelihood is Phi(t)
    log_lik = log_lik + torch.special.log_ndtr(t).where(censored, 0).sum(-1)
    if weights is None or d_mean is None or d_log_std is None:
        return Likelihood(log_lik, None, None)
    d_t = (weights[..., None] * hazard(-t)).where(censored, 0)
    return Likelihood(
        log_lik,
        d_mean + (d_t * x.sign() * inverse_std).where(censored, 0),
        d_log_std - (d_t * t).sum_to_size(log_std.shape),
    )
