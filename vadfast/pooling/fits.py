"""What `pool` needs from fitted statsmodels results. They are read by attribute, without importing it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.notices import warn
from ..data.schema import listed
from .analyses import Analyses, Labelled, collect


def is_fit(value: Any) -> bool:
    return hasattr(value, "params") and hasattr(value, "bse")


def read_fits(fits: Sequence[Any]) -> Analyses:
    faults = [_aliased_terms(fit) for fit in fits]
    are_alike = all(fault == faults[0] for fault in faults)  # then it is the model's fault, not the draws'
    if are_alike and (aliased := faults[0][0]):
        warn(
            f"the analyses cannot estimate {listed(aliased)}, because their design is rank-deficient, so "
            "the results for those terms mean nothing by themselves. Drop a term that the others determine"
        )
    for table, (fit, (aliased, lost)) in enumerate(zip(fits, faults, strict=True)):
        if aliased and not are_alike and lost == max(each for _, each in faults):
            raise ValueError(
                f"the analysis of table {table} cannot estimate {listed(aliased)}, because its design is "
                "rank-deficient. If the table lacks a category, merge that category with another or remove "
                "it from the column's categories. Otherwise drop a term that the others determine"
            )
        # MNLogit numbers its equations, so its labels do not show which outcomes they stand for.
        if (own := _outcomes(fit)) != (first := _outcomes(fits[0])):
            raise ValueError(
                f"the analyses have different outcomes: {first} and {own}. Fit the same model to every "
                "table, and merge any category that some tables lack with another"
            )
    estimates, variances, covariances = zip(*map(_coefficients, fits), strict=True)
    return collect(estimates, variances, () if any(each is None for each in covariances) else covariances)


def complete_data_df(fit: Any) -> float:
    """The least of the limits that the rows, the clusters and the events set."""
    model: Any = getattr(fit, "model", None)
    # Cluster-robust and panel covariances set the second, to the number of clusters less 1.
    limits = [getattr(fit, "df_resid", None), getattr(fit, "df_resid_inference", None)]
    if _is_a(model, "GEE") and fit.cov_type != "naive":
        limits.append(model.num_group - 1)
    if _is_a(model, "PHReg"):
        limits.append(max(np.count_nonzero(model.status) - len(fit.params), 1))  # as in R's mice
        if (groups := getattr(fit, "groups", model.groups)) is not None:
            limits.append(len(np.unique(groups)) - 1)
    return min((float(each) for each in limits if each is not None), default=np.inf)


def _is_a(model: Any, name: str) -> bool:
    return any(each.__name__ == name for each in type(model).__mro__)


def _outcomes(fit: Any) -> list[Any]:
    return list((getattr(getattr(fit, "model", None), "_ynames_map", None) or {}).values())


def _coefficients(fit: Any) -> tuple[Any, np.ndarray, np.ndarray | None]:
    """The estimates, their variances, and their covariance matrix in C order if the fit has one."""
    model: Any = getattr(fit, "model", None)
    estimates, errors = fit.params, fit.bse
    if _is_a(model, "MixedLM"):  # its other parameters are ratios to the residual variance, far from normal
        estimates, errors = estimates[: fit.k_fe], errors[: fit.k_fe]
    variances = np.square(np.asarray(errors, float))
    # PHReg and `get_robustcov_results` give bare arrays, even for a model of a data frame.
    data: Any = getattr(model, "data", None)
    if not hasattr(estimates, "iloc") and _is_a(data, "PandasData") and variances.ndim == 1:
        names = list(data.param_names or ())[: len(variances)]
        estimates = Labelled(estimates, (names,) if len(names) == len(variances) else ())
    return estimates, variances, _covariance(fit, variances)


def _covariance(fit: Any, variances: np.ndarray) -> np.ndarray | None:
    try:
        matrix = np.asarray(fit.cov_params(), float)
    except (AttributeError, TypeError, ValueError):
        return None
    if matrix.ndim != 2 or min(matrix.shape) < variances.size:
        return None
    # Where the estimates are a matrix, models differ in how they flatten it. The diagonal tells.
    by_rows = np.arange(variances.size)
    for places in (by_rows.reshape(variances.shape, order="F").ravel(), by_rows):
        if np.allclose(matrix.diagonal()[places], variances.ravel(), atol=0):
            return matrix[np.ix_(places, places)]
    return None


def _aliased_terms(fit: Any) -> tuple[list[Any], int]:
    """The columns of the design that are zero or a combination of others, and the rank that it lacks."""
    model: Any = getattr(fit, "model", None)
    design = getattr(model, "wexog", getattr(model, "exog", ()))  # the first has the rows' weights
    if np.ndim(design) != 2 or not np.size(design) or hasattr(model, "penal"):  # a penalty identifies them
        return [], 0
    design = np.asarray(design, float)
    if not np.isfinite(design).all():
        return [], 0
    names = _design_names(model, design.shape[1])
    for weights in (getattr(model, name, ()) for name in ("freq_weights", "var_weights")):
        if np.shape(weights) == design.shape[:1]:
            design = design * (np.asarray(weights) > 0)[:, None]
    constraints = getattr(getattr(fit, "constraints", None), "coefs", ())
    if np.shape(constraints)[1:] == design.shape[1:]:
        design = np.vstack([design, np.asarray(constraints)])
    if _is_a(model, "PHReg") or _is_a(model, "OrderedModel"):  # their baselines act as an intercept
        design = np.column_stack([design, np.ones(len(design))])
    # Columns of unit length make the rank independent of their units.
    lengths = np.linalg.norm(design, axis=0)
    _, values, vectors = np.linalg.svd(np.linalg.qr(design / np.where(lengths > 0, lengths, 1), mode="r"))
    rank = int(np.count_nonzero(values > values[0] * max(design.shape) * np.finfo(float).eps))
    in_null_space = np.linalg.norm(vectors[rank:], axis=0) > 1e-6
    return [name for name, aliased in zip(names, in_null_space, strict=False) if aliased], len(vectors) - rank


def _design_names(model: Any, columns: int) -> list[Any]:
    # `exog_names` can include parameters that have no column.
    given = getattr(getattr(model, "data", None), "orig_exog", None)
    for names in (getattr(given, "columns", ()), getattr(model, "exog_names", None) or ()):
        if len(names) == columns:
            return list(names)
    return list(range(columns))
