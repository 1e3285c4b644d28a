"""Times whole default jobs beside an earlier commit, and beside the peers."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from vadfast.experiments.synthetic import multimodal

from . import boosting, mice, peers, pipelines, tables
from .shapes import SHAPES, benchmark_options, make_table

_SERVING_ROUNDS = 5
_UNITS = {"s": 1, "ms": 1000, "MB": 1e-6}


class Checkout:
    """A process that runs jobs on the vadfast in `folder`, with its own .venv if it has one."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        own, folder = folder.absolute() / ".venv" / "bin" / "python", folder.resolve()
        command = [own if own.exists() else sys.executable, "-P", Path(__file__).with_name("job_worker.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | {"PYTHONPATH": str(folder)}
        self._process = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
        if not Path(found := self._answer()).resolve().is_relative_to(folder):
            raise RuntimeError(f"{folder} has no vadfast of its own; the one that was imported is {found}")

    def run(self, job: str, **arguments: Any) -> dict[str, float]:
        print(json.dumps([job, arguments], default=str), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError("a job failed, with the error above")
        return json.loads(line)


@dataclass
class Run:
    checkouts: dict[str, Checkout]  # "now", and perhaps "before"
    folder: Path  # for the jobs' inputs and results
    options: argparse.Namespace
    seed: int = 0  # of the hidden cells
    turns: int = 0
    lines: dict[str, list[list[float]]] = field(default_factory=dict)  # each run's figures, by label

    def in_turn(self) -> Iterator[tuple[str, Checkout]]:
        """Each goes first every other time, so that a drift in the machine's speed favours neither."""
        self.turns += 1
        return iter(list(self.checkouts.items())[:: 1 if self.turns % 2 else -1])

    def fill(self, truth: np.ndarray, partial: np.ndarray, **arguments: Any) -> dict[str, dict[str, float]]:
        """By checkout, the seconds of each job and the error."""
        np.save(source := self.folder / "partial.npy", partial)
        found, out = {}, self.folder / "filled.npy"
        for name, checkout in self.in_turn():
            found[name] = checkout.run("table", source=source, out=out, **arguments)
            found[name]["error"] = tables.score(np.load(out), truth, partial)
        return found

    def show(self, label: str, results: list[dict[str, dict[str, float]]], job: str, unit: str = "s") -> None:
        """A line of the table, with geometric means over the `results`."""

        def mean(name: str, key: str) -> float:
            values = [each.get(name, {}).get(key, np.nan) for each in results]
            return float(np.exp(np.log(np.where(np.greater(values, 0), values, np.nan)).mean()))

        before, now = (mean(name, job) * _UNITS[unit] for name in ("before", "now"))
        figures = [before, now, before / now, mean("before", "error"), mean("now", "error")]
        self.lines.setdefault(label := f"{label}, in {unit}", []).append(figures)
        print_line(label, figures)


def print_line(label: str, figures: list[float]) -> None:
    cells = map(str.format, ("{:.3g}", "{:.3g}", "{:.2f}x", "{:.4f}", "{:.4f}"), figures)
    print(f"| {label} | {' | '.join('' if 'nan' in each else each for each in cells)} |", flush=True)


def _real(run: Run, *sets: str) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for path in tables.find(run.options.data, run.options.tables or list(sets)):
        truth = tables.load(path, run.options.rows or tables.usual_rows(path))
        yield path.stem, truth, tables.hide(truth, seed=run.seed)


def ordinary(run: Run) -> None:
    results, against_mice = [], []
    for name, truth, partial in _real(run, "narrow", "wide"):
        results.append(run.fill(truth, partial, draws=True))
        run.show(f"{name}: fit and impute", results[-1:], "fill")
        if run.options.peers and mice.installed():
            against_mice.append(peers.DRAWS * peers.mice_cart(partial) / results[-1]["now"]["draws"])
    run.show("ordinary tables: fit and impute", results, "fill")
    run.show("ordinary tables: fit and 20 draws", results, "draws")
    if against_mice:
        ratios = f"{geometric_mean(against_mice):.0f}x (least {min(against_mice):.0f}x)"
        print(f"| ordinary tables: fit and 20 draws, over mice's CART | | | {ratios} | | |", flush=True)


def short(run: Run) -> None:
    results = []
    for name, truth, partial in _real(run, "short"):
        results.append(run.fill(truth, partial))
        run.show(f"{name}: fit and impute", results[-1:], "fill")
    run.show("short tables: fit and impute", results, "fill")


def very_wide(run: Run) -> None:
    random, columns = np.random.default_rng(0), run.options.rows or 5000
    signal = np.tanh(random.normal(size=(100, 8)) @ random.normal(size=(8, columns)) / 3)
    truth = signal + 0.3 * random.normal(size=signal.shape)
    run.show(
        f"100 x {columns:,}: fit and impute", [run.fill(truth, tables.hide(truth, seed=run.seed))], "fill"
    )


def large(run: Run) -> None:
    truth = multimodal(run.options.rows or 1_000_000, 32, 2, seed=0).astype(float)
    partial, path = tables.hide(truth, seed=run.seed), run.folder / "partial.parquet"
    pd.DataFrame(partial).add_prefix("x").to_parquet(path, use_dictionary=False)
    found = run.fill(truth, partial, parquet=path)
    run.show(f"{len(truth):,} x 32: fit and impute", [found], "fill")
    run.show(f"{len(truth):,} x 32: impute alone, Parquet to Parquet", [found], "file")


def draws(run: Run) -> None:
    truth = multimodal(run.options.rows or 1_000_000, 16, 2, seed=0).astype(float)
    np.save(source := run.folder / "partial.npy", tables.hide(truth, seed=run.seed))
    found = {name: checkout.run("draws", source=source) for name, checkout in run.in_turn()}
    run.show(f"{len(truth):,} x 16: 20 draws alone", [found], "draws")


def serving(run: Run) -> None:
    truth = pipelines.load(run.options.data / "flights.parquet")[: run.options.rows]
    shown, source, out = (
        pipelines.hide(truth, run.seed),
        run.folder / "in.parquet",
        run.folder / "out.parquet",
    )
    shown.to_parquet(source)
    models, errors, rounds = {name: run.folder / f"{name}.safetensors" for name in run.checkouts}, {}, []
    for name, checkout in run.in_turn():
        checkout.run("saved", source=source, model=models[name], out=out)
        errors[name] = {"error": pipelines.mean_error(pd.read_parquet(out), truth, shown)}
    for _ in range(_SERVING_ROUNDS):
        each = ((name, own.run("serving", source=source, model=models[name])) for name, own in run.in_turn())
        rounds.append(dict(each))
    run.show("flights: one row as a dict", rounds, "row", "ms")
    run.show("flights: 100 rows as a frame", rounds, "frame", "ms")
    run.show("flights: a new process that loads and fills a row", rounds, "start")
    run.show("flights: the memory of that process", rounds, "memory", "MB")
    whole = {
        name: own.run("whole", source=source, model=models[name]) | errors[name]
        for name, own in run.in_turn()
    }
    run.show("flights: all rows", [whole], "whole")
    if run.options.peers:
        fitted = boosting.fit_peer(shown, list(shown.columns[shown.isna().any()]))
        start = time.perf_counter()
        filled = boosting.fill_by_peer(fitted, shown)
        peer = {"whole": time.perf_counter() - start, "error": pipelines.mean_error(filled, truth, shown)}
        run.show("flights: all rows, with LightGBM as before", [whole | {"before": peer}], "whole")


def classifier(run: Run) -> None:
    """The error is the log loss of the last third of the rows."""
    results, source, out = [], run.folder / "labelled.npz", run.folder / "probabilities.npy"
    for path in tables.find(run.options.data, run.options.tables or ["letter", "magic", "spambase"]):
        data = np.load(path)
        rows = np.random.default_rng(0).permutation(len(data["X"]))[: run.options.rows or 6000]
        X, y, known = (
            tables.hide(data["X"][rows].astype(float), seed=run.seed),
            data["y"][rows],
            2 * len(rows) // 3,
        )
        np.savez(source, X=X[:known], y=y[:known], new=X[known:])
        results.append({})
        for name, checkout in run.in_turn():
            results[-1][name] = checkout.run("classifier", source=source, out=out)
            results[-1][name]["error"] = log_loss(y[known:], np.load(out), labels=np.unique(y[:known]))
    run.show("VADClassifier: fit and predict", results, "classifier")


def epoch(run: Run) -> None:
    np.save(
        source := run.folder / "partial.npy", make_table(SHAPES["narrow"], "cpu", run.options.rows).numpy()
    )
    arguments = {"source": source, "options": benchmark_options(SHAPES["narrow"]), "epochs": 100}
    results = [{name: each.run("epoch", **arguments) for name, each in run.in_turn()} for _ in range(2)]
    run.show("an epoch of the benchmark call", results, "epoch", "ms")


def rows(run: Run) -> None:
    if not run.options.peers:
        return

    def ours(partial: np.ndarray) -> dict[str, float]:
        np.save(source := run.folder / "partial.npy", partial)
        return run.checkouts["now"].run("table", source=source, out=run.folder / "filled.npy", draws=True)

    seconds = peers.against_rows(ours, run.options.rows or 1_000_000, run.options.patience)
    if run.options.plot:
        peers.plot(seconds, run.options.plot)


def main() -> None:
    parts = {
        part.__name__: part
        for part in (ordinary, short, very_wide, large, draws, serving, classifier, epoch, rows)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the real tables")
    parser.add_argument("--before", type=Path, help="a folder in which an earlier commit has been built")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--tables", nargs="+", help="in place of each part's own")
    parser.add_argument("--rows", type=int, help="in place of each part's own, or of its 5,000 columns")
    parser.add_argument("--runs", type=int, default=3, help="each hides other cells")
    parser.add_argument("--peers", action="store_true", help="also time LightGBM and mice in the first run")
    parser.add_argument("--patience", type=float, default=20, help="seconds; a slower peer gets no more rows")
    parser.add_argument("--plot", type=Path, help="of time against rows")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folders = {"now": Path(__file__).parents[1], "before": options.before}
        folder = Path(stack.enter_context(TemporaryDirectory()))
        run = Run({name: Checkout(each, stack) for name, each in folders.items() if each}, folder, options)
        print("| job | before | now | speed-up | error before | error now |\n" + "|---" * 6 + "|")
        for run.seed in range(options.runs):
            for name in options.parts:
                parts[name](run)
            options.peers = False
        for label, each in run.lines.items():
            print_line(f"**median:** {label}", [median(figures) for figures in zip(*each, strict=True)])


if __name__ == "__main__":
    main()
