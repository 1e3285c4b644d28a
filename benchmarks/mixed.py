"""Error and time on CSV tables of numbers and categories, beside a chained forest with classifiers."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

import vadfast

from .tables import score

_ROUNDS = 5


def load(path: Path, most_rows: int | None = None) -> pd.DataFrame:
    """The distinct rows, shuffled, without identifiers and free text. The table keeps its own gaps."""
    table = pd.read_csv(path, skipinitialspace=True, keep_default_na=False, na_values=["", "NA", "?"])
    identifiers = [name for name in table if name.endswith(("ID", "Id"))]
    table = table.drop_duplicates(identifiers or None).drop(columns=identifiers)
    text = [name for name in categories(table) if table[name].nunique() > 100]
    return table.drop(columns=text).sample(frac=1, random_state=0)[:most_rows].reset_index(drop=True)


def categories(table: pd.DataFrame) -> list[str]:
    return list(table.select_dtypes(exclude="number"))


def hide(table: pd.DataFrame, rate: float = 0.2, seed: int = 0) -> pd.DataFrame:
    return table.mask(np.random.default_rng(seed).random(table.shape) < rate)


def errors(filled: pd.DataFrame, truth: pd.DataFrame, partial: pd.DataFrame) -> tuple[float, float]:
    """Over the hidden cells, averaged over columns: RMSE in standard deviations, and the error rate."""
    hidden, names = partial.isna() & truth.notna(), categories(truth)
    got, true = (each.drop(columns=names).to_numpy(float) for each in (filled, truth))
    gaps = np.where(hidden.drop(columns=names), np.nan, 0)
    rates = [(filled[name] != truth[name])[hidden[name]].mean() for name in names if hidden[name].any()]
    return score(got, true, gaps, np.nanstd(true, axis=0)), float(np.mean(rates))


def chained_forest(table: pd.DataFrame) -> pd.DataFrame:
    """Each column in turn from all the others, fewest gaps first. Its integers are left unrounded."""
    gaps, names = table.isna(), categories(table)
    filled = table.fillna(
        {name: table[name].mode()[0] if name in names else table[name].mean() for name in table}
    )

    def features(name: str) -> np.ndarray:
        return (pd.get_dummies(filled[name]) if name in names else filled[[name]]).to_numpy(np.float32)

    blocks = {name: features(name) for name in table}
    for name in list(gaps.sum()[gaps.any()].sort_values().index) * _ROUNDS:
        others, gap = np.hstack([block for other, block in blocks.items() if other != name]), gaps[name]
        kind = ExtraTreesClassifier if name in names else ExtraTreesRegressor
        forest = kind(100, max_features=0.33, n_jobs=torch.get_num_threads(), random_state=0)
        filled.loc[gap, name] = forest.fit(others[~gap], filled[name][~gap]).predict(others[gap])
        blocks[name] = features(name)
    return filled


def ours(table: pd.DataFrame) -> pd.DataFrame:
    return vadfast.fit(table, progress=False).impute(table)


METHODS: dict[str, Callable[[pd.DataFrame], pd.DataFrame]] = {
    "vadfast": ours,
    "chained forest": chained_forest,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--rows", type=int, help="the most rows used of a table")
    parser.add_argument("--seed", type=int, default=0, help="of the hidden cells")
    options = parser.parse_args()
    heads = [f"{name}: {what}" for name in METHODS for what in ("RMSE", "error rate", "seconds")]
    print(f"| table | {' | '.join(heads)} |\n" + "|---" * (len(heads) + 1) + "|")
    results = []

    def print_row(label: str, figures: np.ndarray) -> None:
        cells = (f"{rmse:.3f} | {rate:.3f} | {seconds:.1f}" for rmse, rate, seconds in figures)
        print(f"| {label} | {' | '.join(cells)} |", flush=True)

    for path in options.files:
        truth = load(path, options.rows)
        partial, row = hide(truth, seed=options.seed), []
        for method in METHODS.values():
            start = time.perf_counter()
            filled = method(partial)
            seconds = time.perf_counter() - start
            row.append((*errors(filled, truth, partial), seconds))
        results.append(np.array(row))
        print_row(f"{path.stem} {len(truth)} x {truth.shape[1]}", results[-1])
    print_row("mean", np.mean(results, axis=0))


if __name__ == "__main__":
    main()
