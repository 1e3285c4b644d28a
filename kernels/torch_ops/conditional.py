"""`condition` in pure torch: the distribution of each row's gaps, given its other cells, under a normal.

With precision P, gaps m and observed cells o, the gaps have covariance C = inverse(P[m, m]) and mean
-C P[m, o] x[o]. Everything is float64, since an exact linear relation makes P all but singular.
"""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..interrupts import stop_if_asked

_CELLS_AT_ONCE = 1 << 22

Extra = Literal["covariance", "factor"] | None


class Conditional(NamedTuple):
    """`extra` is one of:

    covariance: [features, features], the sum of the rows' C, as the E-step of EM needs it.
    factor: [gaps, features], with the gaps in row-major order. Each has its column of the lower Cholesky
        factor of its row's C: what one standard deviation of that gap adds to itself and to the later ones.
    """

    mean: Tensor  # [rows, features] with the observed cells as they came
    variance: Tensor  # [rows, features] 0 in the observed cells
    extra: Tensor | None


def condition(precision: Tensor, x: Tensor, extra: Extra) -> Conditional:
    """A few rows at a time, so that memory does not grow with rows x features²."""
    step = max(1, _CELLS_AT_ONCE // precision.numel())
    parts, total = [], torch.zeros_like(precision) if extra == "covariance" else None
    for rows in x.split(step):
        mean, variance, columns = _condition(precision, rows)
        parts.append((mean, variance, columns) if extra == "factor" else (mean, variance))
        if total is not None:
            total.addmm_(columns.T, columns)
    mean, variance, *factor = map(torch.cat, zip(*parts, strict=True))
    return Conditional(mean, variance, factor[0] if factor else total)


def condition_arrays(
    precision: np.ndarray, x: np.ndarray, extra: Extra
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    mean, variance, more = condition(torch.from_numpy(precision), torch.from_numpy(x), extra)
    return mean.numpy(), variance.numpy(), None if more is None else more.numpy()


def _condition(precision: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variance and the factor."""
    stop_if_asked()
    gaps = x.isnan()
    most = int(gaps.sum(1).max()) if len(x) else 0
    # Each row's gaps come first, and an identity pads its block of P to the size of the largest.
    order = (~gaps).byte().argsort(dim=1, stable=True)[:, :most]
    real = gaps.gather(1, order)  # [rows, most]
    identity = torch.eye(most, dtype=x.dtype, device=x.device)
    block = precision[order[:, :, None], order[:, None]].where(real[:, :, None] & real[:, None], identity)
    # The inverse of the factor of P in reverse order is the factor of C.
    root = torch.linalg.cholesky_ex(block.flip(1, 2)).L
    packed = torch.linalg.solve_triangular(root, identity, upper=False).flip(1, 2) * real[:, :, None]
    factor = x.new_zeros(len(x), most, x.shape[1]).scatter_(2, order[:, None].expand_as(packed), packed)
    known = x.masked_fill(gaps, 0)
    mean = known - (factor.mT @ (factor @ (known @ precision)[:, :, None]))[:, :, 0]
    return mean.where(gaps, x), factor.square().sum(1), factor[real]
