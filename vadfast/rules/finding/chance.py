"""How many rows would break a rule, if its columns were only smoothly associated.

No observed row breaks it, which then had a chance of about exp(-that many). The smooth model is a Gaussian
copula, which keeps each column's own distribution. Rows that are like their neighbours count for less.
"""

import functools
import math

import numpy as np

from ...data.values.normal import ndtr, ndtri
from ..operations import Array

# Nominally, the chance that a table gets a rule of one form by luck. A rule must be surprising under several
# models, so in simulations it is under 1% for all the forms together.
_FALSE_RULES = 0.03
_LATENT = np.linspace(-4, 4, 129)
_CORRELATIONS = np.sin(np.linspace(0, np.pi / 2, 33)[:-1])  # closer together near 1


def least_evidence(candidates: int) -> float:
    """The number of rows that must be expected to break a rule, by Bonferroni's bound."""
    return math.log(max(candidates, 1) / _FALSE_RULES)


def design_effect(autocorrelation: float) -> float:
    """How many rows are worth one independent row, where each is like its neighbour, as in a panel."""
    autocorrelation = min(max(autocorrelation, 0), 1 - 1e-9)
    return (1 + autocorrelation) / (1 - autocorrelation)


def autocorrelation(residuals: Array, neighbours: Array) -> float:
    """Of `residuals` [rows, ...] between `neighbours` [2, pairs], less its standard error."""
    before, after = residuals[neighbours]
    scale = math.sqrt((before**2).sum() * (after**2).sum())
    return max(float((before * after).sum()) / scale - len(before) ** -0.5, 0) if scale else 0


def neighbours_among(rows: Array, sequence: Array) -> Array:
    """[2, pairs] by their places in `rows`. `sequence` has every row's place in some order of the table."""
    order = sequence[rows].argsort(kind="stable")
    return np.stack([order[:-1], order[1:]])


def normal_scores(cells: Array) -> Array:
    """Tied cells share the mean of their scores."""
    _, which, counts = np.unique(cells, return_inverse=True, return_counts=True)
    edges = ndtri(np.append(0, counts.cumsum()) / len(cells))
    return (-np.diff(np.exp(-(edges**2) / 2)) / math.sqrt(2 * math.pi) * len(cells) / counts)[which]


def latent_correlation(a: Array, b: Array) -> float:
    """That of two normals whose scores, once tied as these are, would have the correlation of these."""
    seen = float(a @ b / math.sqrt((a @ a) * (b @ b) + 1e-300))
    weights, joint = _bivariate_normals()
    places = (ndtr(_LATENT) * len(a)).astype(int)
    g, h = (each - weights @ each for each in (np.sort(a)[places], np.sort(b * np.sign(seen))[places]))
    correlations = joint @ h @ g / math.sqrt((weights @ g**2) * (weights @ h**2) + 1e-300)
    return math.copysign(max(abs(seen), np.interp(abs(seen), correlations, _CORRELATIONS)), seen)


def chance_below(share: Array, latent: Array, correlation: float) -> Array:
    """That a cell is among the lowest `share` of its column, given the other column's latent normal."""
    return ndtr((ndtri(share) - correlation * latent) / math.sqrt(max(1 - correlation**2, 1e-12)))


def normal_tail(cells: Array, edge: float) -> float:
    """The cells that a normal with their mean and std would have below `edge`."""
    return len(cells) * math.erfc((cells.mean() - edge) / (cells.std() + 1e-300) / math.sqrt(2)) / 2


@functools.cache
def _bivariate_normals() -> tuple[Array, Array]:
    """On the grid: the weights of one, and [correlations, grid, grid] those of a pair."""
    weights = np.exp(-(_LATENT**2) / 2)
    rho = _CORRELATIONS[:, None, None]
    given = np.exp(-((_LATENT - rho * _LATENT[:, None]) ** 2) / (2 * (1 - rho**2)))
    weights /= weights.sum()
    return weights, weights[:, None] * given / given.sum(2, keepdims=True)
