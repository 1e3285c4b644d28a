"""Real tables, ways to hide their cells, and the score of a filled one."""

from pathlib import Path

import numpy as np

from vadfast import masks

SETS = {
    "narrow": ["airfoil", "california", "concrete", "dry_bean", "letter", "magic", "spambase", "wine_white"],
    "wide": ["card", "gss_spending", "loanapp", "rand_hie", "caravan"],  # surveys
    "short": ["meat_spectra", "mfeat", "mosi", "tissue_genes"],  # few rows and hundreds of columns
}


def find(folder: Path, names: list[str]) -> list[Path]:
    """The files of these tables or sets of tables. With no names, every table in the folder."""
    paths = [folder / f"{table}.npz" for name in names for table in SETS.get(name, [name])]
    if absent := [path.name for path in paths if not path.is_file()]:
        raise FileNotFoundError(f"{folder} lacks {', '.join(absent)}")
    if not (paths := paths or sorted(folder.glob("*.npz"))):
        raise FileNotFoundError(f"there is no .npz file in {folder}")
    return paths


def usual_rows(path: Path) -> int:
    """The most rows used of a table, so that the slowest peers finish."""
    return 500 if path.stem in SETS["short"] else 2000 if path.stem in SETS["wide"] else 5000


def load(path: Path, most_rows: int | None) -> np.ndarray:
    """The complete, distinct rows of an .npz file's `X`, shuffled, without its constant columns."""
    table = np.load(path)["X"].astype(np.float64)
    table = np.unique(table[np.isfinite(table).all(axis=1)], axis=0)
    table = table[np.random.default_rng(0).permutation(len(table))[:most_rows]]
    return table[:, np.ptp(table, axis=0) > 0]


def hide(table: np.ndarray, mechanism: str = "mcar", rate: float = 0.3, seed: int = 0) -> np.ndarray:
    """NaN in about `rate` of the cells."""
    way = {"mcar": masks.at_random, "mar": masks.by_columns, "mnar": masks.by_value}[mechanism]
    return np.where(way(table, rate, seed=np.random.default_rng(seed)), table, np.nan)


def score(filled: np.ndarray, truth: np.ndarray, partial: np.ndarray, std: np.ndarray | None = None) -> float:
    """Each column's RMSE on its hidden cells, over its standard deviation, averaged over columns."""
    std = truth.std(axis=0) if std is None else std
    hidden = np.isnan(partial)
    columns = np.flatnonzero(hidden.any(axis=0) & (std > 0))
    return float(
        np.mean([np.sqrt(np.mean((filled - truth)[hidden[:, c], c] ** 2)) / std[c] for c in columns])
    )
