"""A prior for the normal under which a row's timestamps lie close together.

Departures and arrivals spread over a year, and differ by hours. The ridge's usual made-up rows, in which
features are independent, would blur that difference by more than its size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..features import Features

_CLOSE = 0.05  # the variance of a difference, over that of the timestamps
_LEAST_VARIANCE = 1e-12  # likewise, so that float64 can invert the covariance
_LEAST_ROWS = 5
_MOST_TIMESTAMPS = 32


class Prior(NamedTuple):
    """Of the made-up rows. It is also where EM starts."""

    mean: Tensor  # [features]
    covariance: Tensor

    @property
    def jitter(self) -> Tensor:
        """[features] added to the variances of tied timestamps, whose difference may never vary at all."""
        return _LEAST_VARIANCE * ((self.covariance != 0).sum(1) > 1).double()


def prior_for(x: Tensor, features: Features, is_date: Tensor) -> Prior:
    """Close timestamps are joined in trees, nearest first. Each is its parent plus an independent step."""
    mean, root = x.new_zeros(len(features)), torch.eye(len(features)).to(x)  # covariance = root @ root.T
    dates, scale = is_date[features.column].nonzero()[:_MOST_TIMESTAMPS, 0].tolist(), features.scale
    seconds, steps = x[:, dates] * scale[dates], {}
    for parent, own in zip(dates, seconds.T, strict=True):
        for child, step in zip(dates, (seconds - own[:, None]).T, strict=True):
            step = step[~step.isnan()] / scale[child]
            if child != parent and len(step) >= _LEAST_ROWS and step.var() < _CLOSE:
                steps[parent, child] = max(float(step.var()), _LEAST_VARIANCE), float(step.mean())
    placed: list[int] = []
    while left := [each for each in dates if each not in placed]:
        links = [pair for pair in steps if pair[0] in placed and pair[1] in left]
        parent, child = min(links, key=steps.__getitem__, default=(-1, left[0]))
        if links:
            (variance, offset), ratio = steps[parent, child], scale[parent] / scale[child]
            mean[child], root[child] = ratio * mean[parent] + offset, ratio * root[parent]
            root[child, child] = variance**0.5
        placed.append(child)
    return Prior(mean, root @ root.T)
