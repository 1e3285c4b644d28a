"""What the scikit-learn estimators share: their common options, and how they read a table."""

import itertools
import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

from .checks import whole_number
from .data.frames import cells
from .data.frames.libraries import open_frame
from .data.schema import label_key
from .data.table import check_shape, is_frame, is_gap
from .runtime import choose_device
from .sources.file import opened


# scikit-learn reads the options from `__init__`, which the dataclass writes, and has its own repr.
@dataclass(kw_only=True, eq=False, repr=False)
class TableEstimator(BaseEstimator):
    missing_values: Any = np.nan
    random_state: int | np.random.RandomState | None = 0
    kinds: Mapping[Any, str] | None = None
    device: str | torch.device = "auto"
    backend: str = "auto"
    progress: bool | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _names(self) -> list[str]:
        if hasattr(self, "feature_names_in_"):
            return self.feature_names_in_.tolist()
        return [f"x{place}" for place in range(self.n_features_in_)]

    def _read_for_fit(self, X: Any, own_options: Mapping[str, Any]) -> tuple[Any, np.ndarray, dict[str, Any]]:
        """The table and gaps of `_read`, and the options with which `vadfast.fit` takes that table."""
        table, gaps = self._read(X, reset=True)
        check_shape(gaps.shape)
        # A tensor has become an array, so "auto" would no longer find its device.
        device = choose_device(self.device, self.backend, X.device) if torch.is_tensor(X) else self.device
        options = {
            **own_options,
            "seed": _seed_from(self.random_state),
            "kinds": self.kinds,
            "device": device,
            "backend": self.backend,
            "progress": self.progress,
        }
        if is_frame(table) and not hasattr(self, "feature_names_in_"):  # `_read` has made up names
            keys = X.columns if is_frame(X) else range(-self.n_features_in_, self.n_features_in_)
            names = dict(zip(keys, itertools.cycle(self._names())))
            for option in ("kinds", "bounds", "where", "derived"):
                if isinstance(options.get(option), Mapping):
                    options[option] = {names.get(key, key): each for key, each in options[option].items()}
            for option in ("groups", "time"):
                if isinstance(options.get(option), Hashable) and options.get(option) in names:
                    options[option] = names[options[option]]
            if isinstance(options.get("groups"), list):
                options["groups"] = [names.get(key, key) for key in options["groups"]]
        return table, gaps, options

    def _read(self, X: Any, reset: bool = False) -> tuple[Any, np.ndarray]:
        """X as a numeric array or as a frame with the estimator's names for its columns, and its gaps."""
        X, marker = off_device(X), gap_marker(self.missing_values)
        if isinstance(X, str | os.PathLike):
            file = opened(X, getattr(self, "kinds", None), None)
            X = pa.concat_tables([*file.batches()] or [file.schema.empty_table()])
        if is_frame(X):
            _, own = open_frame("X", X)
            validate_data(self, X, reset=reset, skip_check_array=True)
            table = X if own == self._names() else renamed(X, self._names())
            return table, _frame_gaps(table, marker)
        array = check_array(X, dtype=None, ensure_all_finite=False, estimator=self, input_name="X")
        validate_data(self, array, reset=reset, skip_check_array=True)
        masked = np.ma.getmaskarray(X) if np.ma.isMaskedArray(X) else np.zeros(array.shape, bool)
        if array.dtype.kind in "biuf":
            return array, masked | np.isnan(array) | (marker is not None and array == marker)
        if array.dtype.kind in "mM":
            masked = masked | np.isnat(array)
        elif isinstance(X, np.ndarray) and array.dtype.kind == "U":
            masked = masked | (array == "nan")  # what NumPy makes of NaN among text
        elif array.dtype.kind == "U":  # a list, whose numbers NumPy has made text too
            array = np.array(X, object)
        columns = [_to_arrow(column, hide, marker) for column, hide in zip(array.T, masked.T, strict=True)]
        table = pa.table(columns, self._names())
        return table, _frame_gaps(table, None)


def off_device(values: Any) -> Any:
    """A dense tensor as an array, and anything else as it is."""
    if not isinstance(values, torch.Tensor) or values.layout != torch.strided:
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _seed_from(random_state: Any) -> int:
    if random_state is None:
        return int(np.random.default_rng().integers(2**31))
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31, dtype=np.int64))
    return whole_number("random_state", random_state, 0)


def gap_marker(missing_values: Any) -> str | float | None:
    """`missing_values` as a plain number or text, or None if it is a value that is a gap anyway."""
    try:
        marker = pa.scalar(missing_values, from_pandas=True).as_py()
    except (pa.ArrowException, OverflowError):
        marker = missing_values
    if not isinstance(marker, str | int | float | None):
        raise TypeError(f"missing_values must be one number or text, not {missing_values!r}")
    return marker


def _frame_gaps(X: Any, marker: str | float | None) -> np.ndarray:
    frame, names = open_frame("X", X)
    gaps = np.empty((len(X), len(names)), bool)
    for place in range(len(names)):
        array = frame.read(place)
        gaps[:, place] = array.is_null()
        if marker is not None and (family := cells.family(array.type)) in ("number", "text"):
            values = cells.plain(array).to_numpy(zero_copy_only=False)
            gaps[:, place] |= values == (label_key(marker) if family == "text" else marker)
    return gaps


def renamed(X: Any, names: list[str]) -> Any:
    if nw.dependencies.is_pandas_dataframe(X):  # whose names can be any objects
        return X.set_axis(names, axis=1)
    frame = nw.from_native(X, eager_only=True)
    return frame.rename(dict(zip(frame.columns, names, strict=True))).to_native()


def _to_arrow(column: np.ndarray, hidden: np.ndarray, marker: str | float | None) -> pa.Array:
    """A column of objects, in the type of those that are not gaps."""
    if marker is not None:
        key = label_key(marker)
        hidden = hidden | np.array([not isinstance(each, bool) and label_key(each) == key for each in column])
    try:
        return pa.array(column, mask=hidden, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # of several types, so they can only be labels
        gaps = [is_gap(each) for each in column]
        return pa.array(list(map(label_key, column)), mask=hidden | gaps)
