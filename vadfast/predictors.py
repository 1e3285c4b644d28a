"""`VADClassifier` and `VADRegressor`, the scikit-learn estimators that predict from rows with gaps."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from torch import nn

from .checks import whole_number
from .data.frames.libraries import open_frame
from .data.labels import as_classes, as_numbers, check_class_types, read_labels
from .data.notices import PassthroughWarning, warn
from .data.schema import Name, Schema, listed
from .data.table import LEAST_CHUNK_ROWS, is_frame
from .data.tensors import as_tensors
from .estimator_base import off_device, renamed
from .estimator_state import SavableEstimator, restore_one_of
from .fitting import fit
from .inference.ensemble import Ensemble
from .interface import Model
from .kernels import randomness
from .kernels.backends import check_backend
from .model.decoders import own_module
from .persistence.ensemble import pack, unpack
from .progress import progress_bar
from .runtime import choose_device, plain_torch
from .sources.inputs import open_source
from .sources.training_data import training_data
from .supervised import prediction
from .supervised.fitting import fit_predictor
from .supervised.outcomes import Classes, Numbers, Outcome
from .supervised.predictor import threads_for
from .supervised.recipe import BASELINES, GENERATORS, TRAININGS, Recipe

_MOST_SAMPLES = 2**30  # the length of a Sobol sequence
_SET_HERE = ("X", "mask", "seed", "inference", "distributed", "device", "backend", "progress", "kinds")
_FOR_FILLS = ("where", "derived", "groups", "time", "analysis")  # a predictor samples the latent model alone
_GENERATOR_OPTIONS = [
    name for name in inspect.signature(fit).parameters if name not in (*_SET_HERE, *_FOR_FILLS)
]


@dataclass(kw_only=True, eq=False, repr=False)
class _Supervised(SavableEstimator):
    generator: str | Model = "vad"
    training: str = "separate"
    generator_options: Mapping[str, Any] | None = None
    predictor: nn.Module | None = None
    hidden: tuple[int, ...] = (128, 128)
    epochs: int | None = None
    batch_size: int = 128
    learning_rate: float = 0.01
    importance_samples: int = 8
    prediction_samples: int = 512
    use_gaps: bool | str = "auto"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on X and its labels, and return the estimator. A missing label is NaN or None.

        `sample_weight` gives each row's share in the predictor's loss. A row of weight 0 is left out.

        Examples:
            >>> import numpy as np
            >>> from vadfast import VADClassifier
            >>> X = [[1.0, 2.1], [2.0, np.nan], [np.nan, 6.2], [4.0, 7.9]]
            >>> y = ["low", None, "high", "high"]
            >>> VADClassifier(generator_options={"epochs": 5}, epochs=5).fit(X, y).classes_.tolist()
            ['high', 'low']
        """
        self._check_options()
        self.__dict__.pop("_fitted", None)  # what follows resets the columns, and may yet fail
        table, gaps, options = self._read_for_fit(X, self.generator_options or {})
        recipe = Recipe(
            method=str(self.generator) if self.generator in BASELINES else self.training,
            seed=options["seed"],
            hidden=self.hidden,
            epochs=self.epochs,
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            importance_samples=self.importance_samples,
            use_gaps=self.use_gaps,
        )
        labels, known = read_labels(off_device(y), len(gaps))
        weights = _read_weights(off_device(sample_weight), known)
        outcome, numbers = self._outcome(labels, weights[known])
        target = np.full(len(known), np.nan)
        target[known] = numbers
        if not weights.all():
            kept = weights.nonzero()[0]
            X = _take_rows(X, kept) if is_frame(X) else X  # of anything else, only `table` is read
            table, gaps, target, weights = _take_rows(table, kept), gaps[kept], target[kept], weights[kept]
        with plain_torch():
            generator = self._generator(table, gaps, options)
            schema = None if generator is None else generator.schema
            random = randomness.generator(recipe.seed, "working sample")
            data = training_data(self._named_for(schema, X, table), ~gaps, options["kinds"], random, schema)
            self._warn_of_unused(data.table.schema)
            device = choose_device(options["device"], self.backend, data.table.device)
            with threads_for(generator, self.predictor), progress_bar("predictor", self.progress) as show:
                device = device if generator is None else generator.device
                y, w = (torch.from_numpy(each).to(device) for each in (target, weights))
                self._fitted = fit_predictor(data, y, w, outcome, generator, self.predictor, recipe, show)
        return self

    @property
    def generator_(self) -> Model | None:
        """The fitted model of the features, which can also impute them. A baseline has None.

        Examples:
            >>> import numpy as np
            >>> from vadfast import VADRegressor
            >>> X = [[1.0, 2.1], [2.0, np.nan], [np.nan, 6.2], [4.0, 7.9]]
            >>> y = [10.0, 20.0, 30.0, 40.0]
            >>> regressor = VADRegressor(generator_options={"epochs": 5}, epochs=5).fit(X, y)
            >>> bool(np.isnan(regressor.generator_.impute(X)).any())
            False
        """
        generator = self._predictor().generator
        return None if generator is None else Model(generator, progress=self.progress)

    @property
    def held_out_loss_(self) -> list[float]:
        """The held-out rows' loss before training and at each check. With `epochs`, no row is held out.

        Examples:
            >>> import numpy as np
            >>> from vadfast import VADRegressor
            >>> X = np.linspace(0, 1, 50)[:, None]
            >>> losses = VADRegressor(generator="zero", hidden=(8,)).fit(X, 2 * X[:, 0]).held_out_loss_
            >>> min(losses) < losses[0]
            True
        """
        return self._predictor().held_out_loss

    @property
    def informative_gaps_(self) -> list[Name]:
        """The columns whose gaps the predictor uses: their names, or their positions if they have none.

        Examples:
            >>> import numpy as np
            >>> from vadfast import VADClassifier
            >>> X = [[1.0, 2.1], [2.0, np.nan], [3.0, 6.2], [4.0, np.nan]]
            >>> classifier = VADClassifier(generator_options={"epochs": 5}, epochs=5, use_gaps=True)
            >>> classifier.fit(X, ["paid", "lost", "paid", "lost"]).informative_gaps_
            [1]
        """
        schema, flags = self._predictor().schema, self._predictor().network.flags
        places = sorted(schema.modelled[column] for column in flags.columns.tolist())
        if not hasattr(self, "feature_names_in_"):
            return list(places)
        return [schema.columns[place].name if schema.named else self._names()[place] for place in places]

    def _outcome(self, labels: np.ndarray, weights: np.ndarray) -> tuple[Outcome, np.ndarray]:
        """What is predicted, and the labels as numbers."""
        raise NotImplementedError

    def _samples(self) -> int:
        return whole_number("prediction_samples", self.prediction_samples, 1, _MOST_SAMPLES)

    def _check_options(self) -> None:
        """Those that `Recipe` and `vadfast.fit` do not check."""
        generator, options, named = self.generator, self.generator_options, (*GENERATORS, *BASELINES)
        if not isinstance(generator, Model) and not (isinstance(generator, str) and generator in named):
            raise ValueError(f"generator must be one of {named} or a fitted vadfast.Model, not {generator!r}")
        if not (isinstance(self.training, str) and self.training in TRAININGS):
            raise ValueError(f"training must be one of {TRAININGS}, not {self.training!r}")
        if not isinstance(self.predictor, nn.Module | None):
            raise TypeError(f"predictor must be an instance of torch.nn.Module, not {self.predictor!r}")
        if not isinstance(options, Mapping | None):
            raise TypeError(f"generator_options must be a dict such as {{'effort': 'fast'}}, not {options!r}")
        if unknown := [name for name in options or () if name not in _GENERATOR_OPTIONS]:
            raise ValueError(f"generator_options has {listed(unknown)}; choose from {_GENERATOR_OPTIONS}")
        if isinstance(generator, Model) and (options or self.kinds):
            raise ValueError("generator is already fitted; leave generator_options and kinds out")
        if isinstance(generator, Model) and generator._structure.links_rows:
            raise ValueError(
                "generator has groups or time, which a predictor cannot use; put VADImputer in a pipeline"
            )
        check_backend(self.backend)  # its name alone, since a baseline calls no kernel
        self._samples()

    def _generator(self, table: Any, gaps: np.ndarray, options: dict[str, Any]) -> Ensemble | None:
        """A new generator, a copy of the one that was passed in, or None for a baseline."""
        if isinstance(self.generator, Model):
            theirs = self.generator._ensemble
            first, where = theirs.members[0], choose_device(self.device, self.backend, theirs.device)
            backend = first.ops.name if self.backend == "auto" and where == theirs.device else self.backend
            ensemble = unpack(*pack(theirs), own_module(first.decoder), backend, where)
        elif self.generator in GENERATORS:
            ensemble = fit(table, ~gaps, inference=GENERATORS[self.generator], **options)._ensemble
        else:
            return None
        if self.training == "joint" and not ensemble.members[0].settings.uses.prior:
            raise ValueError("training='joint' needs a generator with a prior; leave preset='paper' out")
        return ensemble

    def _named_for(self, schema: Schema | None, X: Any, table: Any) -> Any:
        """The `table` that `_read` made of X, with the names that a generator which was passed in knows."""
        if schema is None or not schema.named:
            return table
        if hasattr(self, "feature_names_in_"):
            # An array is in the order that `fit` saw, which need not be the generator's.
            matches = is_frame(table) or self._names() == list(schema.kinds)
            return table if matches else pa.table(list(table.T), self._names())
        if is_frame(X) and set(open_frame("X", X)[1]) == set(schema.kinds):
            return X
        by_position = is_frame(table) and len(schema.columns) == self.n_features_in_
        return renamed(table, list(map(str, schema.kinds))) if by_position else table

    def _warn_of_unused(self, schema: Schema) -> None:
        known = {str(name).strip() for name in schema.kinds}
        unused = [name for name in getattr(self, "feature_names_in_", ()) if name.strip() not in known]
        if unused and schema.named:
            warn(
                f"the generator was not fitted on {listed(unused)}, so the predictor does not use them; "
                "fit the generator on all of X's columns",
                PassthroughWarning,
            )

    def _predict(self, X: Any, summary: prediction.Summary) -> np.ndarray:
        fitted, samples = self._predictor(), self._samples()
        table, gaps = self._read(X)
        threads = threads_for(fitted.generator, fitted.module)
        with plain_torch(), threads, progress_bar("predict", self.progress) as show:
            source, parts = open_source(self._named_for(fitted.schema, X, table), ~gaps), []
            for rows, values in as_tensors(
                source.read_as(fitted.schema).chunks(LEAST_CHUNK_ROWS, fitted.device)
            ):
                parts.append(prediction.predict(fitted, values, samples, summary))
                show(rows.stop / source.rows)
        result = np.concatenate(parts)
        if not np.isfinite(result).all():
            raise ValueError("a prediction is not finite: X has values far from the training data's")
        return result

    def _labelled(self, X: Any, y: Any, weights: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The labels, predictions and weights of the rows that have a label."""
        predicted = self.predict(X)
        labels, known = read_labels(off_device(y), len(predicted))
        return labels, predicted[known], _read_weights(off_device(weights), known)[known]


class VADClassifier(ClassifierMixin, _Supervised):
    """Predicts classes from rows with gaps, by averaging a network over what the gaps may hold.

    It takes the tables that `vadfast.fit` does. A generator models the features, and a predictor network is
    trained on samples of each row's gaps. A row whose label is NaN or None still trains the generator.

    Args:
        generator: The model of the features: "vad", "miwae", or a fitted `vadfast.Model`, which is never
            changed. The baselines have no such model. They fill gaps with "zero" or with "learnable" values,
            or give the network the zero-filled row, those values and the mask as "channels".
        training: "separate" trains the predictor on the importance-weighted bound with the generator frozen,
            "joint" trains both on it, and "impute" fills each row once. A baseline does not use it.
        generator_options: Options of `vadfast.fit` for "vad" or "miwae", such as `{"effort": "fast"}`.
        predictor: A module in place of the MLP. A copy is trained, in evaluation mode.
        hidden: The widths of the MLP's hidden layers.
        epochs: Exactly this many passes over all rows, in place of stopping early on held-out rows.
        batch_size: The number of rows in a step.
        learning_rate: The predictor's peak learning rate.
        importance_samples: The number of samples of a row's gaps in a training step.
        prediction_samples: The number of samples for a prediction. It can be changed after `fit`.
        use_gaps: Whether the predictor sees which cells are missing. "auto" shows it the columns whose gaps
            help to predict the label, True shows it all, and False none. A baseline does not use it.
        missing_values: A number or text that marks a gap in X, as NaN, None and NA always do.
        random_state: The seed, a `RandomState` to take one from, or None for a new one at each `fit`.
        kinds, device, backend, progress: As in `vadfast.fit`.

    Attributes:
        generator_: The generator as a `vadfast.Model`, or None for a baseline.
        held_out_loss_: The held-out rows' loss at each check.
        informative_gaps_: The columns whose gaps the predictor uses.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if X was a frame whose names are text.
        classes_: The labels, sorted.

    Examples:
        >>> import numpy as np
        >>> from vadfast import VADClassifier
        >>> X = [[1.0, 2.1], [2.0, np.nan], [np.nan, 6.2], [4.0, 7.9]]
        >>> y = ["low", "low", "high", "high"]
        >>> classifier = VADClassifier(generator_options={"epochs": 5}, epochs=5).fit(X, y)
        >>> classifier.predict_proba([[3.5, np.nan]]).shape
        (1, 2)
    """

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities `[rows, classes]`, in the order of `classes_`. A row's depend on no other row.

        Examples:
            >>> import numpy as np
            >>> from vadfast import VADClassifier
            >>> X = [[1.0, 2.1], [2.0, np.nan], [np.nan, 6.2], [4.0, 7.9]]
            >>> y = ["low", "low", "high", "high"]
            >>> classifier = VADClassifier(generator_options={"epochs": 5}, epochs=5).fit(X, y)
            >>> classifier.predict_proba(X).sum(axis=1).round(6).tolist()
            [1.0, 1.0, 1.0, 1.0]
        """
        return self._predict(X, prediction.probabilities)

    def predict(self, X: Any) -> np.ndarray:
        """Each row's likeliest class.

        Examples:
            >>> import numpy as np
            >>> from vadfast import VADClassifier
            >>> X = [[1.0, 2.1], [2.0, np.nan], [np.nan, 6.2], [4.0, 7.9]]
            >>> y = ["low", "low", "high", "high"]
            >>> classifier = VADClassifier(generator_options={"epochs": 5}, epochs=5).fit(X, y)
            >>> classifier.predict([[1.0, 2.0], [4.0, 8.0]]).tolist()
            ['low', 'high']
        """
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on the rows that have a label.

        Examples:
            >>> import numpy as np
            >>> from vadfast import VADClassifier
            >>> X = [[1.0, 2.1], [2.0, np.nan], [np.nan, 6.2], [4.0, 7.9]]
            >>> y = ["low", "low", "high", "high"]
            >>> classifier = VADClassifier(generator_options={"epochs": 5}, epochs=5).fit(X, y)
            >>> classifier.score(X, ["low", None, None, "high"])
            1.0
        """
        labels, predicted, weights = self._labelled(X, y, sample_weight)
        check_class_types(labels)
        return accuracy_score(labels, predicted, sample_weight=weights)

    def _outcome(self, labels: np.ndarray, weights: np.ndarray) -> tuple[Outcome, np.ndarray]:
        self.classes_, codes = as_classes(labels)
        return Classes(len(self.classes_)), codes


class VADRegressor(RegressorMixin, _Supervised):
    """Predicts a number from rows with gaps, by averaging a network over what the gaps may hold.

    It takes the tables that `vadfast.fit` does. A generator models the features, and a predictor network is
    trained on samples of each row's gaps. A row whose label is NaN or None still trains the generator.

    Args:
        generator: The model of the features: "vad", "miwae", or a fitted `vadfast.Model`, which is never
            changed. The baselines have no such model. They fill gaps with "zero" or with "learnable" values,
            or give the network the zero-filled row, those values and the mask as "channels".
        training: "separate" trains the predictor on the importance-weighted bound with the generator frozen,
            "joint" trains both on it, and "impute" fills each row once. A baseline does not use it.
        generator_options: Options of `vadfast.fit` for "vad" or "miwae", such as `{"effort": "fast"}`.
        predictor: A module in place of the MLP. A copy is trained, in evaluation mode.
        hidden: The widths of the MLP's hidden layers.
        epochs: Exactly this many passes over all rows, in place of stopping early on held-out rows.
        batch_size: The number of rows in a step.
        learning_rate: The predictor's peak learning rate.
        importance_samples: The number of samples of a row's gaps in a training step.
        prediction_samples: The number of samples for a prediction. It can be changed after `fit`.
        use_gaps: Whether the predictor sees which cells are missing. "auto" shows it the columns whose gaps
            help to predict the label, True shows it all, and False none. A baseline does not use it.
        missing_values: A number or text that marks a gap in X, as NaN, None and NA always do.
        random_state: The seed, a `RandomState` to take one from, or None for a new one at each `fit`.
        kinds, device, backend, progress: As in `vadfast.fit`.

    Attributes:
        generator_: The generator as a `vadfast.Model`, or None for a baseline.
        held_out_loss_: The held-out rows' loss at each check.
        informative_gaps_: The columns whose gaps the predictor uses.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if X was a frame whose names are text.

    Examples:
        >>> import numpy as np
        >>> from vadfast import VADRegressor
        >>> X = [[1.0, 2.1], [2.0, np.nan], [np.nan, 6.2], [4.0, 7.9]]
        >>> y = [10.0, 20.0, 30.0, 40.0]
        >>> regressor = VADRegressor(generator_options={"epochs": 5}, epochs=5).fit(X, y)
        >>> regressor.predict([[3.5, np.nan]]).shape
        (1,)
    """

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean `[rows]`, or with `return_std` the pair of mean and standard deviation.

        Examples:
            >>> import numpy as np
            >>> from vadfast import VADRegressor
            >>> X = [[1.0, 2.1], [2.0, np.nan], [np.nan, 6.2], [4.0, 7.9]]
            >>> y = [10.0, 20.0, 30.0, 40.0]
            >>> regressor = VADRegressor(generator_options={"epochs": 5}, epochs=5).fit(X, y)
            >>> mean, std = regressor.predict(X, return_std=True)
            >>> mean.shape, std.shape
            ((4,), (4,))
        """
        mean, std = self._predict(X, prediction.mean_and_std).T.copy()
        return (mean, std) if return_std else mean

    def predict_quantiles(self, X: Any, quantiles: Any = (0.05, 0.5, 0.95)) -> np.ndarray:
        """`[rows, quantiles]` of the predictive distribution, or `[rows]` if `quantiles` is one number.

        Examples:
            >>> import numpy as np
            >>> from vadfast import VADRegressor
            >>> X = [[1.0, 2.1], [2.0, np.nan], [np.nan, 6.2], [4.0, 7.9]]
            >>> y = [10.0, 20.0, 30.0, 40.0]
            >>> regressor = VADRegressor(generator_options={"epochs": 5}, epochs=5).fit(X, y)
            >>> low, high = regressor.predict_quantiles(X, [0.05, 0.95]).T
            >>> bool((low < high).all())
            True
        """
        levels = np.asarray(quantiles)
        numeric = levels.dtype.kind == "f" and levels.ndim <= 1 and levels.size > 0
        if not (numeric and ((levels > 0) & (levels < 1)).all()):
            raise ValueError(f"quantiles must be numbers strictly between 0 and 1, not {quantiles!r}")
        summary = partial(prediction.quantiles, levels=levels.ravel().tolist())
        return self._predict(X, summary).reshape(-1, *levels.shape)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on the rows that have a label.

        Examples:
            >>> import numpy as np
            >>> from vadfast import VADRegressor
            >>> X = [[1.0, 2.1], [2.0, np.nan], [np.nan, 6.2], [4.0, 7.9]]
            >>> y = [10.0, 20.0, 30.0, 40.0]
            >>> regressor = VADRegressor(generator_options={"epochs": 5}, epochs=5).fit(X, y)
            >>> regressor.score(X, [10.0, None, None, 40.0]) > 0
            True
        """
        labels, predicted, weights = self._labelled(X, y, sample_weight)
        return r2_score(labels, predicted, sample_weight=weights)

    def _outcome(self, labels: np.ndarray, weights: np.ndarray) -> tuple[Outcome, np.ndarray]:
        numbers = as_numbers(labels)
        return Numbers.fit(*(torch.from_numpy(each[weights > 0]) for each in (numbers, weights))), numbers


def _read_weights(sample_weight: Any, known: np.ndarray) -> np.ndarray:
    """float64 [rows], of which the largest is 1. `known` is true for the rows that have a label."""
    if sample_weight is None:
        return np.ones(len(known))
    if np.shape(array := np.asarray(sample_weight)) != known.shape:
        raise ValueError(f"sample_weight must have one number for each of X's {len(known):,} rows")
    try:
        weights = array.astype(np.float64) if array.dtype.kind in "biufO" else None
    except (OverflowError, TypeError, ValueError):
        weights = None
    if weights is None or np.ma.is_masked(sample_weight) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight must hold finite numbers that are not negative, and no gaps")
    if not weights[known].any():
        raise ValueError("sample_weight is zero for every row that has a label; give some of them weight")
    return weights / weights.max()


def _take_rows(table: Any, rows: np.ndarray) -> Any:
    return open_frame("X", table)[0].take(rows) if is_frame(table) else table[rows]


restore = partial(restore_one_of, {"classifier": VADClassifier, "regressor": VADRegressor})
