"""D1, the Wald test that several pooled terms are all zero.

The statistic is that of Li, Raghunathan and Rubin (1991), and the small-sample degrees of freedom are those
of Reiter (2007), as in R's mice.
"""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.schema import listed
from .analyses import Analyses


@dataclass(frozen=True)
class WaldTest:
    """The result of `Pooled.test`.

    Attributes:
        statistic: The F statistic.
        df: Its degrees of freedom: the number of terms tested, then those of the denominator.
        p_value: The chance of so large a statistic if all the terms are zero.

    Examples:
        >>> import vadfast
        >>> vadfast.pool([[2.0], [2.0]], [[1.0], [1.0]]).test([0])
        WaldTest(statistic=4.0, df=(1, inf), p_value=0.0455...)
    """

    statistic: float
    df: tuple[int, float]
    p_value: float


def wald_test(analyses: Analyses, terms: Any, complete_df: float) -> WaldTest:
    from scipy.special import chdtrc, fdtrc  # SciPy is slow to import.

    places = _places(analyses, terms)
    m, k = len(analyses.estimates), len(places)
    q = analyses.estimates.reshape(m, -1)[:, places]  # [tables, terms]
    if analyses.covariance is not None:
        within = analyses.covariance[np.ix_(places, places)]
    elif k == 1:
        within = analyses.variances.reshape(m, -1)[:, places].mean(axis=0, keepdims=True)
    else:
        raise ValueError(
            "a joint test needs the terms' covariances; give pool a covariance matrix for each table, or "
            "statsmodels results"
        )
    # In units of their standard errors, so that the terms' scales do not affect the rank.
    scale = np.sqrt(np.where(within.diagonal() > 0, within.diagonal(), 1))
    q, within = q / scale, within / np.outer(scale, scale)
    if not (np.isfinite(within).all() and np.linalg.eigvalsh(within)[0] > 1e-12):
        raise ValueError(
            "the covariance of these terms is singular, as it is if one is fixed or there are too few "
            "clusters; test fewer terms"
        )
    between = np.atleast_2d(np.cov(q - q[0], rowvar=False))  # exactly 0 if the tables agree
    increase = float((1 + 1 / m) * np.trace(np.linalg.solve(within, between)) / k)  # in variance, relative
    mean = q.mean(axis=0)
    statistic = float(mean @ np.linalg.solve(within, mean) / (k * (1 + increase)))
    df = _denominator_df(k, m, increase, complete_df)
    p_value = fdtrc(k, df, statistic) if df < np.inf else chdtrc(k, k * statistic)
    return WaldTest(statistic, (k, df), float(p_value))


def _denominator_df(k: int, m: int, r: float, complete_df: float) -> float:
    """For k terms, m tables and a mean relative increase in variance of r."""
    t = k * (m - 1)
    observed = complete_df * (1 - 2 / (complete_df + 3))  # v (v + 1) / (v + 3), for infinite v too
    if r < 1e-100:
        return observed
    if t >= 4 and (a := r * t / (t - 2)) < observed / 4 - 1 < np.inf:
        # Reiter's expansion, which holds only where both of these are positive.
        c1, c2 = observed - 2 * (1 + a), observed - 4 * (1 + a)
        spread = c1 / (1 + a) ** 2 + (8 * c1 / c2 + 4) / (1 + a) + 4 / c1 + 16 * c1 / c2**2 + 8 / c2
        return 4 + c2 * (t - 4) / (t - 4 + a**2 * spread)
    large = 4 + (t - 4) * (1 + (1 - 2 / t) / r) ** 2 if t > 4 else t * (1 + 1 / k) * (1 + 1 / r) ** 2 / 2
    # Otherwise the two limits are combined as Barnard and Rubin combine them for one term.
    return 1 / (1 / large + (1 + r) / observed)


def _places(analyses: Analyses, terms: Any) -> list[int]:
    """Where the terms lie in a flattened estimate. A row of a matrix of estimates stands for all of it."""
    shape = analyses.estimates.shape[1:]
    labels: list[Any] = analyses.terms() if shape else [0]
    rows = [label[0] for label in labels] if len(shape) > 1 else labels
    one = isinstance(terms, str) or not np.iterable(terms) or (isinstance(terms, tuple) and terms in labels)
    places: list[int] = []
    for term in [terms] if one else terms:
        if isinstance(term, bool | np.bool_) or not isinstance(term, str | tuple | numbers.Number):
            raise TypeError(f"terms must be a list of names or positions, but it holds {term!r}")
        found = [place for place, names in enumerate(zip(labels, rows, strict=True)) if _is_in(term, names)]
        if not found:
            raise ValueError(f"there is no term {term!r}; the terms are {listed(labels, 30)}")
        places += found
    if not places or len(set(places)) < len(places):
        raise ValueError("terms must name at least one term, and none twice")
    return places


def _is_in(term: Any, names: tuple[Any, ...]) -> bool:
    """NumPy's integers would compare themselves with each part of a tuple."""
    return any(isinstance(term, tuple) == isinstance(name, tuple) and term == name for name in names)
