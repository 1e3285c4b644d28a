"""The kernels beside eager torch, torch.compile, the paper's scheme and the machine's own rate, in turns."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import vadfast
from vadfast.kernels.backends import select
from vadfast.kernels.torch_ops.bank import Entries
from vadfast.training import trainer as training_module

from ..data.shapes import BATCH_SIZE, SHAPES, Shape, benchmark_call, make_table
from ..harness.results import Record
from ..peers.eager import DenseTrainer, Trainer
from ..peers.eager_inference import EagerInference
from .timing import Clock, Figure, Job, in_turns

_DENSE_BATCHES = 8  # of the paper's scheme, whose whole epoch takes minutes
BANK_COLUMNS, BANK_ENTRIES = 32, 24_000


@dataclass
class Run:
    device: str
    rounds: int
    epochs: int
    batch_size: int
    rows: int | None

    def time(self, jobs: dict[str, Job]) -> dict[str, np.ndarray]:
        return in_turns(jobs, self.device, self.rounds)

    def table(self, shape: Shape) -> Tensor:
        return make_table(shape, self.device, self.rows)

    def fit(self, x: Tensor, shape: Shape, epochs: int) -> vadfast.Model:
        return benchmark_call(x, shape, epochs, self.batch_size)


def epoch_seconds(run: Run, x: Tensor, shape: Shape) -> np.ndarray:
    """Of each epoch of the benchmark call, after a first one that warms up."""
    clock, run_epoch = Clock(run.device), training_module.Trainer.run_epoch

    def marked(*arguments: object) -> None:
        run_epoch(*arguments)
        clock.mark()

    with mock.patch.object(training_module.Trainer, "run_epoch", marked):
        run.fit(x, shape, run.epochs + 1)
    return clock.intervals()


def training(run: Run, shape: Shape) -> dict[str, np.ndarray]:
    """In each round, the seconds of each method's epoch, and the FLOP/s of "sgemm" and of vadfast."""
    x, ours = run.table(shape), []
    order, sizes = torch.randperm(len(x), device=run.device), (x, shape.latents, shape.hidden)
    eager, compiled = Trainer(*sizes, run.batch_size), Trainer(*sizes, run.batch_size, compiled=True)
    dense = DenseTrainer(*sizes)
    few = order[: _DENSE_BATCHES * dense.batch_size]
    times = run.time(
        {
            "vadfast": lambda: ours.append(epoch_seconds(run, x, shape).mean()),
            "eager torch": partial(eager.run, order),
            "torch.compile": partial(compiled.run, order),
            "the paper's scheme": partial(dense.run, few),
        }
    )
    times["vadfast"] = np.array(ours[-run.rounds :])
    times["the paper's scheme"] *= len(x) / len(few)
    return times | {"useful": len(x) * shape.flops_per_row / times["vadfast"]}


def inference(run: Run) -> Iterator[Figure]:
    for name, shape in SHAPES.items():
        x = run.table(shape)
        model, new = run.fit(x, shape, run.epochs), x[: 4 * run.batch_size].flip(0)
        eager = EagerInference(model, new)
        sizes = [run.batch_size * size // 16 for size in (1, 4, 16, 64)]
        jobs: dict[str, Job] = {f"{size:,}": partial(eager.run, size) for size in sizes}
        times = run.time(jobs | {"ours": partial(model.infer, new)})
        best = min(jobs, key=lambda size: np.median(times[size]))
        yield Figure(f"{name}: infer", len(new) / times["ours"], "{:,.0f} rows/s")
        yield Figure(
            f"{name}: infer over eager torch at batch {best}", times[best] / times["ours"], "{:.1f}x"
        )


def bank(run: Run) -> Iterator[Figure]:
    rows = 16 * run.batch_size
    times = run.time({"ours": attention_job(run.device, rows)})
    flops = 2 * rows * BANK_ENTRIES * 4 * BANK_COLUMNS
    yield Figure("bank_attention over sgemm", flops / times["ours"] / times["sgemm"], "{:.0%}")


def attention_job(device: str, rows: int) -> Job:
    randn = partial(torch.randn, device=device)
    queries, tags = (
        randn(rows, 3 * BANK_COLUMNS),
        torch.arange(max(rows, BANK_ENTRIES), device=device).int(),
    )
    keys, values = 0.3 * randn(BANK_ENTRIES, 3 * BANK_COLUMNS), randn(BANK_ENTRIES, BANK_COLUMNS)
    ops, uniforms = select("auto", queries.device), torch.rand(rows, 2, device=device)
    return partial(
        ops.bank_attention, Entries(keys, values, tags[:BANK_ENTRIES]), queries, tags[:rows], uniforms
    )


def kernels(name: str, _: Path) -> Record:
    """The training of one shape, or the bank."""
    run = Run("cpu", rounds=3, epochs=30, batch_size=BATCH_SIZE, rows=None)
    found = training(run, SHAPES[name]) if name in SHAPES else {"share": next(bank(run)).values}
    return {what: list(rounds) for what, rounds in found.items()}
