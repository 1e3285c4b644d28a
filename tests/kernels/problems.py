"""Random arguments for the ops: dictionaries of tensors on the CPU, in the types that the kernels take."""

import torch

from vadfast.kernels.latent_rule import LatentRule
from vadfast.kernels.philox import Stream
from vadfast.kernels.torch_ops.cells import INPUTS
from vadfast.kernels.torch_ops.networks import BATCH, network_size

STREAM = Stream(key=0x0123456789ABCDEF)
RULE = LatentRule(rate=0.3)


def gaussian_problem(samples, batch, columns, *, per_cell=False, mask=True, gather=True, gradients=True):
    generator = torch.Generator().manual_seed(0)
    table_rows = batch + 3 if gather else batch
    observed = torch.rand(table_rows, columns, generator=generator) < 0.7
    x = torch.randn(table_rows, columns, generator=generator)
    mean = torch.randn(samples, batch, columns, generator=generator)
    return {
        "x": x if mask else x.masked_fill(~observed, torch.nan),
        "mask": observed if mask else None,
        "rows": torch.randint(table_rows, (batch,), generator=generator) if gather else None,  # with repeats
        "mean": mean,
        "log_std": torch.rand(mean.shape if per_cell else (columns,), generator=generator) - 0.5,
        "weights": torch.randn(samples, batch, generator=generator) if gradients else None,
    }


def reparameterize_problem(samples, batch, size, *, gather=True, stream=STREAM):
    return {**posteriors(batch, size, gather), "samples": samples, "stream": stream}


def adam_problem(samples, batch, size, *, gather=True, weights=True, stream=STREAM, rule=RULE):
    generator = torch.Generator().manual_seed(1)
    return {
        **posteriors(batch, size, gather),
        "dz": torch.randn(samples, batch, size, generator=generator),
        "weights": torch.rand(samples, batch, generator=generator) / samples**0.5 if weights else None,
        "stream": stream,
        "rule": rule,
    }


def bank_problem(rows, entries, features, width, picks):
    """Scores have a spread of about 2, and a seventh of the entries are closed to each row."""
    generator = torch.Generator().manual_seed(3)
    return {
        "keys": torch.randn(entries, features, generator=generator) * 2 / features**0.5,
        "values": torch.randn(entries, width, generator=generator),
        "entry_tags": torch.arange(entries, dtype=torch.int32) % 7,
        "queries": torch.randn(rows, features, generator=generator),
        "tags": torch.randint(-1, 7, (rows,), generator=generator, dtype=torch.int32),
        "uniforms": torch.rand(rows, picks, generator=generator),
    }


def condition_problem(features, counts, extra="factor"):
    """A row for each of `counts`, with that many gaps in random places."""
    generator = torch.Generator().manual_seed(4)
    root = torch.randn(features, 2 * features + 3, generator=generator, dtype=torch.float64)
    x = torch.randn(len(counts), features, generator=generator, dtype=torch.float64)
    gaps = torch.rand(x.shape, generator=generator).argsort(1) < torch.tensor(counts)[:, None]
    return {"precision": root @ root.T / root.shape[1], "x": x.masked_fill(gaps, torch.nan), "extra": extra}


def training_problem(inputs, counts, steps=2, steps_done=5):
    """A network for each of `counts`, part of the way through training. What no step may read is NaN."""
    generator = torch.Generator().manual_seed(5)
    state = torch.randn(len(counts), 3, network_size(inputs), generator=generator)
    state[:, 0] /= 4
    state[:, 2] = state[:, 2].square() + 0.1  # v, clear of a division by 0
    examples = torch.full((len(counts), max(counts) + BATCH, 2 * inputs + 2), torch.nan)
    for own, count in zip(examples, counts, strict=True):
        if count:
            distinct = torch.randn(count, own.shape[1], generator=generator)
            distinct[:, -1] = torch.rand(count, generator=generator) + 0.1  # the std
            own[: count + BATCH] = distinct[torch.arange(count + BATCH) % count]
    return {
        "state": state,
        "examples": examples,
        "counts": torch.tensor(counts),
        "lasso": torch.rand(len(counts), generator=generator) + 1,
        "rates": (torch.rand(steps, 2, generator=generator) + 1) / 50,
        "steps_done": steps_done,
    }


