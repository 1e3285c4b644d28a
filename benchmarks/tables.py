"""Real tables, ways to hide their cells, and the score of a filled one."""

from pathlib import Path

import numpy as np


def load(path: Path, most_rows: int | None) -> np.ndarray:
    """The complete, distinct rows of an .npz file's `X`, shuffled, without its constant columns."""
    table = np.load(path)["X"].astype(np.float64)
    table = np.unique(table[np.isfinite(table).all(axis=1)], axis=0)
    table = table[np.random.default_rng(0).permutation(len(table))[:most_rows]]
    return table[:, np.ptp(table, axis=0) > 0]


def hide(table: np.ndarray, mechanism: str = "mcar", rate: float = 0.3, seed: int = 0) -> np.ndarray:
    """NaN in about `rate` of the cells.

    "mcar" is blind chance. Under "mar", a third of the columns stay whole, and the chance in the others
    rises with a random mix of them. Under "mnar", it rises with the cell's own value.
    """
    random = np.random.default_rng(seed)
    chance = np.full(table.shape, rate)
    if mechanism != "mcar":
        whole = random.permutation(table.shape[1])[: max(1, table.shape[1] // 3)]
        drive = table
        if mechanism == "mar":
            drive = (table / table.std(axis=0))[:, whole] @ random.standard_normal(
                (len(whole), table.shape[1])
            )
        chance = 2 * rate * (drive.argsort(axis=0).argsort(axis=0) + 0.5) / len(table)
        chance[:, whole] *= mechanism != "mar"
    return np.where(random.random(table.shape) < chance, np.nan, table)


def score(filled: np.ndarray, truth: np.ndarray, partial: np.ndarray, std: np.ndarray | None = None) -> float:
    """Each column's RMSE on its hidden cells, over its standard deviation, averaged over columns."""
    std = truth.std(axis=0) if std is None else std
    hidden = np.isnan(partial)
    columns = np.flatnonzero(hidden.any(axis=0) & (std > 0))
    return float(
        np.mean([np.sqrt(np.mean((filled - truth)[hidden[:, c], c] ** 2)) / std[c] for c in columns])
    )
