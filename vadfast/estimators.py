"""`VADImputer`, the scikit-learn transformer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import narwhals as nw
import numpy as np
import pyarrow as pa
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils._set_output import _get_output_config
from sklearn.utils.validation import check_is_fitted

from .data.frames import cells
from .data.frames.libraries import open_frame
from .data.frames.pandas_frame import PandasFrame
from .data.notices import warn
from .data.schema import Column, Name, listed
from .data.table import is_frame
from .estimator_base import TableEstimator, renamed
from .fitting import fit


@dataclass(kw_only=True, eq=False, repr=False)
class VADImputer(OneToOneFeatureMixin, TransformerMixin, TableEstimator):
    """Fills gaps with a Variational Auto-Decoder, as a scikit-learn transformer.

    It takes the tables that `vadfast.fit` does, with categories as they are. The result is a float array, or
    an object array if X has text or dates. After `set_output` it is a frame with X's index and dtypes. A
    column with no observed cell is filled with 0. The options that are not listed here are those of
    `vadfast.fit`.

    Args:
        missing_values: A number or text that marks a gap, as NaN, None and NA always do.
        add_indicator: Whether to append a column of flags for each column that had gaps in `fit`.
        random_state: The seed, a `RandomState` to take one from, or None for a new one at each `fit`.

    Attributes:
        model_: The fitted `vadfast.Model`.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if X was a frame whose names are text.

    Examples:
        >>> import numpy as np
        >>> from sklearn.linear_model import Ridge
        >>> from sklearn.pipeline import make_pipeline
        >>> from vadfast import VADImputer
        >>> X = [[1.0, 2.1], [2.0, np.nan], [np.nan, 6.2], [4.0, 7.9]]
        >>> pipeline = make_pipeline(VADImputer(epochs=5), Ridge()).fit(X, [10, 20, 30, 40])
        >>> pipeline.predict([[3.0, np.nan]]).shape
        (1,)
    """

    add_indicator: bool = False
    preset: str = "default"
    effort: str = "balanced"
    latent_dim: int | None = None
    hidden: tuple[int, ...] | None = None
    activation: str | None = None
    members: int | None = None
    noise: str | None = None
    posterior_std: float | None = None
    scale: str | None = None
    bounds: tuple[Any, Any] | Mapping[Any, tuple[Any, Any]] | None = None
    where: Mapping[Any, str] | None = None
    derived: Mapping[Any, str] | None = None
    find_rules: bool = True
    groups: Any = None
    time: Any = None
    epochs: int | None = None
    batch_size: int | None = None
    importance_samples: int | None = None
    learning_rate: float | None = None
    latent_learning_rate: float | None = None
    latent_optimizer: str = "adam"
    inference: str = "adam"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train on X, and return the imputer. `y` is not used.

        Examples:
            >>> from vadfast import VADImputer
            >>> imputer = VADImputer(epochs=5).fit([[1.5, "a"], [2.5, None], [None, "b"], [1.0, "a"]])
            >>> imputer.model_.schema
            {'x0': 'number', 'x1': 'category'}
        """
        if not isinstance(self.add_indicator, bool | np.bool_):
            raise TypeError(f"add_indicator must be True or False, not {self.add_indicator!r}")
        table, gaps, options = self._read_for_fit(X, self.get_params(deep=False))
        del options["missing_values"], options["add_indicator"], options["random_state"]
        names = super().get_feature_names_out() if is_frame(table) else np.arange(self.n_features_in_)
        flagged = np.flatnonzero(gaps.any(0) & self.add_indicator)
        computed = options["derived"] if isinstance(self.derived, Mapping) else ()
        if len(
            empty := np.flatnonzero(gaps.all(0) & np.array([name not in computed for name in names.tolist()]))
        ):
            which = f"column{'s' * (len(empty) > 1)} {listed(names[empty].tolist())}"
            warn(f"X has no observed cell in {which}, so VADImputer fills gaps there with 0")
            table, untyped = _with_zeros(table, empty)  # the model then learns a constant
            gaps[:, empty] = False
            if untyped and isinstance(self.kinds, Mapping | None):  # later rows may hold anything there
                options["kinds"] = {**dict.fromkeys(untyped, "category"), **(options["kinds"] or {})}
        self.model_ = fit(table, ~gaps, **options)
        self._flagged = flagged
        return self

    def transform(self, X: Any) -> Any:
        """X with its gaps filled, then the flags if `add_indicator` is set.

        Examples:
            >>> import numpy as np
            >>> from vadfast import VADImputer
            >>> X = [[1.0, 2.1], [2.0, np.nan], [3.0, 6.2], [4.0, 7.9]]
            >>> filled = VADImputer(epochs=5, add_indicator=True).fit(X).transform(X)
            >>> bool(np.isnan(filled).any()), filled[:, 2].tolist()
            (False, [0.0, 1.0, 0.0, 0.0])
        """
        check_is_fitted(self, "model_")
        table, gaps = self._read(X)
        filled, flags = self.model_.impute(table, ~gaps), gaps[:, self._flagged]
        if not is_frame(filled):
            return np.hstack([filled, flags]) if flags.size else filled
        frame = nw.from_native(filled, eager_only=True)
        for name, flag in zip(self.get_feature_names_out()[self.n_features_in_ :], flags.T, strict=True):
            frame = frame.with_columns(nw.new_series(name, flag, backend=frame.implementation))
        # scikit-learn would build the frame from an array, and lose the dtypes. It only names this one.
        library = _get_output_config("transform", self)["dense"]
        if library == "pandas":
            return _to_pandas(frame).copy()  # a view of a block has another hash after a pipeline's cache
        # Polars takes names such as "*" and "^a$" for patterns, and replaces an empty one.
        numbered = renamed(frame.to_native(), [str(place) for place in range(frame.shape[1])])
        frame = nw.from_native(numbered, eager_only=True)
        if library == "default":
            return _to_array(frame)
        return PandasFrame(numbered).to_polars() if frame.implementation.is_pandas() else frame.to_polars()

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of X's columns, then `missingindicator_<name>` for each column of flags.

        If X already has a column of that name, underscores are appended until the name is unique.

        Examples:
            >>> import numpy as np
            >>> from vadfast import VADImputer
            >>> X = [[1.0, 2.1], [2.0, np.nan], [3.0, 6.2], [4.0, 7.9]]
            >>> VADImputer(epochs=5, add_indicator=True).fit(X).get_feature_names_out().tolist()
            ['x0', 'x1', 'missingindicator_x1']
        """
        check_is_fitted(self, "model_")
        names = super().get_feature_names_out(input_features)
        return np.array([*names, *_indicator_names(names.tolist(), self._flagged)], object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _indicator_names(names: list[Any], flagged: np.ndarray) -> list[str]:
    """Names for the flags that differ from X's and from each other. Only one that clashes is changed."""
    usual = [f"missingindicator_{names[place]}" for place in flagged]
    taken, reserved, result = set(names), set(usual), []
    for name in usual:
        unique = name
        while unique in taken or (unique != name and unique in reserved):
            unique += "_"
        taken.add(unique)
        result.append(unique)
    return result


