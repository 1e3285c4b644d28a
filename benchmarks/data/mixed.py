"""Real CSV tables of numbers and categories, which have gaps of their own."""

from pathlib import Path

import numpy as np
import pandas as pd

from .tables import score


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
