"""Rubin's rules: one estimate and interval from the analyses of several imputed tables."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Pooled:
    """The result of `pool`.

    Each field has the shape of one table's estimate, and also its labels if that is a pandas Series.

    Attributes:
        estimate: The mean of the tables' estimates.
        std_error: Its standard error, from the variance both within and between the tables.
        df: The degrees of freedom of its t distribution, by Barnard and Rubin's formula.
        low: The lower end of the confidence interval.
        high: The upper end of the confidence interval.
        fmi: The fraction of missing information, which is roughly the share of the variance that is due to
            the gaps.

    Examples:
        >>> import vadfast
        >>> pooled = vadfast.pool([1.0, 2.0, 3.0], [0.5, 1.0, 1.5])
        >>> print(f"{pooled.estimate:.2f} +/- {pooled.std_error:.2f}, with fmi {pooled.fmi:.2f}")
        2.00 +/- 1.53, with fmi 0.67
    """

    estimate: Any
    std_error: Any
    df: Any
    low: Any
    high: Any
    fmi: Any


def pool(estimates: Any, variances: Any = None, *, df: float | None = None, level: float = 0.95) -> Pooled:
    """Combine the same analysis of each table from `Model.draw` into one result, by Rubin's rules.

    Args:
        estimates: One estimate, or one array of estimates, for each of at least two tables. A list of
            fitted statsmodels results can be passed instead, without `variances`.
        variances: The squared standard errors of the estimates, or a covariance matrix for each table.
        df: The degrees of freedom that the analysis would have on complete data. The default is the
            `df_resid` of statsmodels results, and is otherwise infinite.
        level: The coverage of the confidence interval.

    Returns:
        The pooled estimate, with its standard error and confidence interval.

    Examples:
        Pool the means of three imputed tables, each of which has a squared standard error of 0.04:

        >>> import vadfast
        >>> pooled = vadfast.pool([4.9, 5.0, 5.1], [0.04, 0.04, 0.04])
        >>> print(f"{pooled.estimate:.2f}, from {pooled.low:.2f} to {pooled.high:.2f}")
        5.00, from 4.53 to 5.47

        Pool two coefficients at once:

        >>> vadfast.pool([[1.0, 10.0], [2.0, 12.0]], [[0.1, 1.0], [0.1, 1.0]]).estimate.tolist()
        [1.5, 11.0]
    """
    from scipy.special import stdtrit  # SciPy is slow to import, and is needed only here.

    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level}")
    estimates = _by_table("estimates", estimates)
    if variances is None:
        if not all(hasattr(each, "params") and hasattr(each, "bse") for each in estimates):
            raise TypeError(
                "pass variances (squared standard errors) with the estimates, or statsmodels results"
            )
        if df is None:
            df = min(getattr(each, "df_resid", np.inf) for each in estimates)
        estimates, variances = [each.params for each in estimates], [each.bse**2 for each in estimates]
    if df is not None and not df > 0:
        raise ValueError(f"df must be positive, not {df}")
    variances = _by_table("variances", variances)
    labels = _common_labels([*estimates, *variances])
    q, u = _numbers("estimates", estimates), _numbers("variances", variances)
    if q.ndim == 2 and u.shape == (*q.shape, q.shape[1]):
        u = u.diagonal(axis1=1, axis2=2)
    if u.shape != q.shape:
        raise ValueError(f"variances has shape {u.shape}, but estimates has shape {q.shape}")
    if (u < 0).any():
        raise ValueError("variances holds a negative number; pass squared standard errors")

    # In Rubin's notation, q holds the estimates and u their variances, for each of m tables.
    m = len(q)
    between = (1 + 1 / m) * q.var(axis=0, ddof=1)
    total = u.mean(axis=0) + between
    missing = between / np.where(total > 0, total, 1)  # The gaps cause this share of the variance.
    with np.errstate(divide="ignore"):
        inverse_df = missing**2 / (m - 1)
        if df is not None and df < np.inf:
            inverse_df = inverse_df + 1 / ((df + 1) / (df + 3) * df * (1 - missing))
        freedom = 1 / inverse_df
    estimate, std_error = q.mean(axis=0), np.sqrt(total)
    half_width = np.where(freedom > 0, stdtrit(freedom, (1 + level) / 2) * std_error, np.inf)
    fmi = missing + (1 - missing) * 2 / (freedom + 3)
    results = (estimate, std_error, freedom, estimate - half_width, estimate + half_width, fmi)
    if labels is not None:
        return Pooled(*(type(estimates[0])(each, index=labels) for each in results))
    return Pooled(*(each if q.ndim > 1 else float(each) for each in results))


def _by_table(name: str, values: Any) -> list[Any]:
    if hasattr(values, "iterrows"):  # Iterating over a data frame would give its column names.
        values = [row for _, row in values.iterrows()]
    values = list(values) if np.iterable(values) else [values]
    if len(values) < 2:
        raise ValueError(
            f"{name} needs an entry for each of at least 2 imputed tables, but has {len(values)}"
        )
    return values


def _common_labels(values: list[Any]) -> Any:
    """The index that all the values share, or None unless the estimates are Series."""
    labels = [each.index for each in values if hasattr(each, "iloc")]
    for other in labels[1:]:
        if list(other) != list(labels[0]):
            raise ValueError(f"the analyses have different terms: {list(labels[0])} and {list(other)}")
    return labels[0] if hasattr(values[0], "iloc") else None


def _numbers(name: str, values: list[Any]) -> np.ndarray:
    try:
        array = np.stack([np.asarray(each, dtype=float) for each in values])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers, with one shape for every table ({error})") from error
    if not np.isfinite(array).all():
        raise ValueError(f"{name} is not finite for table {np.argwhere(~np.isfinite(array))[0, 0]}")
    return array
