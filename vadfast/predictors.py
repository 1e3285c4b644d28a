"""`VADClassifier` and `VADRegressor`, the scikit-learn estimators that predict from rows with gaps."""

import inspect
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.validation import check_is_fitted
from torch import nn

from .checks import whole_number
from .data.frames.libraries import open_frame
from .data.labels import as_classes, as_numbers, check_class_types, read_labels
from .data.notices import PassthroughWarning, warn
from .data.schema import Schema, listed
from .data.table import Table, is_frame
from .data.transform_fit import choose_transform
from .estimator_base import TableEstimator, gap_marker, in_memory, off_device, renamed, seed_from
from .estimator_state import from_json, to_json
from .fitting import fit
from .inference.ensemble import Ensemble
from .interface import Model
from .kernels import randomness
from .kernels.backends import check_backend, select
from .kernels.threads import serial_torch
from .model.decoders import own_module
from .persistence import storage
from .persistence.ensemble import pack, reading, unpack
from .runtime import choose_device, plain_torch, progress_bar
from .sources.inputs import new_table, training_table
from .sources.rows import LEAST_CHUNK_ROWS
from .supervised import prediction, saving
from .supervised.fitting import fit_predictor
from .supervised.network import Perceptron
from .supervised.outcomes import Classes, Numbers, Outcome
from .supervised.predictor import Predictor
from .supervised.recipe import BASELINES, GENERATORS, TRAININGS, Recipe

_MOST_SAMPLES = 2**30  # the length of a Sobol sequence
_ATTRIBUTES = ("n_features_in_", "feature_names_in_", "classes_")
_SHARED_OPTIONS = ("device", "backend", "progress", "kinds")  # with `fit`
_GENERATOR_OPTIONS = [
    name
    for name in inspect.signature(fit).parameters
    if name not in ("X", "mask", "seed", "inference", "distributed", *_SHARED_OPTIONS)
]

_OPTIONS_DOC = """
    It takes the tables that `vadfast.fit` does. A row whose label is NaN or None still trains the generator.

    Args:
        generator: The model of the features: "vad", "miwae", or a fitted `vadfast.Model`, which is never
            changed. The baselines have none, and fill gaps with "zero", with "learnable" values, or give the
            zero-filled row, those values and the mask as "channels".
        training: "separate" trains the predictor on the bound with the generator frozen, "joint" trains
            both on it, and "impute" fills each row once. A baseline does not use it.
        generator_options: Options of `vadfast.fit` for "vad" or "miwae", such as `{"effort": "fast"}`.
        predictor: A module in place of the MLP. A copy is trained, in evaluation mode.
        hidden: The widths of the MLP's hidden layers.
        epochs: Exactly this many passes over all rows, in place of stopping on held-out ones.
        batch_size: Rows in a step.
        learning_rate: The predictor's, at its peak.
        importance_samples: K in the bound.
        prediction_samples: K for a prediction. It can be changed after `fit`.
        missing_values: A number or text that marks a gap in X, as NaN, None and NA always do.
        random_state: The seed, a `RandomState` to take one from, or None for a new one at each `fit`.
        kinds, device, backend, progress: As in `vadfast.fit`.

    Attributes:
        generator_: The generator as a `vadfast.Model`, or None for a baseline.
        held_out_loss_: The held-out rows' loss at each check.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if X was a frame whose names are text.
"""