def network_problem(inputs, rows, draws, features=7):
    """Inputs and rows repeat, and come in no order."""
    generator = torch.Generator().manual_seed(6)
    return {
        "weights": torch.randn(network_size(inputs), generator=generator) / 4,
        "inputs": torch.randint(features, (inputs,), generator=generator),
        "mean": 3 * torch.randn(rows + 3, features, draws, generator=generator, dtype=torch.float64),
        "std": torch.rand(rows + 3, features, generator=generator, dtype=torch.float64),
        "rows": torch.randint(rows + 3, (rows,), generator=generator),
    }


def growing_problem(sizes, depth, targets=1, least_cells=4, width=16):
    """Small whole targets make every sum exact. Inputs tie, and no tree has the first or the last cell."""
    generator, sizes = torch.Generator().manual_seed(7), torch.tensor(sizes, dtype=torch.int64)
    cells, stops = int(sizes.sum()) + 2, sizes.cumsum(0) + 1
    return {
        "inputs": torch.randint(-20, 21, (cells, width), generator=generator) / 8,
        "targets": torch.randint(-8, 9, (cells, targets), generator=generator).float(),
        "ranges": torch.stack([stops - sizes, stops], dim=1),
        "chances": torch.rand(len(sizes), 2**depth - 1, 2, generator=generator),
        "least_cells": least_cells,
        "refines": False,
    }


def forest_problem(runs, depth, width=16):
    """Each of `runs` is a number of cells, and their `first` and `stop`. Some inputs equal a threshold."""
    generator, runs = torch.Generator().manual_seed(8), torch.tensor(runs, dtype=torch.int64).view(-1, 3)
    first, stop = (runs[:, i].repeat_interleave(runs[:, 0]) for i in (1, 2))
    shape = max(runs[:, 2].tolist(), default=0), 2**depth - 1
    thresholds = torch.randint(-4, 6, shape, generator=generator) / 4
    return {
        "splits": torch.randint(width, shape, generator=generator, dtype=torch.uint8),
        "thresholds": thresholds.masked_fill(thresholds > 1, torch.inf),
        "leaves": torch.randn(shape[0], 2**depth, generator=generator),
        "inputs": torch.randint(-6, 7, (len(first), width), generator=generator) / 4,
        "first": first,
        "stop": stop,
    }


def posteriors(batch, size, gather):
    """A table part of the way through training, with every row at a different step."""
    generator = torch.Generator().manual_seed(2)
    table_rows = batch + 3 if gather else batch
    table = torch.randn(table_rows, 3, 2, size, generator=generator)
    table[:, 0, 1] = torch.rand(table_rows, size, generator=generator) - 0.8
    table[:, 2] = torch.rand(table_rows, 2, size, generator=generator) + 0.5  # v, clear of a division by 0
    return {
        "table": table,
        "steps": torch.randperm(table_rows, generator=generator).int(),
        "rows": torch.randperm(table_rows, generator=generator)[:batch] if gather else None,
    }


PROBLEMS = {
    "masked_gaussian": gaussian_problem,
    "reparameterize": reparameterize_problem,
    "latent_adam": adam_problem,
}


def gathering(cells):
    generator = torch.Generator().manual_seed(0)
    problem = {"values": torch.randn(9, 5, generator=generator, dtype=torch.float64)}
    highs = {"inputs": (5, (5, INPUTS)), "row": (9, (cells,)), "feature": (5, (cells,))}
    return problem | {name: torch.randint(*each, generator=generator) for name, each in highs.items()}
