"""Real tables of numbers, ways to hide their cells, and the score of a filled one."""

from pathlib import Path

import numpy as np

from vadfast import masks

NARROW = ("airfoil", "california", "concrete", "dry_bean", "letter", "magic", "spambase", "wine_white")
WIDE = ("card", "gss_spending", "loanapp", "rand_hie", "caravan")  # surveys
SHORT = ("meat_spectra", "mfeat", "mosi", "tissue_genes")  # few rows and hundreds of columns


def load(data: Path, name: str, most_rows: int | None = None) -> np.ndarray:
    """The complete, distinct rows of an .npz file's `X`, shuffled, without its constant columns.

    By default it is cut so that the slowest peers finish.
    """
    usual_rows = 500 if name in SHORT else 2000 if name in WIDE else 5000
    table = np.load(data / f"{name}.npz")["X"].astype(np.float64)
    table = np.unique(table[np.isfinite(table).all(axis=1)], axis=0)
    table = table[np.random.default_rng(0).permutation(len(table))[: most_rows or usual_rows]]
    return table[:, np.ptp(table, axis=0) > 0]


def hide(table: np.ndarray, rate: float = 0.3, seed: int = 0) -> np.ndarray:
    """NaN in about `rate` of the cells, completely at random."""
    return np.where(masks.at_random(table, rate, seed=np.random.default_rng(seed)), table, np.nan)


def score(filled: np.ndarray, truth: np.ndarray, partial: np.ndarray, std: np.ndarray | None = None) -> float:
    """Each column's RMSE on its hidden cells, over its standard deviation, averaged over columns."""
    std = truth.std(axis=0) if std is None else std
    hidden = np.isnan(partial)
    columns = np.flatnonzero(hidden.any(axis=0) & (std > 0))
    return float(
        np.mean([np.sqrt(np.mean((filled - truth)[hidden[:, c], c] ** 2)) / std[c] for c in columns])
    )
