"""Whole default jobs on the wall clock. As a command, it sets them beside those of an earlier commit."""

import argparse
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from vadfast.experiments.synthetic import multimodal

from ..data import keyed, tables
from ..harness.results import Record
from .checkouts import Checkouts, started

ROWS = (1000, 10_000, 100_000, 1_000_000)
_SERVING_ROUNDS = 5

Figures = dict[str, dict[str, float]]  # by checkout, and then by name


def geometric_means(runs: list[Figures]) -> Figures:
    return {
        name: {key: geometric_mean(run[name][key] for run in runs) for key in own}
        for name, own in runs[0].items()
    }


def fill(
    checkouts: Checkouts, truth: np.ndarray, seed: int, draws: bool = False, file: bool = False
) -> Figures:
    shown, source, out = (
        tables.hide(truth, seed=seed),
        checkouts.folder / "in.npy",
        checkouts.folder / "out.npy",
    )
    np.save(source, shown)
    parquet = source.with_suffix(".parquet") if file else None
    if parquet:
        pd.DataFrame(shown).add_prefix("x").to_parquet(parquet, use_dictionary=False)
    found = {}
    for name, checkout in checkouts.in_turn():
        found[name] = checkout.run("table", source=source, out=out, draws=draws, parquet=parquet)
        found[name]["error"] = tables.score(np.load(out), truth, shown)
    return found


def real(names: tuple[str, ...], checkouts: Checkouts, data: Path, seed: int) -> Figures:
    return geometric_means([fill(checkouts, tables.load(data, name), seed, draws=True) for name in names])


def synthetic(rows: int, checkouts: Checkouts, _: Path, seed: int) -> Figures:
    return fill(checkouts, multimodal(rows, 16, 2, seed=0).astype(float), seed, draws=True)


def parquet(checkouts: Checkouts, _: Path, seed: int) -> Figures:
    return fill(checkouts, multimodal(1_000_000, 32, 2, seed=0).astype(float), seed, file=True)


def serving(checkouts: Checkouts, data: Path, seed: int) -> Figures:
    truth, folder = keyed.load(data / "flights.parquet"), checkouts.folder
    shown, source, out = keyed.hide(truth, seed), folder / "in.parquet", folder / "out.parquet"
    shown.to_parquet(source)
    errors = {}
    for name, checkout in checkouts.in_turn():
        checkout.run("saved", source=source, model=folder / name, out=out)
        errors[name] = {"error": keyed.mean_error(pd.read_parquet(out), truth, shown)}

    def in_turn(job: str) -> Figures:
        return {name: each.run(job, source=source, model=folder / name) for name, each in checkouts.in_turn()}

    few, whole = geometric_means([in_turn("serving") for _ in range(_SERVING_ROUNDS)]), in_turn("whole")
    return {name: few[name] | whole[name] | errors[name] for name in errors}


def classifier(checkouts: Checkouts, data: Path, seed: int) -> Figures:
    """The error is the log loss of the last third of the rows."""
    results, source, out = [], checkouts.folder / "labelled.npz", checkouts.folder / "probabilities.npy"
    for table in ("letter", "magic", "spambase"):
        arrays = np.load(data / f"{table}.npz")
        rows = np.random.default_rng(0).permutation(len(arrays["X"]))[:6000]
        X, y, known = (
            tables.hide(arrays["X"][rows].astype(float), seed=seed),
            arrays["y"][rows],
            2 * len(rows) // 3,
        )
        np.savez(source, X=X[:known], y=y[:known], new=X[known:])
        results.append({})
        for name, checkout in checkouts.in_turn():
            results[-1][name] = checkout.run("classifier", source=source, out=out)
            results[-1][name]["error"] = log_loss(y[known:], np.load(out), labels=np.unique(y[:known]))
    return geometric_means(results)


JOBS = {
    "ordinary": partial(real, tables.NARROW + tables.WIDE),
    "short": partial(real, tables.SHORT),
    **{f"{rows}-rows": partial(synthetic, rows) for rows in ROWS},
    **{each.__name__: each for each in (parquet, serving, classifier)},
}


def job(name: str, data: Path) -> Record:
    with started() as checkouts:
        return JOBS[name](checkouts, data, 0)["now"]


def compared(runs: list[Figures]) -> pd.DataFrame:
    """Each figure's medians over the runs. A ratio above 1 is a gain."""
    frames = (pd.DataFrame(run).assign(ratio=lambda each: each["before"] / each["now"]) for run in runs)
    return pd.concat(frames).groupby(level=0, sort=False).median()[["before", "now", "ratio"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the real tables")
    parser.add_argument("--before", type=Path, required=True, help="a checkout in which `make build` has run")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--runs", type=int, default=3, help="each hides other cells")
    options = parser.parse_args()
    with started(options.before) as checkouts:
        for name in options.jobs:
            runs = [JOBS[name](checkouts, options.data, seed) for seed in range(options.runs)]
            print(f"{name}\n{compared(runs).to_string(float_format='{:.3g}'.format)}\n", flush=True)


if __name__ == "__main__":
    main()
