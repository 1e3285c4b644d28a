"""The two shapes that speed is measured on, and tables of them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import vadfast

BATCH_SIZE = 1024


class Shape(NamedTuple):
    rows: int
    columns: int
    latents: int
    hidden: int

    @property
    def flops_per_row(self) -> int:
        """The three matrix products of each layer."""
        return 6 * (self.hidden * (self.latents + self.hidden) + self.columns * (self.hidden + self.latents))


SHAPES = {"narrow": Shape(200_000, 32, 16, 64), "paper": Shape(50_000, 300, 50, 100)}


def make_table(shape: Shape, device: str, rows: int | None = None, missing: float = 0.5) -> Tensor:
    """A noisy non-linear function of Gaussian latents, with NaN in the `missing` share of cells."""
    random = torch.Generator().manual_seed(0)
    z = torch.randn(rows or shape.rows, shape.latents, generator=random)
    x = z @ torch.randn(shape.latents, shape.columns, generator=random) / shape.latents**0.5
    x += x.roll(1, 1).tanh() + 0.1 * torch.randn(x.shape, generator=random)
    return x.masked_fill_(torch.rand(x.shape, generator=random) < missing, torch.nan).to(device)


def benchmark_options(shape: Shape, batch_size: int = BATCH_SIZE) -> dict[str, Any]:
    sizes = {"latent_dim": shape.latents, "hidden": (shape.hidden, shape.hidden), "batch_size": batch_size}
    return sizes | {"activation": "relu", "noise": "column", "importance_samples": 1, "members": 1}


def benchmark_call(
    x: Tensor, shape: Shape, epochs: int, batch_size: int = BATCH_SIZE, **options: Any
) -> vadfast.Model:
    options |= benchmark_options(shape, batch_size)
    return vadfast.fit(x, ~x.isnan(), epochs=epochs, progress=False, **options)


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()
