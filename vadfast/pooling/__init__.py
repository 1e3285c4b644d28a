"""Rubin's rules: one estimate and interval from the analyses of several imputed tables."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .analyses import Analyses, by_table, collect, import_pandas, like_an_estimate
from .fits import complete_data_df, is_fit, read_fits
from .wald import WaldTest, wald_test


@dataclass(frozen=True, eq=False)
class Pooled:
    """The result of `pool`.

    Each field has the shape of one table's estimate, and is a pandas Series if the terms have names.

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

    # What `test` needs lies in a slot, so that `vars` gives only the fields, which all have one shape.
    __slots__ = ("__dict__", "__weakref__", "_evidence")

    @property
    def p_value(self) -> Any:
        """The two-sided p-value for each term being zero, from its t distribution.

        Examples:
            >>> import vadfast
            >>> print(f"{vadfast.pool([1.0, 2.0, 3.0], [0.5, 1.0, 1.5]).p_value:.3f}")
            0.237
        """
        from scipy.special import stdtr

        estimate, std_error, df = (
            np.asarray(each, float) for each in (self.estimate, self.std_error, self.df)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            p_value = np.where(df > 0, 2 * stdtr(df, -np.abs(estimate / std_error)), 1.0)
        return like_an_estimate(p_value, self._axes())

    @property
    def mc_error(self) -> Any:
        """The Monte Carlo error of each estimate: how far it would move with other draws.

        There are draws enough once it is under a tenth of `std_error`.

        Examples:
            >>> import vadfast
            >>> print(f"{vadfast.pool([1.0, 2.0, 3.0], [0.5, 1.0, 1.5]).mc_error:.3f}")
            0.577
        """
        evidence: tuple[Analyses, float] | None = getattr(self, "_evidence", None)
        if evidence is None:
            return like_an_estimate(np.full(np.shape(self.estimate), np.nan), self._axes())
        estimates = evidence[0].estimates
        return like_an_estimate(estimates.std(axis=0, ddof=1) / np.sqrt(len(estimates)), self._axes())

    def to_frame(self) -> Any:
        """A pandas frame with a row for each term, and a column for each field, `p_value` and `mc_error`.

        Examples:
            >>> import pandas as pd
            >>> import vadfast
            >>> estimates = pd.DataFrame({"age": [0.4, 0.5, 0.6], "weight": [1.0, -1.0, 3.0]})
            >>> pooled = vadfast.pool(estimates, [[0.01, 1.0]] * 3)
            >>> pooled.to_frame()[["estimate", "std_error", "p_value"]].round(2)
                    estimate  std_error  p_value
            age          0.5       0.15     0.02
            weight       1.0       2.52     0.72
        """
        pd = import_pandas("to_frame")
        sizes = np.shape(self.estimate)
        axes = [range(size) if axis is None else axis for axis, size in zip(self._axes(), sizes, strict=True)]
        index = pd.MultiIndex.from_product(axes) if len(axes) > 1 else axes[0] if axes else None
        columns = {**vars(self), "p_value": self.p_value, "mc_error": self.mc_error}
        return pd.DataFrame({name: np.ravel(values) for name, values in columns.items()}, index)

    def test(self, terms: Any) -> WaldTest:
        """Test that several terms are all zero, by the pooled Wald test that R's mice calls D1.

        Args:
            terms: The terms' names, or their positions if they have none. To test more than one, `pool`
                must have been given statsmodels results or covariance matrices.

        Returns:
            The F `statistic`, its pair of degrees of freedom `df`, and its `p_value`.

        Examples:
            >>> import numpy as np
            >>> import vadfast
            >>> estimates = [[1.0, 2.0], [1.4, 2.2], [0.9, 2.7], [1.1, 1.9]]
            >>> result = vadfast.pool(estimates, [np.eye(2) / 2] * 4).test([0, 1])
            >>> print(f"F = {result.statistic:.2f} for {result.df[0]} terms, p = {result.p_value:.3f}")
            F = 4.97 for 2 terms, p = 0.012
        """
        evidence: tuple[Analyses, float] | None = getattr(self, "_evidence", None)
        if evidence is None:
            raise ValueError("this Pooled does not hold the tables' estimates; call pool on them again")
        analyses, complete_df = evidence
        return wald_test(analyses, terms, complete_df)

    def _axes(self) -> tuple[Any, ...]:
        """The labels of each axis of a field, or None."""
        return tuple(getattr(self.estimate, "axes", [None] * np.ndim(self.estimate)))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_evidence": getattr(self, "_evidence", None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)  # the class is frozen


def pool(estimates: Any, variances: Any = None, *, df: float | None = None, level: float = 0.95) -> Pooled:
    """Combine the same analysis of each table from `Model.draw` into one result, by Rubin's rules.

    Args:
        estimates: One estimate, or one array of estimates, for each of at least two tables. A data frame
            has a row for each table. A list of fitted statsmodels results can be passed instead, without
            `variances`. Of a mixed model, only the fixed effects are pooled.
        variances: The squared standard errors of the estimates, or a covariance matrix for each table.
        df: The degrees of freedom that the analysis would have on complete data. For statsmodels results,
            the default is the least that their rows, clusters and events allow. Otherwise it is infinite.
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
    from scipy.special import stdtrit  # SciPy is slow to import.

    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level}")
    if df is not None and not df > 0:
        raise ValueError(f"df must be positive, not {df}")
    estimates = by_table("estimates", estimates)
    if variances is not None:
        analyses = collect(estimates, by_table("variances", variances))
    elif all(map(is_fit, estimates)):
        analyses = read_fits(estimates)
        if df is None and not (df := min(map(complete_data_df, estimates))) > 0:
            raise ValueError("the analyses have no degrees of freedom left; fit fewer terms, or pass df")
    else:
        raise TypeError("pass variances (squared standard errors) with the estimates, or statsmodels results")

    # In Rubin's notation, q holds the estimates and u their variances, for each of m tables.
    q, u = analyses.estimates, analyses.variances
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
    pooled = Pooled(*(like_an_estimate(each, analyses.axes) for each in results))
    object.__setattr__(pooled, "_evidence", (analyses, np.inf if df is None else float(df)))
    return pooled
