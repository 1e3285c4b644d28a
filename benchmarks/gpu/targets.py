"""The GPU's targets on the narrow shape, each beside its measured figure. Fails if one is missed."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import numpy as np
import torch
from sklearn import datasets
from torch import Tensor
from torch._dynamo.utils import counters
from torch.nn.utils import vector_to_parameters

import vadfast
from vadfast.kernels.backends import select, select_steps
from vadfast.kernels.decoder import Mlp
from vadfast.kernels.latent_rule import LatentRule
from vadfast.kernels.latents import Latents
from vadfast.kernels.philox import Stream
from vadfast.kernels.steps import DecoderAdam, Problem
from vadfast.training.schedule import Schedule
from vadfast.training.training_set import epoch_order

from ..data.shapes import BATCH_SIZE, SHAPES, benchmark_call, make_table
from ..data.tables import hide, score
from ..peers.eager import Trainer
from ..performance.speed import BANK_COLUMNS, BANK_ENTRIES, Run, attention_job, bank, epoch_seconds, inference
from ..performance.timing import Clock, Figure, Job, repeat

SHAPE = SHAPES["narrow"]
_REPEATS = 20  # of a job of a millisecond or so, which one launch and one wait would distort
_RULE = LatentRule(0.07, betas=(0.9, 0.99))
_SCORED_ROWS = 200_000
_DRAWS, _DRAWN_ROWS = 5, 1_000_000
_TABLES = ("iris", "wine", "diabetes", "breast_cancer", "digits")
_SEEDS = 3  # two runs that round differently end about as far apart as two seeds do


def _seconds(run: Run, job: Job) -> np.ndarray:
    """Of each round, after a first one that warms up."""
    clock = Clock(run.device)
    for _ in range(run.rounds + 1):
        job()
        clock.mark()
    return clock.intervals()


def kernels(run: Run) -> Iterator[Figure]:
    """The training step alone, on a full card and on a nearly empty one, then Gauss-Newton and the bank."""
    x = run.table(SHAPE)
    problem = _problem(x)
    steps = select_steps(select("auto", x.device), problem.decoder)
    optimizer = DecoderAdam(problem.decoder.weights, 1e-3)
    for size in (run.batch_size, 1024):
        order = epoch_order(len(x), size, np.random.default_rng(0), x.device)
        schedule = torch.ones(math.ceil(len(x) / size))
        epoch = _seconds(run, partial(steps.train_step, problem, order, size, schedule, _RULE, optimizer))
        yield Figure(
            f"a step of {type(steps).__name__} at batch {size:,}", 1e6 * epoch / len(schedule), "{:,.0f} µs"
        )
        yield Figure("its rate", len(x) / epoch / 1e6, "{:,.1f} million rows/s")
    start, rows = problem.latents.mean[: run.batch_size].contiguous(), x[: run.batch_size]
    newton = _seconds(run, partial(steps.gauss_newton, problem.decoder, rows, start, 2, False))
    yield Figure("a round of gauss_newton", len(rows) / newton / 1e6, "{:,.1f} million rows/s")
    attention = _seconds(run, attention_job(run.device, run.batch_size))
    flops = 2 * run.batch_size * BANK_ENTRIES * 4 * BANK_COLUMNS
    yield Figure(f"bank_attention of {run.batch_size:,} rows", 1e3 * attention, "{:,.1f} ms")
    yield Figure("its rate", flops / attention / 1e12, "{:,.2f} TFLOP/s")


def _problem(x: Tensor) -> Problem:
    """The benchmark call's model, with random weights."""
    randn, floor = partial(torch.randn, device=x.device), x.new_full((SHAPE.columns,), 0.01)
    sizes = {"latent_dim": SHAPE.latents, "hidden": (SHAPE.hidden,) * 2}
    tensors = {
        "floor": floor,
        "limits": torch.stack([floor - torch.inf, floor + torch.inf]),
        "weights": floor,
    }
    decoder = Mlp(**sizes, **tensors, noise="column", activation="relu", skip=True)
    decoder.weights = 0.1 * randn(decoder.size())
    return Problem(decoder, x, Latents(randn(len(x), SHAPE.latents), -1.0), 1, Stream(0))


