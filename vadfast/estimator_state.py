"""How a fitted `VADClassifier` or `VADRegressor` is saved, pickled and restored."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted
from torch import nn

from .checks import whole_number
from .estimator_base import TableEstimator, gap_marker
from .interface import Model
from .persistence import storage
from .persistence.arrays import reading
from .supervised import saving
from .supervised.outcomes import Classes
from .supervised.predictor import Predictor

_ATTRIBUTES = ("n_features_in_", "feature_names_in_", "classes_")


class SavableEstimator(TableEstimator):
    _fitted: Predictor

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file for `vadfast.load`. It describes the training rows: guard it as them.

        Examples:
            >>> import vadfast
            >>> classifier = vadfast.VADClassifier(generator="zero", epochs=5)
            >>> classifier.fit([[1.0], [2.0], [3.0], [4.0]], list("aabb")).save("classifier.safetensors")
            >>> vadfast.load("classifier.safetensors").classes_.tolist()
            ['a', 'b']
        """
        options = self.get_params(deep=False) | {
            "random_state": self._predictor().recipe.seed,
            "missing_values": gap_marker(self.missing_values),
        }
        del options["device"], options["backend"]  # they belong to this machine
        if options["missing_values"] is None:  # JSON has no NaN, which is the default
            del options["missing_values"]
        about = {
            "kind": get_tags(self).estimator_type,
            "options": {name: _to_json(value) for name, value in options.items()},
            "attributes": {
                name: _to_json(getattr(self, name)) for name in _ATTRIBUTES if hasattr(self, name)
            },
        }
        arrays, info = saving.pack(self._fitted)
        storage.write(path, arrays, info | {"estimator": about})

    def __getstate__(self) -> dict[str, Any]:
        # The predictor goes as NumPy arrays, since multiprocessing would move tensors into shared memory.
        state = super().__getstate__()
        return state | {"_fitted": saving.Pickled.of(self._fitted)} if "_fitted" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_fitted": state["_fitted"].open()} if "_fitted" in state else state)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def _predictor(self) -> Predictor:
        check_is_fitted(self)
        return self._fitted


def restore_one_of(
    kinds: Mapping[str, type[SavableEstimator]],
    arrays: storage.Arrays,
    info: dict[str, Any],
    decoder: nn.Module | None,
    predictor: nn.Module | None,
    device: str | torch.device,
) -> SavableEstimator:
    """The estimator that `save` wrote, of the class that `kinds` has for it. `predictor` gets its weights."""
    fitted = saving.unpack(arrays, info, decoder, predictor, "auto", device)
    given: dict[str, object] = {"predictor": predictor, "generator_options": decoder}
    given["generator"] = fitted.generator and Model(fitted.generator)
    with reading():
        about = info["estimator"]
        options = {name: _from_json(value, given.get(name)) for name, value in dict(about["options"]).items()}
        estimator = kinds[about["kind"]](**options, device=device)
        saved = about["attributes"]
        attributes = {name: _from_json(saved[name]) for name in _ATTRIBUTES if name in saved}
        _check_attributes(attributes, fitted, about["kind"] == "classifier")
    estimator.__dict__.update(attributes, _fitted=fitted)
    if predictor is not None:
        predictor.load_state_dict(fitted.network.body.state_dict())
    return estimator


def _check_attributes(attributes: dict[str, Any], fitted: Predictor, classifies: bool) -> None:
    # A generator that was passed in may have more columns than X or fewer, but X has those that it models.
    columns = whole_number("n_features_in_", attributes["n_features_in_"], len(fitted.schema.modelled))
    for name, length in {"feature_names_in_": columns, "classes_": fitted.outcome.outputs}.items():
        if name in attributes and getattr(attributes[name], "shape", None) != (length,):
            raise ValueError(f"{name} is not an array of {length}")
    if not all(isinstance(name, str) for name in attributes.get("feature_names_in_", ())):
        raise ValueError("feature_names_in_ is not text")
    if not classifies == isinstance(fitted.outcome, Classes) == ("classes_" in attributes):
        raise ValueError("the classes do not match the network's outputs")


def _to_json(value: Any) -> Any:
    """Containers are tagged, so that tuples and integer keys survive. A module or a model is only marked."""
    if isinstance(value, Mapping):
        return {"dict": [[_to_json(key), _to_json(each)] for key, each in value.items()]}
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": [_to_json(each) for each in value]}
    if isinstance(value, np.ndarray):
        plain = value.astype(np.int64) if value.dtype.kind in "mM" else value
        return {"array": [value.dtype.str, _to_json(plain.tolist())]}
    if isinstance(value, nn.Module | Model):
        return {"given": None}
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, str | int | float | None) else str(value)


def _from_json(value: Any, given: object = None) -> Any:
    """`given` takes the place of a module or a model."""
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "dict":
        return {_from_json(key): _from_json(each, given) for key, each in content}
    if kind == "array":
        name, values = content
        if (dtype := np.dtype(name)).kind not in "biufmMOU":
            raise ValueError(f"an array has the type {name!r}")
        # A text type's width could ask for any amount of memory, so the text itself sets it.
        return np.array(_from_json(values), str if dtype.kind == "U" else dtype)
    if kind == "given":
        return given
    return {"tuple": tuple, "list": list}[kind](_from_json(each) for each in content)
