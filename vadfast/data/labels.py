"""A user's labels, of which some may be missing."""

from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from .table import is_frame, is_gap


def read_labels(y: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The labels that are there, and bool [rows] for which rows have one."""
    if y is None:
        raise ValueError("this estimator requires y to be passed, but the target y is None")
    if hasattr(y, "toarray"):
        raise TypeError("y is sparse; pass one label for each row")
    array = column_or_1d(_as_array(y), warn=True)
    if len(array) != rows:
        raise ValueError(
            f"y has {len(array):,} labels, but X has {rows:,} rows; make a missing one NaN or None"
        )
    if array.dtype == object:
        known = np.array([not is_gap(label) for label in array], bool)
        labels = array[known]
        if not any(isinstance(label, str) for label in labels):
            labels = np.array(labels.tolist())
    else:
        known = array != "nan" if array.dtype.kind == "U" else array == array  # NumPy makes text of NaN
        labels = array[known]
    if not known.any():
        raise ValueError("y has no label, only NaN or None; pass a label for at least one row")
    if labels.dtype.kind == "f" and np.isinf(labels).any():
        raise ValueError("y holds infinity; make a missing label NaN or None")
    return labels, known


def _as_array(y: Any) -> np.ndarray:
    """Of objects, where a gap would have changed the type of the other labels."""
    array = np.asarray(y)
    if np.ma.isMaskedArray(y):
        return np.where(np.ma.getmaskarray(y), np.array(None), array.astype(object))
    if array.dtype.kind == "T":  # scikit-learn does not know NumPy's strings of any length
        return array.astype(object)
    gappy = array.dtype.kind == "f" and np.isnan(array).any()
    if isinstance(y, list | tuple):
        return np.array(y, object) if gappy or array.dtype.kind == "U" else array
    if gappy and not isinstance(y, np.ndarray) and not is_frame(y):
        for method in ("to_pylist", "to_list", "tolist"):
            if hasattr(y, method):
                return np.array(getattr(y, method)(), object)
    return array


def as_classes(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each label's place among them."""
    check_class_types(labels)
    check_classification_targets(labels)
    return np.unique(labels, return_inverse=True)


def check_class_types(labels: np.ndarray) -> None:
    """scikit-learn's metrics and splitters take no objects but text, and do not say so."""
    if labels.dtype != object or all(isinstance(label, str) for label in labels):
        return
    if any(isinstance(label, str) for label in labels):
        raise TypeError("y mixes text with other labels; make them all text")
    raise ValueError(
        f"y holds {type(labels[0]).__name__} objects, which scikit-learn does not take as classes; "
        "make them text, as with y.map(str, na_action='ignore') in pandas"
    )


def as_numbers(labels: np.ndarray) -> np.ndarray:
    try:
        numbers = labels.astype(np.float64)
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"y must hold numbers; use VADClassifier for classes ({error})") from error
    if labels.dtype.kind in "mM" or not np.isfinite(numbers).all():
        raise ValueError("y must hold finite numbers, with NaN or None for a missing one")
    return numbers
