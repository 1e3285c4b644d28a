"""Times whole default jobs beside an earlier commit, and beside the peers."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from vadfast.experiments.synthetic import multimodal

from . import mice, peers, tables
from .shapes import SHAPES, benchmark_options, make_table

_SERVING_ROUNDS = 7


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
    turns: int = 0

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


def show(label: str, results: list[dict[str, dict[str, float]]], job: str, unit: str = "s") -> None:
    """A line of the table, with geometric means over the `results`."""

    def mean(name: str, key: str) -> float:
        values = [each.get(name, {}).get(key, np.nan) for each in results]
        return float(np.exp(np.log(np.where(np.greater(values, 0), values, np.nan)).mean()))

    before, now = (mean(name, job) * (1000 if unit == "ms" else 1) for name in ("before", "now"))
    cells = [f"{before:.3g} {unit}", f"{now:.3g} {unit}", f"{before / now:.2f}x"]
    cells += [f"{mean(name, 'error'):.4f}" for name in ("before", "now")]
    print(f"| {label} | {' | '.join('' if 'nan' in each else each for each in cells)} |", flush=True)


def _real(run: Run, *sets: str) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for path in tables.find(run.options.data, run.options.tables or list(sets)):
        truth = tables.load(path, run.options.rows or tables.usual_rows(path))
        yield path.stem, truth, tables.hide(truth)


def ordinary(run: Run) -> None:
    results, against_mice = [], []
    for name, truth, partial in _real(run, "narrow", "wide"):
        results.append(run.fill(truth, partial, draws=True))
        show(f"{name}: fit and impute", results[-1:], "fill")
        if mice.installed():
            against_mice.append(peers.DRAWS * peers.mice_cart(partial) / results[-1]["now"]["draws"])
    show("ordinary tables: fit and impute", results, "fill")
    show("ordinary tables: fit and 20 draws", results, "draws")
    if against_mice:
        ratios = f"{geometric_mean(against_mice):.0f}x (least {min(against_mice):.0f}x)"
        print(f"| ordinary tables: fit and 20 draws, over mice's CART | | | {ratios} | | |", flush=True)


def short(run: Run) -> None:
    results = []
    for name, truth, partial in _real(run, "short"):
        results.append(run.fill(truth, partial))
        show(f"{name}: fit and impute", results[-1:], "fill")
    show("short tables: fit and impute", results, "fill")


def very_wide(run: Run) -> None:
    random, columns = np.random.default_rng(0), run.options.rows or 5000
    signal = np.tanh(random.normal(size=(100, 8)) @ random.normal(size=(8, columns)) / 3)
    truth = signal + 0.3 * random.normal(size=signal.shape)
    show(f"100 x {columns:,}: fit and impute", [run.fill(truth, tables.hide(truth))], "fill")


def large(run: Run) -> None:
    truth = multimodal(run.options.rows or 1_000_000, 32, 2, seed=0).astype(float)
    partial, path = tables.hide(truth), run.folder / "partial.parquet"
    pd.DataFrame(partial).add_prefix("x").to_parquet(path, use_dictionary=False)
    found = run.fill(truth, partial, parquet=path)
    show(f"{len(truth):,} x 32: fit and impute", [found], "fill")
    show(f"{len(truth):,} x 32: impute alone, Parquet to Parquet", [found], "file")


def row(run: Run) -> None:
    frame = pd.read_csv(run.options.data / "adult.csv", nrows=run.options.rows or 3000)
    frame, path = frame.drop(columns="fnlwgt", errors="ignore"), run.folder / "frame.parquet"
    frame.mask(np.random.default_rng(0).random(frame.shape) < 0.3).to_parquet(path)
    frames, dicts = [], []
    for _ in range(_SERVING_ROUNDS):
        frames.append({name: checkout.run("row", source=path) for name, checkout in run.in_turn()})
        dicts.append(frames[-1] | {"now": run.checkouts["now"].run("row", source=path, as_dict=True)})
    show("one row of a mixed frame", frames, "row", "ms")
    show("that row as a dict, beside the frame before", dicts, "row", "ms")


def classifier(run: Run) -> None:
    """The error is the log loss of the last third of the rows."""
    results, source, out = [], run.folder / "labelled.npz", run.folder / "probabilities.npy"
    for path in tables.find(run.options.data, run.options.tables or ["letter", "magic", "spambase"]):
        data = np.load(path)
        rows = np.random.default_rng(0).permutation(len(data["X"]))[: run.options.rows or 6000]
        X, y, known = tables.hide(data["X"][rows].astype(float)), data["y"][rows], 2 * len(rows) // 3
        np.savez(source, X=X[:known], y=y[:known], new=X[known:])
        results.append({})
        for name, checkout in run.in_turn():
            results[-1][name] = checkout.run("classifier", source=source, out=out)
            results[-1][name]["error"] = log_loss(y[known:], np.load(out), labels=np.unique(y[:known]))
    show("VADClassifier: fit and predict", results, "classifier")


def epoch(run: Run) -> None:
    np.save(
        source := run.folder / "partial.npy", make_table(SHAPES["narrow"], "cpu", run.options.rows).numpy()
    )
    arguments = {"source": source, "options": benchmark_options(SHAPES["narrow"]), "epochs": 100}
    results = [{name: each.run("epoch", **arguments) for name, each in run.in_turn()} for _ in range(2)]
    show("an epoch of the benchmark call", results, "epoch", "ms")


def rows(run: Run) -> None:
    def ours(partial: np.ndarray) -> dict[str, float]:
        np.save(source := run.folder / "partial.npy", partial)
        return run.checkouts["now"].run("table", source=source, out=run.folder / "filled.npy", draws=True)

    seconds = peers.against_rows(ours, run.options.rows or 1_000_000, run.options.patience)
    if run.options.plot:
        peers.plot(seconds, run.options.plot)


def main() -> None:
    parts = {
        part.__name__: part for part in (ordinary, short, very_wide, large, row, classifier, epoch, rows)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the real tables")
    parser.add_argument("--before", type=Path, help="a folder in which an earlier commit has been built")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--tables", nargs="+", help="in place of each part's own")
    parser.add_argument("--rows", type=int, help="in place of each part's own, or of its 5,000 columns")
    parser.add_argument("--patience", type=float, default=20, help="seconds; a slower peer gets no more rows")
    parser.add_argument("--plot", type=Path, help="of time against rows")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folders = {"now": Path(__file__).parents[1], "before": options.before}
        folder = Path(stack.enter_context(TemporaryDirectory()))
        run = Run({name: Checkout(each, stack) for name, each in folders.items() if each}, folder, options)
        print("| job | before | now | speed-up | error before | error now |\n" + "|---" * 6 + "|")
        for name in options.parts:
            parts[name](run)


if __name__ == "__main__":
    main()
