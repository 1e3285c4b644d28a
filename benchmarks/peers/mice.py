"""R's mice (van Buuren and Groothuis-Oudshoorn), run through Rscript."""

import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

METHODS = ("default", "norm", "cart")


@cache
def installed() -> bool:
    if shutil.which("Rscript") is None:
        return False
    check = ["Rscript", "-e", "library(mice); library(rpart)"]
    return subprocess.run(check, capture_output=True).returncode == 0


def mice(table: pd.DataFrame, seed: int = 0, n: int = 20, method: str = "default") -> list[pd.DataFrame]:
    """`n` completed tables, each after mice's five rounds. Columns that are not numbers are categories.

    "default" draws numbers by predictive mean matching, and "norm" by Bayesian linear regression. Both draw
    categories by logistic regression. "cart" uses a tree for every column.
    """
    return timed_mice(table, seed, n, method)[0]


def timed_mice(
    table: pd.DataFrame, seed: int = 0, n: int = 20, method: str = "default"
) -> tuple[list[pd.DataFrame], float]:
    """Also the CPU seconds that mice itself took."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    # R sees only numbers: the columns' names and the categories' labels stay here.
    columns = [_encode(column) for _, column in table.items()]
    cells = np.array([values for _, values, _ in columns])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kinds").write_text("".join(f"{kind}\n" for kind, _, _ in columns))
        cells.tofile(Path(folder, "partial"))
        command = ["Rscript", Path(__file__).with_suffix(".R"), folder, method, f"{n:d}", f"{seed:d}"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"mice failed: {result.stderr.strip()}")
        draws = np.fromfile(Path(folder, "completed")).reshape(n, *cells.shape)
        seconds = float(Path(folder, "seconds").read_text())
    if np.isnan(draws).any():
        raise RuntimeError(f"mice left gaps in {list(table.columns[np.isnan(draws).any(axis=(0, 2))])}")
    completed = [table.copy() for _ in draws]
    for place in np.flatnonzero(table.isna().any()):
        labels = columns[place][2]
        for copy, values in zip(completed, draws[:, place], strict=True):
            copy.isetitem(place, values if labels is None else labels.take(values.astype(int)))
    return completed, seconds


def _encode(column: pd.Series) -> tuple[str, np.ndarray, pd.Index | None]:
    """The column's kind, its values or codes with NaN in the gaps, and the codes' labels."""
    if pd.api.types.is_any_real_numeric_dtype(column.dtype):
        return "number", column.to_numpy(np.float64, na_value=np.nan), None
    codes, labels = column.factorize(sort=True)
    kind = "ordered" if getattr(column.dtype, "ordered", False) else "category"
    return kind, np.where(codes < 0, np.nan, codes), labels
