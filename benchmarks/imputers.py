"""vadfast and its peers, each as a function from a table with NaN to a filled one."""

import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer

import vadfast

from .linear import gaussian_em, soft_impute

Imputer = Callable[[np.ndarray], np.ndarray]


def with_effort(effort: str) -> Imputer:
    return lambda table: vadfast.fit(table, effort=effort, progress=False).impute(table)


def neighbours(table: np.ndarray) -> np.ndarray:
    # Distances need columns of one scale.
    std = np.nanstd(table, axis=0)
    std[std == 0] = 1
    return KNNImputer(n_neighbors=10, weights="distance").fit_transform(table / std) * std


def forest_imputer(threads: int) -> IterativeImputer:
    forest = ExtraTreesRegressor(100, max_features=0.33, n_jobs=threads, random_state=0)
    return IterativeImputer(forest, max_iter=5, random_state=0)


def forgetful_forest(table: np.ndarray, threads: int) -> np.ndarray:
    """The chained forest's rounds without keeping its trees, which outgrow memory on a large table."""
    gaps, imputer = np.isnan(table), forest_imputer(threads)
    filled = np.where(gaps, np.nanmean(table, axis=0), table)
    for _ in range(imputer.max_iter):
        for column in np.argsort(gaps.sum(axis=0), kind="stable"):
            others, hidden = np.delete(filled, column, axis=1), gaps[:, column]
            forest = imputer.estimator.fit(others[~hidden], filled[~hidden, column])
            filled[hidden, column] = forest.predict(others[hidden])
    return filled


PEERS: dict[str, Imputer] = {
    "column means": lambda table: SimpleImputer().fit_transform(table),
    "neighbours": neighbours,
    "chained ridge": lambda table: IterativeImputer(random_state=0).fit_transform(table),
    "chained forest": lambda table: forest_imputer(torch.get_num_threads()).fit_transform(table),
    "Gaussian EM": gaussian_em,
    "SoftImpute": soft_impute,
}


def timed(imputer: Imputer, table: np.ndarray) -> tuple[np.ndarray, float]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        start = time.perf_counter()
        return imputer(table), time.perf_counter() - start
