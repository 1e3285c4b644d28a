"""Large real tables with keys, and the error of a fill over that of each column's centre."""

from pathlib import Path

import numpy as np
import pandas as pd

_HIDDEN, _MOST_HIDDEN_CLASSES = 0.2, 200  # a key with more levels, such as a tail number, stays whole


def is_category(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype)


def error(filled: pd.Series, truth: pd.Series) -> float:
    """The share of wrong classes, or the RMSE, which a gap that is left makes NaN."""
    if is_category(truth):
        return float(np.mean(filled.to_numpy(object) != truth.to_numpy(object)))
    return float(np.sqrt(np.mean((filled.to_numpy(float) - truth.to_numpy(float)) ** 2)))


def centre(column: pd.Series) -> object:
    return column.value_counts().idxmax() if is_category(column) else column.mean()


def load(path: Path) -> pd.DataFrame:
    """Its distinct rows, shuffled. Text and columns of two values are categories, and the others floats."""
    if path.suffix == ".npz":
        table = pd.DataFrame(np.load(path)["X"]).add_prefix("x")
    elif path.suffix == ".csv":
        table = pd.read_csv(path, skipinitialspace=True, na_values="?")
    else:
        table = pd.read_parquet(path)
    counts, numbers = table.nunique(), table.select_dtypes("number").columns
    types = {name: float if name in numbers and counts[name] > 2 else "category" for name in table}
    table = table.astype(types)[counts.index[counts > 1]].drop_duplicates()
    return table.sample(frac=1, random_state=0, ignore_index=True)


def hide(table: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    may_lose = [
        not is_category(table[name]) or table[name].nunique() <= _MOST_HIDDEN_CLASSES for name in table
    ]
    return table.mask((np.random.default_rng(seed).random(table.shape) < _HIDDEN) & may_lose)


def errors(
    filled: pd.DataFrame, truth: pd.DataFrame, shown: pd.DataFrame, plain: dict[str, object]
) -> np.ndarray:
    """For each column of `plain` that has hidden cells, the error over that of filling in its one value."""
    ratios = []
    for name, value in plain.items():
        cells = truth[name][shown[name].isna()].dropna()
        if len(cells) and (baseline := error(pd.Series(value, cells.index), cells)):
            ratios.append(error(filled[name][cells.index], cells) / baseline)
    return np.array(ratios)


def mean_error(filled: pd.DataFrame, truth: pd.DataFrame, shown: pd.DataFrame) -> float:
    return float(errors(filled, truth, shown, {name: centre(shown[name]) for name in shown}).mean())
