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