def _with_zeros(table: Any, places: np.ndarray) -> tuple[Any, list[Name]]:
    """A copy with those columns all 0, and the names of any that had no type."""
    if not is_frame(table):
        table = table.copy()
        table[:, places] = 0
        return table, []
    frame, names = open_frame("X", table)
    rows, columns, untyped = np.arange(len(table)), {}, []
    for place in places.tolist():
        array = frame.read(place, np.ones(len(rows), bool))
        if pa.types.is_null(array.type):
            array = array.cast(pa.float64())
            untyped.append(names[place])
        if cells.family(array.type) in cells.TEMPORAL:
            column = Column(names[place], "date", step=1, storage=str(array.type))
        else:
            column = Column(names[place], "category", (0,))
        columns[place] = frame.restore(place, cells.fill(array, rows, np.zeros(len(rows)), column), rows)
    return frame.replace(columns), untyped


def _to_pandas(frame: nw.DataFrame[Any]) -> Any:
    """With every column still a column, under its own name."""
    table = frame.to_native()
    if not isinstance(table, pa.Table) or not (notes := table.schema.pandas_metadata):
        return frame.to_pandas()
    # By these notes, pandas would move columns into the index, and parse names such as "1" as numbers.
    ranges = [each for each in notes["index_columns"] if not isinstance(each, str)]
    columns = [each | {"name": each.get("field_name", each["name"])} for each in notes["columns"]]
    notes |= {"index_columns": ranges, "column_indexes": [], "columns": columns}
    return table.replace_schema_metadata({"pandas": json.dumps(notes)}).to_pandas()


def _to_array(frame: nw.DataFrame[Any]) -> np.ndarray:
    """Floats if every column holds numbers or booleans, and otherwise objects."""
    types = frame.schema.dtypes()
    if all(each.is_numeric() or each == nw.Boolean for each in types):
        narrow = nw.Float32 in types and all(each in (nw.Float32, nw.Boolean) for each in types)
        return np.array(frame.select(nw.all().cast(nw.Float32 if narrow else nw.Float64)).to_numpy())
    result = np.empty(frame.shape, object)
    for place, column in enumerate(frame.iter_columns()):
        result[:, place] = np.fromiter(column.to_list(), object, len(frame))
        result[column.is_null().to_numpy(), place] = np.nan  # passed through; NaN is what later steps know
    return result
