"""What the self-checks share: their sizes, their tolerances and the comparison."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..latent_rule import LatentRule
from ..ops import Ops
from ..philox import Stream

CPU = torch.device("cpu")
TOLERANCE = 1e-3  # far above float32's rounding, far below a wrong term
STEP_TOLERANCE = 2e-4  # and below tf32's rounding
FLOAT64_TOLERANCE = 1e-10  # and below float32's
TABLE_ROWS, BATCH = 41, 37
STREAM = Stream(key=0xF1E2D3C4B5A69788, first_row=2**32 - 20, row_stride=3)
RULE = LatentRule(rate=0.5, betas=(0.8, 0.9))  # large moves, so that the tolerance hides none

Results = Iterator[tuple[str, str, Tensor | None]]  # an op, the name of an output, and its value


def compare(ops: Ops, device: torch.device, results: Results, expected: Results, tolerance: float) -> None:
    for (op, output, got), (_, _, want) in zip(results, expected, strict=True):
        if not _agrees(got, want, tolerance):
            raise RuntimeError(
                f"the {ops.name} backend failed its self-check on {device}: {op} gave a {output} that "
                "differs from the reference's. Please report this with the GPU and the driver's version, "
                "and pass another backend meanwhile"
            )


def _agrees(got: Tensor | None, want: Tensor | None, tolerance: float) -> bool:
    if got is None or want is None or got.shape != want.shape:
        return False
    return torch.allclose(got.to(CPU, torch.float64), want.double(), tolerance, tolerance, equal_nan=False)


def uniform_cells(
    generator: torch.Generator, device: torch.device, dtype: torch.dtype, *shape: int
) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float32, device=CPU).to(device, dtype)
