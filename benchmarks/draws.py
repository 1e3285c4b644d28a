"""Whether draws look like the truth on real tables: their intervals' coverage, and the energy distance."""

import argparse
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from .samplers import SAMPLERS, Sampler, available
from .tables import find, hide, load, usual_rows


def continuous(truth: np.ndarray) -> np.ndarray:
    """The columns in which no value fills over a tenth of the rows.

    Whole columns are chosen, since choosing cells by their own true values would bias the coverage.
    """
    return np.array([np.unique(column, return_counts=True)[1].max() for column in truth.T]) <= len(truth) / 10


def covered(draws: np.ndarray, truth: np.ndarray, split_ties: bool = True) -> np.ndarray:
    """For each cell, whether the central 90% of its draws holds the truth.

    With 20k - 1 draws, the ends are the kth from each side (numpy's "weibull" quantiles). If the draws are
    right, the truth has each of 20k ranks equally often, and exactly 90% of the ranks are inside. A truth
    that ties with draws could have several ranks: it counts by the share of them that are inside, or in full
    without `split_ties`, which puts the coverage of discrete columns above 90%.
    """
    tail, rest = divmod(len(draws) + 1, 20)
    if rest:
        raise ValueError(f"the draws must number one less than a multiple of 20, not {len(draws)}")
    first, last = (draws < truth).sum(axis=0), (draws <= truth).sum(axis=0)
    inside = (np.minimum(last, len(draws) - tail) - np.maximum(first, tail) + 1).clip(0)
    return inside / (last - first + 1) if split_ties else inside > 0


def energy_distance(completed: np.ndarray, truth: np.ndarray) -> float:
    """Between the two sets of rows, in the true columns' standard deviations (Székely and Rizzo).

    The means include each row's distance to itself, so the result is 0 for equal tables and never negative.
    """
    x, y = completed / truth.std(axis=0), truth / truth.std(axis=0)
    return float(2 * cdist(x, y).mean() - cdist(x, x).mean() - cdist(y, y).mean())


def draw(imputer: Sampler, partial: np.ndarray, seed: int, n: int) -> np.ndarray:
    return np.stack([table.to_numpy(float) for table in imputer(pd.DataFrame(partial), seed, n)])


def coverage(paths: list[Path], imputers: dict[str, Sampler], cuts: list[int], n: int, seed: int) -> None:
    """30% of the cells are hidden. A cut of 0 rows is the table's usual one."""
    heads = ["table", "imputer", "continuous columns", "their cells covered", "all cells"]
    heads += ["all cells, ties counted as covered", "seconds"]
    print(f"| {' | '.join(heads)} |\n" + "|---" * len(heads) + "|")
    for rows in cuts:
        for path in paths:
            truth = load(path, rows or usual_rows(path))
            partial, chosen = hide(truth, seed=seed), continuous(truth)
            hidden = np.isnan(partial)
            for name, imputer in imputers.items():
                start = time.perf_counter()
                draws = draw(imputer, partial, seed, n)
                seconds = time.perf_counter() - start
                split, closed = covered(draws, truth), covered(draws, truth, split_ties=False)
                groups = split[hidden & chosen], split[hidden], closed[hidden]
                shares = " | ".join(f"{each.mean():.1%}" if each.size else "none" for each in groups)
                label = f"{path.stem} {len(truth)} x {truth.shape[1]}"
                print(f"| {label} | {name} | {chosen.sum()} | {shares} | {seconds:.1f} |", flush=True)


def energy(paths: list[Path], imputers: dict[str, Sampler], rows: int, n: int, seed: int) -> None:
    """20% of the cells are hidden. Each of the `n` completed tables is scored alone, and the mean shown."""
    first, *others = imputers
    heads = ["table", *imputers, *(f"{first} over {other}" for other in others)]
    print(f"| {' | '.join(heads)} |\n" + "|---" * len(heads) + "|")
    results = []

    def print_row(label: str, runs: list[tuple[float, ...]]) -> None:
        cells = [f"{distance:.5f} ({seconds:.1f} s)" for distance, seconds in runs]
        cells += [f"{runs[0][0] / distance:.3f}" for distance, _ in runs[1:]]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)

    for path in paths:
        truth = load(path, rows)
        partial, runs = hide(truth, rate=0.2, seed=seed), []
        for imputer in imputers.values():
            start = time.perf_counter()
            draws = draw(imputer, partial, seed, n)
            seconds = time.perf_counter() - start
            runs.append((np.mean([energy_distance(each, truth) for each in draws]), seconds))
        results.append(runs)
        print_row(f"{path.stem} {len(truth)} x {truth.shape[1]}", runs)
    print_row("geometric mean", [tuple(map(geometric_mean, runs)) for runs in np.moveaxis(results, 0, -1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    cover, distance = commands.add_parser("coverage"), commands.add_parser("energy")
    for command, imputers in ((cover, ["vadfast"]), (distance, ["vadfast", "mice-cart"])):
        command.add_argument("folder", type=Path, help="of .npz files that hold X")
        command.add_argument("tables", nargs="*", default=["narrow", "wide"], help="tables, or sets of them")
        command.add_argument("--imputers", nargs="+", choices=SAMPLERS, default=imputers)
        command.add_argument("--seed", type=int, default=0, help="of the hidden cells and the imputers")
    cover.add_argument("--rows", type=int, nargs="+", default=[0, 300], help="0 is the table's usual cut")
    cover.add_argument("--draws", type=int, choices=range(19, 200, 20), default=99)
    distance.add_argument("--rows", type=int, default=2000)
    distance.add_argument("--draws", type=int, default=1, help="more make the figures less noisy")
    options = parser.parse_args()
    try:
        paths = find(options.folder, options.tables)
    except FileNotFoundError as error:
        parser.error(str(error))
    if chosen := available(options.imputers):
        measure = coverage if options.command == "coverage" else energy
        measure(paths, chosen, options.rows, options.draws, options.seed)


if __name__ == "__main__":
    main()
