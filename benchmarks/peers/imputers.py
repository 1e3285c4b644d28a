"""vadfast and its peers, each as a function from a table with NaN to a filled one."""

from collections.abc import Callable

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer

import vadfast

from .linear import gaussian_em, soft_impute

Imputer = Callable[[np.ndarray], np.ndarray]
TREES, ROUNDS = 100, 5  # of a chained forest


def with_effort(effort: str) -> Imputer:
    return lambda table: vadfast.fit(table, effort=effort, progress=False).impute(table)


def neighbours(table: np.ndarray) -> np.ndarray:
    # Distances need columns of one scale.
    std = np.nanstd(table, axis=0)
    std[std == 0] = 1
    return KNNImputer(n_neighbors=10, weights="distance").fit_transform(table / std) * std


def chained_forest(table: np.ndarray) -> np.ndarray:
    forest = ExtraTreesRegressor(TREES, max_features=0.33, random_state=0)
    return IterativeImputer(forest, max_iter=ROUNDS, random_state=0).fit_transform(table)


PEERS: dict[str, Imputer] = {
    "column means": lambda table: SimpleImputer().fit_transform(table),
    "neighbours": neighbours,
    "chained ridge": lambda table: IterativeImputer(random_state=0).fit_transform(table),
    "chained forest": chained_forest,
    "Gaussian EM": gaussian_em,
    "SoftImpute": soft_impute,
}
