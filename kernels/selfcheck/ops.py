"""The self-check of a backend's ops."""

from functools import partial

import torch
from torch import Tensor

from ..gpu.precision import full_precision
from ..latents import Latents
from ..ops import Ops
from ..reference import ReferenceOps
from ..torch_ops.bank import Entries
from ..torch_ops.cells import INPUTS
from ..torch_ops.conditional import Extra
from ..torch_ops.networks import BATCH as NETWORK_BATCH
from ..torch_ops.networks import NetworkData, network_size
from ..torch_ops.quadrature import Curves
from ..torch_ops.trees import Splits
from .comparison import (
    BATCH,
    CPU,
    FLOAT64_TOLERANCE,
    RULE,
    STEP_TOLERANCE,
    STREAM,
    TABLE_ROWS,
    TOLERANCE,
    Results,
    compare,
    uniform_cells,
)

SAMPLES, ENTRIES = 2, 150


@torch.no_grad()
def check_against_reference(ops: Ops, device: torch.device) -> None:
    """Raise RuntimeError if `ops` on `device` disagrees with the reference in float64 on the CPU."""
    for width in (12, 7):  # with vector accesses, and without
        results = _results(ops, width, device, torch.float32)
        compare(ops, device, results, _results(ReferenceOps(), width, CPU, torch.float64), TOLERANCE)
    compare(ops, device, _conditionals(ops, device), _conditionals(ReferenceOps(), CPU), FLOAT64_TOLERANCE)
    compare(ops, device, _curve_results(ops, device), _curve_results(ReferenceOps(), CPU), STEP_TOLERANCE)
    compare(ops, device, _tree_results(ops, device), _tree_results(ReferenceOps(), CPU), 0)
    # A backend may leave the networks to torch.
    with torch.autocast(device.type, enabled=False), full_precision():
        results = _network_results(ops, device, torch.float32)
        compare(ops, device, results, _network_results(ReferenceOps(), CPU, torch.float64), STEP_TOLERANCE)


def _results(ops: Ops, width: int, device: torch.device, dtype: torch.dtype) -> Results:
    """Each op's outputs by name, from inputs that are the same on every device and in every type."""
    generator = torch.Generator(CPU).manual_seed(width)
    uniform = partial(uniform_cells, generator, device, dtype)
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
    uniform = partial(uniform_cells, torch.Generator(CPU).manual_seed(0), CPU, torch.float64)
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
    """The first network has no examples. The second one's wrap around. Both then run, on several tiles."""
    generator, inputs = torch.Generator(CPU).manual_seed(0), 11
    uniform = partial(uniform_cells, generator, device, dtype)
    state = uniform(2, 3, network_size(inputs))
    state[:, 0] -= 0.5
    examples = 4 * uniform(2, BATCH, 2 * inputs + 2) - 2
    examples[:, :, -1].abs_()
    places = torch.arange(BATCH + NETWORK_BATCH, device=device) % BATCH
    data = NetworkData(examples[:, places].contiguous(), torch.tensor([0, BATCH], device=device), uniform(2))
    ops.train_networks(state, data, uniform(2, 2) / 8, 3)
    yield "train_networks", "state", state

    mean, std = 8 * uniform(TABLE_ROWS, 13, SAMPLES) - 4, uniform(TABLE_ROWS, 13)
    place = torch.arange(2 * BATCH, device=device)
    chosen, networks = uniform(2, 13).argsort()[:, :inputs].contiguous(), (place > 20).long()
    shift, factor = ops.run_networks(
        state[:, 0].contiguous(), chosen, mean, std, place % TABLE_ROWS, networks
    )
    yield "run_network", "shift", shift
    yield "run_network", "factor", factor


def _tree_results(ops: Ops, device: torch.device) -> Results:
    """Cells have from no trees to three, and fill several tiles. The sums are in a fixed order, so exact."""
    uniform = partial(uniform_cells, torch.Generator(CPU).manual_seed(0), device, torch.float32)
    trees, nodes, width, cells = 5, 7, 16, 150
    splits = Splits((width * uniform(trees, nodes)).to(torch.uint8), uniform(trees, nodes))
    cell = torch.arange(cells, device=device)
    first, stop = cell % 3, cell % 3 + cell % 4
    sums = ops.run_trees(splits, uniform(trees, nodes + 1), uniform(cells, width), first, stop)
    yield "run_trees", "sum", sums

    # Whole targets are summed exactly, and no two splits of these gain nearly alike.
    ranges = torch.tensor([[0, 2 * cells], [9, 70]], device=device)
    for count, refines, size in ((1, True, 3), (3, False, 1)):  # as for boosting, and as for the donors
        inputs, targets = uniform(2 * cells, 2 * width), (64 * uniform(2 * cells, count)).floor()
        grown = ops.grow_trees(inputs, targets, ranges, uniform(2, size, 2), 4, refines)
        yield "grow_trees", "node's input", grown.inputs
        yield "grow_trees", "threshold", grown.thresholds

    values = (8 * uniform(2, TABLE_ROWS, width).double()).floor() / 3  # with ties, and with stds of 0
    inputs = (width * uniform(width, INPUTS)).long()
    means, stds = (ops.gather_inputs(each, inputs, cell % TABLE_ROWS, cell % width) for each in values)
    yield "gather_inputs", "mean", means
    yield "tree_inputs", "table", ops.tree_inputs(means, stds, True)


def _curve_results(ops: Ops, device: torch.device) -> Results:
    """Each curve bends, and has a point mass at both ends."""
    uniform, columns = partial(uniform_cells, torch.Generator(CPU).manual_seed(0), device, torch.float32), 7
    curves = 1 + uniform(len(Curves._fields), 2, columns)
    curves[1:-1, 0] *= -1  # the ranges' low ends
    mean, std = 4 * uniform(TABLE_ROWS, columns) - 2, 5 * uniform(TABLE_ROWS, columns)
    yield "curve_means", "mean", ops.curve_means(curves, mean, std)


def _safe_uniforms(entries: Entries, queries: Tensor, tags: Tensor) -> Tensor:
    """The middles of each row's three heaviest entries, where no rounding can change a pick."""
    scores = queries.to(CPU, torch.float64) @ entries.keys.to(CPU, torch.float64).T
    weights = scores.masked_fill((tags[:, None] == entries.tags).cpu(), -torch.inf).softmax(1)
    heaviest = weights.topk(3).indices.sort().values
    return (weights.cumsum(1) - weights / 2).gather(1, heaviest).to(queries)
