"""Random numbers by seed, member and purpose. Global random state is never used."""

import numpy as np
import torch
from torch import Tensor

from .latents import Latents
from .ops import Ops
from .philox import Stream, derive_key


def generator(seed: int, purpose: str, member: int = 0) -> np.random.Generator:
    return np.random.default_rng(derive_key(seed, purpose, member))


def normal(ops: Ops, stream: Stream, rows: int, size: int, device: torch.device) -> Tensor:
    """Standard normals [rows, size]. A row's depend on its place in the stream alone."""
    standard = Latents(torch.zeros(rows, 4, dtype=torch.float32, device=device), 0.0)
    blocks, _ = ops.reparameterize(standard, None, (size + 3) // 4, stream)  # [blocks, rows, 4]
    return blocks.transpose(0, 1).flatten(1)[:, :size]


def uniform(ops: Ops, stream: Stream, rows: int, size: int, device: torch.device) -> Tensor:
    return torch.special.ndtr(normal(ops, stream, rows, size, device)).clamp_(max=1 - 2**-24).contiguous()


def truncated_normal(low: Tensor, high: Tensor, chance: Tensor) -> Tensor:
    """The quantiles at `chance` of standard normals that are cut to `low`..`high`. All are float64."""
    sign = torch.where(low + high > 0, -1.0, 1.0)  # the lower tail is the one that floats can hold
    low, high = torch.minimum(sign * low, sign * high), torch.maximum(sign * low, sign * high)
    first, last = torch.special.log_ndtr(low), torch.special.log_ndtr(high)
    log_share = torch.log(chance + (1 - chance) * (first - last).exp())  # of the mass below `high`
    exact = torch.special.ndtri((last + log_share).exp())
    # So far out that the mass underflows, the tail is exponential.
    return sign * exact.where(exact.isfinite(), high - log_share / high).clamp(low, high)
