"""A table's columns as plain predictors, for the small regressions that come before the model."""

import numpy as np

from ..schema import Schema
from .normal import ndtri

_MOST_CLASSES = 16


def rank_scores(cells: np.ndarray) -> np.ndarray:
    """The normal scores of their mean ranks, standardised, with 0 in the gaps."""
    scores, seen = np.zeros(len(cells)), ~np.isnan(cells)
    _, which, counts = np.unique(cells[seen], return_inverse=True, return_counts=True)
    if len(counts) > 1:
        own = ndtri((counts.cumsum() - counts / 2) / counts.sum())[which]
        scores[seen] = (own - own.mean()) / own.std()
    return scores


def as_predictors(rows: np.ndarray, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """[rows, predictors] and each one's column. A category has one for each of its commonest classes."""
    parts, owners = list[np.ndarray](), []
    for index, cells in enumerate(rows.T):
        own = [] if index in schema.keys else [cells]
        if index >= len(schema.numeric):
            common = (-np.bincount(cells[~np.isnan(cells)].astype(int))).argsort(kind="stable")[
                :_MOST_CLASSES
            ]
            own = [(cells == code) + 0 * cells for code in common]
        parts += map(rank_scores, own)
        owners += [index] * len(own)
    return np.array(parts).reshape(len(parts), len(rows)).T, np.array(owners, int)
