"""`bank_attention` in pure torch: each query's softmax over a bank's entries."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..interrupts import stop_if_asked

_SCORES_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 26}


class Entries(NamedTuple):
    keys: Tensor  # [entries, features], finite; there is at least one entry
    values: Tensor  # [entries, width], finite; the width may be 0
    tags: Tensor  # int32 [entries]; an entry is closed to queries with its tag


class Attention(NamedTuple):
    """With w = softmax(queries @ keys.T) over the open entries. With none open: 0, -inf, 1 and 0."""

    mean: Tensor  # [rows, width] w @ values
    log_mass: Tensor  # [rows] logsumexp of the scores
    concentration: Tensor  # [rows] sum of w²: 1 over the effective sample size
    picked: Tensor  # int64 [rows, picks] the first entry at which w's running sum passes each uniform


def bank_attention(entries: Entries, queries: Tensor, tags: Tensor, uniforms: Tensor) -> Attention:
    """A few rows at a time, so that memory does not grow with rows x entries."""
    scores = _SCORES_AT_ONCE.get(queries.device.type, _SCORES_AT_ONCE["cpu"])
    step = max(1, scores // len(entries.keys))
    chunks = zip(queries.split(step), tags.split(step), uniforms.split(step), strict=True)
    return Attention(*map(torch.cat, zip(*(_attend(entries, *chunk) for chunk in chunks), strict=True)))


def _attend(entries: Entries, queries: Tensor, tags: Tensor, uniforms: Tensor) -> Attention:
    stop_if_asked()
    # float64, since the scores are differences of large terms and a row must not depend on its batch.
    scores = queries.double() @ entries.keys.double().T
    scores.masked_fill_(tags[:, None] == entries.tags, -math.inf)
    log_mass = scores.logsumexp(1)
    none = log_mass[:, None] == -math.inf
    weights = (scores - log_mass[:, None]).exp_().masked_fill_(none, 0)
    # The running sum may end just under 1.
    picked = torch.searchsorted(weights.cumsum(1), uniforms.double().clamp(max=0.99999), right=True)
    return Attention(
        (weights @ entries.values.double()).to(queries.dtype),
        log_mass.to(queries.dtype),
        weights.square().sum(1).masked_fill(none[:, 0], 1).to(queries.dtype),
        picked.masked_fill(none, 0).clamp(max=len(entries.keys) - 1),
    )
