"""Runs a tiny problem through a backend's kernels, and compares the answers with the reference's.

What a GPU kernel does depends on the card, the driver and the compiler, so each process checks once.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .decoder import Mlp
from .gpu.precision import full_precision
from .latents import LatentRule, Latents
from .ops import Ops
from .philox import Stream
from .reference import ReferenceOps
from .steps import DecoderAdam, Problem, Steps
from .torch_ops.bank import Entries
from .torch_ops.conditional import Extra
from .torch_ops.networks import BATCH as NETWORK_BATCH
from .torch_ops.networks import NetworkData, network_size
from .torch_ops.trees import Splits

CPU = torch.device("cpu")
TOLERANCE = 1e-3  # far above float32's rounding, far below a wrong term
STEP_TOLERANCE = 2e-4  # and below tf32's rounding
FLOAT64_TOLERANCE = 1e-10  # and below float32's
TABLE_ROWS, BATCH, SAMPLES, ENTRIES = 41, 37, 2, 150
STREAM = Stream(key=0xF1E2D3C4B5A69788, first_row=2**32 - 20, row_stride=3)
RULE = LatentRule(rate=0.5, betas=(0.8, 0.9))  # large moves, so that the tolerance hides none

Results = Iterator[tuple[str, str, Tensor | None]]  # an op, the name of an output, and its value


@torch.no_grad()
def check_against_reference(ops: Ops, device: torch.device) -> None:
    """Raise RuntimeError if `ops` on `device` disagrees with the reference in float64 on the CPU."""
    for width in (12, 7):  # with vector accesses, and without
        results = _results(ops, width, device, torch.float32)
        _compare(ops, device, results, _results(ReferenceOps(), width, CPU, torch.float64), TOLERANCE)
    _compare(ops, device, _conditionals(ops, device), _conditionals(ReferenceOps(), CPU), FLOAT64_TOLERANCE)
    _compare(ops, device, _tree_results(ops, device), _tree_results(ReferenceOps(), CPU), 0)
    # A backend may leave the networks to torch.
    with torch.autocast(device.type, enabled=False), full_precision():
        results = _network_results(ops, device, torch.float32)
        _compare(ops, device, results, _network_results(ReferenceOps(), CPU, torch.float64), STEP_TOLERANCE)


@torch.inference_mode(False)  # the reference's steps use autograd
def check_steps(steps: Steps, device: torch.device) -> None:
    """The same for whole steps. Sizes are not compiled into the tile kernels, so one decoder tries them."""
    results = _step_results(steps, device, torch.float32)
    expected = _step_results(Steps(ReferenceOps()), CPU, torch.float64)
    _compare(steps.ops, device, results, expected, STEP_TOLERANCE)


def _compare(ops: Ops, device: torch.device, results: Results, expected: Results, tolerance: float) -> None:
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


def _uniform(generator: torch.Generator, device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float32, device=CPU).to(device, dtype)


def _results(ops: Ops, width: int, device: torch.device, dtype: torch.dtype) -> Results:
    """Each op's outputs by name, from inputs that are the same on every device and in every type."""
    generator = torch.Generator(CPU).manual_seed(width)
    uniform = partial(_uniform, generator, device, dtype)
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
    z, log_ratio = ops.reparameterize(latents, rows, SAMPLES, STREAM)
    yield "reparameterize", "z", z
    yield "reparameterize", "log_ratio", log_ratio

    ops.latent_adam(latents, rows, uniform(SAMPLES, BATCH, width) - 0.5, weights, STREAM, RULE)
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


def _conditionals(ops: Ops, device: torch.device) -> Results:
    """Rows have from no gaps to all. That takes tiles of many rows, and a row of several strips."""
    uniform = partial(_uniform, torch.Generator(CPU).manual_seed(0), CPU, torch.float64)
    features, counts = 35, torch.tensor([0, 1, 4, 3, 7, 2, 5, 35], device=CPU)
    root = uniform(features, 2 * features) - 0.5
    x = uniform(len(counts), features)
    x = x.masked_fill(uniform(*x.shape).argsort(1) < counts[:, None], torch.nan)
    cases: dict[Extra, Tensor] = {"factor": x, "covariance": x[:4]}
    for extra, rows in cases.items():
        results = ops.condition((root @ root.T).to(device), rows.to(device), extra)
        for output, value in zip(("mean", "variance", str(extra)), results, strict=True):
            yield "condition", output, value


