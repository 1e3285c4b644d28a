"""vadfast beside eager torch, torch.compile, the paper's scheme and the machine's own rates, in one run."""

import argparse
import multiprocessing
import re
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

import vadfast
from vadfast.kernels.backends import select
from vadfast.kernels.torch_ops.bank import Entries

from .eager import DenseTrainer, Trainer
from .eager_inference import EagerInference
from .imputers import forest_imputer
from .shapes import BATCH_SIZE, SHAPES, Shape, benchmark_call, make_table
from .timing import Job, copy_bandwidth, in_turns

_DENSE_BATCHES = 8  # of the paper's scheme, whose whole epoch takes minutes
_BANK_COLUMNS, _BANK_ENTRIES = 32, 24_000


@dataclass
class Run:
    device: str
    rounds: int
    epochs: int
    batch_size: int
    rows: int | None
    rates: dict[str, dict[str, float]] = field(default_factory=dict)  # rows a second, by shape and method

    def time(self, jobs: dict[str, Job]) -> dict[str, np.ndarray]:
        return in_turns(jobs, self.device, self.rounds)

    def table(self, shape: Shape) -> Tensor:
        return make_table(shape, self.device, self.rows)

    def fit(self, x: Tensor, shape: Shape, epochs: int) -> vadfast.Model:
        return benchmark_call(x, shape, epochs, self.batch_size)

    def fits(self, x: Tensor, shape: Shape, name: str, threads: int | None = None) -> dict[str, Job]:
        """The two jobs that `epoch` takes the difference of."""
        return {
            f"{name} set-up": partial(_on_threads, threads, partial(self.fit, x, shape, 1)),
            name: partial(_on_threads, threads, partial(self.fit, x, shape, self.epochs + 1)),
        }

    def epoch(self, times: dict[str, np.ndarray], name: str) -> np.ndarray:
        return (times[name] - np.median(times[f"{name} set-up"])) / self.epochs


def show(what: str, values: np.ndarray | float, form: str) -> None:
    """The median over the rounds, and their range."""
    low, median, high = map(form.format, np.quantile(values, [0, 0.5, 1]))
    print(f"| {what} | {median} | {f'{low} to {high}' if np.ndim(values) else ''} |", flush=True)


def training(run: Run) -> None:
    for name, shape in SHAPES.items():
        x = run.table(shape)
        order = partial(torch.randperm, len(x), device=run.device)
        sizes = x, shape.latents, shape.hidden
        eager, compiled = Trainer(*sizes, run.batch_size), Trainer(*sizes, run.batch_size, compiled=True)
        dense = DenseTrainer(*sizes)
        few = order()[: _DENSE_BATCHES * dense.batch_size]
        times = run.time(
            run.fits(x, shape, "vadfast")
            | {"eager torch": partial(eager.run, order()), "torch.compile": partial(compiled.run, order())}
            | {"the paper's scheme": partial(dense.run, few)}
        )
        ours = run.epoch(times, "vadfast")
        epochs = {"vadfast": ours, **{peer: times[peer] for peer in ("eager torch", "torch.compile")}}
        epochs["the paper's scheme"] = times["the paper's scheme"] * len(x) / len(few)
        run.rates[name] = {method: len(x) / float(np.median(each)) for method, each in epochs.items()}
        for method, each in epochs.items():
            show(f"{name}: an epoch of {method}", 1e3 * each, "{:,.0f} ms")
        faster = min(epochs["eager torch"], epochs["torch.compile"], key=np.median)
        show(f"{name}: speed over the faster of eager torch and torch.compile", faster / ours, "{:.1f}x")
        show(f"{name}: sgemm", times["sgemm"] / 1e9, "{:.0f} GFLOP/s")
        show(
            f"{name}: useful FLOP/s over sgemm",
            len(x) * shape.flops_per_row / ours / times["sgemm"],
            "{:.0%}",
        )
        show(f"{name}: set-up", 1e3 * (times["vadfast set-up"] - ours), "{:,.0f} ms")


