"""Conditions a normal on rows that are mostly empty, at a cost that follows their observed cells.

The op `condition` inverts the precision's block of gaps. Given the covariance S in its place, and gaps where
the cells are observed, it inverts S[o, o] instead. With R'R that inverse and W = R S, the gaps have the mean
W'R x and the covariance S - W'W.
"""

import torch
from torch import Tensor

from ...kernels.ops import Ops
from ...kernels.torch_ops.conditional import Conditional
from ..cells import totals

_CELLS_AT_ONCE = 1 << 20


def condition_on_few(ops: Ops, covariance: Tensor, x: Tensor, sums_covariances: bool) -> Conditional:
    """As `Ops.condition`."""
    seen = ~x.isnan()
    step = max(1, _CELLS_AT_ONCE // (len(covariance) * max(1, int(seen.sum()) // len(x))))
    means, variances, explained = [], [], torch.zeros_like(covariance)
    for cells, is_seen in zip(x.nan_to_num().split(step), seen.split(step), strict=True):
        root = ops.condition(
            covariance, torch.zeros_like(cells).masked_fill_(is_seen, torch.nan), "factor"
        ).extra
        assert root is not None
        row, gains = is_seen.nonzero()[:, 0], root @ covariance  # [observed cells], and W
        whitened = (root * cells[row]).sum(1, keepdim=True)
        means.append(totals(gains * whitened, row, len(cells)))
        variances.append(covariance.diagonal() - totals(gains.square(), row, len(cells)))
        if sums_covariances:
            explained.addmm_(gains.T, gains)
    variance = torch.cat(variances).clamp_(min=0).masked_fill_(seen, 0)
    return Conditional(
        x.where(seen, torch.cat(means)),
        variance,
        len(x) * covariance - explained if sums_covariances else None,
    )
