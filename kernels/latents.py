"""Per-row Gaussian posteriors with their optimiser state."""

from typing import Self

import torch
from torch import Tensor

from .latent_rule import MAX_LATENTS


class Latents:
    """One Gaussian N(mean, exp(log_std)²) per row, and Adam's state for it.

    `mean` is `[rows, latents]`, and `log_std` a number or a tensor that broadcasts to it. Both are copied.

    >>> import torch
    >>> from vadfast.kernels import Latents
    >>> latents = Latents(torch.zeros(100, 2), log_std=-1.0)
    >>> latents.mean[0] = 3.0
    >>> len(latents), latents.mean[0].tolist(), latents.log_std[0].tolist()
    (100, [3.0, 3.0], [-1.0, -1.0])
    """

    def __init__(self, mean: Tensor, log_std: Tensor | float) -> None:
        if not isinstance(mean, Tensor) or not mean.is_floating_point():
            raise TypeError("mean must be a floating-point torch tensor")
        if mean.ndim != 2 or not 0 < mean.shape[1] <= MAX_LATENTS:
            raise ValueError(
                f"mean must be [rows, latents] with 1 to {MAX_LATENTS} latents, not {list(mean.shape)}"
            )
        rows, size = mean.shape
        # A row's (value, m, v) x (mean, log_std) lie together, so a gathered row is one run of memory.
        self.table = mean.new_zeros(rows, 3, 2, size)
        self.steps = mean.new_zeros(rows, dtype=torch.int32)
        with torch.no_grad():
            self.mean[:] = mean
            self.log_std[:] = log_std

    @classmethod
    def _over(cls, table: Tensor, steps: Tensor) -> Self:
        """Use existing memory: `table` is [rows, 3, 2, latents] and `steps` int32 [rows]."""
        latents = cls.__new__(cls)
        latents.table, latents.steps = table, steps
        return latents

    @property
    def mean(self) -> Tensor:
        """A writable `[rows, latents]` view."""
        return self.table[:, 0, 0]

    @property
    def log_std(self) -> Tensor:
        """A writable `[rows, latents]` view."""
        return self.table[:, 0, 1]

    def __len__(self) -> int:
        return len(self.table)