class _Supervised(TableEstimator):
    def __init__(
        self,
        *,
        generator: str | Model = "vad",
        training: str = "separate",
        generator_options: Mapping[str, Any] | None = None,
        predictor: nn.Module | None = None,
        hidden: tuple[int, ...] = (128, 128),
        epochs: int | None = None,
        batch_size: int = 128,
        learning_rate: float = 0.01,
        importance_samples: int = 8,
        prediction_samples: int = 512,
        missing_values: Any = np.nan,
        random_state: int | np.random.RandomState | None = 0,
        kinds: Mapping[Any, str] | None = None,
        device: str | torch.device = "auto",
        backend: str = "auto",
        progress: bool | None = None,
    ) -> None:
        self.generator = generator
        self.training = training
        self.generator_options = generator_options
        self.predictor = predictor
        self.hidden = hidden
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.importance_samples = importance_samples
        self.prediction_samples = prediction_samples
        self.missing_values = missing_values
        self.random_state = random_state
        self.kinds = kinds
        self.device = device
        self.backend = backend
        self.progress = progress

    def fit(self, X: Any, y: Any) -> Self:
        """Train on X and its labels."""
        recipe = self._recipe()
        self.__dict__.pop("_fitted", None)  # what follows resets the columns, and may yet fail
        device = self._device_for(X)
        X = in_memory(X)
        data, gaps = self._read(X, reset=True)
        labels, known = read_labels(off_device(y), len(gaps))
        outcome, numbers = self._outcome(labels)
        target = np.full(len(known), np.nan)
        target[known] = numbers
        options = {
            **(self.generator_options or {}),
            **{name: getattr(self, name) for name in _SHARED_OPTIONS},
            "device": device,
        }
        options = self._for_table(options, X, data)
        with plain_torch():
            if recipe.method in BASELINES:
                check_backend(self.backend)  # its name alone, since a baseline calls no kernel
                generator, table = None, training_table(data, ~gaps, options["kinds"])
                transform, _ = choose_transform(
                    table, "column", True, None, randomness.generator(recipe.seed, "warp")
                )
                transform = transform.to(choose_device(device, self.backend, table.device))
            else:
                generator = self._generator(data, gaps, options, recipe)
                table, transform = self._table(X, data, gaps, generator.schema), generator.transform
                self._warn_of_unused(generator.schema)
            chunks = (values.to(transform.centre.device) for _, values in table.chunks(LEAST_CHUNK_ROWS))
            y = torch.from_numpy(target).to(transform.centre.device)
            with (
                _threads(generator, self.predictor is None),
                progress_bar("predictor", self.progress) as show,
            ):
                self._fitted = fit_predictor(
                    chunks, y, outcome, table.schema, transform, generator, self.predictor, recipe, show
                )
        return self

    @property
    def generator_(self) -> Model | None:
        generator = self._predictor().generator
        return None if generator is None else Model(generator, progress=self.progress)

    @property
    def held_out_loss_(self) -> list[float]:
        return self._predictor().held_out_loss

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file for `vadfast.load`. It describes the training rows: guard it as them."""
        fitted, options = self._predictor(), self.get_params(deep=False)
        del options["device"], options["backend"]  # they belong to this machine
        options["random_state"] = fitted.recipe.seed
        if (marker := gap_marker(self.missing_values)) is None:
            del options["missing_values"]
        else:
            options["missing_values"] = marker
        about = {
            "kind": "classifier" if isinstance(self, VADClassifier) else "regressor",
            "options": {name: to_json(value) for name, value in options.items()},
            "attributes": {name: to_json(getattr(self, name)) for name in _ATTRIBUTES if hasattr(self, name)},
        }
        with plain_torch():
            arrays, info = saving.pack(fitted)
        storage.write(path, arrays, info | {"estimator": about})

    def __getstate__(self) -> dict[str, Any]:
        # As NumPy arrays, since multiprocessing would move tensors into shared memory.
        state = dict(super().__getstate__())
        if "_fitted" in state:
            with plain_torch():
                state["_fitted"] = saving.Pickled.of(self._fitted)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_fitted" in state:
            with plain_torch():
                state = state | {"_fitted": state["_fitted"].open()}
        super().__setstate__(state)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def _outcome(self, labels: np.ndarray) -> tuple[Outcome, np.ndarray]:
        """What is predicted, and the labels as numbers."""
        raise NotImplementedError

    def _predictor(self) -> Predictor:
        check_is_fitted(self)
        return self._fitted

    def _samples(self) -> int:
        return whole_number("prediction_samples", self.prediction_samples, 1, _MOST_SAMPLES)

    def _recipe(self) -> Recipe:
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
        self._samples()
        return Recipe(
            method=generator if isinstance(generator, str) and generator in BASELINES else self.training,
            seed=seed_from(self.random_state),
            hidden=self.hidden,
            epochs=self.epochs,
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            importance_samples=self.importance_samples,
        )

    def _generator(self, data: Any, gaps: np.ndarray, options: dict[str, Any], recipe: Recipe) -> Ensemble:
        if isinstance(self.generator, Model):
            theirs, first = self.generator._ensemble, self.generator._first
            where = choose_device(self.device, self.backend, theirs.device)
            ops = (
                first.ops if (self.backend, where) == ("auto", theirs.device) else select(self.backend, where)
            )
            ensemble = unpack(*pack(theirs), own_module(first.decoder), ops, where)  # a copy
        else:
            model = fit(data, ~gaps, seed=recipe.seed, inference=GENERATORS[self.generator], **options)
            ensemble = model._ensemble
        if recipe.method == "joint" and not ensemble.members[0].settings.prior:
            raise ValueError("training='joint' needs a generator with a prior; leave preset='paper' out")
        return ensemble

    def _table(self, X: Any, data: Any, gaps: np.ndarray, schema: Schema) -> Table:
        """`data` and `gaps` are what `_read` made of X."""
        if schema.named and is_frame(data) and not hasattr(self, "feature_names_in_"):
            # `_read` has made up names, and a generator that was passed in has others.
            if is_frame(X) and set(open_frame("X", X)[1]) == set(schema.kinds):
                data = X
            elif len(schema.columns) == self.n_features_in_:
                data = renamed(data, list(map(str, schema.kinds)))
        elif not is_frame(data) and self._names_differ(schema):
            # An array is in the order that `fit` saw, which need not be the generator's.
            data = pa.table(list(data.T), self._names())
        return new_table(data, ~gaps, schema)

    def _names_differ(self, schema: Schema) -> bool:
        """Whether a generator that was passed in has other columns than X, or another order."""
        return schema.named and hasattr(self, "feature_names_in_") and self._names() != list(schema.kinds)

    def _warn_of_unused(self, schema: Schema) -> None:
        if self._names_differ(schema):
            known = {str(name).strip() for name in schema.kinds}
            if unused := [name for name in self._names() if name.strip() not in known]:
                warn(
                    f"the generator was not fitted on {listed(unused)}, so the predictor does not use them; "
                    "fit the generator on all of X's columns",
                    PassthroughWarning,
                )

    def _predict(self, X: Any, summary: prediction.Summary) -> np.ndarray:
        fitted, samples, X = self._predictor(), self._samples(), in_memory(X)
        data, gaps = self._read(X, reset=False)
        threads = _threads(fitted.generator, isinstance(fitted.network.body, Perceptron))
        with plain_torch(), threads, progress_bar("predict", self.progress) as show:
            table, parts = self._table(X, data, gaps, fitted.schema), []
            for rows, values in table.chunks(LEAST_CHUNK_ROWS, fitted.device):
                parts.append(prediction.predict(fitted, values.to(fitted.device), samples, summary).cpu())
                show(rows.stop / table.rows)
        result = torch.cat(parts).numpy()
        if not np.isfinite(result).all():
            raise ValueError("a prediction is not finite: X has values far from the training data's")
        return result

    def _score(self, metric: Any, X: Any, y: Any, sample_weight: Any) -> float:
        predicted = self.predict(X)
        labels, known = read_labels(off_device(y), len(predicted))
        if sample_weight is not None and np.shape(sample_weight) != known.shape:
            raise ValueError(f"sample_weight must have one number for each of X's {len(known):,} rows")
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return metric(labels, predicted[known], sample_weight=weights)


class VADClassifier(ClassifierMixin, _Supervised):
    __doc__ = f"""Predicts classes from rows with gaps, by averaging a network over what the gaps may hold.
    {_OPTIONS_DOC}        classes_: The labels, sorted.
    """

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[rows, classes]`, in the order of `classes_`. A row's result depends on no other row."""
        return self._predict(X, partial(prediction.probabilities, self._predictor().outcome))

    def predict(self, X: Any) -> np.ndarray:
        """Each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on the rows that have a label."""
        return self._score(_accuracy, X, y, sample_weight)

    def _outcome(self, labels: np.ndarray) -> tuple[Outcome, np.ndarray]:
        self.classes_, codes = as_classes(labels)
        return Classes(len(self.classes_)), codes


