"""Gives the cells beyond detection limits their values first, so that the rows' other gaps can follow them.

Drawn later, such a cell would stay near its limit, to suit earlier draws that knew nothing of it.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..rules.operations import above
from .chunk import Chunk

_QUANTILES = 32  # that stand for a truncated normal
_SWEEPS = 6  # of Gibbs sampling, in a row with several such cells
Shares = Callable[[int, int], Tensor]  # from a sweep and a column to [quantiles, rows]


def with_means(chunk: Chunk, known: Tensor, context: Tensor | None) -> Tensor:
    shares = (torch.arange(_QUANTILES).double()[:, None] + 0.5) / _QUANTILES
    return with_quantiles(chunk, known, context, lambda *_: shares.expand(-1, len(known)))


def with_quantiles(chunk: Chunk, known: Tensor, context: Tensor | None, shares: Shares) -> Tensor:
    """Each such cell takes the mean of those quantiles within its interval. One at random is a draw."""
    if not chunk.detection_limits:
        return known
    ensemble, domains, rows = chunk.ensemble, chunk.problem.domains, known.clone()
    is_censored = chunk.is_censored & known.isnan()
    for sweep in range(_SWEEPS):
        is_wanted = is_censored & (is_censored.sum(1, keepdim=True) > min(sweep, 1))
        for column in is_wanted.any(0).nonzero()[:, 0].tolist():
            at = is_wanted[:, column].nonzero()[:, 0]
            rows[at, column] = math.nan
            values = chunk.structure.extended(rows[at], None if context is None else context[at])
            axis, (low, high) = domains.network.axes[column], domains.ends[column][:, at.numpy()]
            # At 0 itself, the normal's tail would pile up, and leave a concentration with no logarithm.
            ends = torch.from_numpy(
                np.stack([np.where((low == 0) & (axis.spacing == 0), above(0.0), low), high])
            )
            values, ends, own = (
                each.to(ensemble.device) for each in (values, ends, shares(sweep, column)[:, at])
            )
            found = ensemble.regressions.truncated_means(values, column, ends, own).cpu().numpy()
            rows[at, column] = torch.from_numpy(axis.nearest(found).clip(low, high))
    for level, columns in chunk.constant:
        rows[:, columns] = level.first_in_group(rows[:, columns]).where(
            known[:, columns].isnan(), known[:, columns]
        )
    return rows
