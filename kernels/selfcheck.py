"""Runs a tiny problem through a backend's ops, and compares the answers with the reference's.

What a GPU kernel does depends on the card, the driver and the compiler, so each process checks once.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .bank import Entries
from .latents import LatentRule, Latents
from .ops import Ops
from .philox import Stream
from .reference import ReferenceOps

CPU = torch.device("cpu")
TOLERANCE = 1e-3  # far above float32's rounding, far below a wrong term
TABLE_ROWS, BATCH, SAMPLES, ENTRIES = 41, 37, 2, 150


@torch.no_grad()
def check_against_reference(ops: Ops, device: torch.device) -> None:
    """Raise RuntimeError if `ops` on `device` disagrees with the reference in float64 on the CPU."""
    for width in (12, 7):  # with vector accesses, and without
        results = _results(ops, width, device, torch.float32)
        expected = _results(ReferenceOps(), width, CPU, torch.float64)
        for (op, output, got), (_, _, want) in zip(results, expected, strict=True):
            if not _agrees(got, want):
                raise RuntimeError(
                    f"the {ops.name} backend failed its self-check on {device}: {op} gave a {output} that "
                    "differs from the reference's. Please report this with the GPU and the driver's version, "
                    "and pass another backend meanwhile"
                )


def _agrees(got: Tensor | None, want: Tensor | None) -> bool:
    if got is None or want is None or got.shape != want.shape:
        return False
    return torch.allclose(got.to(CPU, torch.float64), want.double(), TOLERANCE, TOLERANCE, equal_nan=False)


def _results(
    ops: Ops, width: int, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, str, Tensor | None]]:
    """Each op's outputs by name, from inputs that are the same on every device and in every type."""
    generator = torch.Generator(CPU).manual_seed(width)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device=CPU).to(device, dtype)

    rows = torch.randperm(TABLE_ROWS, generator=generator, device=CPU)[:BATCH].to(device)
    weights = uniform(SAMPLES, BATCH)
    mask = uniform(TABLE_ROWS, width) < 0.75
    x, mean = uniform(TABLE_ROWS, width).masked_fill(~mask, torch.nan), uniform(SAMPLES, BATCH, width)
    if width % 4 == 0:
        likelihood = ops.masked_gaussian(x, mask, rows, mean, uniform(width) - 1, weights)
    else:
        likelihood = ops.masked_gaussian(x, None, rows, mean, uniform(*mean.shape) - 1, weights)
    for output, value in likelihood._asdict().items():
        yield "masked_gaussian", output, value

    steps = torch.arange(TABLE_ROWS, dtype=torch.int32, device=device)
    latents = Latents._over(uniform(TABLE_ROWS, 3, 2, width), steps)
    stream = Stream(key=0xF1E2D3C4B5A69788, first_row=2**32 - 20, row_stride=3)
    z, log_ratio = ops.reparameterize(latents, rows, SAMPLES, stream)
    yield "reparameterize", "z", z
    yield "reparameterize", "log_ratio", log_ratio

    rule = LatentRule(rate=0.5, betas=(0.8, 0.9))  # large moves, so that the tolerance hides none
    ops.latent_adam(latents, rows, uniform(SAMPLES, BATCH, width) - 0.5, weights, stream, rule)
    yield "latent_adam", "table", latents.table
    yield "latent_adam", "step count", latents.steps

    # Large terms cancel in each score, which shows up a product of less than float32's precision.
    large = 256 * uniform(ENTRIES, width)
    keys = torch.cat([large, uniform(ENTRIES, width) - large], dim=1)
    queries = uniform(BATCH, width).repeat(1, 2)
    tags = torch.arange(ENTRIES, dtype=torch.int32, device=device) % 5
    entries = Entries(keys, uniform(ENTRIES, 11 * width), tags)
    uniforms = _safe_uniforms(entries, queries, tags[:BATCH])
    for output, value in ops.bank_attention(entries, queries, tags[:BATCH], uniforms)._asdict().items():
        yield "bank_attention", output, value


def _safe_uniforms(entries: Entries, queries: Tensor, tags: Tensor) -> Tensor:
    """The middles of each row's three heaviest entries, where no rounding can change a pick."""
    scores = queries.to(CPU, torch.float64) @ entries.keys.to(CPU, torch.float64).T
    weights = scores.masked_fill((tags[:, None] == entries.tags).cpu(), -torch.inf).softmax(1)
    heaviest = weights.topk(3).indices.sort().values
    return (weights.cumsum(1) - weights / 2).gather(1, heaviest).to(queries)