class VADRegressor(RegressorMixin, _Supervised):
    __doc__ = f"""Predicts a number from rows with gaps, by averaging a network over what the gaps may hold.
    {_OPTIONS_DOC}"""

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean `[rows]`, or with `return_std` the pair of mean and standard deviation."""
        mean, std = self._predict(X, partial(prediction.mean_and_std, self._numbers())).T.copy()
        return (mean, std) if return_std else mean

    def predict_quantiles(self, X: Any, quantiles: Any = (0.05, 0.5, 0.95)) -> np.ndarray:
        """`[rows, quantiles]` of the predictive distribution, or `[rows]` if `quantiles` is one number."""
        outcome, levels = self._numbers(), np.asarray(quantiles)
        if (
            levels.dtype.kind != "f"
            or levels.ndim > 1
            or not (levels.size and (abs(levels - 0.5) < 0.5).all())
        ):
            raise ValueError(f"quantiles must be numbers strictly between 0 and 1, not {quantiles!r}")
        wanted = torch.tensor(levels, dtype=torch.float64, device=self._fitted.device).flatten()
        return self._predict(X, partial(prediction.quantiles, outcome, wanted)).reshape(-1, *levels.shape)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on the rows that have a label."""
        return self._score(r2_score, X, y, sample_weight)

    def _numbers(self) -> Numbers:
        outcome = self._predictor().outcome
        assert isinstance(outcome, Numbers)
        return outcome

    def _outcome(self, labels: np.ndarray) -> tuple[Outcome, np.ndarray]:
        numbers = as_numbers(labels)
        return Numbers.fit(torch.from_numpy(numbers)), numbers


