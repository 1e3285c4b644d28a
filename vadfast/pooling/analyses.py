"""The estimates and variances of each table's analysis, checked and stacked into arrays."""

import importlib.util
import itertools
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np

from ..data.schema import listed
from ..data.table import is_frame

# Rounding leaves a term that a pseudo-inverse dropped at about 1e-16 of the others.
_NEGLIGIBLE = 1e-10


@dataclass(frozen=True)
class Labelled:
    """One table's numbers, with the labels of each of their axes, or None for an axis that has none."""

    values: Any
    axes: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Analyses:
    estimates: np.ndarray  # [tables, *shape]
    variances: np.ndarray  # [tables, *shape]
    axes: tuple[Any, ...]  # the labels of each axis of `shape`, or None
    covariance: np.ndarray | None  # [terms, terms], the mean over the tables, if they gave one

    def terms(self) -> list[Any]:
        """A label for each element of an estimate, in C order. An axis without labels gives positions."""
        sizes = self.estimates.shape[1:]
        axes = [range(size) if axis is None else axis for axis, size in zip(self.axes, sizes, strict=True)]
        return list(axes[0]) if len(axes) == 1 else list(itertools.product(*axes))


def by_table(name: str, values: Any) -> list[Any]:
    """An entry for each table. Those of a data frame are its rows."""
    if isinstance(values, Mapping):
        raise TypeError(
            f"{name} is a dict, whose keys could be tables or terms. Pass list({name}.values()) if they are "
            f"tables, or pandas.DataFrame({name}) if they are terms"
        )
    if isinstance(values, Set | str | bytes):
        raise TypeError(f"{name} is a {type(values).__name__}; pass a list with an entry for each table")
    if hasattr(values, "iterrows"):
        values = [row for _, row in values.iterrows()]
    elif is_frame(values):
        columns, names = _frame_columns(name, values)
        values = [Labelled(row, (names,)) for row in zip(*columns, strict=True)]
    elif hasattr(values, "to_pylist"):
        values = values.to_pylist()
    values = list(values) if np.iterable(values) else [values]
    if len(values) < 2:
        raise ValueError(
            f"{name} needs an entry for each of at least 2 imputed tables, but has {len(values)}"
        )
    return values


def collect(
    estimates: Sequence[Any], variances: Sequence[Any], covariances: Sequence[np.ndarray] = ()
) -> Analyses:
    """If the estimates are vectors, `variances` may itself hold the covariance matrices."""
    estimates = [_labelled("estimates", each) for each in estimates]
    variances = [_labelled("variances", each) for each in variances]
    _check_terms(estimates, variances)
    q, u = _numbers("estimates", estimates), _numbers("variances", variances)
    if q.ndim == 2 and u.shape == (*q.shape, q.shape[1]):
        covariances, u = list(u), u.diagonal(axis1=1, axis2=2)
    if u.shape != q.shape:
        raise ValueError(f"variances has shape {u.shape}, but estimates has shape {q.shape}")
    axes = (*estimates[0].axes, *[None] * q.ndim)[: q.ndim - 1]
    analyses = Analyses(q, u, axes, np.mean(covariances, axis=0) if covariances else None)
    _check_values(analyses)
    return analyses


def like_an_estimate(values: np.ndarray, axes: tuple[Any, ...]) -> Any:
    """A float, an array, or a pandas object if there are labels and pandas is installed."""
    if not axes:
        return float(values)
    if all(axis is None for axis in axes) or importlib.util.find_spec("pandas") is None:
        return values
    pd = import_pandas("pool")
    return pd.Series(values, *axes) if len(axes) == 1 else pd.DataFrame(values, *axes)


def import_pandas(purpose: str) -> Any:
    try:
        return importlib.import_module("pandas")
    except ImportError as error:
        raise ImportError(f"{purpose} needs pandas; install it with `pip install pandas`") from error


def _frame_columns(name: str, data: Any) -> tuple[list[list[Any]], list[Any]]:
    """The cells and the name of each column of a Polars or Arrow frame."""
    from ..data.frames.libraries import open_frame  # arrays need not wait for Arrow

    frame, names = open_frame(name, data)
    index = []
    if nw.dependencies.is_pyarrow_table(data):  # pandas stores its index among the columns
        index = (data.schema.pandas_metadata or {}).get("index_columns", [])
    places = [place for place, each in enumerate(names) if each not in index]
    return [frame.read(place).to_pylist() for place in places], [names[place] for place in places]


def _labelled(name: str, value: Any) -> Labelled:
    if isinstance(value, Labelled):
        return value
    if hasattr(value, "iloc"):
        if value.ndim == 1:
            return Labelled(value, (value.index,))
        numbered = list(value.columns) == list(range(value.shape[1]))  # as pandas does when given no names
        return Labelled(value, (value.index, None if numbered else value.columns))
    if is_frame(value):
        columns, names = _frame_columns(name, value)
        return Labelled(list(zip(*columns, strict=True)), (None, names))
    return Labelled(value)


def _check_terms(estimates: Sequence[Labelled], variances: Sequence[Labelled]) -> None:
    """Wherever the terms have labels, they must be the same ones in the same order."""
    seen: dict[int, list[Any]] = {}
    vectors = len(estimates[0].axes) < 2 and np.ndim(np.asarray(estimates[0].values, object)) < 2
    for each in (*estimates, *variances):
        for axis, labels in enumerate(each.axes):
            # Both axes of a covariance matrix have the labels of the vector.
            if labels is not None and list(labels) != (
                first := seen.setdefault(axis * (not vectors), [*labels])
            ):
                raise ValueError(
                    f"the analyses have different terms: {first} and {list(labels)}. Fit the same model to "
                    "every table, and merge any category that some tables lack with another"
                )


def _numbers(name: str, values: Sequence[Labelled]) -> np.ndarray:
    try:
        return np.stack([np.asarray(each.values, dtype=float) for each in values])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers, with one shape for every table ({error})") from error


def _check_values(analyses: Analyses) -> None:
    q, u = analyses.estimates, analyses.variances

    def where(wrong: np.ndarray) -> str:
        wrong = wrong.reshape(len(wrong), -1)
        table = int(wrong.any(axis=1).argmax())
        terms = list(itertools.compress(analyses.terms(), wrong[table]))
        return f"table {table}" + f", term{'s' * (len(terms) > 1)} {listed(terms)}" * (q.ndim > 1)

    for name, values in (("estimates", q), ("variances", u)):
        if not np.isfinite(values).all():
            raise ValueError(f"{name} is not finite for {where(~np.isfinite(values))}")
    if (u < 0).any():
        raise ValueError(
            f"variances holds a negative number for {where(u < 0)}; pass squared standard errors"
        )
    # Least squares gives a term that it cannot estimate a slope of 0 and no error, up to rounding.
    dropped = np.maximum(np.abs(q), np.sqrt(u)) < _NEGLIGIBLE * np.sqrt(u.max(axis=0))
    if q.ndim == 1:
        dropped &= u > 0  # a share of exactly 0 has no error either
    if dropped.any():
        raise ValueError(
            f"the estimate is 0 with no error for {where(dropped)}, though other tables give it an error. "
            "If that table lacks a category, merge the category with another or drop the term. If the "
            "estimate is truly exact, as a share of 0 is, pool it by itself as one number for each table"
        )
