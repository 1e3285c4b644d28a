"""Runs `vadfast reproduce`, and takes its records and its pictures."""

import contextlib
import io
import shutil
from pathlib import Path

import pandas as pd

from vadfast import experiments
from vadfast.experiments.job import Job

from ..harness.results import ROOT, Record, work_folder

# These show models' outputs, so they cannot be drawn again from the file of results.
_PICTURES = {
    "supervised": ("supervised.png", "prediction.png"),
    "mnist": ("mnist-digits.png", "reproduction-digits.png"),
    "variance": ("variance-samples.png", "reproduction-samples.png"),
}
_FIELDS = (
    "data",
    "model",
    "train_ratio",
    "test_ratio",
    "std",
    "full",
    "missing",
    "partial",
    "threshold",
    "distance",
)


def reproduce(name: str, data: Path) -> pd.DataFrame:
    folder = work_folder() / "reproduction"
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        experiments.run(name, Job(folder, data))
    if name in _PICTURES:
        shutil.copy(folder / _PICTURES[name][0], ROOT / "docs" / "images" / _PICTURES[name][1])
    return pd.read_csv(folder / f"{name}.csv")


def paper(names: str, data: Path) -> Record:
    """Experiments that share their models are one case. A score is left out if its model diverged."""
    tables = {name: reproduce(name, data).filter(_FIELDS) for name in names.split()}
    return {name: [run.dropna().to_dict() for _, run in runs.iterrows()] for name, runs in tables.items()}