def _network_results(ops: Ops, device: torch.device, dtype: torch.dtype) -> Results:
    """The first network has no examples. The second one's wrap around, and it then runs on several tiles."""
    generator, inputs = torch.Generator(CPU).manual_seed(0), 11
    uniform = partial(_uniform, generator, device, dtype)
    state = uniform(2, 3, network_size(inputs))
    state[:, 0] -= 0.5
    examples = 4 * uniform(2, BATCH, 2 * inputs + 2) - 2
    examples[:, :, -1].abs_()
    places = torch.arange(BATCH + NETWORK_BATCH, device=device) % BATCH
    data = NetworkData(examples[:, places].contiguous(), torch.tensor([0, BATCH], device=device), uniform(2))
    ops.train_networks(state, data, uniform(2, 2) / 8, 3)
    yield "train_networks", "state", state

    wide = partial(_uniform, generator, device, torch.float64)
    mean, std = 8 * wide(TABLE_ROWS, 13, SAMPLES) - 4, wide(TABLE_ROWS, 13)
    rows = torch.randperm(TABLE_ROWS, generator=generator, device=CPU)[:BATCH].to(device)
    chosen = torch.randperm(13, generator=generator, device=CPU)[:inputs].to(device)
    shift, factor = ops.run_network(state[1, 0], chosen, mean, std, rows)
    yield "run_network", "shift", shift
    yield "run_network", "factor", factor


def _tree_results(ops: Ops, device: torch.device) -> Results:
    """Cells have from no trees to three, and fill several tiles. The sums are in a fixed order, so exact."""
    uniform = partial(_uniform, torch.Generator(CPU).manual_seed(0), device, torch.float32)
    trees, nodes, width, cells = 5, 7, 16, 150
    splits = Splits((width * uniform(trees, nodes)).to(torch.uint8), uniform(trees, nodes))
    cell = torch.arange(cells, device=device)
    first, stop = cell % 3, cell % 3 + cell % 4
    sums = ops.run_trees(splits, uniform(trees, nodes + 1), uniform(cells, width), first, stop)
    yield "run_trees", "sum", sums


def _step_results(steps: Steps, device: torch.device, dtype: torch.dtype) -> Results:
    """There are several blocks of each kind of column, and the last two batches replay a graph."""
    generator = torch.Generator(CPU).manual_seed(0)
    uniform = partial(_uniform, generator, device, dtype)
    columns, size, classes = 23, 17, (18, 2)
    cells, limits = 2 * uniform(TABLE_ROWS, columns) - 1, uniform(2, columns) / 4 + 0.6
    limits[0] *= -1
    cells = cells.masked_fill(cells < limits[0], -torch.inf).masked_fill(cells > limits[1], torch.inf)
    x = torch.cat([cells, *((uniform(TABLE_ROWS, 1) * count).floor() for count in classes)], dim=1)
    x = x.masked_fill(uniform(*x.shape) < 0.25, torch.nan)
    decoder = Mlp(
        latent_dim=size,
        hidden=(5, 50),
        activation="silu",
        skip=True,
        noise="cell",
        classes=classes,
        floor=uniform(columns) / 4,
        limits=limits,
        weights=uniform(0),
    )
    decoder.weights = (uniform(decoder.size()) - 0.5) / 2
    counts = torch.arange(TABLE_ROWS, dtype=torch.int32, device=device)
    table = uniform(TABLE_ROWS, 3, 2, size) - 0.7
    table[:, 2] += 1.2
    problem = Problem(decoder, x, Latents._over(table, counts), 7, STREAM)
    rows = torch.randperm(TABLE_ROWS, generator=generator, device=CPU).to(device)
    optimizer = DecoderAdam(decoder.weights, 0.05)
    optimizer.moments[1], optimizer.steps = 1, 1000
    schedule = torch.tensor([1.0, 0.5, 0.8], dtype=torch.float32, device=CPU)

    bound, gradient = steps.train_step(problem, rows, 19, schedule, RULE, optimizer, 2 * uniform(TABLE_ROWS))
    trained = {"bound": bound, "gradient": gradient, "decoder": decoder.weights, "table": table}
    for output, value in (trained | {"moment": optimizer.moments, "step count": counts}).items():
        yield "train_step", output, value
    sgd = LatentRule(rate=0.1, adam=False, clip=1)
    yield "infer_steps", "bound", steps.infer_steps(problem, rows[:9], schedule[:2], sgd)
    yield "infer_steps", "table", table
    for output, value in steps.weigh_samples(replace(problem, samples=19), rows[:4], True)._asdict().items():
        yield "weigh_samples", output, value


def _safe_uniforms(entries: Entries, queries: Tensor, tags: Tensor) -> Tensor:
    """The middles of each row's three heaviest entries, where no rounding can change a pick."""
    scores = queries.to(CPU, torch.float64) @ entries.keys.to(CPU, torch.float64).T
    weights = scores.masked_fill((tags[:, None] == entries.tags).cpu(), -torch.inf).softmax(1)
    heaviest = weights.topk(3).indices.sort().values
    return (weights.cumsum(1) - weights / 2).gather(1, heaviest).to(queries)
