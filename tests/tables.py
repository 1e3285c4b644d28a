"""Small tables with a known structure."""

import numpy as np

QUICK = {"effort": "fast", "epochs": 40}
TINY = {"epochs": 2, "hidden": (8,), "effort": "fast"}


def correlated(rows=400, columns=6, seed=0, noise=0.1):
    """Two factors and a little noise, standardised."""
    loadings = np.random.default_rng(100).standard_normal((2, columns))
    loadings /= np.linalg.norm(loadings, axis=0)
    random = np.random.default_rng(seed)
    return random.standard_normal((rows, 2)) @ loadings + noise * random.standard_normal((rows, columns))


def hide(table, rate=0.25, seed=1):
    return np.where(np.random.default_rng(seed).random(table.shape) < rate, np.nan, table)


def rmse(filled, truth, partial):
    """Over the hidden cells. NaN if any is unfilled, which fails every `<`."""
    return np.sqrt(np.mean((np.asarray(filled) - truth)[np.isnan(partial)] ** 2))


def coverage(draws, truth, partial):
    """The share of hidden cells that lie in the central 90% of their draws."""
    low, high = np.quantile(draws, [0.05, 0.95], axis=0, method="weibull")
    return ((low <= truth) & (truth <= high))[np.isnan(partial)].mean()