def ops(run: Run) -> Iterator[Figure]:
    """An op's bytes are those that it must move: each input read once, and each output written once."""
    x = run.table(SHAPE)
    randn = partial(torch.randn, device=x.device)
    mean, weights, log_std = randn(1, *x.shape), randn(1, len(x)), 0.1 * randn(SHAPE.columns)
    latents, dz = Latents(randn(len(x), SHAPE.latents), -1.0), randn(1, len(x), SHAPE.latents)
    state, rule = latents.table.nbytes + latents.steps.nbytes, LatentRule(1e-4)
    cases = {  # the arguments, the bytes, and the target
        "masked_gaussian": ((x, None, None, mean, log_std, weights), 3 * x.nbytes + 2 * weights.nbytes, 0.8),
        "latent_adam": ((latents, None, dz, None, Stream(0), rule), 2 * state + dz.nbytes, 0.7),
        "reparameterize": (
            (latents, None, 1, Stream(0)),
            3 * dz.nbytes + latents.steps.nbytes + weights.nbytes,
            None,
        ),
    }
    backends, chosen = ("triton", "cuda") if x.is_cuda else ("cpu",), select("auto", x.device).name
    jobs: dict[str, Job] = {"copy": partial(torch.empty_like(x).copy_, x)}
    for op, (arguments, _, _) in cases.items():
        jobs |= {
            f"{op}, {name}": partial(getattr(select(name, x.device), op), *arguments) for name in backends
        }
    times = run.time({name: partial(repeat, job, _REPEATS) for name, job in jobs.items()})
    copy = 2 * x.nbytes * _REPEATS / times["copy"]
    yield Figure("copy bandwidth", copy / 1e9, "{:,.0f} GB/s")
    for op, (_, nbytes, target) in cases.items():
        for name in backends:
            share = nbytes * _REPEATS / times[f"{op}, {name}"] / copy
            yield Figure(f"{op}, {name}: share of it", share, "{:.0%}", target if name == chosen else None)
        best = min((times[f"{op}, {name}"] for name in backends), key=np.median)
        yield Figure(f"{op}: auto's time over the best", times[f"{op}, {chosen}"] / best, "{:.2f}", most=1.03)


def training(run: Run) -> Iterator[Figure]:
    x = run.table(SHAPE)
    peers = {
        name: partial(_epoch, Trainer(x, SHAPE.latents, SHAPE.hidden, run.batch_size, compiled))
        for name, compiled in (("eager torch", False), ("torch.compile", True))
    }
    epochs = []
    times = run.time(peers | {"fit": lambda: epochs.append(epoch_seconds(run, x, SHAPE))})
    ours = np.mean(epochs[-run.rounds :], axis=1)
    yield Figure("training", len(x) / ours / 1e6, "{:,.1f} million rows/s", least=200)
    yield Figure("speed over eager torch", times["eager torch"] / ours, "{:.1f}x", least=10)
    yield Figure("speed over torch.compile", times["torch.compile"] / ours, "{:.1f}x", least=3)
    yield Figure("CUDA graphs that it skipped", counters["inductor"]["cudagraph_skips"], "{:.0f}", most=0)
    yield Figure("matrix rate", times["sgemm"] / 1e12, "{:,.1f} TFLOP/s")
    yield Figure("useful FLOP/s over it", len(x) * SHAPE.flops_per_row / ours / times["sgemm"], "{:.1%}")
    yield Figure("set-up", times["fit"] - (run.epochs + 1) * ours, "{:.1f} s")


def error(run: Run) -> Iterator[Figure]:
    """Every method decodes its training rows' posterior means, after as many epochs."""
    x, scored = run.table(SHAPE), slice(_SCORED_ROWS)
    hidden_error = partial(_error, make_table(SHAPE, "cpu", run.rows, missing=0), x)

    def decoded(backend: str) -> Tensor:
        model = benchmark_call(x, SHAPE, run.epochs, run.batch_size, backend=backend)
        (member,), z = model._ensemble.members, model.posteriors.mean[0, scored]
        return member.transform.inverse(member.decoder(z).mean)

    first = decoded("auto")
    ours = hidden_error(first)
    yield Figure("error on hidden cells", ours, "{:.4f}")
    yield Figure(
        "cells that differ in a second run", int((decoded("auto") != first).sum()), "{:,.0f}", most=0
    )
    yield Figure("error over eager torch's", ours / hidden_error(_eager_fit(run, x)), "{:.3f}", 0.98, 1.02)
    reference = hidden_error(decoded("reference"))  # last, since it takes longest
    yield Figure("error over the reference's", ours / reference, "{:.3f}", 0.98, 1.02)