def inference(run: Run) -> None:
    for name, shape in SHAPES.items():
        x = run.table(shape)
        model, new = run.fit(x, shape, run.epochs), x[: 4 * run.batch_size].flip(0)
        eager = EagerInference(model, new)
        sizes = [run.batch_size * size // 16 for size in (1, 4, 16, 64)]
        jobs: dict[str, Job] = {f"{size:,}": partial(eager.run, size) for size in sizes}
        times = run.time(jobs | {"ours": partial(model.infer, new)})
        best = min(jobs, key=lambda size: np.median(times[size]))
        show(f"{name}: infer", len(new) / times["ours"], "{:,.0f} rows/s")
        show(f"{name}: infer over eager torch at batch {best}", times[best] / times["ours"], "{:.1f}x")


def bank(run: Run) -> None:
    rows = 16 * run.batch_size
    times = run.time({"ours": _attention(run.device, rows)})
    flops = 2 * rows * _BANK_ENTRIES * 4 * _BANK_COLUMNS
    show(
        f"bank_attention at {_BANK_COLUMNS} columns over sgemm",
        flops / times["ours"] / times["sgemm"],
        "{:.0%}",
    )
    if run.device == "cpu":
        with _processes(1) as pool:
            show(
                f"its memory for {rows:,} rows x {_BANK_ENTRIES:,} entries",
                pool.submit(_growth, rows).result(),
                "{:.0f} MB",
            )


def threads(run: Run) -> None:
    square = torch.rand(3072, 3072)
    for name, shape in SHAPES.items():
        x = run.table(shape)
        products = {
            f"product {n}": partial(_on_threads, n, partial(torch.mm, square, square)) for n in (1, 2)
        }
        times = run.time(
            run.fits(x, shape, "one", threads=1) | run.fits(x, shape, "two", threads=2) | products
        )
        show(f"{name}: two threads over one", run.epoch(times, "one") / run.epoch(times, "two"), "{:.2f}x")
        show(f"{name}: the same for torch's sgemm", times["product 1"] / times["product 2"], "{:.2f}x")
    with _processes(2) as pool:
        times = run.time({str(n): lambda n=n: list(pool.map(_fit_narrow, [run] * n)) for n in (2, 1)})
    show("time of two fits at once over one", times["2"] / times["1"], "{:.2f}x")


def latency(run: Run) -> None:
    """Default settings, 30% missing. The forest predicts on one thread, which is its fastest for one row."""
    x = make_table(Shape(2010, 16, 4, 0), "cpu", missing=0.3).double().numpy()
    known, new = x[:2000], x[2000:, None]
    with warnings.catch_warnings(action="ignore"), TemporaryDirectory() as folder:
        forest = forest_imputer(threads=1).fit(known)  # which warns that five rounds do not converge
        vadfast.fit(known, progress=False).save(Path(folder, "model"))
        model = vadfast.load(Path(folder, "model"), device=run.device)
    times = run.time(
        {"ours": lambda: list(map(model.impute, new)), "forest": lambda: list(map(forest.transform, new))}
    )
    show("impute of one row", 1e3 * times["ours"] / len(new), "{:.1f} ms")
    show("its time over a chained forest's transform", times["ours"] / times["forest"], "{:.3f}")


def _on_threads(threads: int | None, job: Job) -> None:
    usual = torch.get_num_threads()
    torch.set_num_threads(threads or usual)
    job()
    torch.set_num_threads(usual)


def _attention(device: str, rows: int) -> Job:
    randn = partial(torch.randn, device=device)
    queries, tags = (
        randn(rows, 3 * _BANK_COLUMNS),
        torch.arange(max(rows, _BANK_ENTRIES), device=device).int(),
    )
    keys, values = 0.3 * randn(_BANK_ENTRIES, 3 * _BANK_COLUMNS), randn(_BANK_ENTRIES, _BANK_COLUMNS)
    ops, uniforms = select("auto", queries.device), torch.rand(rows, 2, device=device)
    return partial(
        ops.bank_attention, Entries(keys, values, tags[:_BANK_ENTRIES]), queries, tags[:rows], uniforms
    )


def _growth(rows: int) -> float:
    """Megabytes that the call takes at its peak, its results included. Linux only."""

    def peak() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    attend = _attention("cpu", rows)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    attend()
    return peak() - before


def _fit_narrow(run: Run) -> None:
    run.fit(run.table(SHAPES["narrow"]), SHAPES["narrow"], run.epochs)


def _processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def plot(rates: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.6, 2.4), layout="constrained")
    for axes, (shape, methods) in zip(
        figure.subplots(1, len(rates), sharey=True), rates.items(), strict=True
    ):
        names = list(methods)[::-1]
        colours = ["tab:blue" if name == "vadfast" else "tab:gray" for name in names]
        bars = axes.barh(names, [methods[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, size=9)
        axes.set(
            title=f"{shape}: {SHAPES[shape].columns} columns", xlabel="training rows a second", xticks=[]
        )
        axes.margins(x=0.3)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


PARTS: dict[str, Callable[[Run], None]] = {
    part.__name__: part for part in (training, inference, bank, threads, latency)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE)
    parser.add_argument("--rows", type=int, help="in place of each shape's own")
    parser.add_argument("--plot", type=Path, help="of the training part")
    options = parser.parse_args()
    torch.set_float32_matmul_precision("high" if options.device == "cuda" else "highest")  # tensor cores
    run = Run(options.device, options.rounds, options.epochs, options.batch_size, options.rows)
    print(f"torch {torch.__version__}, {run.device}, {torch.get_num_threads()} threads\n")
    print(f"| | median of {run.rounds} rounds | range |\n|---|---|---|")
    show("copy bandwidth", copy_bandwidth(run.device) / 1e9, "{:.0f} GB/s")
    for name in options.parts:
        PARTS[name](run)
    if options.plot and run.rates:
        plot(run.rates, options.plot)


if __name__ == "__main__":
    main()