_KINDS: dict[str, type[_Supervised]] = {"classifier": VADClassifier, "regressor": VADRegressor}


def restore(
    arrays: storage.Arrays,
    info: dict[str, Any],
    decoder: nn.Module | None,
    predictor: nn.Module | None,
    device: str | torch.device,
) -> _Supervised:
    """The estimator that `save` wrote. `predictor` gets its weights."""
    where = choose_device(device, "auto", torch.device("cpu"))
    fitted = saving.unpack(arrays, info, decoder, predictor, "auto", where)
    given: dict[str, object] = {"predictor": predictor, "generator_options": decoder}
    given["generator"] = fitted.generator and Model(fitted.generator)
    with reading():
        about = info["estimator"]
        options = {name: from_json(value, given.get(name)) for name, value in dict(about["options"]).items()}
        estimator = _KINDS[about["kind"]](**options, device=device)
        attributes = {name: from_json(value) for name, value in dict(about["attributes"]).items()}
        _check_attributes(attributes, fitted, isinstance(estimator, VADClassifier))
    for name in attributes.keys() & _ATTRIBUTES:
        setattr(estimator, name, attributes[name])
    estimator._fitted = fitted
    if predictor is not None:
        predictor.load_state_dict(fitted.network.body.state_dict())
    return estimator


def _check_attributes(attributes: dict[str, Any], fitted: Predictor, classifies: bool) -> None:
    def is_vector(value: Any, length: int) -> bool:
        return isinstance(value, np.ndarray) and value.shape == (length,)

    # A generator that was passed in may have more columns than X or fewer, but X has those that it models.
    columns = whole_number("n_features_in_", attributes["n_features_in_"], len(fitted.schema.modelled))
    if "feature_names_in_" in attributes:
        names = attributes["feature_names_in_"]
        if not (is_vector(names, columns) and all(isinstance(name, str) for name in names)):
            raise ValueError("feature_names_in_ is not a name for each column")
    if classifies != isinstance(fitted.outcome, Classes) or (
        classifies and not is_vector(attributes["classes_"], fitted.outcome.outputs)
    ):
        raise ValueError("the classes do not match the network's outputs")


def _accuracy(labels: np.ndarray, predicted: np.ndarray, sample_weight: np.ndarray | None) -> float:
    check_class_types(labels)
    return accuracy_score(labels, predicted, sample_weight=sample_weight)


def _threads(generator: Ensemble | None, built_in: bool) -> AbstractContextManager[None]:
    """The built-in networks' ops are too small to share among threads; whole tiles are shared instead."""
    return serial_torch(built_in and (generator is None or own_module(generator.members[0].decoder) is None))