def _eager_fit(run: Run, x: Tensor) -> Tensor:
    """From vadfast's start and on its schedule. From a random start, eager torch learns to ignore z."""
    start = benchmark_call(x, SHAPE, 1, run.batch_size, learning_rate=1e-12, latent_learning_rate=1e-12)
    (member,), posteriors = start._ensemble.members, start.posteriors
    trainer = Trainer(member.transform.encode(x.double()), SHAPE.latents, SHAPE.hidden, run.batch_size)
    trainer.table[:, 0] = torch.stack([posteriors.mean[0], posteriors.std[0].log()], dim=1)
    network = trainer.decoder
    parameters = [*network.body.parameters(), *network.head.parameters(), network.raw_std]
    vector_to_parameters(member.decoder.weights.clone(), parameters)
    schedule = Schedule(run.epochs, math.ceil(len(x) / run.batch_size), fixed=True)
    for epoch in range(run.epochs):
        _epoch(trainer, schedule.factors(epoch).tolist())
    return member.transform.inverse(network(trainer.table[:_SCORED_ROWS, 0, 0])[0].detach())


def defaults(run: Run) -> Iterator[Figure]:
    x, truth = (make_table(SHAPE, "cpu", run.rows, missing) for missing in (0.3, 0))
    tables = {"a tensor on the device": x.to(run.device), "a NumPy array": x.numpy()}
    models, errors = {}, {}

    def job(name: str) -> None:
        models[name] = vadfast.fit(tables[name], device=run.device, progress=False)
        errors[name] = _error(truth, x, torch.as_tensor(models[name].impute(tables[name])[:_SCORED_ROWS]))

    times = run.time({name: partial(job, name) for name in tables})
    for name in tables:
        yield Figure(f"default fit and impute of {name}", times[name], "{:.1f} s", most=30)
        yield Figure("its error on hidden cells", errors[name], "{:.4f}")
    name = next(iter(tables))
    filling = _seconds(replace(run, rounds=max(run.rounds, 5)), partial(models[name].impute, tables[name]))
    yield Figure(f"impute alone, of {name}", len(x) / filling / 1e6, "{:,.1f} million rows/s", least=20)
    rows = tables[name][:_DRAWN_ROWS]
    drawing = _seconds(run, partial(models[name].draw, rows, n=_DRAWS))
    yield Figure(f"{_DRAWS} draws of {len(rows):,} rows", drawing, "{:.2f} s")


def tables(run: Run) -> Iterator[Figure]:
    ratios = []
    for name in _TABLES:
        truth = getattr(datasets, f"load_{name}")().data[: run.rows]
        x, errors = hide(truth), []
        for device in (run.device, "cpu"):
            models = (vadfast.fit(x, seed=seed, device=device, progress=False) for seed in range(_SEEDS))
            errors.append(np.mean([score(model.impute(x), truth, x) for model in models]))
        ratios.append(errors[0] / errors[1])
        yield Figure(f"{name}: error over the CPU's", ratios[-1], "{:.3f}")
    yield Figure("their geometric mean", geometric_mean(ratios), "{:.3f}", 0.98, 1.02)


def peers(run: Run) -> Iterator[Figure]:
    """On each shape's own rows, with the CPU's batch."""
    small = replace(run, rows=None, batch_size=BATCH_SIZE)
    yield from inference(small)
    yield from bank(small)


def _epoch(trainer: Trainer, factors: Sequence[float] = ()) -> None:
    trainer.run(torch.randperm(len(trainer.x), device=trainer.x.device), factors)


def _error(truth: Tensor, x: Tensor, filled: Tensor) -> float:
    """On the first rows, as many as `filled` has."""
    return score(*(each[: len(filled)].cpu().numpy() for each in (filled, truth, x)))


PARTS: dict[str, Callable[[Run], Iterator[Figure]]] = {
    part.__name__: part for part in (kernels, ops, training, error, defaults, tables, peers)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="cpu tries the script out")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=65_536)
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    if options.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch sees no GPU")
        import triton

        print(f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, Triton {triton.__version__}")
    run, missed = Run(options.device, options.rounds, options.epochs, options.batch_size, options.rows), 0
    print(f"torch {torch.__version__}, {run.rows:,} rows, batch {run.batch_size:,}, {run.epochs} epochs\n")
    print(f"| | median of {run.rounds} rounds | range | target |\n|---|---|---|---|")
    for name in options.parts:
        # The baselines get tensor cores. The defaults run as a user's would.
        torch.set_float32_matmul_precision("high" if name in ("training", "error", "peers") else "highest")
        for figure in PARTS[name](run):
            print(figure, flush=True)
            missed += figure.missed
    sys.exit(f"{missed} missed" if missed else 0)


if __name__ == "__main__":
    main()
