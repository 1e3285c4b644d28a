"""Forward selection from a covariance matrix, for many targets at once."""

import math

import torch
from torch import Tensor

_COLLINEAR = 1e-6  # an input with less of its variance left adds nothing to those already chosen


def forward_selection(
    covariance: Tensor,  # [inputs, inputs]
    cross: Tensor,  # [targets, inputs] covariances
    variance: Tensor,  # [targets]
    rows: Tensor,  # [targets, inputs] that show each pair, and 0 where the input may not be chosen
    steps: int,
    margin: float,
) -> Tensor:
    """[targets, inputs] least-squares slopes, which are 0 but for the chosen inputs.

    An input is chosen if its z² exceeds by `margin` the 2 log(inputs) that the best of them has by chance.
    """
    least = 2 * math.log(max(len(covariance), 1)) + margin
    target = torch.arange(len(cross), device=cross.device)
    unexplained, left, noise = cross, covariance.diagonal().expand_as(cross), variance[:, None]
    axes, picks, kept = list[Tensor](), list[Tensor](), list[Tensor]()
    for _ in range(min(steps, len(covariance))):
        is_new = left > _COLLINEAR * covariance.diagonal()
        saved = (unexplained.square() / left).where(is_new, 0)
        # The likelihood ratio, since in a few rows a plain z² is often huge by chance.
        freedom = (rows - 3 - len(picks)).clamp(min=0)
        strength, best = (freedom * (saved / (noise - saved).clamp(min=_COLLINEAR)).log1p()).max(1)
        # Gram-Schmidt: each input's covariance with what the best one adds to the earlier picks.
        axis = covariance[best] - sum(each * each[target, best, None] for each in axes)
        unit = left[target, best, None].rsqrt().where(strength[:, None] > least, 0)
        axis, along = axis * unit, unexplained[target, best, None] * unit
        unexplained, left, noise = unexplained - along * axis, left - axis.square(), noise - along.square()
        axes.append(axis)
        picks.append(best)
        kept.append(strength > least)
    if not picks:
        return torch.zeros_like(cross)
    chosen, used = torch.stack(picks, dim=1), torch.stack(kept, dim=1)  # [targets, steps]
    identity = torch.eye(len(picks)).to(cross)
    among = covariance[chosen[:, :, None], chosen[:, None]].where(used[:, :, None] & used[:, None], identity)
    slopes = torch.linalg.solve(among, cross.gather(1, chosen) * used)
    return torch.zeros_like(cross).index_put_((target[:, None], chosen), slopes, accumulate=True)
