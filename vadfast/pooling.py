"""Rubin's rules: one estimate and interval from the analyses of several imputed tables."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Pooled:
    """Each field has the shape of one estimate, and its labels if it is a pandas Series."""

    estimate: Any
    std_error: Any
    df: Any  # Barnard and Rubin's degrees of freedom
    low: Any
    high: Any
    fmi: Any  # the fraction of missing information


def pool(estimates: Any, variances: Any = None, *, df: float | None = None, level: float = 0.95) -> Pooled:
    """Combine one analysis of each table from `Model.draw`.

    Args:
        estimates: One estimate, or array of them, for each table. Or a list of fitted statsmodels results.
        variances: Their squared standard errors, or a covariance matrix for each table.
        df: The degrees of freedom that the analysis would have on complete data. By default the results'
            `df_resid`, or infinite.
        level: The coverage of the interval from `low` to `high`.
    """
    from scipy.special import stdtrit  # slow to import, and needed only here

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

    m = len(q)
    between = (1 + 1 / m) * q.var(axis=0, ddof=1)
    total = u.mean(axis=0) + between
    missing = between / np.where(total > 0, total, 1)  # the share of the variance that the gaps cause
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
    if hasattr(values, "iterrows"):  # a data frame would yield its column names
        values = [row for _, row in values.iterrows()]
    values = list(values) if np.iterable(values) else [values]
    if len(values) < 2:
        raise ValueError(
            f"{name} needs an entry for each of at least 2 imputed tables, but has {len(values)}"
        )
    return values


def _common_labels(values: list[Any]) -> Any:
    """The index, if the estimates are Series."""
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
