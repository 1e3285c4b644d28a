"""Whether the draws' spread is honest: intervals for cells, and pooled intervals for a regression."""

import argparse
from pathlib import Path

import numpy as np

import vadfast

from .tables import hide, load

SLOPES = np.array([1.0, 0.5, -0.5, 0.25])


def interval_score(low: np.ndarray, high: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Of a central 90% interval (Gneiting and Raftery, 2007): its width plus 20 times any miss."""
    return high - low + 20 * (np.maximum(low - truth, 0) + np.maximum(truth - high, 0))


def cells(paths: list[Path]) -> None:
    print("| table | rows | 90% intervals cover | interval score over the column's own quantiles' |")
    print("|---" * 4 + "|")
    for path in paths:
        truth = load(path, 5000)
        partial, split = hide(truth), len(truth) * 3 // 4
        model = vadfast.fit(partial[:split], progress=False)
        plain = np.nanquantile(partial[:split], [0.05, 0.95], axis=0)
        for label, rows in (("training", slice(split)), ("unseen", slice(split, None))):
            low, high = np.quantile(model.draw(partial[rows], n=100), [0.05, 0.95], axis=0, method="weibull")
            hidden, true = np.isnan(partial[rows]), truth[rows]
            ours, theirs = (
                (interval_score(*ends, true) / truth.std(0))[hidden].mean() for ends in ((low, high), plain)
            )
            covered = ((low <= true) & (true <= high))[hidden].mean()
            print(f"| {path.stem} | {label} | {covered:.1%} | {ours / theirs:.2f} |", flush=True)


def regress(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Least squares of the last column on the others: the slopes and their variances."""
    design = np.column_stack([np.ones(len(table)), table[:, :-1]])
    coefficients, residual, *_ = np.linalg.lstsq(design, table[:, -1], rcond=None)
    variances = residual[0] / (len(table) - design.shape[1]) * np.diag(np.linalg.inv(design.T @ design))
    return coefficients[1:], variances[1:]


def regression(repetitions: int, mechanism: str) -> None:
    """500 rows of four predictors correlated 0.5. Three are 30% missing, by the fourth or by themselves."""
    found: dict[str, list[vadfast.Pooled]] = {"pooled draws": [], "complete rows": []}
    means = []
    for repetition in range(repetitions):
        random = np.random.default_rng(repetition)
        x = (random.standard_normal((500, 4)) + random.standard_normal((500, 1))) / np.sqrt(2)
        table = np.column_stack([x, x @ SLOPES + random.standard_normal(500)])
        drive = x[:, 3:] if mechanism == "mar" else x[:, :3]
        table[:, :3][random.random((500, 3)) < 1 / (1 + np.exp(1.02 - drive))] = np.nan
        draws = vadfast.fit(table, seed=repetition, progress=False).draw(table, n=20, seed=repetition)
        found["pooled draws"].append(vadfast.pool(*zip(*map(regress, draws), strict=True), df=495))
        complete = table[~np.isnan(table).any(axis=1)]
        found["complete rows"].append(
            vadfast.pool(*zip(*[regress(complete)] * 2, strict=True), df=len(complete) - 5)
        )
        means.append([np.mean(draws, axis=(0, 1))[:3].mean(), complete[:, :3].mean()])
    print(
        "| analysis | 95% intervals cover, by slope | mean width | bias of slopes | bias of the means |\n"
        + "|---" * 5
        + "|"
    )
    for (name, results), mean in zip(found.items(), np.mean(means, axis=0), strict=True):
        low, high, estimate = (
            np.array([getattr(each, field) for each in results]) for field in ("low", "high", "estimate")
        )
        covered = ", ".join(f"{share:.1%}" for share in ((low <= SLOPES) & (high >= SLOPES)).mean(0))
        bias = ", ".join(f"{each:+.3f}" for each in estimate.mean(0) - SLOPES)
        print(f"| {name} | {covered} | {(high - low).mean():.3f} | {bias} | {mean:+.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("cells").add_argument("files", nargs="+", type=Path, help=".npz files that hold X")
    study = commands.add_parser("regression")
    study.add_argument("--repetitions", type=int, default=200)
    study.add_argument("--mechanism", choices=["mar", "mnar"], default="mar")
    options = parser.parse_args()
    cells(options.files) if options.command == "cells" else regression(options.repetitions, options.mechanism)


if __name__ == "__main__":
    main()
