"""Philox4x32-10, then Box-Muller, in pure torch."""

import math

import torch
from torch import Tensor

from ..philox import Stream

WORD = 0xFFFFFFFF


def philox(counter: list[Tensor], key: int) -> list[Tensor]:
    """Four 32-bit words from four, all held in int64 tensors that broadcast together."""
    a, b, c, d = counter
    key0, key1 = key & WORD, key >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # these wrap, which keeps all 64 bits
        a, b = (second >> 32) & WORD ^ b ^ key0, second & WORD
        c, d = (first >> 32) & WORD ^ d ^ key1, first & WORD
        key0, key1 = (key0 + 0x9E3779B9) & WORD, (key1 + 0xBB67AE85) & WORD
    return [a, b, c, d]


def normals(
    stream: Stream, rows: Tensor, steps: Tensor, samples: int, size: int, dtype: torch.dtype
) -> Tensor:
    """Standard normals `[samples, rows, size]`, from the counter (row, latent block, step, sample)."""
    row = (stream.first_row + rows * stream.row_stride)[:, None]
    block = torch.arange((size + 3) // 4, device=rows.device)
    sample = torch.arange(samples, device=rows.device)[:, None, None]
    words = philox([row & WORD, (row >> 32) << 16 | block, steps.long()[:, None], sample], stream.key)
    # 23 bits and a half are exact in float32, and never 0 or 1.
    uniform = ((torch.stack(words, dim=-1) >> 9).to(dtype) + 0.5) * 2.0**-23  # [samples, rows, blocks, 4]
    radius, angle = (-2 * uniform[..., 0::2].log()).sqrt(), 2 * math.pi * uniform[..., 1::2]
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=-1).flatten(2)[..., :size]
