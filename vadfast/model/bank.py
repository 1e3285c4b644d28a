"""The bank: latents drawn from the training rows' posteriors, which any row can be scored against at once."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.schema import LEAST_ROWS
from ..kernels.torch_ops.bank import Attention


class Bank(NamedTuple):
    """The entries are in a random order."""

    z: Tensor  # [entries, latents]
    log_std: Tensor  # [latents] the mean over the posteriors that they came from, where optimisers start
    log_weight: Tensor  # [entries] each one's share of the mixture, over an equal share
    hashes: Tensor  # int32 [entries] of the row that each came from; only a fit in progress knows them

    def take(self, entries: Tensor | slice) -> "Bank":
        return Bank(self.z[entries], self.log_std, self.log_weight[entries], self.hashes[entries])

    def to(self, device: torch.device) -> "Bank":
        return Bank._make(part.to(device) for part in self)


def merge_banks(banks: list[Bank], random: np.random.Generator) -> Bank:
    z, log_std, log_weight, hashes = map(torch.cat, zip(*banks, strict=True))
    order = torch.from_numpy(random.permutation(len(z))).to(z.device)
    return Bank(z, log_std.view(len(banks), -1).mean(0), log_weight, hashes).take(order)


def hash_rows(x: Tensor) -> Tensor:
    """A 31-bit hash of each float64 row, by which a training row knows its own entries.

    Those must be left out where cells are hidden on purpose, since they were drawn with the cells in view.
    """
    bits = (x + 0.0).nan_to_num_(math.inf).view(torch.int64)  # one pattern for gaps, and one for zeros
    odd = torch.arange(1, 2 * x.shape[1], 2, device=x.device) * 0x2545F4914F6CDD1D  # products wrap
    mixed = (bits ^ (bits >> 32)).mul_(odd)
    return ((mixed ^ (mixed >> 29)).mul_(odd).sum(1) >> 32 & 0x7FFFFFFF).int()


def are_common(hashes: Tensor) -> Tensor:
    """bool [rows] that have so many copies that none of them stands out."""
    _, places, counts = hashes.unique(return_inverse=True, return_counts=True)
    return counts[places] >= LEAST_ROWS


def no_hashes(rows: Tensor) -> Tensor:
    """For rows that are to see every entry."""
    return torch.full((len(rows),), -1, dtype=torch.int32, device=rows.device)


def unowned(entries: Tensor) -> Tensor:
    """The hashes of entries whose rows are forgotten. With a row's hash, a guess at it could be checked."""
    return torch.full((len(entries),), -2, dtype=torch.int32, device=entries.device)


def refinement_weight(attention: Attention) -> Tensor:
    """[rows] the weight of optimised latents against the bank: 0 from 30 effective entries, and 1 at one."""
    share = attention.concentration / (attention.concentration + 0.1)
    low, high = 0.25, 1 / 1.1
    return ((share - low) / (high - low)).clamp(0, 1).where(attention.log_mass > -math.inf, 1)
